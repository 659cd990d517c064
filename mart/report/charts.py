"""What a report's line charts show."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from mart.report.checks import false_rows
from mart.report.plotting import Line, Plot, Points, inline_svg
from mart.report.results import Results, Row, rows_of
from mart.report.verdict import FALSE_MARK


@dataclass
class Chart:
    title: str
    svg: str

    @classmethod
    def of(cls, plot: Plot) -> Self:
        return cls(plot.title, inline_svg(plot))


def budget_plots(
    results: Results, metric: str = "map", efforts: Mapping[str, str] | None = None
) -> Iterator[Plot]:
    """A plot for each threat model, with a line for each attack that starts at the clean figure.

    `efforts`, by the rows' names, tell this run's lines from those of other runs.
    """
    rows, false = rows_of(results), false_rows(results)
    threats: dict[str, dict[str, dict[float, Row]]] = {}
    for row in rows[1:]:
        if row.eps is not None and row.figure(metric) is not None:
            families = threats.setdefault(row.threat, {})
            families.setdefault(row.attack["family"], {0: rows[0]})[row.eps] = row
    for threat, families in threats.items():
        lines = []
        for colour, (family, own) in enumerate(families.items()):
            names = [row.name for row in own.values()]
            notes = [(efforts or {}).get(name) for name in names]
            notes += [FALSE_MARK for name in names if name in false]
            about = ", ".join(dict.fromkeys(filter(None, notes)))
            lines.append(_line(f"{family} ({about})" if about else family, own, metric, colour))
        title = f"{_spoken(metric)} against budget ({threat})"
        yield Plot(title, "eps, in 8-bit levels", metric, lines)


def severity_plots(results: Results, metric: str = "map") -> Iterator[Plot]:
    """The mean over the kinds of corruption, against the severity."""
    rows = rows_of(results)
    for row in rows[1:]:
        kinds, severities = row.corruptions
        points = [(0, rows[0].figure(metric))]
        for severity in severities:
            figures = [row.figure(f"{kind}/{severity}/{metric}") for kind in kinds]
            if defined := [each for each in figures if each is not None]:
                points.append((severity, sum(defined) / len(defined)))
        if len(points) > 1:
            title = f"{_spoken(metric)} against severity ({row.budget.partition(' at ')[0]})"
            yield Plot(title, "severity", metric, [Line(row.name, points)])


def _spoken(metric: str) -> str:
    return "mAP" if metric == "map" else metric


def _line(label: str, rows: Mapping[float, Row], metric: str, colour: int) -> Line:
    points = [(x, rows[x].figure(metric)) for x in sorted(rows)]
    band = [rows[x].bounds(metric) for x in sorted(rows)]
    return Line(label, points, colour, dash=int(rows[max(rows)].is_control), band=band)


def recall_points(precisions: Sequence[float | None]) -> Points:
    return [(index / 100, value) for index, value in enumerate(precisions)]


def budget_charts(results: Results) -> Iterator[Chart]:
    """A single budget makes no curve."""
    for plot in budget_plots(results):
        if any(len(line.points) > 2 for line in plot.lines):
            yield Chart.of(plot)


def precision_charts(results: Results) -> Iterator[Chart]:
    if curves := {name: recall_points(own) for name, own in results["precision_at_recall"].items()}:
        title = "Precision against recall, at IoU 0.5, over all classes"
        yield Chart.of(Plot(title, "recall", "precision", _lines(curves)))


def progress_plots(results: Results) -> Iterator[Plot]:
    """One plot for each attack of the config and each objective: objectives share no scale."""
    plots: dict[str, dict[str, list[tuple[int, float | None]]]] = {}
    for row in rows_of(results)[1:]:
        for objective, first_step, values in _stretches(row):
            title = f"{row.attack['family']}: {objective} over its steps"
            if len(values) > 1:
                points = plots.setdefault(title, {}).setdefault(row.name, [])
                points += [(first_step, None), *enumerate(values, first_step)]
    for title, lines in plots.items():
        yield Plot(title, "step", "mean objective", _lines(lines), from_zero=False)


def _stretches(row: Row) -> Iterator[tuple[str, int, list[float]]]:
    """Give each objective with its first step and its values."""
    members, step = row.attack.get("threat", {}).get("members", []), 0
    # Runs of release 0.1.0 don't say where a cascade's members begin.
    for member, values in zip(members, row.attack.get("progress_by_member", []), strict=False):
        yield member["objective"], step, values
        step += member["gradients"]
    if not members and row.version is None:
        yield "the objective", 0, row.attack["progress"]


def training_charts(results: Results) -> Iterator[Chart]:
    history = dict(results["history"])
    if losses := history.pop("training/loss", None):
        yield Chart.of(Plot("Training loss", "step", "loss", [Line("", losses)]))
    if history:
        lines = {key.replace("_metrics", "").removesuffix("/map"): history[key] for key in history}
        yield Chart.of(Plot("mAP during training", "step", "map", _lines(lines)))


def _lines(curves: Mapping[str, Points]) -> list[Line]:
    return [Line(label, points, colour) for colour, (label, points) in enumerate(curves.items())]
