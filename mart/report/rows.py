"""A run's test figures as rows: one for the clean images, and one for each attack."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from mart.report.results import prefix_of
from mart.storage.results import AttackChecks, AttackDescription, AttackResults, Figure, Scores
from mart.types import CLEAN

MAIN_FIGURE = "map"  # by which attacks are ranked and checked
LOST_RATE = "lost_rate"
PER_CLASS = "_per_class"  # ends the key of a figure by class, before the class's name
# The threat model of `patch`, `random_patch` and `universal_patch` holds their size.
_PATCH_KIND = re.compile(r"(patch \w+) ([0-9]+(?:\.[0-9]+)?)(,.*|)")


def _defined(figure: Figure) -> Figure:
    """A run checks its results before it stores them, while an undefined figure is still NaN."""
    return None if figure is None or math.isnan(figure) else figure


@dataclass
class Row:
    """The test figures of the clean images. A `key` is what follows the name, such as `map`."""

    results: Scores
    name: str

    @property
    def prefix(self) -> str:
        return prefix_of(self.name)

    def has(self, key: str) -> bool:
        """Whether the run stored this figure, even if as undefined."""
        return self.prefix + key in self.results.metrics

    def figure(self, key: str = MAIN_FIGURE) -> Figure:
        return _defined(self.results.metrics.get(self.prefix + key))

    def bounds(self, key: str) -> tuple[Figure, Figure]:
        low, high = self.results.intervals.get(self.prefix + key, (None, None))
        return _defined(low), _defined(high)

    def interval(self, key: str) -> str:
        low, high = self.bounds(key)
        return "" if low is None else f"{low:.3f} to {high:.3f}"

    @property
    def parts(self) -> int:
        """How often each image was scored: once, or under each view or corruption."""
        key = "false_per_image"  # which is counted over the images
        _, images = self.results.counts.get(prefix_of(CLEAN) + key, (0, 0))
        _, scored = self.results.counts.get(self.prefix + key, (0, 0))
        return round(scored / images) if scored > images >= 1 else 1

    def counts(self, key: str) -> tuple[float, float] | None:
        """The two counts of which a figure is the ratio. Of several parts, their means."""
        stored = self.results.counts.get(self.prefix + key)
        if stored is None or not self.shows(key):
            return None
        return stored[0] / self.parts, stored[1] / self.parts

    def counted(self, key: str) -> str:
        """Such as `7/110`. Empty for a figure that is undefined, or has no counts."""
        counts = self.counts(key)
        if counts is None or self.figure(key) is None:
            return ""
        return "/".join(map(count_shown, counts))

    def shows(self, key: str) -> bool:
        """Whether tables give this figure. Only an attack can lose an object."""
        return self.has(key) and not (self.name == CLEAN and key.startswith(LOST_RATE))

    def drop(self, key: str) -> Figure:
        """The clean figure less this row's."""
        clean, own = Row(self.results, CLEAN).figure(key), self.figure(key)
        if self.name == CLEAN or clean is None or own is None:
            return None
        return clean - own

    @property
    def recalled(self) -> int:
        """The images whose outcome came from the journal. Of an attack in parts, the most."""
        names, recalled = self.results.attacks, self.results.recalled
        return max((recalled[of] for of in recalled if row_of(of, names) == self.name), default=0)

    @property
    def budget(self) -> str:
        """Such as `L-inf eps 2`. Attacked figures compare only within one budget."""
        return ""

    @property
    def version(self) -> str:
        """That of `standard` or `standard_patch`, such as `4` or `3.1`. Empty for other rows."""
        return ""

    @property
    def revision(self) -> str:
        """Such as `revision 1`, for an attack without a version whose pixels have changed."""
        return ""

    @property
    def aim(self) -> str:
        """Such as `hiding bus, car`. Empty for an attack on `map`, and a patch on all classes."""
        return ""

    @property
    def hides(self) -> bool:
        """Whether its aim is to lose objects at the threshold, which may leave `map` high."""
        return False

    @property
    def is_control(self) -> bool:
        return False

    @property
    def is_patch_control(self) -> bool:
        """Whether it is the grey or the random square that runs beside a `standard_patch`."""
        return False


