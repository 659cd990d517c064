"""Several runs' curves, with a panel for each threat model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from mart.report.charts import (
    Remarks,
    budget_plots,
    curve_points,
    effort_plots,
    size_plots,
    title_of,
)
from mart.report.compare.columns import depends_on_threshold, efforts_in, thresholds_differ
from mart.report.compare.groups import Group
from mart.report.compare.seeds import interval_of_the_mean
from mart.report.plotting import Line, Plot
from mart.report.rows import Row, attack_rows, rows_of
from mart.storage.results import RunResults
from mart.types import CLEAN


def group_plots(groups: Sequence[Group], key: str) -> list[Plot]:
    """Plot a figure against budget, effort, size and severity, or else precision and recall."""

    def of_the_figure(results: RunResults, remarks: Remarks) -> Iterator[Plot]:
        for plots in budget_plots, effort_plots, size_plots:
            yield from plots(results, key, remarks)
        yield from _severity_plots(results, key)

    tested = [group for group in groups if group.results.has_test]
    plots = _together(tested, key, of_the_figure)
    return plots or _together(tested, "precision", _precision_plots) or [_precision_plot([])]


def _together(
    groups: Sequence[Group], key: str, plots_of: Callable[[RunResults, Remarks], Iterator[Plot]]
) -> list[Plot]:
    """A group keeps its colour in all plots, and an attack its dashes in all groups."""
    all_results = [group.results for group in groups]
    plots: dict[str, Plot] = {}
    dashes: dict[str, dict[str, int]] = {}  # by the plot's title and the line's label
    for colour, (group, efforts) in enumerate(zip(groups, efforts_in(all_results), strict=True)):
        name = group.name
        is_affected = any(depends_on_threshold(row, key) for row in rows_of(group.results))
        if is_affected and thresholds_differ(all_results):
            name += f" at threshold {group.results.threshold:g}"
        remarks = Remarks(group.false_rows, efforts)
        for own in _mean_plots([list(plots_of(each, remarks)) for each in _defined_in_all(group)]):
            plot = plots.setdefault(own.title, replace(own, lines=[]))
            plot_dashes = dashes.setdefault(own.title, {})
            for line in own.lines:
                dash = plot_dashes.setdefault(line.label, len(plot_dashes))
                label = f"{name}: {line.label}"
                plot.lines.append(Line(label, line.points, colour, dash, line.band))
    return list(plots.values())


def _defined_in_all(group: Group) -> list[RunResults]:
    """A figure that is undefined for one seed has no mean, so no seed's line has that point."""
    seeds = [run.results for run in group.runs]
    undefined = {key: None for each in seeds for key in each.metrics if each.metrics[key] is None}
    return [msgspec.structs.replace(each, metrics=each.metrics | undefined) for each in seeds]


def _mean_plots(by_seed: Sequence[Sequence[Plot]]) -> Iterator[Plot]:
    """Each seed's plots have titles of their own. One that some seed can't fill has no mean."""
    for plot in by_seed[0]:
        seeds = [each.lines for plots in by_seed for each in plots if each.title == plot.title]
        if len(seeds) < len(by_seed) or len({_shape(lines) for lines in seeds}) > 1:
            continue
        lines = [_mean_line(alike, plot.y_label) for alike in zip(*seeds, strict=True)]
        yield replace(plot, lines=lines)


def _shape(lines: Sequence[Line]) -> tuple[int, ...]:
    return tuple(len(line.points) for line in lines)


def _mean_line(seeds: Sequence[Line], key: str) -> Line:
    """Its band covers the seeds, and the images too where each seed's line has a band."""
    if len(seeds) == 1:
        return seeds[0]
    points = np.array([line.points for line in seeds], dtype=float)  # (seeds, places, 2)
    means, band = points.mean(axis=0).tolist(), []
    for place in range(len(means)):
        figures = points[:, place, 1]
        if np.isnan(figures).any():
            band.append((np.nan, np.nan))
            continue
        bounds = np.array([line.band[place] for line in seeds if line.band], dtype=float)
        if not bounds.size or np.isnan(bounds).any():
            bounds = np.stack([figures, figures], axis=1)
        band.append(interval_of_the_mean(key, figures.tolist(), *bounds.T.tolist()))
    return replace(seeds[0], points=means, band=band)


def _severity_plots(results: RunResults, key: str) -> Iterator[Plot]:
    """Plot the mean over the kinds of corruption against the severity, from the clean figure."""
    lines: dict[str, list[Line]] = {}  # by the kinds
    for row in attack_rows(results):
        points = [(0, Row(results, CLEAN).figure(key))]
        for severity in row.threat.severities:
            figures = [row.figure(f"{kind}/{severity}/{key}") for kind in row.threat.kinds]
            defined = [figure for figure in figures if figure is not None]
            if defined:
                points.append((severity, sum(defined) / len(defined)))
        if len(points) > 1:
            lines.setdefault(row.budget.partition(" at ")[0], []).append(Line(row.name, points))
    for kinds, own in lines.items():
        yield Plot(f"{title_of(key)} against severity ({kinds})", "severity", key, own)


def _precision_plots(results: RunResults, remarks: Remarks) -> Iterator[Plot]:
    curves = results.precision_at_recall
    yield _precision_plot([Line(name, curve_points(values)) for name, values in curves.items()])


def _precision_plot(lines: list[Line]) -> Plot:
    return Plot("Precision against recall, at IoU 0.5", "recall", "precision", lines)
