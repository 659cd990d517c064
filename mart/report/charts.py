"""A report's line charts, as inline SVG that takes the page's text colour."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mart.report.results import Results, Row, rows_of

Points = Sequence[Sequence[float | None]]
# Readable on white and on near-black.
_COLOURS = ("#3b82f6", "#e8710a", "#12a37f", "#d6409f", "#8b6cf0", "#b08d00", "#e5484d", "#0ea5c0")
_INK = "#010203"  # stands in for currentColor, which matplotlib can't name
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor"), _INK),
    **dict.fromkeys(("xtick.color", "ytick.color", "grid.color"), _INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass
class Chart:
    title: str
    svg: str


def score_charts(results: Results) -> Iterator[Chart]:
    rows = rows_of(results)
    curves = {
        name: [(index / 100, value) for index, value in enumerate(values)]
        for name, values in results["precision_at_recall"].items()
    }
    if rows:
        title = "Precision against recall, at IoU 0.5, over all classes"
        yield _chart(title, curves, "recall", "precision", share=True)
    budgets: dict[str, dict[str, list[Row]]] = {}
    for row in rows[1:]:
        if row.eps is not None:
            budgets.setdefault(row.threat, {}).setdefault(row.attack["family"], []).append(row)
    for threat, families in budgets.items():
        if any(len(members) > 1 for members in families.values()):
            lines = {
                family: sorted(
                    {
                        0: rows[0].figure("map"),
                        **{r.eps or 0: r.figure("map") for r in members},
                    }.items()
                )
                for family, members in families.items()
            }
            yield _chart(
                f"mAP against budget ({threat})", lines, "eps, in levels", "map", share=True
            )


def progress_charts(results: Results) -> Iterator[Chart]:
    """One chart for each attack of the config: different objectives share no scale."""
    families: dict[str, dict[str, Points]] = {}
    for name, attack in results["attacks"].items():
        if len(attack["progress"]) > 1:
            families.setdefault(attack["family"], {})[name] = list(enumerate(attack["progress"]))
    for family, lines in families.items():
        yield _chart(f"{family}: the objective over its steps", lines, "step", "mean objective")


def training_charts(results: Results) -> Iterator[Chart]:
    history = dict(results["history"])
    if losses := history.pop("training/loss", None):
        yield _chart("Training loss", {"loss": losses}, "step", "loss")
    if history:
        lines = {key.replace("_metrics", "").removesuffix("/map"): history[key] for key in history}
        yield _chart("mAP during training", lines, "step", "map", share=True)


def _chart(
    title: str, lines: Mapping[str, Points], x_label: str, y_label: str, *, share: bool = False
) -> Chart:
    with matplotlib.rc_context({**_STYLE, "svg.hashsalt": title}):
        figure = Figure(figsize=(4.6, 3.1), layout="constrained")
        axes = figure.subplots()
        for index, points in enumerate(lines.values()):
            axes.plot(
                *np.array(points, dtype=float).reshape(-1, 2).T,  # None becomes a gap
                color=_COLOURS[index % len(_COLOURS)],
                linestyle=("-", "--", ":")[index // len(_COLOURS) % 3],
                marker="o" if len(points) < 12 else "",
                markersize=4,
                clip_on=False,
            )
        axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, 1) if share else None)
        axes.xaxis.set_major_locator(
            MaxNLocator(6, steps=[1, 2, 5, 10], integer=x_label != "recall")
        )
        axes.grid(alpha=0.12)
        if len(lines) > 1:
            figure.legend(axes.lines, lines, loc="outside upper center", ncols=3, frameon=False)
        buffer = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", transparent=True, metadata=metadata)
    svg = buffer.getvalue()
    return Chart(title, svg[svg.index("<svg") :].replace(_INK, "currentColor"))