class AttackRow(Row):
    """The test figures under one attack, with what the run stored about that attack."""

    @property
    def attack(self) -> AttackResults:
        return self.results.attacks[self.name]

    @property
    def threat(self) -> AttackDescription:
        return self.attack.threat

    @property
    def checks(self) -> AttackChecks:
        return self.attack.checks

    @property
    def budget(self) -> str:
        if self.threat.patch is not None:
            return f"patch of size {self.threat.patch.size:g}"
        if self.threat.eps is None:
            return self.threat.kind
        return f"{self.threat.kind} eps {self.threat.eps:g}"

    @property
    def scale(self) -> tuple[str, str, float] | None:
        """The budget as a threat model, a setting and its amount, such as `L-inf`, `eps` and 2."""
        if self.threat.patch is not None:
            return "standard_patch", "size", self.threat.patch.size
        if self.threat.eps is not None:
            return self.threat.kind, "eps", self.threat.eps
        found = _PATCH_KIND.fullmatch(self.threat.kind)
        if found is None:
            return None
        return found[1] + found[3], "size", float(found[2])

    @property
    def aim(self) -> str:
        classes = ", ".join(sorted(self.threat.classes))
        if self.hides and self.threat.patch is None:
            return f"hiding {classes or 'all classes'}"
        return f"aimed at {classes}" if classes else ""

    @property
    def hides(self) -> bool:
        return not self.is_control and (self.threat.hides or self.threat.patch is not None)

    @property
    def controls(self) -> list["AttackRow"]:
        """A `standard_patch`'s own squares, or else the run's controls of the same budget."""
        controls = [row for row in attack_rows(self.results) if row.is_control]
        if self.threat.patch is not None:
            return [row for row in controls if row.name.rpartition("/")[0] == self.name]
        return [row for row in controls if self.budget and row.budget == self.budget]

    @property
    def version(self) -> str:
        if not self.threat.version:
            return ""
        if self.threat.revision:
            return f"{self.threat.version}.{self.threat.revision}"
        return str(self.threat.version)

    @property
    def revision(self) -> str:
        if self.threat.version or not self.threat.revision:
            return ""
        return f"revision {self.threat.revision}"

    @property
    def is_control(self) -> bool:
        return self.threat.control

    @property
    def is_patch_control(self) -> bool:
        return self.is_control and self.threat.patch is not None

    @property
    def is_corruptions(self) -> bool:
        return bool(self.threat.kinds)


def rows_of(results: Scores) -> list[Row]:
    """The clean row, and then the attacks'. A run without a test has none."""
    if not results.has_test:
        return []
    return [Row(results, CLEAN), *attack_rows(results)]


def attack_rows(results: Scores) -> list[AttackRow]:
    """In the run's order, but with a patch's controls right after their patch."""
    if not results.has_test:
        return []
    places = {name: place for place, name in enumerate(results.attacks) if name != CLEAN}

    def order(name: str) -> tuple[int, bool]:
        patch = name.partition("/")[0]
        return places.get(patch, places[name]), name != patch

    return [AttackRow(results, name) for name in sorted(places, key=order)]


def patch_rows(results: Scores) -> list[AttackRow]:
    """The rows of `standard_patch`, without their controls."""
    return [row for row in attack_rows(results) if row.threat.patch and not row.is_control]


def row_of(path: str, attacks: Iterable[str]) -> str:
    """Give the row to which a part or a figure belongs: `a/grey` for `a/grey/view1`."""
    owners = [name for name in attacks if f"{path}/".startswith(f"{name}/")]
    return max(owners, key=len, default=CLEAN)


def summary_keys(results: Scores) -> list[str]:
    """The figures that every table of scores has a column for."""
    return [figure.key for figure in results.figures_in("summary")]


def threshold_keys(results: Scores) -> list[str]:
    """The figures that count detections from the threshold on. An earlier release has only one."""
    keys = [figure.key for figure in results.figures_in("threshold")]
    if any(row.has(LOST_RATE) for row in attack_rows(results)):
        keys.append(LOST_RATE)
    return keys


def is_at_threshold(results: Scores, key: str) -> bool:
    """Whether the figure of this key, which may be one class's, depends on the threshold."""
    name = key.partition("/")[0].removesuffix(PER_CLASS)
    return name == LOST_RATE or name in threshold_keys(results)


def keys_with_intervals(results: Scores) -> list[str]:
    """The summary's figures that get a column for their intervals.

    In a run that has no intervals at all, the empty columns stay and show that.
    """
    keys = summary_keys(results)
    rows = rows_of(results)
    return [key for key in keys if any(row.interval(key) for row in rows)] or keys


def shown(figure: Figure) -> str:
    return "-" if figure is None else f"{figure:.3f}"


def count_shown(count: float | None) -> str:
    """A mean over the parts of an attack need not be whole."""
    return "-" if count is None else f"{count:,.1f}".removesuffix(".0")


def percent(share: float) -> str:
    """Rounding never gives 0% or 100%, which would claim none or all."""
    if 0 < share < 0.01:
        return "under 1%"
    if 0.99 < share < 1:
        return "over 99%"
    return f"{share:.0%}"
