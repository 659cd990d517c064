"""Several runs' curves, with a panel for each threat model."""

from collections.abc import Iterator, Sequence

from mart.report.charts import budget_plots, curve_points, size_plots, title_of
from mart.report.compare.columns import depends_on_threshold, efforts_in, thresholds_differ
from mart.report.compare.runs import Run
from mart.report.plotting import Line, Plot
from mart.report.rows import Row, attack_rows, rows_of
from mart.storage.results import RunResults
from mart.types import CLEAN


def run_plots(runs: Sequence[Run], key: str) -> list[Plot]:
    """Plot a figure against the budget, size and severity, or without any, precision and recall.

    A run keeps its colour in all plots, and an attack its dashes in all runs.
    """
    tested = [run for run in runs if run.results.has_test]
    efforts = efforts_in([run.results for run in tested])
    plots: dict[str, Plot] = {}
    dashes: dict[str, dict[str, int]] = {}  # by the plot's title and the line's label
    for colour, run in enumerate(tested):
        budgets = budget_plots(run.results, key, efforts[colour])
        sizes = size_plots(run.results, key, efforts[colour])
        name = run.name
        is_affected = any(depends_on_threshold(row, key) for row in rows_of(run.results))
        if is_affected and thresholds_differ([each.results for each in tested]):
            name += f" at threshold {run.results.threshold:g}"
        for own in (*budgets, *sizes, *_severity_plots(run.results, key)):
            plot = plots.setdefault(own.title, Plot(own.title, own.x_label, own.y_label, []))
            plot_dashes = dashes.setdefault(own.title, {})
            for line in own.lines:
                dash = plot_dashes.setdefault(line.label, len(plot_dashes))
                label = f"{name}: {line.label}"
                plot.lines.append(Line(label, line.points, colour, dash, line.band))
    return list(plots.values()) or [_precision_plot(tested)]


def _severity_plots(results: RunResults, key: str) -> Iterator[Plot]:
    """Plot the mean over the kinds of corruption against the severity, from the clean figure."""
    for row in attack_rows(results):
        points = [(0, Row(results, CLEAN).figure(key))]
        for severity in row.threat.severities:
            figures = [row.figure(f"{kind}/{severity}/{key}") for kind in row.threat.kinds]
            defined = [figure for figure in figures if figure is not None]
            if defined:
                points.append((severity, sum(defined) / len(defined)))
        if len(points) > 1:
            kinds = row.budget.partition(" at ")[0]
            title = f"{title_of(key)} against severity ({kinds})"
            yield Plot(title, "severity", key, [Line(row.name, points)])


def _precision_plot(runs: Sequence[Run]) -> Plot:
    lines = [
        Line(f"{run.name}: {name}", curve_points(values), colour, dash)
        for colour, run in enumerate(runs)
        for dash, (name, values) in enumerate(run.results.precision_at_recall.items())
    ]
    return Plot("Precision against recall, at IoU 0.5", "recall", "precision", lines)
