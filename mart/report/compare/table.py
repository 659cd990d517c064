"""Several runs' test figures in one table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mart.errors import UserError, first_few
from mart.report.charts import Chart
from mart.report.compare.runs import Run, cautions, differing_settings, load_runs
from mart.report.compare.runs import find_runs as find_runs
from mart.report.effort import column_of, efforts_in
from mart.report.results import RESAMPLES_FILE, Row, rows_of
from mart.report.verdict import FALSE_MARK

_LONG_KEYS = ("map", "map_50")


@dataclass(frozen=True)
class Estimate:
    """A figure or a difference of two, with its 95% interval."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    is_difference: bool = False
    is_false: bool = False  # by the signs in its own run


@dataclass(frozen=True)
class Heading:
    """That of a column of estimates."""

    attack: str
    detail: str  # the budget, the version of `standard`, and the effort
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
    lines: list[Sequence[Cell]] = [[*headings, "version", "effort", "doubt"]]
    for run, effort in zip(runs, efforts_in([run.results for run in runs]), strict=True):
        for position, row in enumerate(rows_of(run.results)):
            line: list[Cell] = [run.name, "" if position else settings[run.name]]
            line += [row.name, row.budget]
            line += [cell for key in _LONG_KEYS for cell in (row.figure(key), row.interval(key))]
            line += [bound for key in _LONG_KEYS for bound in row.bounds(key)]
            doubt = FALSE_MARK if row.name in run.false_rows else ""
            lines.append([*line, row.full_version, effort[row.name], doubt])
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
    efforts = efforts_in([run.results for run in tested])
    rows = {
        run.name: _by_heading(run, metrics, effort)
        for run, effort in zip(tested, efforts, strict=True)
    }
    attacks = list(dict.fromkeys((h.attack, h.detail) for own in rows.values() for h in own))
    headings = [Heading(*attack, metric) for attack in attacks for metric in metrics]
    headings = [each for each in headings if any(each in own for own in rows.values())]
    settings = differing_settings(runs)
    with_settings = with_settings and any(settings.values())

    def line(name: str, own_settings: str, cells: Sequence[Cell]) -> list[Cell]:
        return [name, *([own_settings] if with_settings else []), *cells]

    lines: list[Sequence[Cell]] = [line("run", "settings", headings)]
    for run in tested:
        cells = [_estimate(run, rows[run.name].get(each), each.metric) for each in headings]
        lines.append(line(run.name, settings[run.name], cells))
    notes, caption = list(cautions(runs)), "Ranges are 95% intervals for the choice of images."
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


def _by_heading(run: Run, metrics: Sequence[str], effort: Mapping[str, str]) -> dict[Heading, Row]:
    """An attack shares its column with those of its family, budget, version and effort."""
    found: dict[Heading, Row] = {}
    for row in rows_of(run.results):
        name, budget = column_of(row)
        version = row.full_version and f"version {row.full_version}"
        detail = ", ".join(filter(None, [budget, version, effort[row.name]]))
        for metric in metrics:
            if row.prefix + metric in run.results["metrics"]:
                found[Heading(name, detail, metric)] = row
    return found


def _estimate(run: Run, row: Row | None, metric: str) -> Estimate:
    if row is None:
        return Estimate()
    return Estimate(row.figure(metric), *row.bounds(metric), is_false=row.name in run.false_rows)


def _difference(run: Run, baseline: Run, row: Row | None, base: Row | None, key: str) -> Estimate:
    if (
        not (row and base)
        or (own := row.figure(key)) is None
        or (other := base.figure(key)) is None
    ):
        return Estimate()
    is_false = row.name in run.false_rows or base.name in baseline.false_rows
    mine, theirs = run.resampled(row.prefix + key), baseline.resampled(base.prefix + key)
    low = high = None
    if mine is not None and theirs is not None and run.test_data == baseline.test_data:
        low, high = mine.minus(theirs).interval()
    return Estimate(own - other, low, high, is_difference=True, is_false=is_false)


def _unpaired(runs: Sequence[Run]) -> Iterator[str]:
    if names := [run.name for run in runs if run.resampled("test_metrics/map") is None]:
        yield (
            f"These runs have no resamples, or a damaged {RESAMPLES_FILE}, so their differences "
            f"have no interval: {first_few(names)}. Testing again with resume=RUN fit=false "
            "stores them."
        )
