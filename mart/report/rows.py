"""A run's test figures as rows: one for the clean images, and one for each attack."""

from dataclasses import dataclass

from mart.report.results import prefix_of
from mart.storage.results import AttackChecks, AttackDescription, AttackResults, Figure, Scores
from mart.types import CLEAN

MAIN_FIGURE = "map"  # by which attacks are ranked and checked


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
        return self.results.metrics.get(self.prefix + key)

    def bounds(self, key: str) -> tuple[Figure, Figure]:
        return self.results.intervals.get(self.prefix + key, (None, None))

    def interval(self, key: str) -> str:
        low, high = self.bounds(key)
        return "" if low is None else f"{low:.3f} to {high:.3f}"

    def drop(self, key: str) -> Figure:
        """The clean figure less this row's."""
        clean, own = Row(self.results, CLEAN).figure(key), self.figure(key)
        if self.name == CLEAN or clean is None or own is None:
            return None
        return clean - own

    @property
    def recalled(self) -> int:
        """The images whose outcome came from the journal. Of an attack in parts, the most."""
        counts = self.results.recalled
        return max((n for name, n in counts.items() if name.split("/")[0] == self.name), default=0)

    @property
    def budget(self) -> str:
        """Such as `L-inf eps 2`. Attacked figures compare only within one budget."""
        return ""

    @property
    def version(self) -> str:
        """That of `standard`, such as `3`, or `3.1` for a revision. Empty for any other row."""
        return ""

    @property
    def is_control(self) -> bool:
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
        if self.threat.eps is None:
            return self.threat.kind
        return f"{self.threat.kind} eps {self.threat.eps:g}"

    @property
    def version(self) -> str:
        if not self.threat.version:
            return ""
        if self.threat.revision:
            return f"{self.threat.version}.{self.threat.revision}"
        return str(self.threat.version)

    @property
    def is_control(self) -> bool:
        return self.threat.control

    @property
    def is_corruptions(self) -> bool:
        return bool(self.threat.kinds)


def rows_of(results: Scores) -> list[Row]:
    """The clean row, and then the attacks'. A run without a test has none."""
    if not results.has_test:
        return []
    return [Row(results, CLEAN), *attack_rows(results)]


def attack_rows(results: Scores) -> list[AttackRow]:
    if not results.has_test:
        return []
    return [AttackRow(results, name) for name in results.attacks if name != CLEAN]


def summary_keys(results: Scores) -> list[str]:
    """The figures that every table of scores has a column for."""
    return [figure.key for figure in results.figures_in("summary")]


def keys_with_intervals(results: Scores) -> list[str]:
    """The summary's figures that get a column for their intervals.

    In a run that has no intervals at all, the empty columns stay and show that.
    """
    keys = summary_keys(results)
    rows = rows_of(results)
    return [key for key in keys if any(row.interval(key) for row in rows)] or keys


def shown(figure: Figure) -> str:
    return "-" if figure is None else f"{figure:.3f}"
