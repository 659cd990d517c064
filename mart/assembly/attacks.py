"""The attacks of the `attack`, `val_attack` and `train_attack` groups."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from mart.assembly.objects import create, mistakes_under, without
from mart.assembly.surrogates import with_surrogates
from mart.attacks import Attack, TrainingAttack
from mart.attacks.aim import Aim
from mart.errors import UserError, first_few, require_int
from mart.evaluation.chosen import (
    ALL_IMAGES,
    SAVED_IMAGES,
    ChosenAttack,
    require_attack_name,
    require_objects,
    with_matched_controls,
)
from mart.evaluation.splits import Split
from mart.storage.keys import EFFORT_KEYS

_TRAINING_KEYS = ("clean_share", "warmup_steps")
_ATTACKED_SPLIT = {"attack": "test", "val_attack": "val", "train_attack": "train"}
_SPLIT_NAMES = {"test": "the test data", "val": "the validation data", "train": "the training data"}


def build_attacks(group: str, config: Mapping[str, Any]) -> dict[str, ChosenAttack]:
    """Give each attack of a config group by name. A list of budgets or efforts gives several."""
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
        for name, variant in _variants(key, family, settings):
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
    return with_matched_controls(chosen)


def aim_attacks(
    group: str, chosen: Mapping[str, ChosenAttack], aim: Aim, splits: Mapping[str, Split]
) -> dict[str, ChosenAttack]:
    """Tell each attack the threshold and the classes, and let it refuse the data that it gets."""
    aimed = {}
    for name, each in chosen.items():
        with mistakes_under(f"{group}.{each.family}"):
            aimed[name] = replace(each, attack=each.attack.aimed(aim))
            used = [_ATTACKED_SPLIT[group], *(["train"] if each.fits_on == "training" else [])]
            for split in used:
                if split in splits:
                    require_objects([aimed[name].attack], splits[split], _SPLIT_NAMES[split])
    return aimed


def build_training_attack(
    config: Mapping[str, Any], attacks: Mapping[str, ChosenAttack]
) -> TrainingAttack | None:
    """Give what a training step applies, of the `attacks` of the group `train_attack`."""
    chosen = list(attacks.values())
    if not chosen:
        return None
    if len(chosen) > 1:
        raise UserError(
            f"train_attack takes one attack, not {first_few(attacks)}. To train against each in "
            "turn, run a sweep: add -m, and leave out the list's brackets."
        )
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
        return ALL_IMAGES
    return require_int(f"{key}.save_images", count, minimum=0)


def _variants(key: str, family: str, settings: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Give a name and the settings for each combination of the listed budgets and efforts."""
    variants = [(family, settings)]
    for setting in _listed_settings(settings):
        values = settings[setting]
        if not values:
            raise UserError(f"{key}.{setting}=[] names nothing to run. Give at least one value.")
        variants = [
            (name + _name_ending(setting, value), {**variant, setting: value})
            for name, variant in variants
            for value in values
        ]
    return variants


def _listed_settings(settings: Mapping[str, Any]) -> list[str]:
    """Give the settings whose lists mean "run each", in the order that the names have them."""
    target = str(settings.get("_target_"))
    listed = [key for key in ("eps", "size", *EFFORT_KEYS) if isinstance(settings.get(key), list)]
    if target.startswith("mart.attacks."):
        return listed
    # A user's own attack may mean a width and a height by its `size`, or a schedule by its `steps`.
    return [
        key for key in listed if key == "eps" or (key in EFFORT_KEYS and _takes_count(target, key))
    ]


def _takes_count(target: str, key: str) -> bool:
    """Whether a user's attack declares one whole number for this argument."""
    try:
        parameter = inspect.signature(resolve_name(target)).parameters[key]
    except (ImportError, AttributeError, ValueError, KeyError):
        return False  # `create` says what is wrong
    if parameter.annotation is parameter.empty:
        return isinstance(parameter.default, int)
    return parameter.annotation in (int, int | None, "int", "int | None")


def _name_ending(setting: str, value: Any) -> str:
    if value is None and setting in EFFORT_KEYS:
        return ""  # the attack at its usual effort keeps its usual name
    return f"_{setting}{value}"
