"""A comparison as Markdown, HTML, LaTeX or CSV. In each of them, users' text stays text."""

import re
from collections.abc import Callable

from mart.report.checks import FALSE_MARK
from mart.report.compare.table import COUNTS, Cell, Comparison, Estimate, Heading
from mart.report.page import render
from mart.report.rows import count_shown, shown
from mart.report.spreadsheets import csv_text
from mart.report.text import one_line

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
    return "\n".join([*table, *(f"\n{escape(note)}" for note in _remarks(comparison)), ""])


def to_html(comparison: Comparison) -> str:
    lines = [[_parts(cell) for cell in line] for line in comparison.lines]
    return render(
        "comparison.html",
        lines=lines,
        notes=comparison.notes,
        caption=comparison.caption,
        charts=comparison.charts,
    )


def to_latex(comparison: Comparison) -> str:
    """A `tabular` that needs no package."""

    def escape(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    def stacked(cell: Cell) -> str:
        main, small = map(escape, _parts(cell))
        if isinstance(cell, Estimate):  # a sign is typeset as mathematics
            main, small = (re.sub(r"[+-](?=\d)", r"$\g<0>$", each) for each in (main, small))
        return rf"\shortstack[l]{{\strut {main}\\ \scriptsize {small}}}" if small else main

    head, *body = (" & ".join(map(stacked, line)) + r" \\" for line in comparison.lines)
    begin = r"\begin{tabular}{" + "l" * len(comparison.lines[0]) + "}"
    table = [begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join([*table, *(f"\n{escape(note)}" for note in _remarks(comparison)), ""])


def to_csv(comparison: Comparison) -> str:
    """Figures keep their full precision, and each bound has a column. The notes have no place.

    A figure's counts have columns too. One with a false figure is followed by a mark.
    """
    columns = list(zip(*comparison.lines, strict=True))
    marked = [any(map(_is_false, column)) for column in columns]
    counted = [any(map(_has_counts, column)) for column in columns]

    def spread(cell: Cell, is_marked: bool, is_counted: bool) -> list[object]:
        if isinstance(cell, Heading):
            detail = f"({cell.detail})" if cell.detail else ""
            name = " ".join(filter(None, [cell.attack, detail, cell.key]))
            mark = [f"{name} doubt"] if is_marked else []
            names = [name + ending for ending in COUNTS] if is_counted else []
            return [name, f"{name} low", f"{name} high", *names, *mark]
        if isinstance(cell, Estimate):
            mark = [FALSE_MARK if cell.is_false else ""] if is_marked else []
            counts = (cell.counts or (None, None)) if is_counted else ()
            return [cell.value, cell.low, cell.high, *counts, *mark]
        return [cell]

    lines = []
    for line in comparison.lines:
        lines.append([value for values in map(spread, line, marked, counted) for value in values])
    return csv_text(lines)


def _is_false(cell: Cell) -> bool:
    return isinstance(cell, Estimate) and cell.is_false


def _has_counts(cell: Cell) -> bool:
    return isinstance(cell, Estimate) and cell.counts is not None


def _parts(cell: Cell) -> tuple[str, str]:
    """Give a cell's main text and its small print."""
    if isinstance(cell, Heading):
        return _text(f"{cell.attack} {cell.key}"), _text(cell.detail)
    if isinstance(cell, Estimate):
        style = "+.3f" if cell.is_difference else ".3f"
        bounds = "" if cell.low is None else f"{cell.low:{style}} to {cell.high:{style}}"
        counts = "/".join(map(count_shown, cell.counts or ()))
        small = ", ".join(filter(None, [counts, bounds, FALSE_MARK if cell.is_false else ""]))
        main = "-" if cell.value is None else f"{cell.value:{style}}"
        return main, small
    if isinstance(cell, str):
        return one_line(cell), ""
    return shown(cell), ""


def _text(cell: Cell) -> str:
    main, small = _parts(cell)
    return f"{main} ({small})" if small else main


def _remarks(comparison: Comparison) -> list[str]:
    return [_text(each) for each in (comparison.caption, *comparison.notes) if each]


FORMATS: dict[str, Callable[[Comparison], str]] = {
    "markdown": to_markdown,
    "html": to_html,
    "latex": to_latex,
    "csv": to_csv,
}
SUFFIXES = {".md": "markdown", ".html": "html", ".tex": "latex", ".csv": "csv"}
