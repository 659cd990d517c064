"""What a report's line charts show. `plotting.py` draws them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from mart.report.checks import FALSE_MARK, false_rows
from mart.report.effort import efforts, limits_of, work_per_image
from mart.report.plotting import Line, Plot, Points, inline_svg
from mart.report.rows import (
    LOST_RATE,
    MAIN_FIGURE,
    AttackRow,
    Row,
    attack_rows,
    patch_rows,
    rows_of,
)
from mart.storage.results import Figure, RunResults
from mart.types import CLEAN


@dataclass
class Chart:
    """A plot that is drawn for a page."""

    title: str
    svg: str

    @classmethod
    def of(cls, plot: Plot) -> Self:
        return cls(plot.title, inline_svg(plot))


@dataclass
class Remarks:
    """What the lines' labels say beside their attacks' names.

    Attributes:
        false: The rows whose figures may be false.
        efforts: By the rows' names, what tells this run's searches from those of other runs.
    """

    false: set[str]
    efforts: Mapping[str, str] = field(default_factory=dict)

    def label(self, name: str, rows: Collection[Row]) -> str:
        notes = [self.efforts.get(row.name, "") for row in rows]
        notes += [FALSE_MARK for row in rows if row.name in self.false]
        notes = [note for note in dict.fromkeys(notes) if note not in name]
        return f"{name} ({', '.join(notes)})" if notes else name


def budget_plots(
    results: RunResults, key: str = MAIN_FIGURE, remarks: Remarks | None = None
) -> Iterator[Plot]:
    """Plot a figure against `eps`: a plot for each threat model, and a line for each attack.

    Each line starts at the clean figure. An attack with several efforts has a line for each.
    """
    clean, remarks = Row(results, CLEAN), remarks or Remarks(false_rows(results))
    own_efforts: dict[str, str] = {}
    for families in _by_budget_and_family(results).values():
        for variants in families.values():
            if len(variants) > 1:
                own_efforts.update(zip([r.name for r in variants], efforts(variants), strict=True))
    threats: dict[str, dict[str, dict[float, Row]]] = {}  # by threat model, series and eps
    for row in attack_rows(results):
        if row.threat.eps is not None and row.figure(key) is not None:
            words = row.attack.family, row.aim, own_efforts.get(row.name)
            series = threats.setdefault(row.threat.kind, {})
            series.setdefault(" ".join(filter(None, words)), {0: clean})[row.threat.eps] = row
    for threat, series in threats.items():
        lines = [
            _budget_line(remarks.label(name, rows.values()), rows, key, colour)
            for colour, (name, rows) in enumerate(series.items())
        ]
        yield Plot(f"{title_of(key)} against budget ({threat})", "eps, in 8-bit levels", key, lines)


def effort_plots(
    results: RunResults, key: str = MAIN_FIGURE, remarks: Remarks | None = None
) -> Iterator[Plot]:
    """Plot a figure against the work spent, for each budget at which an attack has several efforts.

    The budget's other attacks are there too, if they spend the same kind of work.
    """
    remarks = Remarks(remarks.false if remarks else false_rows(results))  # the axis has the efforts
    for budget, families in _by_budget_and_family(results).items():
        for work in "gradients", "queries":
            lines: list[Line] = []
            for family, variants in families.items():
                rows = [row for row in sorted(variants, key=limits_of) if _main_work(row) == work]
                if rows:
                    points = [(work_per_image(results, r.name, work), r.figure(key)) for r in rows]
                    band = [row.bounds(key) for row in rows]
                    lines.append(Line(remarks.label(family, rows), points, len(lines), band=band))
            if any(len(line.points) > 1 for line in lines):
                yield Plot(
                    f"{title_of(key)} against {work} ({budget})", f"{work} an image", key, lines
                )


def _by_budget_and_family(results: RunResults) -> dict[str, dict[str, list[AttackRow]]]:
    """The rows of one list differ only in their effort. A budget has its attacks' aim with it."""
    found: dict[str, dict[str, list[AttackRow]]] = {}
    for row in attack_rows(results):
        if not row.is_control:
            families = found.setdefault(", ".join(filter(None, [row.budget, row.aim])), {})
            families.setdefault(row.attack.family, []).append(row)
    return found


def _main_work(row: AttackRow) -> str | None:
    if row.checks.gradients or row.threat.patch:
        return "gradients"
    return "queries" if row.checks.queries else None


