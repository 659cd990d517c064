"""CSV in which numbers are numbers, and text never becomes a formula."""

import csv
import io
import re
from collections.abc import Iterable

from mart.report.text import printable


def csv_text(lines: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_defused, line) for line in lines)
    return buffer.getvalue()


def _defused(cell: object) -> object:
    """Put a quote before text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(re.sub(r"[^\S ]+", " ", cell))
    # Where lists are split at semicolons, a formula could also start after one.
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", text)
