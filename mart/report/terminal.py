"""The closing table of a run."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console

from mart.errors import first_few
from mart.report.checks import FALSE_MARK, false_rows
from mart.report.failures import leading_classes
from mart.report.hardening import change_lines, verdict_of
from mart.report.headline import headline
from mart.report.results import read_results
from mart.report.rows import (
    LOST_RATE,
    PER_CLASS,
    AttackRow,
    Row,
    count_shown,
    keys_with_intervals,
    percent,
    rows_of,
    shown,
    summary_keys,
    threshold_keys,
)
from mart.report.sentences import table_notes, tested_images, verdict, why_no_intervals
from mart.report.text import one_line, printable
from mart.storage.results import Hardening, RunResults

_WIDTH, _GAP = 80, 2  # columns of a terminal
_NARROWEST_NAMES = 10
_CLASSES_SHOWN = 3


def print_summary(run_folder: Path) -> None:
    """Print the table, where the time went, and where the run's folder is."""
    results = read_results(run_folder)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if results.has_test:
        console.print(f"\n{closing_table(results)}")
    seconds = results.time_budget_seconds
    spent = ", ".join(f"{name} {value:.0f} s" for name, value in seconds.items() if value >= 0.5)
    title = "Time of the last test" if results.hardening else "Time"
    console.print(f"\n{title}: {spent or 'under a second'}")
    console.print(printable(f"Run folder, with report.html: {run_folder}"))
    if results.hardening:
        console.print(printable(f"Hardened detector: {run_folder / results.hardening.exported}"))


def closing_table(results: RunResults) -> str:
    """Give the tables, the headline and the verdict as plain text."""
    if not results.has_test:
        return "This run made no test."
    blocks = [_map_table(results), _threshold_table(results), headline(results), verdict(results)]
    if results.hardening:
        blocks.append(_hardening_table(results.hardening, results.threshold))
        blocks.append(verdict_of(results.hardening))
    return printable("\n\n".join("\n".join(lines) for lines in map(list, blocks) if lines))


def _map_table(results: RunResults) -> Iterator[str]:
    keys, with_intervals = summary_keys(results), keys_with_intervals(results)
    headings = ["attack"]
    for key in keys:
        headings += [key, "95% interval"] if key in with_intervals else [key]
    lines = [[*headings, "levels", "pixels"] if results.attacks else headings]
    for row, name in _named_rows(results):
        cells = [name]
        for key in keys:
            cells.append(shown(row.figure(key)))
            if key in with_intervals:
                cells.append(row.interval(key))
        if isinstance(row, AttackRow):
            share = percent(row.checks.max_changed_share).replace("under ", "<")
            cells += [f"{row.checks.max_linf_levels:g}", share.replace("over ", ">")]
        lines.append(cells)

    yield f"mAP on {tested_images(results)}"
    yield from _laid_out(lines)
    if results.attacks:
        yield "The last two columns give the largest change that the attack made to an image."
    hiding = [row.name for row in rows_of(results) if row.hides]
    if hiding:
        yield f"The aim of {first_few(hiding, 10)} is to hide objects, and not to lower mAP."
    yield from why_no_intervals(results)


def _threshold_table(results: RunResults) -> Iterator[str]:
    """Each row has a line of figures and counts, one of intervals, and one for each class."""
    keys, classes = threshold_keys(results), leading_classes(results)
    if not keys:
        return
    lines = [["attack", *keys]]
    for row, name in _named_rows(results):
        lines.append([name, *(_figure_and_counts(row, key) for key in keys)])
        intervals = [row.interval(key) if row.shows(key) else "" for key in keys]
        if any(intervals):
            lines.append(["", *intervals])
        for each in () if row.is_control else classes[:_CLASSES_SHOWN]:
            cells = [_figure_and_counts(row, f"{key}{PER_CLASS}/{each}") for key in keys]
            lines.append([f"  {one_line(each)}", *cells])

    yield f"At a threshold of {results.threshold:g}, with counts and 95% intervals"
    yield from _laid_out(lines)
    yield from table_notes(results)
    if len(classes) > _CLASSES_SHOWN:
        yield f"These are {_CLASSES_SHOWN} of {len(classes)} classes. The report has them all."


def _hardening_table(hardening: Hardening, threshold: float) -> Iterator[str]:
    yield f"Before and after the hardening, on the same images, at a threshold of {threshold:g}"
    yield from _laid_out([list(map(one_line, line)) for line in change_lines(hardening)])
    yield f"Higher is better, except for {LOST_RATE}: the share of found objects lost."
    yield from hardening.notes


def _named_rows(results: RunResults) -> Iterator[tuple[Row, str]]:
    false = false_rows(results)
    for row in rows_of(results):
        yield row, one_line(f"{row.name} ({FALSE_MARK})" if row.name in false else row.name)


def _figure_and_counts(row: Row, key: str) -> str:
    if not row.shows(key):
        return ""
    counts = row.counts(key)
    if counts is None or row.figure(key) is None:
        return shown(row.figure(key))
    # To save room, a mean over views keeps its decimal only where that matters.
    count = round(counts[0], 1 if counts[0] < 100 else 0)
    total = round(counts[1], 1 if counts[1] < 10 else 0)
    return f"{shown(row.figure(key))} {count_shown(count)}/{count_shown(total)}".replace(",", "")


def _laid_out(lines: Sequence[Sequence[str]]) -> Iterator[str]:
    """Align the columns. A name for which the terminal has no room gets a line of its own."""
    columns = range(len(lines[0]))
    widths = [max(cell_len(line[at]) for line in lines if at < len(line)) for at in columns]
    room = max(_WIDTH - sum(width + _GAP for width in widths[1:]), _NARROWEST_NAMES)
    widths[0] = max(cell_len(line[0]) for line in lines if cell_len(line[0]) <= room)
    for number, (name, *cells) in enumerate(lines):
        if cell_len(name) > widths[0]:
            yield name
            name = ""
        pairs = zip((name, *cells), widths, strict=False)
        yield "".join(
            cell + " " * (width + _GAP - cell_len(cell)) for cell, width in pairs
        ).rstrip()
        if number == 0:
            yield "-" * (sum(widths) + _GAP * (len(widths) - 1))
