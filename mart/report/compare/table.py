"""Several runs' test figures in one table. `formats.py` writes it out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from mart.errors import UserError, first_few
from mart.report.charts import Chart
from mart.report.checks import FALSE_MARK
from mart.report.compare.columns import (
    column_of,
    depends_on_threshold,
    efforts_in,
    thresholds_differ,
)
from mart.report.compare.runs import Run, cautions, differing_settings
from mart.report.results import RESAMPLES_FILE
from mart.report.rows import (
    LOST_RATE,
    MAIN_FIGURE,
    Row,
    is_at_threshold,
    rows_of,
    summary_keys,
    threshold_keys,
)
from mart.types import CLEAN

COUNTS = (" count", " out of")  # end the names of a figure's two counts in CSV


@dataclass(frozen=True)
class Estimate:
    """A figure or a difference of two, with its 95% interval."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    is_difference: bool = False
    is_false: bool = False  # by the signs in its own run
    counts: tuple[float, float] | None = None  # of which a figure at the threshold is the ratio


@dataclass(frozen=True)
class Heading:
    """What a column of estimates holds: one figure under one attack."""

    attack: str
    detail: str  # the budget, the aim, the version, the effort, and a threshold that differs
    key: str
    row: str = field(default="", compare=False)  # the attack's name in a run that has it


Cell = str | float | Estimate | Heading | None


@dataclass
class Comparison:
    lines: list[Sequence[Cell]]  # the headings first
    notes: list[str]
    caption: str = ""
    charts: list[Chart] = field(default_factory=list)


def long_table(runs: Sequence[Run]) -> Comparison:
    """The table for programs: a line for each run and attack, with the summary's figures."""
    keys = list(dict.fromkeys(key for run in runs for key in summary_keys(run.results)))
    headings = ["run", "settings", "attack", "budget"]
    headings += [f"{key}{part}" for key in keys for part in ("", " 95%")]
    headings += [f"{key} {bound}" for key in keys for bound in ("low", "high")]
    headings += ["version", "effort", "doubt", "aim", "threshold"]
    counted = list(dict.fromkeys(key for run in runs for key in threshold_keys(run.results)))
    headings += [f"{key}{part}" for key in counted for part in ("", " low", " high", *COUNTS)]
    lines: list[Sequence[Cell]] = [headings]

    settings = differing_settings(runs)
    for run, efforts in zip(runs, efforts_in([run.results for run in runs]), strict=True):
        for position, row in enumerate(rows_of(run.results)):
            own_settings = settings[run.name] if position == 0 else ""
            line: list[Cell] = [run.name, own_settings, row.name, row.budget]
            for key in keys:
                line += [row.figure(key), row.interval(key)]
            for key in keys:
                line += row.bounds(key)
            doubt = FALSE_MARK if row.name in run.false_rows else ""
            line += [row.version, efforts.get(row.name, ""), doubt, row.aim, run.results.threshold]
            for key in counted:
                line += [row.figure(key), *row.bounds(key), *(row.counts(key) or (None, None))]
            lines.append(line)
    return Comparison(lines, list(cautions(runs)))


def side_by_side(
    runs: Sequence[Run], keys: Sequence[str], baseline: Run | None, *, with_settings: bool
) -> Comparison:
    """The table for readers: a line for each run, and a column for each attack and figure.

    Without `keys`, it has `map`, the clean figures at the threshold, and each attack's `lost_rate`.
    With a `baseline`, each other run gets a second line with its difference from that run.
    """
    tested = [run for run in runs if run.results.has_test]
    if baseline is not None and not baseline.results.has_test:
        raise UserError(f"--baseline {baseline.folder} ran no test.")
    _require_known(keys, tested)
    efforts = efforts_in([run.results for run in tested])
    name_thresholds = thresholds_differ([run.results for run in tested])
    rows = {
        run.name: _rows_by_heading(run, keys, own, name_threshold=name_thresholds)
        for run, own in zip(tested, efforts, strict=True)
    }
    headings = _in_order([heading for own in rows.values() for heading in own], keys)
    settings = differing_settings(runs)
    with_settings = with_settings and any(settings.values())

    def line(name: str, own_settings: str, cells: Sequence[Cell]) -> list[Cell]:
        return [name, own_settings, *cells] if with_settings else [name, *cells]

    lines: list[Sequence[Cell]] = [line("run", "settings", headings)]
    for run in tested:
        cells = [_estimate(run, rows[run.name].get(heading), heading.key) for heading in headings]
        lines.append(line(run.name, settings[run.name], cells))
    notes, caption = list(cautions(runs)), "Ranges are 95% intervals for the choice of images."
    if tested and not name_thresholds:
        caption += f" The threshold is {tested[0].results.threshold:g}."
    if any(row.parts > 1 for own in rows.values() for row in own.values()):
        caption += " Counts are means over an attack's views or parts."
    if baseline is None:
        return Comparison(lines, notes, caption)

    for run in tested:
        if run is baseline:
            continue
        cells = []
        for heading in headings:
            row, base = rows[run.name].get(heading), rows[baseline.name].get(heading)
            cells.append(_difference(run, row, baseline, base, heading.key))
        lines.append(line(f"{run.name} minus {baseline.name}", "", cells))
    notes += _unpaired(tested)
    caption += " A difference is paired: both runs are scored on each resample."
    return Comparison(lines, notes, caption)


