"""The closing table of a run."""

import io
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from mart.report.checks import false_rows
from mart.report.headline import corruption_sentences
from mart.report.results import Results, read_results, rows_of, shown, tested_images
from mart.report.text import printable
from mart.report.verdict import FALSE_MARK, verdict, why_no_intervals

_HEADINGS = ("attack", "map", "95% interval", "map_50", "95% interval", "largest change")
_PLAIN_WIDTH = 120


def print_summary(run_folder: Path) -> None:
    results = read_results(run_folder)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PLAIN_WIDTH
    if rows_of(results):
        console.print()
        _print_table(console, results)
    seconds = results["time_budget_seconds"]
    spent = ", ".join(f"{name} {value:.0f} s" for name, value in seconds.items() if value >= 0.5)
    console.print(f"\nTime: {spent or 'under a second'}", soft_wrap=True)
    console.print(printable(f"Run folder, with report.html: {run_folder}"), soft_wrap=True)


def closing_table(results: Results) -> str:
    if not rows_of(results):
        return "This run made no test."
    text = io.StringIO()
    plain = Console(
        file=text, width=_PLAIN_WIDTH, markup=False, emoji=False, force_jupyter=False, no_color=True
    )
    _print_table(plain, results)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _print_table(console: Console, results: Results) -> None:
    console.print(f"mAP on {tested_images(results)}", highlight=False, soft_wrap=True)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in _HEADINGS:
        table.add_column(heading, overflow="fold")
    false = false_rows(results)
    for row in rows_of(results):
        change = ""
        if checks := row.attack.get("checks"):
            levels, share = checks["max_linf_levels"], checks["max_changed_share"]
            change = f"{levels:g} levels, {share:.0%} of pixels"
        cells = [(shown(row.figure(key)), row.interval(key)) for key in ("map", "map_50")]
        name = f"{row.name} ({FALSE_MARK})" if row.name in false else row.name
        table.add_row(printable(name), *cells[0], *cells[1], change)
    console.print(table)
    for sentence in (*why_no_intervals(results), *corruption_sentences(results), *verdict(results)):
        console.print(printable(sentence), highlight=False, soft_wrap=True)
