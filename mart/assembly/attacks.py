"""The attacks of the `attack`, `val_attack` and `train_attack` groups."""

import sys
from collections.abc import Mapping
from typing import Any

from mart.assembly.objects import create, mistakes_under, without
from mart.assembly.surrogates import with_surrogates
from mart.attacks import Attack, TrainingAttack
from mart.errors import UserError, require_int
from mart.evaluation.chosen import (
    SAVED_IMAGES,
    ChosenAttack,
    require_attack_name,
    with_matched_controls,
)
from mart.evaluation.parts import in_parts

_TRAINING_KEYS = ("clean_share", "warmup_steps")


def build_attacks(group: str, config: Mapping[str, Any]) -> dict[str, ChosenAttack]:
    """Give each attack of a config group by name. A list of `eps` gives one for each budget."""
    chosen: dict[str, ChosenAttack] = {}
    surrogates: dict[str, Any] = {}
    for family, given in (config[group] or {}).items():
        if given is None:
            continue
        key = f"{group}.{family}"
        require_attack_name(key, family)
        if not isinstance(given, Mapping):
            raise UserError(
                f"{key}={given} is no attack. Set keys under its name: {group}.pgd.eps=4"
            )
        save_images = _images_to_save(key, given)
        settings = without(given, "save_images")
        if group == "train_attack":
            settings = without(settings, *_TRAINING_KEYS)
        for name, variant in _by_budget(key, family, settings):
            if name in chosen:
                raise UserError(f"{group} has two attacks named {name}. Drop or rename one.")
            attack = create(key, with_surrogates(key, variant, surrogates, config))
            if not isinstance(attack, Attack):
                raise UserError(f"{key}._target_ must give a mart.attacks.Attack, not {attack!r}.")
            chosen[name] = ChosenAttack(
                attack=attack, family=family, settings=variant, save_images=save_images
            )
            if group != "attack" and chosen[name].fits_on == "training":
                raise UserError(f"{key} is only fitted before the test. Give it a file=.")
    chosen = with_matched_controls(chosen)
    return in_parts(chosen) if group == "attack" else chosen


def build_training_attack(config: Mapping[str, Any]) -> TrainingAttack | None:
    chosen = list(build_attacks("train_attack", config).values())
    if not chosen:
        return None
    if len(chosen) > 1:
        raise UserError(f"train_attack takes one attack with one eps, not {len(chosen)}.")
    given = config["train_attack"][chosen[0].family]
    with mistakes_under(f"train_attack.{chosen[0].family}"):
        return TrainingAttack(
            chosen[0].attack,
            batch_size=config["datamodule"]["eval_batch_size"],
            **{k: given[k] for k in _TRAINING_KEYS if k in given},
        )


def _images_to_save(key: str, given: Mapping[str, Any]) -> int:
    count = given.get("save_images", SAVED_IMAGES)
    if count == "all":
        return sys.maxsize
    return require_int(f"{key}.save_images", count, minimum=0)


def _by_budget(key: str, family: str, settings: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Give a name and the settings for each budget."""
    budgets = settings.get("eps")
    if not isinstance(budgets, list):
        return [(family, settings)]
    if not budgets:
        raise UserError(f"{key}.eps=[] names no budget.")
    return [(f"{family}_eps{eps}", {**settings, "eps": eps}) for eps in budgets]
