"""An attack that is scored in parts, such as `corruptions/fog/3`, and reported as their mean.

The engine runs, journals and saves each part as an attack of its own. In the results, the parts of
one attack share a row. The views of a patch, such as `sticker/view1`, are parts too.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from mart.attacks.base import Attack
from mart.attacks.fitting import FittedAttack
from mart.evaluation.chosen import ALL_IMAGES, ChosenAttack, Part
from mart.metrics.figures import summary_keys
from mart.metrics.records import Array
from mart.types import CLEAN, Figures

Value = TypeVar("Value")


def in_parts(attacks: Mapping[str, ChosenAttack]) -> dict[str, ChosenAttack]:
    """Replace each attack that has parts with those parts."""
    split = {}
    for name, chosen in attacks.items():
        parts = chosen.attack.parts()
        if not parts:
            split[name] = chosen
        is_view = has_views(chosen.attack)
        save_images = chosen.save_images
        for path, attack in parts.items():
            kind = path.rpartition("/")[0]
            group = f"{name}/{kind}" if kind else None
            part = Part(row=name, group=group, whole=chosen.attack, is_view=is_view)
            own = replace(chosen, attack=attack, part=part, save_images=save_images)
            split[f"{name}/{path}"] = own
            if is_view and save_images != ALL_IMAGES:
                save_images = 0  # the first view shows what all look like
    return split


def with_fitted_wholes(attacks: Mapping[str, ChosenAttack]) -> dict[str, Attack]:
    """Give all that a test runs: its attacks and parts, and what is fitted for those parts."""
    return {**Parts(attacks).fitted_wholes, **{name: each.attack for name, each in attacks.items()}}


def has_views(attack: Attack) -> bool:
    """Whether its parts are views of one patch."""
    return bool(attack.parts()) and attack.describe().patch is not None


class Parts:
    """Knows which of a test's attacks are parts, and joins their values into one row."""

    def __init__(self, attacks: Mapping[str, ChosenAttack] | None = None) -> None:
        self._parts = {name: each.part for name, each in (attacks or {}).items() if each.part}

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def is_view(self, name: str) -> bool:
        return name in self and self._parts[name].is_view

    def whole_of(self, name: str) -> Attack:
        return self._parts[name].whole

    @property
    def wholes(self) -> dict[str, Attack]:
        """By row, the attacks that have parts, as they were given."""
        return {part.row: part.whole for part in self._parts.values()}

    @property
    def fitted_wholes(self) -> dict[str, FittedAttack]:
        """By row, the attacks that are fitted once for all their parts."""
        return {row: each for row, each in self.wholes.items() if isinstance(each, FittedAttack)}

    def by_row(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Sort the names under their rows. One that is no part has a row to itself."""
        rows: dict[str, list[str]] = {}
        for name in names:
            row = self._parts[name].row if name in self else name
            rows.setdefault(row, []).append(name)
        return rows

    def pooled(
        self, values: Mapping[str, Value], join: Callable[[list[Value]], Value]
    ) -> dict[str, Value]:
        """Give one value for each row: an attack's own, or the `join` of its parts' values."""
        rows = {}
        for row, names in self.by_row(values).items():
            if names[0] in self:
                rows[row] = join([values[name] for name in names])
            else:
                rows[row] = values[row]
        return rows

    def pooled_figures(self, figures: Mapping[str, Figures]) -> dict[str, Figures]:
        """Give each row all figures, and each part and each group of parts the summary ones.

        A view of a patch gets none of its own.
        """
        parts = {name: part for name, part in self._parts.items() if not part.is_view}
        rows = self.pooled(figures, _mean_figures)
        clean_map = figures[CLEAN].get("map")
        for row in {part.row for part in parts.values()}:
            rows[row]["relative_map"] = rows[row]["map"] / clean_map if clean_map else math.nan

        members: dict[str, list[Figures]] = {}
        for name, part in parts.items():
            summary = {key: figures[name][key] for key in summary_keys() if key in figures[name]}
            if part.group is not None:
                members.setdefault(part.group, []).append(summary)
            members[name] = [summary]
        return rows | {name: _mean_figures(own) for name, own in members.items()}


def mean_array(arrays: Sequence[ArrayLike]) -> Array:
    return np.asarray(np.mean(np.asarray(arrays), axis=0))


def _mean_figures(parts: list[Figures]) -> Figures:
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: sum(part.get(key, math.nan) for part in parts) / len(parts) for key in keys}
