"""`python -m mart.report`: rebuild one run's report, compare runs, or check their figures."""

import argparse
import csv
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mart.errors import UserError, first_few
from mart.report.charts import Chart
from mart.report.compare.curves import run_plots
from mart.report.compare.formats import FORMATS, SUFFIXES
from mart.report.compare.runs import Run, find_runs, is_finished, load_runs
from mart.report.compare.table import long_table, side_by_side
from mart.report.gate import FAILED, Limit, judge, parse_limit
from mart.report.outputs import write_outputs
from mart.report.page import write_report
from mart.report.plotting import PICTURE_SUFFIXES, picture_file
from mart.report.results import read_scores
from mart.report.rows import MAIN_FIGURE
from mart.report.text import one_line, printable


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_intermixed_args(arguments)
    try:
        limits = [parse_limit("least", text) for text in options.at_least]
        limits += [parse_limit("most", text) for text in options.at_most]
        folders = find_runs(options.runs)
        asks_for_a_table = options.format or options.output or _shapes_the_table(options)
        if not any(map(is_finished, folders)):
            if not limits:
                raise UserError(_unfinished(folders[0]))
        elif asks_for_a_table or (len(folders) > 1 and not limits):
            _compare(folders, options)
        elif not limits:
            print(printable(str(write_report(folders[0]))))
        return _gate(folders, limits) if limits else 0
    except (UserError, OSError) as error:
        _tell(f"mart.report: {error}")
        return 2


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m mart.report",
        description="Given one run alone, rebuild its report.html. Otherwise, make one table.",
    )
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run or sweep folder")
    add("--names", type=_listed, metavar="A,B", help="the rows' names, in the order of the runs")
    add("--metrics", type=_listed, metavar="KEY,KEY", help="the figures to show, such as map_50")
    add("--baseline", type=Path, metavar="RUN", help="add each run's difference from this one")
    add("--format", choices=FORMATS, help="of the table; default: by the suffix, or markdown")
    add(
        "--output",
        "-o",
        type=Path,
        action="append",
        metavar="FILE",
        help="write the table there, or to a .pdf, .png or .svg the curves; may be repeated",
    )
    for option, beyond in ("--at-least", "lower"), ("--at-most", "higher"):
        add(
            option,
            nargs="+",
            action="extend",
            default=[],
            metavar="KEY=VALUE",
            help=f"exit with {FAILED} if a figure is {beyond}, undefined, or called false",
        )
    return parser


def _listed(text: str) -> list[str]:
    """Split at commas. An item that holds one goes in double quotes."""
    return [item.strip() for item in next(csv.reader([one_line(text)], skipinitialspace=True))]


def _tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


def _unfinished(folder: Path) -> str:
    return f"{folder} holds no results.json, since its work is unfinished. Resume it."


def _shapes_the_table(options: argparse.Namespace) -> bool:
    return bool(options.names or options.metrics or options.baseline)


def _compare(found: list[Path], options: argparse.Namespace) -> None:
    """Print the table, or write it and the curves to the files of `-o`."""
    folders = [each for each in found if is_finished(each)]
    runs, baseline = _with_baseline(folders, options.names, options.baseline)
    keys = list(dict.fromkeys(options.metrics or []))
    table = side_by_side(runs, keys, baseline, with_settings=not options.names)
    unfinished = [each.name for each in found if not is_finished(each)]
    if unfinished:
        table.notes.insert(0, f"Left out, being unfinished: {first_few(unfinished, 10)}.")
    plots = run_plots(runs, keys[0] if keys else MAIN_FIGURE)

    def text(kind: str) -> str:
        shown = table
        if kind == "html":
            shown = replace(table, charts=[Chart.of(plot) for plot in plots])
        elif kind == "csv" and not _shapes_the_table(options):
            shown = long_table(load_runs(folders))
        return FORMATS[kind](shown)

    contents = {}
    for path in options.output or ():
        suffix = path.suffix.lower()
        if suffix in PICTURE_SUFFIXES:
            contents[path] = picture_file(plots, suffix)
        else:
            kind = options.format or SUFFIXES.get(suffix, "markdown")
            contents[path] = text(kind).encode()
    write_outputs(contents)
    if not options.output:
        print(text(options.format or "markdown"), end="")
    if options.output or options.format == "csv":  # the notes would go unseen
        for note in table.notes:
            _tell(note)


def _with_baseline(
    folders: list[Path], names: list[str] | None, path: Path | None
) -> tuple[list[Run], Run | None]:
    """A baseline that is not among the runs comes first. It needs no place in `names`."""
    if path is None:
        return load_runs(folders, names), None
    own, *others = find_runs([path])
    if others:
        raise UserError(f"--baseline {path} holds several runs. Give one of them.")
    if not is_finished(own):
        raise UserError(_unfinished(own))
    if own not in folders:
        if names and len(names) == len(folders):
            names = ["baseline", *names]
        folders = [own, *folders]
    runs = load_runs(folders, names)
    return runs, runs[folders.index(own)]


def _gate(folders: list[Path], limits: list[Limit]) -> int:
    """Say how each run stands against each limit, and give the exit code."""
    code = 0
    for folder in folders:
        if not is_finished(folder):
            _tell(f"FAILED: {_unfinished(folder)}")
            code = FAILED
            continue
        results = read_scores(folder)
        _tell(str(folder))
        for limit in limits:
            passes, sentence = judge(results, limit)
            _tell(f"  {'passed' if passes else 'FAILED'}: {sentence}")
            if not passes:
                code = FAILED
        for warning in results.warnings:
            _tell(f"  warning: {warning}")
    return code


if __name__ == "__main__":
    sys.exit(main())
