"""A comparison as Markdown, HTML, LaTeX or CSV. In each of them, users' text stays text."""

import re
from collections.abc import Callable, Sequence

from mart.report.checks import FALSE_MARK
from mart.report.compare.columns import Heading
from mart.report.compare.estimates import Estimate
from mart.report.compare.table import COUNTS, Cell, Comparison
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
    "±": r"$\pm$",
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
        verdicts=comparison.verdicts,
        charts=comparison.charts,
    )


def to_latex(comparison: Comparison) -> str:
    """A `tabular` that needs no package."""

    def escape(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    def stacked(cell: Cell) -> str:
        """Each part of the small print, and of a long name, has a line, so that the table fits."""
        main, small = map(escape, _parts(cell))
        if isinstance(cell, Estimate):  # a sign is typeset as mathematics
            main, small = (re.sub(r"[+-](?=\d)", r"$\g<0>$", each) for each in (main, small))
        text = r"\\ ".join(re.split(r" (?=minus |\S+=)", main))
        text += "".join(rf"\\[-2pt] \scriptsize {part}" for part in small.split(", ") if part)
        return (
            main if text == main else rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{text}\end{{tabular}}"
        )

    head, *body = (" & ".join(map(stacked, line)) + r" \\[2pt]" for line in comparison.lines)
    begin = r"\begin{tabular}{@{}" + "l" * len(comparison.lines[0]) + "@{}}"
    table = [begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    small = [r"{\small\setlength{\tabcolsep}{3pt}%", *table, r"}\medskip"]
    return "\n".join([*small, *(f"\n{escape(note)}" for note in _remarks(comparison)), ""])


def to_csv(comparison: Comparison) -> str:
    """Figures keep their full precision, and each bound has a column. The notes have no place.

    So have a figure's counts, its spread between seeds and its mark as false, where it has any.
    """
    columns: list[Sequence[object]] = []
    for heading, *cells in zip(*comparison.lines, strict=True):
        if not isinstance(heading, Heading):
            columns.append([heading, *cells])
            continue
        detail = f"({heading.detail})" if heading.detail else ""
        name = " ".join(filter(None, [heading.attack, detail, heading.key]))
        parts = [_csv_parts(cell) for cell in cells if isinstance(cell, Estimate)]
        for ending in parts[0]:
            values = [own[ending] for own in parts]
            if ending in ("", " low", " high") or any(value is not None for value in values):
                columns.append([name + ending, *values])
    return csv_text(zip(*columns, strict=True))


def _csv_parts(cell: Estimate) -> dict[str, object]:
    """By the endings of their columns' names."""
    return {
        "": cell.value,
        " low": cell.low,
        " high": cell.high,
        **dict(zip(COUNTS, cell.counts or (None, None), strict=True)),
        " sd": cell.spread,
        " doubt": FALSE_MARK if cell.is_false else None,
    }


def _parts(cell: Cell) -> tuple[str, str]:
    """Give a cell's main text and its small print."""
    if isinstance(cell, Heading):
        return _text(f"{cell.attack} {cell.key}"), _text(cell.detail)
    if isinstance(cell, Estimate):
        style = f"{'+' if cell.is_difference else ''}.{cell.decimals}f"
        bounds = "" if cell.low is None else f"{cell.low:{style}} to {cell.high:{style}}"
        counts = "/".join(map(count_shown, cell.counts or ()))
        small = ", ".join(filter(None, [counts, bounds, FALSE_MARK if cell.is_false else ""]))
        main = "-" if cell.value is None else f"{cell.value:{style}}"
        if cell.spread is not None:
            main += f" ± {cell.spread:{style}}"
        return main, small
    if isinstance(cell, str):
        return one_line(cell), ""
    return shown(cell), ""


def _text(cell: Cell) -> str:
    main, small = _parts(cell)
    return f"{main} ({small})" if small else main


def _remarks(comparison: Comparison) -> list[str]:
    remarks = comparison.caption, *comparison.verdicts, *comparison.notes
    return [_text(each) for each in remarks if each]


FORMATS: dict[str, Callable[[Comparison], str]] = {
    "markdown": to_markdown,
    "html": to_html,
    "latex": to_latex,
    "csv": to_csv,
}
SUFFIXES = {".md": "markdown", ".html": "html", ".tex": "latex", ".csv": "csv"}
