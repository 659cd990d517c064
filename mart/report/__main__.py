"""`python -m mart.report`: rebuild one run's report, or compare runs."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from mart.errors import UserError
from mart.files import write_bytes
from mart.report.comparison import compare, find_runs
from mart.report.formats import FORMATS, SUFFIXES
from mart.report.page import write_report


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_intermixed_args(arguments)
    try:
        _report(find_runs(options.runs), options.format, options.output)
    except (UserError, OSError) as error:
        print(f"mart.report: {error}", file=sys.stderr)
        return 2
    return 0


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m mart.report",
        description="Given one run alone, rebuild its report.html. Otherwise, make one table.",
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run or sweep folder")
    parser.add_argument("--format", choices=FORMATS, help="default: by the suffix, or markdown")
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="default: print it")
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


if __name__ == "__main__":
    sys.exit(main())