def _require_known(keys: Sequence[str], runs: Sequence[Run]) -> None:
    rows = [row for run in runs for row in rows_of(run.results)]
    for key in keys:
        if rows and not any(row.has(key) for row in rows):
            raise UserError(
                f"--metrics {key} is no figure of these runs. Give what follows the attack's "
                "name in a key, such as map, lost_rate, map_per_class/NAME or errors/missed."
            )


def _rows_by_heading(
    run: Run, keys: Sequence[str], efforts: Mapping[str, str], *, name_threshold: bool
) -> dict[Heading, Row]:
    """An attack shares its column with those of its family, budget, aim, version and effort."""
    found: dict[Heading, Row] = {}
    for row in rows_of(run.results):
        name, budget = column_of(row)
        version = f"version {row.version}" if row.version else ""
        detail = ", ".join(filter(None, [budget, version, efforts.get(row.name)]))
        at_threshold = ", ".join(filter(None, [detail, f"threshold {run.results.threshold:g}"]))
        for key in filter(row.has, keys or _default_keys(row)):
            is_apart = name_threshold and depends_on_threshold(row, key)
            found[Heading(name, at_threshold if is_apart else detail, key, row.name)] = row
    return found


def _default_keys(row: Row) -> list[str]:
    if row.name == CLEAN:
        return [MAIN_FIGURE, *filter(row.shows, threshold_keys(row.results))]
    return [MAIN_FIGURE, LOST_RATE]


def _in_order(headings: Sequence[Heading], keys: Sequence[str]) -> list[Heading]:
    """Give each heading once: the attacks as they first appear, and for each the `keys`."""
    attacks = dict.fromkeys((heading.attack, heading.detail) for heading in headings)
    keys = keys or list(dict.fromkeys(heading.key for heading in headings))
    possible = [Heading(attack, detail, key) for attack, detail in attacks for key in keys]
    ordered = [headings[headings.index(each)] for each in possible if each in headings]
    return sorted(ordered, key=lambda heading: heading.attack != CLEAN)


def _estimate(run: Run, row: Row | None, key: str) -> Estimate:
    if row is None:
        return Estimate()
    counts = row.counts(key) if is_at_threshold(run.results, key) else None
    is_false = row.name in run.false_rows
    return Estimate(row.figure(key), *row.bounds(key), is_false=is_false, counts=counts)


def _difference(run: Run, row: Row | None, baseline: Run, base: Row | None, key: str) -> Estimate:
    """Its interval is a paired bootstrap's, so both runs must have scored the same images."""
    if row is None or base is None:
        return Estimate()
    own, other = row.figure(key), base.figure(key)
    if own is None or other is None:
        return Estimate()
    is_false = row.name in run.false_rows or base.name in baseline.false_rows
    mine, theirs = run.resampled(row.prefix + key), baseline.resampled(base.prefix + key)
    low = high = None
    if mine is not None and theirs is not None and run.test_data == baseline.test_data:
        low, high = mine.minus(theirs).interval()
    return Estimate(own - other, low, high, is_difference=True, is_false=is_false)


def _unpaired(runs: Sequence[Run]) -> Iterator[str]:
    names = [run.name for run in runs if run.resampled(f"test_metrics/{MAIN_FIGURE}") is None]
    if names:
        yield (
            f"These runs have no resamples, or a damaged {RESAMPLES_FILE}, so their differences "
            f"have no interval: {first_few(names)}. Testing again with resume=RUN fit=false "
            "stores them."
        )
