"""`python -m mart.report`: rebuild one run's report, compare runs, or check their figures."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from mart.errors import UserError
from mart.files import write_bytes
from mart.report.comparison import compare, find_runs
from mart.report.formats import FORMATS, SUFFIXES
from mart.report.gate import FAILED, Floor, judge, parse_floor
from mart.report.page import write_report
from mart.report.results import read_results


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_intermixed_args(arguments)
    try:
        floors, runs = [parse_floor(each) for each in options.at_least], find_runs(options.runs)
        if options.format or options.output or not floors:
            _report(runs, options.format, options.output)
        return _check(runs, floors)
    except (UserError, OSError) as error:
        print(f"mart.report: {error}", file=sys.stderr)
        return 2


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m mart.report",
        description="Given one run alone, rebuild its report.html. Otherwise, make one table.",
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run or sweep folder")
    parser.add_argument("--format", choices=FORMATS, help="default: by the suffix, or markdown")
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="default: print it")
    parser.add_argument(
        "--at-least",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help=f"exit with {FAILED} if a figure is lower or undefined",
    )
    return parser


def _report(runs: list[Path], kind: str | None, output: Path | None) -> None:
    if len(runs) == 1 and kind is None and output is None:
        print(write_report(runs[0]))
        return
    kind = kind or SUFFIXES.get(output.suffix.lower() if output else "", "markdown")
    comparison = compare(runs)
    text = FORMATS[kind](comparison)
    if output is None:
        print(text, end="")
    else:
        write_bytes(output, text.encode(errors="replace"))
    if output is not None or kind == "csv":
        for note in comparison.notes:
            print(note, file=sys.stderr)


def _check(runs: list[Path], floors: list[Floor]) -> int:
    code = 0
    for run in runs if floors else ():
        results = read_results(run)
        print(run, file=sys.stderr)
        for passes, sentence in judge(results, floors):
            print(f"  {'passed' if passes else 'FAILED'}: {sentence}", file=sys.stderr)
            code = code if passes else FAILED
        for warning in results["warnings"]:
            print(f"  warning: {warning}", file=sys.stderr)
    return code


if __name__ == "__main__":
    sys.exit(main())
