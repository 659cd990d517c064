"""The attacks of the `attack`, `val_attack` and `train_attack` groups."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mart.assembly.objects import create, mistakes_under, without
from mart.attacks import Attack, TrainingAttack, UniversalAttack
from mart.errors import UserError, require_int
from mart.types import CLEAN

_TRAINING_KEYS = ("clean_share", "warmup_steps")
_FIGURE_NAMES = re.compile(r"ma[pr](_.*)?|armory_map|.*_rate|hallucinations_per_image")


@dataclass(kw_only=True)
class ChosenAttack:
    attack: Attack
    family: str  # its name in the config, which all its budgets share
    settings: dict[str, Any]
    save_images: int

    @property
    def needs_fitting(self) -> bool:
        return isinstance(self.attack, UniversalAttack) and self.attack.picture is None


def build_attacks(group: str, config: Mapping[str, Any]) -> dict[str, ChosenAttack]:
    """Give each attack by name; a list of `eps` gives one for each budget."""
    chosen = {}
    for family, given in (config[group] or {}).items():
        if given is None:
            continue
        key = f"{group}.{family}"
        if (
            family == CLEAN
            or not re.fullmatch(r"\w[\w-]*", family)
            or _FIGURE_NAMES.fullmatch(family)
        ):
            raise UserError(f"{key} can't name an attack: its folder and keys take that name.")
        if not isinstance(given, Mapping):
            raise UserError(
                f"{key}={given} is no attack. Set keys under its name: {group}.pgd.eps=4"
            )
        count = given.get("save_images", 16)
        count = (
            sys.maxsize if count == "all" else require_int(f"{key}.save_images", count, minimum=0)
        )
        settings = without(
            given, "save_images", *(_TRAINING_KEYS if group == "train_attack" else ())
        )
        variants = [(family, settings)]
        if isinstance(budgets := settings.get("eps"), list):
            variants = [(f"{family}_eps{eps}", {**settings, "eps": eps}) for eps in budgets]
        if not variants:
            raise UserError(f"{key}.eps=[] names no budget.")
        for name, variant in variants:
            if name in chosen:
                raise UserError(f"{group} has two attacks named {name}. Drop or rename one.")
            attack = create(key, variant)
            if not isinstance(attack, Attack):
                raise UserError(f"{key}._target_ must give a mart.attacks.Attack, not {attack!r}.")
            chosen[name] = ChosenAttack(
                attack=attack, family=family, settings=variant, save_images=count
            )
            if group != "attack" and chosen[name].needs_fitting:
                raise UserError(f"{key} is only fitted before the test. Give it a file=.")
    return chosen


def build_training_attack(config: Mapping[str, Any]) -> TrainingAttack | None:
    chosen = list(build_attacks("train_attack", config).values())
    if not chosen:
        return None
    if len(chosen) > 1:
        raise UserError(f"train_attack takes one attack with one eps, not {len(chosen)}.")
    given = config["train_attack"][chosen[0].family]
    with mistakes_under(f"train_attack.{chosen[0].family}"):
        return TrainingAttack(
            chosen[0].attack, **{k: given[k] for k in _TRAINING_KEYS if k in given}
        )