def size_plots(
    results: RunResults, key: str = LOST_RATE, remarks: Remarks | None = None
) -> Iterator[Plot]:
    """Plot a figure against the size of `standard_patch`, beside its controls.

    There is a plot for each choice of classes. Each line starts at size 0, with the clean figure.
    """
    clean, remarks = Row(results, CLEAN), remarks or Remarks(false_rows(results))
    aims: dict[str, list[dict[float, AttackRow]]] = {}  # series of patches, each by their size
    for row in patch_rows(results):
        if row.scale is None or row.figure(key) is None:
            continue
        size, series = row.scale[2], aims.setdefault(row.aim, [])
        # Two patches may have one size, such as a fitted and a given one, or two efforts.
        if all(size in patches for patches in series):
            series.append({})
        next(patches for patches in series if size not in patches)[size] = row
    for aim, series in aims.items():
        lines: list[Line] = []
        controls: dict[str, dict[float, Row]] = {}
        for patches in series:
            name = ", ".join(dict.fromkeys(row.attack.family for row in patches.values()))
            if len(series) > 1:
                name = " ".join([name, *dict.fromkeys(efforts(list(patches.values())))]).strip()
            label = remarks.label(name, patches.values())
            lines.append(_budget_line(label, {0: clean, **patches}, key, len(lines)))
            for size, row in patches.items():
                for control in row.controls:
                    kind = control.name.rpartition("/")[2]
                    controls.setdefault(f"{kind} square", {0: clean})[size] = control
        for label, rows in controls.items():
            lines.append(_budget_line(label, rows, key, len(lines)))
        title = f"{title_of(key)} against the patch's size" + (f" ({aim})" if aim else "")
        yield Plot(title, "side, as a share of the box's diagonal", key, lines)


def title_of(key: str) -> str:
    """A figure's name in the title of a plot."""
    return "mAP" if key == MAIN_FIGURE else key


def _budget_line(label: str, rows: Mapping[float, Row], key: str, colour: int) -> Line:
    """`rows` are by their `eps` or size. A control's line is dashed."""
    points = [(eps, rows[eps].figure(key)) for eps in sorted(rows)]
    band = [rows[eps].bounds(key) for eps in sorted(rows)]
    if key == LOST_RATE:  # clean images lose nothing, for certain
        band[0] = 0, 0
    return Line(label, points, colour, dash=int(rows[max(rows)].is_control), band=band)


def budget_charts(results: RunResults) -> Iterator[Chart]:
    """Draw the plots in which an attack has several budgets or efforts. One makes no curve."""
    for plot in budget_plots(results):
        if any(len(line.points) > 2 for line in plot.lines):
            yield Chart.of(plot)
    yield from map(Chart.of, effort_plots(results))


def curve_points(values: Sequence[Figure]) -> Points:
    """Pair the values of a stored curve with their places, which are 0, 0.01, ..., 1."""
    return [(index / 100, value) for index, value in enumerate(values)]


def _curves(results: RunResults, stored: Mapping[str, Sequence[Figure]]) -> dict[str, Points]:
    """The rows' curves, without those of a patch's controls."""
    names = [row.name for row in rows_of(results) if not row.is_patch_control]
    return {name: curve_points(stored[name]) for name in names if name in stored}


def threshold_plots(results: RunResults) -> Iterator[Plot]:
    curves = _curves(results, results.recall_at_threshold)
    if curves:
        title = f"Recall against the threshold (yours is {results.threshold:g}), over all classes"
        if any(row.threat.classes for row in attack_rows(results)):
            title += ", including any that an attack doesn't aim at"
        yield Plot(title, "threshold", "recall", _lines(curves), mark=results.threshold)


def precision_charts(results: RunResults) -> Iterator[Chart]:
    curves = _curves(results, results.precision_at_recall)
    if curves:
        title = "Precision against recall, at IoU 0.5, over all classes"
        yield Chart.of(Plot(title, "recall", "precision", _lines(curves)))


def progress_plots(results: RunResults) -> Iterator[Plot]:
    """One plot for each attack of the config and each objective: objectives share no scale."""
    plots: dict[str, dict[str, list[tuple[int, Figure]]]] = {}
    for row in attack_rows(results):
        for objective, first_step, values in _stretches(row):
            if len(values) > 1:
                title = f"{row.attack.family}: {objective} over its steps"
                points = plots.setdefault(title, {}).setdefault(row.name, [])
                gap = (first_step, None)  # so that no line joins two stretches
                points += [gap, *enumerate(values, first_step)]
    for title, lines in plots.items():
        yield Plot(title, "step", "mean objective", _lines(lines), from_zero=False)


def _stretches(row: AttackRow) -> Iterator[tuple[str, int, list[Figure]]]:
    """Give each stretch of steps under one objective: its name, its first step and its values."""
    first_step = 0
    for member, values in zip(row.threat.members, row.attack.progress_by_member, strict=False):
        yield member.objective, first_step, values
        first_step += member.gradients
    # `standard` changes its objective, so its progress makes no sense without its members.
    if not row.threat.members and not row.version:
        yield "the objective", 0, row.attack.progress


def training_charts(results: RunResults) -> Iterator[Chart]:
    history = dict(results.history)
    losses = history.pop("training/loss", None)
    if losses:
        yield Chart.of(Plot("Training loss", "step", "loss", [Line("", losses)]))
    if history:
        lines = {key.replace("_metrics", "").removesuffix("/map"): history[key] for key in history}
        yield Chart.of(Plot("mAP during training", "step", "map", _lines(lines)))


def _lines(curves: Mapping[str, Points]) -> list[Line]:
    return [Line(label, points, colour) for colour, (label, points) in enumerate(curves.items())]
