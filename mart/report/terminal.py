"""The closing table of a run."""

import io
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from mart.report.checks import FALSE_MARK, false_rows
from mart.report.results import read_results
from mart.report.rows import AttackRow, Row, keys_with_intervals, rows_of, shown, summary_keys
from mart.report.sentences import corruption_sentences, tested_images, verdict, why_no_intervals
from mart.report.text import printable
from mart.storage.results import RunResults


def print_summary(run_folder: Path) -> None:
    """Print the table, where the time went, and where the run's folder is."""
    results = read_results(run_folder)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _plain_width(results)
    if results.has_test:
        console.print()
        _print_table(console, results)
    seconds = results.time_budget_seconds
    spent = ", ".join(f"{name} {value:.0f} s" for name, value in seconds.items() if value >= 0.5)
    console.print(f"\nTime: {spent or 'under a second'}", soft_wrap=True)
    console.print(printable(f"Run folder, with report.html: {run_folder}"), soft_wrap=True)


def closing_table(results: RunResults) -> str:
    """Give the table and its verdict as plain text."""
    if not results.has_test:
        return "This run made no test."
    text, width = io.StringIO(), _plain_width(results)
    plain = Console(
        file=text, width=width, markup=False, emoji=False, force_jupyter=False, no_color=True
    )
    _print_table(plain, results)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _plain_width(results: RunResults) -> int:
    """Where no terminal sets the width, leave room for each figure and its interval."""
    return 70 + 25 * len(summary_keys(results))


def _print_table(console: Console, results: RunResults) -> None:
    keys, false = summary_keys(results), false_rows(results)
    with_intervals = keys_with_intervals(results)
    headings = ["attack"]
    for key in keys:
        headings.append(printable(key))
        if key in with_intervals:
            headings.append("95% interval")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in (*headings, "largest change"):
        table.add_column(heading, overflow="fold")
    for row in rows_of(results):
        name = f"{row.name} ({FALSE_MARK})" if row.name in false else row.name
        cells = [printable(name)]
        for key in keys:
            cells.append(shown(row.figure(key)))
            if key in with_intervals:
                cells.append(row.interval(key))
        table.add_row(*cells, _largest_change(row))

    console.print(f"mAP on {tested_images(results)}", highlight=False, soft_wrap=True)
    console.print(table)
    for sentence in (*why_no_intervals(results), *corruption_sentences(results), *verdict(results)):
        console.print(printable(sentence), highlight=False, soft_wrap=True)


def _largest_change(row: Row) -> str:
    if not isinstance(row, AttackRow):
        return ""
    return f"{row.checks.max_linf_levels:g} levels, {row.checks.max_changed_share:.0%} of pixels"
