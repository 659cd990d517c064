"""An attack that is scored in parts, such as `corruptions/fog/3`, and reported as their mean.

The engine runs, journals and saves each part as an attack of its own.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from mart.evaluation.chosen import ChosenAttack
from mart.metrics.bootstrap import RESAMPLED
from mart.metrics.records import Array
from mart.types import CLEAN, Figures

Value = TypeVar("Value")


def in_parts(attacks: Mapping[str, ChosenAttack]) -> dict[str, ChosenAttack]:
    split: dict[str, ChosenAttack] = {}
    for name, chosen in attacks.items():
        split |= {
            f"{name}/{part}": replace(chosen, attack=attack, whole=chosen.attack)
            for part, attack in chosen.attack.parts().items()
        } or {name: chosen}
    return split


def is_part(name: str) -> bool:
    return "/" in name


def by_whole(names: Iterable[str]) -> dict[str, list[str]]:
    """Give the names under each row's name. An attack without parts is its own only one."""
    wholes: dict[str, list[str]] = {}
    for name in names:
        wholes.setdefault(name.partition("/")[0], []).append(name)
    return wholes


def pooled(values: Mapping[str, Value], join: Callable[[list[Value]], Value]) -> dict[str, Value]:
    """Replace each attack's parts with their `join`."""
    return {
        whole: join([values[name] for name in names]) if is_part(names[0]) else values[whole]
        for whole, names in by_whole(values).items()
    }


def mean_array(arrays: Sequence[Any]) -> Array:
    return np.asarray(np.mean(arrays, axis=0))


def pooled_figures(figures: Mapping[str, Figures]) -> dict[str, Figures]:
    """Give a whole every figure as a mean, and `map` and `map_50` for each part and each kind."""
    wholes = pooled(figures, _mean_figures)
    members: dict[str, list[Figures]] = {}
    for name in filter(is_part, figures):
        for group in (name.rpartition("/")[0], name):
            members.setdefault(group, []).append({key: figures[name][key] for key in RESAMPLED})
    for whole in wholes.keys() - figures.keys():
        clean = figures[CLEAN]["map"]
        wholes[whole]["relative_map"] = wholes[whole]["map"] / clean if clean else math.nan
    return wholes | {group: _mean_figures(own) for group, own in members.items() if is_part(group)}


def _mean_figures(parts: list[Figures]) -> Figures:
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: sum(part.get(key, math.nan) for part in parts) / len(parts) for key in keys}
