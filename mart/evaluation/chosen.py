"""An attack as a test knows it: under a name, with what is recorded and saved of it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mart.attacks import Attack, UniversalAttack
from mart.attacks.builders import with_budget
from mart.attacks.methods.controls import budgets_to_match, name_endings
from mart.errors import UserError
from mart.types import CLEAN

SAVED_IMAGES = 16
_FIGURE_NAMES = re.compile(r"ma[pr](_.*)?|armory_map|.*_rate|hallucinations_per_image|errors")


@dataclass(kw_only=True)
class ChosenAttack:
    attack: Attack
    family: str  # the name that all its budgets share
    settings: dict[str, Any]
    save_images: int
    whole: Attack | None = None  # what this is a part of

    @property
    def needs_fitting(self) -> bool:
        return isinstance(self.attack, UniversalAttack) and self.attack.picture is None


def with_matched_controls(chosen: Mapping[str, ChosenAttack]) -> dict[str, ChosenAttack]:
    """Give a control that has no budget of its own a row for each budget of the attacks."""
    attacks = [each.attack for each in chosen.values()]
    matched = {}
    for name, each in chosen.items():
        budgets = budgets_to_match(each.attack, attacks) if each.attack.open_settings else []
        if not budgets:
            matched[name] = each
            continue
        for budget, (kind, amount) in zip(budgets, name_endings(budgets), strict=True):
            # Where the user has taken that name, their own attack keeps it.
            if (row := name + kind + amount) == name or row not in chosen:
                matched[row] = replace(
                    each,
                    attack=with_budget(each.attack, budget),
                    family=each.family + kind,
                    settings=each.settings | budget,
                )
    return matched


def require_attack_name(key: str, name: object) -> None:
    is_word = isinstance(name, str) and re.fullmatch(r"\w[\w-]*(\.\d+)?", name)
    if not is_word or name == CLEAN or _FIGURE_NAMES.fullmatch(str(name)):
        raise UserError(f"{key} can't name an attack: its folder and keys take that name.")
