"""A comparison as Markdown, HTML, LaTeX or CSV. In each of them, users' text stays text."""

import csv
import io
import re
from collections.abc import Callable

from mart.report.comparison import Cell, Comparison
from mart.report.page import render
from mart.report.results import shown

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a line break, these would be read as its options.
    "[": "{[}",
    "*": "{*}",
}


def to_markdown(comparison: Comparison) -> str:
    def escape(text: str) -> str:
        # An underscore inside a word is no emphasis.
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    lines = [[escape(_text(cell)) for cell in line] for line in comparison.lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    table = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
    return "\n".join([*table, *(f"\n{escape(_text(note))}" for note in comparison.notes), ""])


def to_html(comparison: Comparison) -> str:
    lines = [[_text(cell) for cell in line] for line in comparison.lines]
    return render("comparison.html", lines=lines, notes=comparison.notes)


def to_latex(comparison: Comparison) -> str:
    def escape(cell: Cell) -> str:
        return _text(cell).translate(str.maketrans(_LATEX))

    head, *body = (" & ".join(map(escape, line)) + r" \\" for line in comparison.lines)
    begin = r"\begin{tabular}{" + "l" * len(comparison.lines[0]) + "}"
    table = [begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join([*table, *(f"\n{escape(note)}" for note in comparison.notes), ""])


def to_csv(comparison: Comparison) -> str:
    """Figures keep their full precision. The notes have no place here."""

    def defuse(cell: Cell) -> Cell:
        if not isinstance(cell, str):
            return cell
        # Where lists are split at semicolons, a formula could also start after one.
        return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", _text(cell))

    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(
        map(defuse, line) for line in comparison.lines
    )
    return buffer.getvalue()


def _text(cell: Cell) -> str:
    return " ".join(cell.split()) if isinstance(cell, str) else shown(cell)


FORMATS: dict[str, Callable[[Comparison], str]] = {
    "markdown": to_markdown,
    "html": to_html,
    "latex": to_latex,
    "csv": to_csv,
}
SUFFIXES = {".md": "markdown", ".html": "html", ".tex": "latex", ".csv": "csv"}
