"""The closing table of a run."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from mart.report.results import is_synthetic, read_results, rows_of, shown


def print_summary(run_folder: Path) -> None:
    results = read_results(run_folder)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    if rows := rows_of(results):
        kind = "synthetic test images" if is_synthetic(results) else "test images"
        console.print(f"\nmAP on {results['data']['test']['scored_images']} {kind}")
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in (
            "attack",
            "map",
            "95% interval",
            "map_50",
            "95% interval",
            "largest change",
        ):
            table.add_column(heading, overflow="fold")
        for row in rows:
            change = ""
            if checks := row.attack.get("checks"):
                levels, share = checks["max_linf_levels"], checks["max_changed_share"]
                change = f"{levels:g} levels, {share:.0%} of pixels"
            cells = [(shown(row.figure(key)), row.interval(key)) for key in ("map", "map_50")]
            table.add_row(row.name, *cells[0], *cells[1], change)
        console.print(table)
    seconds = results["time_budget_seconds"]
    spent = ", ".join(f"{name} {value:.0f} s" for name, value in seconds.items() if value >= 0.5)
    console.print(f"\nTime: {spent or 'under a second'}", soft_wrap=True)
    console.print(f"Run folder, with report.html: {run_folder}", soft_wrap=True)
