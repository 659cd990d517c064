"""Which attacks of different runs are alike, and so share a column or a line's name."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mart.report.effort import WORK_KEYS, efforts
from mart.report.rows import (
    LOST_RATE,
    MAIN_FIGURE,
    AttackRow,
    Row,
    attack_rows,
    is_at_threshold,
    rows_of,
    threshold_keys,
)
from mart.storage.results import Scores
from mart.types import CLEAN


@dataclass(frozen=True)
class Heading:
    """What a column of estimates holds: one figure under one attack."""

    attack: str
    detail: str  # the budget, the aim, the version, the effort, and a threshold that differs
    key: str
    row: str = field(default="", compare=False)  # the attack's name in a run that has it


def rows_by_heading(runs: Sequence[Scores], keys: Sequence[str]) -> list[dict[Heading, Row]]:
    """An attack shares its column with those of its family, budget, aim, version and effort."""
    found: list[dict[Heading, Row]] = [{} for _ in runs]
    name_thresholds = thresholds_differ(runs)
    for results, own_efforts, own in zip(runs, efforts_in(runs), found, strict=True):
        for row in rows_of(results):
            name, budget = column_of(row)
            version = f"version {row.version}" if row.version else row.revision
            detail = ", ".join(filter(None, [budget, version, own_efforts.get(row.name)]))
            at_threshold = ", ".join(filter(None, [detail, f"threshold {results.threshold:g}"]))
            for key in _keys_of(row, keys):
                is_apart = name_thresholds and depends_on_threshold(row, key)
                own[Heading(name, at_threshold if is_apart else detail, key, row.name)] = row
    return found


def _keys_of(row: Row, chosen: Sequence[str]) -> list[str]:
    if row.name == CLEAN:
        default = [MAIN_FIGURE, *filter(row.shows, threshold_keys(row.results))]
        return [key for key in chosen or default if row.has(key)]
    return [key for key in chosen or [MAIN_FIGURE, LOST_RATE] if row.has(key) or key in WORK_KEYS]


def headings_in_order(headings: Sequence[Heading], keys: Sequence[str]) -> list[Heading]:
    """Give each heading once: the attacks as they first appear, and for each the `keys`."""
    attacks = dict.fromkeys((heading.attack, heading.detail) for heading in headings)
    keys = keys or list(dict.fromkeys(heading.key for heading in headings))
    possible = [Heading(attack, detail, key) for attack, detail in attacks for key in keys]
    ordered = [headings[headings.index(each)] for each in possible if each in headings]
    return sorted(ordered, key=lambda heading: heading.attack != CLEAN)


def column_of(row: Row) -> tuple[str, str]:
    """Give the name, and the budget and aim, under which a row meets its like in other runs.

    The name is the attack's family, so that `pgd_eps8` meets a `pgd` with that budget. Two attacks
    of one run that would then share a column keep their own names.
    """
    if not isinstance(row, AttackRow):
        return row.name, row.budget
    column = row.attack.family, _threat_of(row)
    for other in attack_rows(row.results):
        if other.name != row.name and (other.attack.family, _threat_of(other)) == column:
            return row.name, _threat_of(row)
    return column


def _threat_of(row: AttackRow) -> str:
    return ", ".join(filter(None, [row.budget, row.aim]))


def depends_on_threshold(row: Row, key: str) -> bool:
    """An attack that hides objects is made for the threshold, so all its figures depend on it."""
    return row.hides or is_at_threshold(row.results, key)


def thresholds_differ(runs: Sequence[Scores]) -> bool:
    return len({results.threshold for results in runs}) > 1


def efforts_in(runs: Sequence[Scores]) -> list[dict[str, str]]:
    """Give each run the `efforts` of its attacks, by their names, within their columns."""
    columns: dict[tuple[str, str], list[tuple[int, AttackRow]]] = {}
    for place, results in enumerate(runs):
        for row in attack_rows(results):
            columns.setdefault(column_of(row), []).append((place, row))
    found: list[dict[str, str]] = [{} for _ in runs]
    for members in columns.values():
        rows = [row for _, row in members]
        for (place, row), effort in zip(members, efforts(rows), strict=True):
            found[place][row.name] = effort
    return found
