"""Draw line plots: as inline SVG that takes the page's text colour, or as a file for a paper."""

import io
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator

from mart.report.text import printable

Points = Sequence[Sequence[float | None]]
PICTURE_SUFFIXES = (".pdf", ".png", ".svg")
# Readable on white and on near-black.
_COLOURS = ("#3b82f6", "#e8710a", "#12a37f", "#d6409f", "#8b6cf0", "#b08d00", "#e5484d", "#0ea5c0")
_DASHES = ("-", "--", ":", "-.")
_INK = "#010203"  # stands in for currentColor, which matplotlib can't name
_WIDTH, _HEIGHT, _LEGEND_LINE = 4.3, 2.7, 0.22  # inches
_LEGEND_CHARACTERS = 44
_STYLE: dict[Any, Any] = {
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.titlesize": 10,
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor"), _INK),
    **dict.fromkeys(("xtick.color", "ytick.color", "grid.color"), _INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass
class Line:
    """`colour` and `dash` count through the styles, and start again when those run out."""

    label: str
    points: Points  # None makes a gap
    colour: int = 0
    dash: int = 0
    band: Points = ()  # the low and the high bound at each point


@dataclass
class Plot:
    title: str
    x_label: str
    y_label: str
    lines: list[Line]
    from_zero: bool = True
    mark: float | None = None  # where a vertical line stands


def inline_svg(plot: Plot) -> str:
    salt = printable(plot.title)  # gives the same ids each time, and other ones to each plot
    with matplotlib.rc_context({**_STYLE, "svg.fonttype": "none", "svg.hashsalt": salt}):
        figure, buffer = _figure([plot]), io.StringIO()
        _draw(figure, plot, _legend_shape([plot])[0])
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", transparent=True, metadata=metadata)
    svg = buffer.getvalue()
    return svg[svg.index("<svg") :].replace(_INK, "currentColor")


def picture_file(plots: Sequence[Plot], suffix: str) -> bytes:
    """Give the plots side by side, in the format of one of `PICTURE_SUFFIXES`."""
    with matplotlib.rc_context(_STYLE):
        figure, buffer = _figure(plots), io.BytesIO()
        panels = figure.subfigures(1, len(plots), squeeze=False)[0]
        for panel, plot in zip(panels, plots, strict=True):
            _draw(panel, plot, _legend_shape([plot])[0])
            panel.axes[0].set_title(textwrap.fill(printable(plot.title), _LEGEND_CHARACTERS))
        figure.savefig(buffer, format=suffix.removeprefix("."), dpi=200)
    return buffer.getvalue()


def _figure(plots: Sequence[Plot]) -> Figure:
    height = _HEIGHT + _LEGEND_LINE * _legend_shape(plots)[1]
    return Figure(figsize=(_WIDTH * len(plots), height), layout="constrained")


def _labels(plot: Plot) -> list[str]:
    return [textwrap.fill(printable(line.label), _LEGEND_CHARACTERS) for line in plot.lines]


def _legend_shape(plots: Sequence[Plot]) -> tuple[int, int]:
    """Give the columns that fit the longest label, and the lines of text that the tallest takes."""
    labels = [_labels(plot) for plot in plots]
    longest = max((len(label) for own in labels for label in own), default=0)
    columns = max(1, min(3, (_LEGEND_CHARACTERS + 10) // (longest + 7)))
    tallest = max(sum(1 + label.count("\n") for label in own) for own in labels)
    return columns, math.ceil(tallest / columns)


def _draw(figure: FigureBase, plot: Plot, legend_columns: int) -> None:
    axes = figure.subplots()
    for line in plot.lines:
        xs, ys = np.array(line.points, dtype=float).reshape(-1, 2).T
        colour = _COLOURS[line.colour % len(_COLOURS)]
        axes.plot(
            xs,
            ys,
            color=colour,
            linestyle=_DASHES[(line.dash + line.colour // len(_COLOURS)) % len(_DASHES)],
            marker="o" if len(xs) < 12 else "",
            markersize=4,
            clip_on=False,
        )
        if line.band:
            low, high = np.array(line.band, dtype=float).T
            axes.fill_between(xs, low, high, color=colour, alpha=0.1, linewidth=0)
    axes.set(xlabel=plot.x_label, ylabel=printable(plot.y_label))
    if plot.from_zero:
        lowest = axes.dataLim.ymin  # not finite in a plot without points
        axes.set_ylim(bottom=min(0, lowest) if np.isfinite(lowest) else 0)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=axes.dataLim.xmax > 1))
    axes.grid(alpha=0.12)
    labels = _labels(plot)
    if any(labels):
        figure.legend(
            axes.lines, labels, loc="outside lower center", ncols=legend_columns, frameon=False
        )
    if plot.mark is not None:  # after the legend, which has no entry for it
        axes.axvline(plot.mark, color=_INK, linewidth=1, linestyle=":")
        where = axes.get_xaxis_transform()
        axes.text(plot.mark, 1.02, f"{plot.mark:g}", transform=where, ha="center", va="bottom")
