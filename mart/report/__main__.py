"""`python -m mart.report`: rebuild one run's report, compare runs, or check their figures."""

import argparse
import csv
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mart.errors import UserError
from mart.report.charts import Chart
from mart.report.compare.curves import group_plots
from mart.report.compare.formats import FORMATS, SUFFIXES
from mart.report.compare.groups import Group, by_seed, each_alone, renamed
from mart.report.compare.long_table import long_table
from mart.report.compare.runs import find_runs, is_finished, load_runs
from mart.report.compare.table import side_by_side
from mart.report.effort import first_figure
from mart.report.gate import FAILED, Limit, judge, parse_limit
from mart.report.outputs import write_outputs
from mart.report.page import write_report
from mart.report.plotting import PICTURE_SUFFIXES, picture_file
from mart.report.results import read_scores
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
    add("--each", action="store_true", help="keep apart the runs that differ only in their seed")
    add("--names", type=_listed, metavar="A,B", help="the rows' names, in the order of the rows")
    add("--metrics", type=_listed, metavar="KEY,KEY", help="the columns, such as map_50,gradients")
    add("--baseline", type=Path, metavar="RUN", help="add each row's difference from this run's")
    add("--baseline-attack", metavar="NAME", help="add each attack's difference from this one")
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
    return bool(options.names or options.metrics or options.baseline or options.baseline_attack)


def _compare(folders: list[Path], options: argparse.Namespace) -> None:
    """Print the table, or write it and the curves to the files of `-o`."""
    groups, baseline, notes = _rows(folders, options)
    keys = list(dict.fromkeys(options.metrics or []))
    table = side_by_side(
        groups,
        keys,
        baseline=baseline,
        baseline_attack=options.baseline_attack,
        with_settings=not options.names,
    )
    table.notes[:0] = notes
    plots = group_plots(groups, first_figure(keys))

    def text(kind: str) -> str:
        shown = table
        if kind == "html":
            shown = replace(table, charts=[Chart.of(plot) for plot in plots])
        elif kind == "csv" and not _shapes_the_table(options):
            shown = long_table(groups)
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
    if options.output or options.format == "csv":  # these would go unseen
        for remark in (*table.verdicts, *table.notes):
            _tell(remark)


def _rows(
    folders: list[Path], options: argparse.Namespace
) -> tuple[list[Group], Group | None, list[str]]:
    """Give the table's rows, the baseline among them, and notes on the runs that are in none.

    A baseline that is not among the runs comes first. It needs no place in `--names`.
    """
    of_baseline = find_runs([options.baseline]) if options.baseline else []
    if of_baseline and not any(map(is_finished, of_baseline)):
        raise UserError(_unfinished(of_baseline[0]))
    added = [folder for folder in of_baseline if folder not in folders]
    named = [*options.runs, options.baseline] if options.baseline else options.runs
    runs, notes = load_runs([*added, *folders], named=named)

    given = [run for run in runs if run.folder not in added]
    names_each = options.names and len(options.names) in (len(given), len(runs))
    groups, untested = each_alone(runs), []
    if not options.each and not names_each:
        groups, unlike_seeds = by_seed([run for run in runs if run.results.has_test])
        untested = each_alone([run for run in runs if not run.results.has_test])
        notes += unlike_seeds
    if options.names:
        lacks_one = added and len(options.names) == len(groups) - 1
        groups = renamed(groups, ["baseline", *options.names] if lacks_one else options.names)
    groups += untested  # they get a note, and no row to name

    baselines = [each for each in groups if any(run.folder in of_baseline for run in each.runs)]
    if of_baseline and not baselines:
        raise UserError(f"--baseline {options.baseline} holds no run to read. {' '.join(notes)}")
    if len(baselines) > 1:
        raise UserError(f"--baseline {options.baseline} holds several runs. Give one of them.")
    if baselines and len(groups) == 1 < len(runs):
        notes.append(
            "All these runs differ only in their seed, so there is nothing to set against the "
            "baseline. --each compares their weights."
        )
    return groups, baselines[0] if baselines else None, notes


def _gate(folders: list[Path], limits: list[Limit]) -> int:
    """Say how each run stands against each limit, and give the exit code."""
    code, is_unread = 0, False
    for folder in folders:
        if not is_finished(folder):
            _tell(f"FAILED: {_unfinished(folder)}")
            code = FAILED
            continue
        try:
            results = read_scores(folder)
        except UserError as error:
            _tell(f"mart.report: {error}")
            is_unread = True
            continue
        _tell(str(folder))
        for limit in limits:
            passes, sentence = judge(results, limit)
            _tell(f"  {'passed' if passes else 'FAILED'}: {sentence}")
            if not passes:
                code = FAILED
        for warning in results.warnings:
            _tell(f"  warning: {warning}")
    return 2 if is_unread else code


if __name__ == "__main__":
    sys.exit(main())
