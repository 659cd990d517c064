"""An attack as a test knows it: under a name, with what is recorded and saved of it."""

import re
from dataclasses import dataclass
from typing import Any

from mart.attacks import Attack, UniversalAttack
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


def require_attack_name(key: str, name: object) -> None:
    is_word = isinstance(name, str) and re.fullmatch(r"\w[\w-]*(\.\d+)?", name)
    if not is_word or name == CLEAN or _FIGURE_NAMES.fullmatch(str(name)):
        raise UserError(f"{key} can't name an attack: its folder and keys take that name.")
