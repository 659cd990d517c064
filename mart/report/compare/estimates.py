"""The figures of a comparison's cells: of one run, the mean of a group, or a difference."""

from dataclasses import dataclass
from statistics import fmean, stdev
from typing import TYPE_CHECKING, NamedTuple

from mart.report.compare.groups import Group
from mart.report.compare.seeds import interval_of_the_mean, seed_margin, widened
from mart.report.effort import WORK_KEYS, work_per_image
from mart.report.results import prefix_of
from mart.report.rows import Row, is_at_threshold

if TYPE_CHECKING:
    from mart.metrics.bootstrap import Resampled


@dataclass(frozen=True)
class Estimate:
    """A figure or a difference of two, with its 95% interval."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    is_difference: bool = False
    is_false: bool = False  # by the signs in its own run
    counts: tuple[float, float] | None = None  # of which a figure at the threshold is the ratio
    spread: float | None = None  # the standard deviation between the seeds
    decimals: int = 3


class Side(NamedTuple):
    """A group's figures on the clean images or under one attack, which `row` names."""

    group: Group
    row: str

    @property
    def is_false(self) -> bool:
        return self.row in self.group.false_rows

    @property
    def rows(self) -> list[Row]:
        return [Row(run.results, self.row) for run in self.group.runs]

    def figures(self, key: str) -> list[float]:
        """One for each seed. There are none if any is undefined, since the rest could mislead."""
        if key in WORK_KEYS:
            found = [work_per_image(run.results, self.row, key) for run in self.group.runs]
        else:
            found = [row.figure(key) for row in self.rows]
        defined = [figure for figure in found if figure is not None]
        return defined if len(defined) == len(found) else []

    def resampled(self, key: str) -> "Resampled | None":
        """The mean over the seeds on each resample."""
        found = [run.resampled(prefix_of(self.row) + key) for run in self.group.runs]
        stored = [each for each in found if each is not None]
        return stored[0].mean_with(stored[1:]) if len(stored) == len(found) else None


def estimate(side: Side, key: str) -> Estimate:
    figures, rows = side.figures(key), side.rows
    counts = None
    if len(rows) == 1 and is_at_threshold(side.group.results, key):
        counts = rows[0].counts(key)
    if not figures:
        return Estimate(is_false=side.is_false, counts=counts)

    bounds = [row.bounds(key) for row in rows]
    lows = [low for low, _ in bounds if low is not None]
    highs = [high for _, high in bounds if high is not None]
    low = high = None
    if len(lows) == len(rows):
        low, high = interval_of_the_mean(key, figures, lows, highs)
    return Estimate(
        fmean(figures),
        low,
        high,
        is_false=side.is_false,
        counts=counts,
        spread=stdev(figures) if len(figures) > 1 else None,
        decimals=_decimals(key),
    )


def difference(side: Side, base: Side, key: str) -> Estimate:
    """Its interval starts from a paired bootstrap, so both must have scored the same images."""
    own, other = side.figures(key), base.figures(key)
    if not own or not other:
        return Estimate()
    value = fmean(own) - fmean(other)
    if partners := _partners(side.group, base.group):
        margin = seed_margin([own[place] - other[each] for place, each in enumerate(partners)])
    else:
        margin = seed_margin(own, other)

    mine, theirs = side.resampled(key), base.resampled(key)
    low = high = None
    if mine is not None and theirs is not None and side.group.test_data == base.group.test_data:
        lowest, highest = mine.minus(theirs).interval()
        lowest, highest = widened(value, lowest, highest, margin)
        low, high = max(lowest, -mine.highest), min(highest, mine.highest)
    is_false = side.is_false or base.is_false
    return Estimate(
        value, low, high, is_difference=True, is_false=is_false, decimals=_decimals(key)
    )


def _partners(group: Group, base: Group) -> list[int]:
    """Give each run the place of the base's run with its weights, if all can be paired so.

    They can for two attacks of one group, and for the same trainings behind two defences, say.
    """
    if group is base:
        return list(range(len(group.runs)))
    own, other = ([run.weights_sha256 for run in each.runs] for each in (group, base))
    if len(set(own)) < len(own) or sorted(own) != sorted(other):
        return []
    return [other.index(weights) for weights in own]


def _decimals(key: str) -> int:
    return {"gradients": 1, "queries": 1, "seconds": 2}.get(key, 3)
