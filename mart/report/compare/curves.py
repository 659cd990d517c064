"""Several runs' curves, with a panel for each threat model."""

from collections.abc import Sequence

from mart.report.charts import budget_plots, recall_points, severity_plots
from mart.report.compare.runs import Run
from mart.report.effort import efforts_in
from mart.report.plotting import Line, Plot
from mart.report.results import rows_of


def run_plots(runs: Sequence[Run], metric: str) -> list[Plot]:
    """A run keeps its colour, and an attack its dashes. Without budgets, precision is drawn."""
    tested = [run for run in runs if rows_of(run.results)]
    plots: dict[str, Plot] = {}
    dashes: dict[str, dict[str, int]] = {}
    efforts = efforts_in([run.results for run in tested])
    for colour, run in enumerate(tested):
        budgets = budget_plots(run.results, metric, efforts[colour])
        for own in (*budgets, *severity_plots(run.results, metric)):
            plot = plots.setdefault(own.title, Plot(own.title, own.x_label, own.y_label, []))
            own_dashes = dashes.setdefault(own.title, {})
            for line in own.lines:
                dash = own_dashes.setdefault(line.label, len(own_dashes))
                plot.lines.append(
                    Line(f"{run.name}: {line.label}", line.points, colour, dash, line.band)
                )
    if plots:
        return list(plots.values())
    lines = [
        Line(f"{run.name}: {name}", recall_points(values), colour, dash)
        for colour, run in enumerate(tested)
        for dash, (name, values) in enumerate(run.results["precision_at_recall"].items())
    ]
    return [Plot("Precision against recall, at IoU 0.5", "recall", "precision", lines)]
