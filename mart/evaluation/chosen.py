"""An attack as a test knows it: under a name, with what is recorded and saved of it."""

import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from mart.attacks import Attack
from mart.attacks.builders import with_budget
from mart.attacks.fitting import FitData, FittedAttack
from mart.attacks.methods.controls import budgets_to_match, name_endings
from mart.errors import UserError
from mart.evaluation.splits import Split
from mart.metrics.figures import is_figure_name
from mart.types import CLEAN

SAVED_IMAGES = 16
ALL_IMAGES = sys.maxsize
_ATTACK_NAME = re.compile(r"\w[\w-]*(\.\d+(_\w+)?)?")  # a word, which may hold a budget of 1.5


@dataclass(frozen=True)
class Part:
    """Where a part such as `corruptions/fog/3` belongs.

    Attributes:
        row: The name of the whole attack, `corruptions`.
        group: The parts that have a mean of their own, `corruptions/fog`.
        is_view: Whether it is one view of a patch, which means nothing without the others.
    """

    row: str
    group: str | None
    whole: Attack
    is_view: bool = False


@dataclass(kw_only=True)
class ChosenAttack:
    """One attack of a test, at one budget.

    Attributes:
        family: The name that all its budgets share.
        settings: As the user gave them, for `results.json`.
        save_images: How many of its attacked images are saved.
        control_of: For a control that comes with an attack, the name of that attack.
    """

    attack: Attack
    family: str
    settings: dict[str, Any]
    save_images: int
    part: Part | None = None
    control_of: str | None = None

    @property
    def fits_on(self) -> FitData | None:
        """The data that the engine must fit it on, or None if it is ready as it is."""
        return data_to_fit_on(self.attack)


def data_to_fit_on(attack: Attack) -> FitData | None:
    if isinstance(attack, FittedAttack) and not attack.is_fitted:
        return attack.fits_on
    return None


def with_own_controls(chosen: Mapping[str, ChosenAttack]) -> dict[str, ChosenAttack]:
    """Put the controls that come with an attack after it, as rows such as `sticker/grey`."""
    rows = {}
    for name, each in chosen.items():
        rows[name] = each
        for key, control in each.attack.controls().items():
            family = f"{each.family}/{key}"
            rows[f"{name}/{key}"] = replace(each, attack=control, family=family, control_of=name)
    return rows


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
            row = name + kind + amount
            if row != name and row in chosen:
                continue  # the user's own attack keeps that name
            matched[row] = replace(
                each,
                attack=with_budget(each.attack, budget),
                family=each.family + kind,
                settings=each.settings | budget,
            )
    return matched


def require_objects(attacks: Collection[Attack], split: Split, where: str) -> None:
    """Let each attack refuse a split. The objects of an unlabelled one are not known yet."""
    if not attacks or split.unlabelled:
        return
    objects = split.objects()
    for attack in attacks:
        attack.require_objects(objects.boxes, objects.labels, where)


def require_threshold(threshold: object) -> float:
    if isinstance(threshold, Real) and not isinstance(threshold, bool):
        score = float(threshold)
        if 0 <= score <= 1:
            return score
        if 1 < score <= 100:
            raise UserError(
                f"threshold={threshold} must be a score from 0 to 1. For {score:g}%, give "
                f"threshold={score / 100:g}."
            )
    raise UserError(f"threshold={threshold!r} must be one score from 0 to 1, such as 0.35.")


def require_attack_name(key: str, name: object) -> None:
    is_word = isinstance(name, str) and _ATTACK_NAME.fullmatch(name)
    if not is_word or name == CLEAN or is_figure_name(str(name)):
        raise UserError(f"{key} can't name an attack: its folder and keys take that name.")
