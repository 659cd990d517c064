"""Several runs' test figures in one table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mart.errors import UserError, first_few
from mart.report.charts import Chart
from mart.report.results import Row, rows_of
from mart.report.runs import Run, cautions, differing_settings, load_runs, middle_95
from mart.report.runs import find_runs as find_runs

_LONG_KEYS = ("map", "map_50")


@dataclass(frozen=True)
class Estimate:
    """A figure or a difference of two, with its 95% interval."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    is_difference: bool = False


@dataclass(frozen=True)
class Heading:
    """That of a column of estimates."""

    attack: str
    detail: str  # the budget, and the version of `standard`
    metric: str


Cell = str | float | Estimate | Heading | None


@dataclass
class Comparison:
    lines: list[Sequence[Cell]]  # the headings first
    notes: list[str]
    caption: str = ""
    charts: list[Chart] = field(default_factory=list)


def compare(folders: Sequence[Path]) -> Comparison:
    """The long table, for programs: a line for each run and attack."""
    runs = load_runs(folders)
    settings = differing_settings(runs)
    headings = ["run", "settings", "attack", "budget"]
    headings += [f"{key}{part}" for key in _LONG_KEYS for part in ("", " 95%")]
    headings += [f"{key} {bound}" for key in _LONG_KEYS for bound in ("low", "high")]
    lines: list[Sequence[Cell]] = [headings]
    for run in runs:
        for position, row in enumerate(rows_of(run.results)):
            line: list[Cell] = [run.name, "" if position else settings[run.name]]
            line += [row.name, row.budget]
            line += [cell for key in _LONG_KEYS for cell in (row.figure(key), row.interval(key))]
            lines.append([*line, *(bound for key in _LONG_KEYS for bound in row.bounds(key))])
    return Comparison(lines, list(cautions(runs)))


def side_by_side(
    runs: Sequence[Run],
    metrics: Sequence[str] = ("map",),
    baseline: Run | None = None,
    *,
    with_settings: bool = True,
) -> Comparison:
    """The table for readers: a row for each run, and a column for each attack and metric."""
    tested = [run for run in runs if rows_of(run.results)]
    if baseline is not None and not rows_of(baseline.results):
        raise UserError(f"--baseline {baseline.folder} ran no test.")
    _require_known(metrics, tested)
    rows = {run.name: _by_heading(run, metrics) for run in tested}
    attacks = list(dict.fromkeys((h.attack, h.detail) for own in rows.values() for h in own))
    headings = [Heading(*attack, metric) for attack in attacks for metric in metrics]
    headings = [each for each in headings if any(each in own for own in rows.values())]
    settings = differing_settings(runs)
    with_settings = with_settings and any(settings.values())

    def line(name: str, own_settings: str, cells: Sequence[Cell]) -> list[Cell]:
        return [name, *([own_settings] if with_settings else []), *cells]

    lines: list[Sequence[Cell]] = [line("run", "settings", headings)]
    for name, own in rows.items():
        cells = [_estimate(own.get(heading), heading.metric) for heading in headings]
        lines.append(line(name, settings[name], cells))
    notes, caption = list(cautions(runs)), "Ranges are 95% intervals from resampling the images."
    if baseline is not None:
        for run in (run for run in tested if run is not baseline):
            pairs = [
                (rows[run.name].get(h), rows[baseline.name].get(h), h.metric) for h in headings
            ]
            cells = [_difference(run, baseline, *pair) for pair in pairs]
            lines.append(line(f"{run.name} minus {baseline.name}", "", cells))
        notes += _unpaired(tested)
        caption += " A difference is paired: both runs are scored on each resample."
    return Comparison(lines, notes, caption)


def _require_known(metrics: Sequence[str], runs: Sequence[Run]) -> None:
    rows = [row for run in runs for row in rows_of(run.results)]
    for metric in metrics if rows else ():
        if not any(row.prefix + metric in row.results["metrics"] for row in rows):
            raise UserError(
                f"--metrics {metric} is no figure of these runs. Give what follows the attack's "
                "name in a key, such as map, map_50, map_per_class/NAME or errors/missed."
            )


def _by_heading(run: Run, metrics: Sequence[str]) -> dict[Heading, Row]:
    """An attack shares its column with those of its family, budget and version in other runs."""
    found: dict[Heading, Row] = {}
    rows = rows_of(run.results)
    kinds = [(row.attack.get("family", row.name), row.budget) for row in rows]
    for row, kind in zip(rows, kinds, strict=True):
        name = kind[0] if kinds.count(kind) == 1 else row.name
        detail = row.budget + (f", version {row.version}" if row.version else "")
        for metric in metrics:
            if row.prefix + metric in run.results["metrics"]:
                found[Heading(name, detail, metric)] = row
    return found


def _estimate(row: Row | None, metric: str) -> Estimate:
    return Estimate() if row is None else Estimate(row.figure(metric), *row.bounds(metric))


def _difference(run: Run, baseline: Run, row: Row | None, base: Row | None, key: str) -> Estimate:
    if (
        not (row and base)
        or (own := row.figure(key)) is None
        or (other := base.figure(key)) is None
    ):
        return Estimate()
    mine, theirs = run.resamples(row.prefix + key), baseline.resamples(base.prefix + key)
    if mine is None or theirs is None or run.test_data != baseline.test_data:
        return Estimate(own - other, is_difference=True)
    # The shorter list of resamples is the beginning of the longer one.
    low, high = middle_95(mine[: len(theirs)] - theirs[: len(mine)])
    return Estimate(own - other, low, high, is_difference=True)


def _unpaired(runs: Sequence[Run]) -> Iterator[str]:
    if names := [run.name for run in runs if run.resamples("test_metrics/map") is None]:
        yield (
            f"These runs stored no resamples, so their differences have no interval: "
            f"{first_few(names)}. Testing again with resume=RUN fit=false stores them."
        )
