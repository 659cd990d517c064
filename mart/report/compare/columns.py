"""Which attacks of different runs are alike, and so share a column or a line's name."""

from collections.abc import Sequence

from mart.report.effort import efforts
from mart.report.rows import AttackRow, Row, attack_rows, is_at_threshold
from mart.storage.results import Scores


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
