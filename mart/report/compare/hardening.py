"""The paired comparison of a detector before and after its hardening."""

from pathlib import Path

from mart.report.compare.columns import Heading
from mart.report.compare.estimates import Estimate
from mart.report.compare.groups import each_alone
from mart.report.compare.notes import unlike_tests
from mart.report.compare.runs import Run
from mart.report.compare.table import Cell, side_by_side
from mart.report.results import read_results
from mart.report.rows import LOST_RATE, MAIN_FIGURE, rows_of
from mart.storage.results import Change
from mart.types import CLEAN

_CLEAN_KEYS = (MAIN_FIGURE, "recall", "precision")
_ATTACKED_KEYS = (MAIN_FIGURE, "recall", LOST_RATE)


def paired_changes(before: Path, after: Path) -> tuple[list[Change], list[str]]:
    """Give each figure of two finished runs with its difference, and why they may not compare."""
    runs = [Run("before", before, read_results(before)), Run("after", after, read_results(after))]
    keys = list(dict.fromkeys([*_CLEAN_KEYS, *_ATTACKED_KEYS]))
    keys = [key for key in keys if any(row.has(key) for row in rows_of(runs[1].results))]
    groups = each_alone(runs)
    table = side_by_side(groups, keys, baseline=groups[0])
    changes = []
    for heading, *cells in zip(*table.lines, strict=True):
        if not isinstance(heading, Heading):
            continue
        if heading.key not in (_CLEAN_KEYS if heading.attack == CLEAN else _ATTACKED_KEYS):
            continue
        first, second, difference = map(_as_estimate, cells)
        changes.append(
            Change(
                attack=heading.row,
                key=heading.key,
                before=first.value,
                after=second.value,
                difference=difference.value,
                interval=(difference.low, difference.high),
                is_false=first.is_false or second.is_false,
            )
        )
    return changes, list(unlike_tests(groups))


def _as_estimate(cell: Cell) -> Estimate:
    assert isinstance(cell, Estimate)
    return cell
