"""The table for readers: several runs' test figures side by side. `formats.py` writes it out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from mart.errors import UserError, first_few
from mart.report.charts import Chart
from mart.report.compare.columns import Heading, headings_in_order, rows_by_heading
from mart.report.compare.estimates import Estimate, Side, difference, estimate
from mart.report.compare.groups import Group
from mart.report.compare.notes import cautions, unpaired
from mart.report.compare.settings import own_overrides
from mart.report.compare.verdicts import verdict
from mart.report.effort import WORK_KEYS
from mart.report.rows import Row, attack_rows, rows_of
from mart.report.sentences import tested_images
from mart.storage.results import RunResults

COUNTS = (" count", " out of")  # end the names of a figure's two counts in CSV

Cell = str | float | Estimate | Heading | None


@dataclass
class Comparison:
    lines: list[Sequence[Cell]]  # the headings first
    notes: list[str]
    caption: str = ""
    verdicts: list[str] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)


def side_by_side(
    groups: Sequence[Group],
    keys: Sequence[str],
    *,
    baseline: Group | None = None,
    baseline_attack: str | None = None,
    with_settings: bool = False,
) -> Comparison:
    """Give a line for each group, and a column for each attack and figure.

    Args:
        keys: The figures. By default they are `map`, the clean figures at the threshold, and each
            attack's `lost_rate`.
        baseline: Each other group gets a further line, with its difference from this one.
        baseline_attack: Each group gets a further line, with each attack's difference from this.
        with_settings: Whether single runs, which are named by their folders, show their settings.
    """
    tested = [group for group in groups if group.results.has_test]
    if baseline is not None and not baseline.results.has_test:
        raise UserError(f"--baseline {baseline.runs[0].folder} ran no test.")
    all_results = [group.results for group in tested]
    _require_known(keys, baseline_attack, all_results)
    rows = dict(zip([g.name for g in tested], rows_by_heading(all_results, keys), strict=True))
    headings = headings_in_order([heading for own in rows.values() for heading in own], keys)
    about = _second_column(tested, with_settings)

    def line(name: str, own: Group | None, cells: Sequence[Cell]) -> list[Cell]:
        return [name, *(column[own.name] if own else "" for column in about.values()), *cells]

    table = Comparison([["run", *about, *headings]], list(cautions(groups)), _caption(tested, keys))
    for group in tested:
        own = rows[group.name]
        cells = [estimate(Side(group, own[h].name), h.key) if h in own else None for h in headings]
        table.lines.append(line(group.name, group, [cell or Estimate() for cell in cells]))

    for group in tested:
        if baseline is None or group is baseline:
            continue
        found = _differences(group, rows[group.name], baseline, rows[baseline.name])
        table.lines.append(line(f"{group.name} minus {baseline.name}", None, _at(headings, found)))
        table.verdicts += verdict(group, baseline, found, keys)
    for group in tested:
        if baseline_attack is None:
            continue
        base_rows = _baseline_attack_rows(baseline_attack, rows[group.name])
        found = _differences(group, rows[group.name], group, base_rows)
        name = f"{group.name}: each attack minus {baseline_attack}"
        table.lines.append(line(name, None, _at(headings, found)))
    if baseline is not None or baseline_attack is not None:
        table.notes += unpaired(tested)
        table.caption += " A difference is paired: both sides are scored on each resample."
    return table


def _require_known(keys: Sequence[str], attack: str | None, runs: Sequence[RunResults]) -> None:
    rows = [row for results in runs for row in rows_of(results)]
    for key in keys:
        if rows and key not in WORK_KEYS and not any(row.has(key) for row in rows):
            raise UserError(
                f"--metrics {key} is no figure of these runs. Give what follows the attack's "
                "name in a key, such as map, lost_rate, map_per_class/NAME or errors/missed, or "
                f"one of {', '.join(WORK_KEYS)}."
            )
    attacks = [row for results in runs for row in attack_rows(results)]
    names = dict.fromkeys(name for row in attacks for name in (row.attack.family, row.name))
    if attack is not None and attack not in names:
        known = f"Give one of {first_few(names, 10)}." if names else "They have none."
        raise UserError(f"--baseline-attack {attack} is no attack of these runs. {known}")


def _second_column(groups: Sequence[Group], with_settings: bool) -> dict[str, dict[str, str]]:
    """Give its heading and its cell for each group's name, if there is anything to say."""
    if any(len(group.runs) > 1 for group in groups):
        return {"seeds": {group.name: str(len(group.runs)) for group in groups}}
    if not with_settings or not groups:
        return {}
    settings = own_overrides([group.results for group in groups])
    names = [group.name for group in groups]
    return {"settings": dict(zip(names, settings, strict=True))} if any(settings) else {}


def _at(headings: Sequence[Heading], found: Mapping[Heading, Estimate]) -> list[Cell]:
    return [found.get(heading, Estimate()) for heading in headings]


def _differences(
    group: Group, rows: Mapping[Heading, Row], base: Group, base_rows: Mapping[Heading, Row]
) -> dict[Heading, Estimate]:
    return {
        heading: difference(Side(group, row.name), Side(base, base_rows[heading].name), heading.key)
        for heading, row in rows.items()
        if heading in base_rows
    }


def _baseline_attack_rows(name: str, rows: Mapping[Heading, Row]) -> dict[Heading, Row]:
    """Give, for the columns of one run's other attacks, the attack `name` at the same budget."""
    found: dict[Heading, Row] = {}
    for heading, row in rows.items():
        named = [
            each for each in attack_rows(row.results) if name in (each.name, each.attack.family)
        ]
        alike = [each for each in named if each.budget == row.budget]
        alike = [each for each in alike if each.aim == row.aim or each.is_control or row.is_control]
        alike = [each for each in alike if each.name == name] or alike  # a name before a family
        if len(alike) > 1:
            raise UserError(
                f"--baseline-attack {name} ran with several efforts at one budget. Give one of "
                f"{first_few((each.name for each in alike), 10)}."
            )
        if alike and alike[0].name != row.name:
            found[heading] = alike[0]
    return found


def _caption(groups: Sequence[Group], keys: Sequence[str]) -> str:
    return " ".join(_caption_sentences(groups, keys)) if groups else ""


def _caption_sentences(groups: Sequence[Group], keys: Sequence[str]) -> Iterator[str]:
    images = dict.fromkeys(tested_images(group.results) for group in groups)
    yield f"The figures are of {', or of '.join(images)}."
    if any(len(group.runs) > 1 for group in groups):
        yield "A row with several seeds has their mean ± their standard deviation."
        yield "Ranges are 95% intervals for the choice of images, and of those seeds."
    else:
        yield "Ranges are 95% intervals for the choice of images."
    if len({group.results.threshold for group in groups}) == 1:
        yield f"The threshold is {groups[0].results.threshold:g}."
    single = [group.results for group in groups if len(group.runs) == 1]
    if any(row.parts > 1 for results in single for row in rows_of(results)):
        yield "Counts are means over an attack's views or parts."
    if work := [key for key in keys if key in WORK_KEYS]:
        yield f"The {' and '.join(work)} are means for one image."
