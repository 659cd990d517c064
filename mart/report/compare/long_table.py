"""The table for programs: a line for each run and attack, with every cell that can be filled."""

from collections.abc import Sequence

from mart.report.checks import FALSE_MARK
from mart.report.compare.columns import efforts_in
from mart.report.compare.groups import Group
from mart.report.compare.settings import UNSET, own_overrides, seed_of, settings_of, varied_keys
from mart.report.compare.table import COUNTS, Cell, Comparison
from mart.report.effort import WORK_KEYS, work_per_image
from mart.report.rows import rows_of, summary_keys, threshold_keys


def long_table(groups: Sequence[Group]) -> Comparison:
    runs = [run for group in groups for run in group.runs]
    group_names = [group.name for group in groups for _ in group.runs]
    all_results = [run.results for run in runs]
    overrides, efforts = own_overrides(all_results), efforts_in(all_results)
    settings = [settings_of(results) for results in all_results]

    keys = list(dict.fromkeys(key for results in all_results for key in summary_keys(results)))
    counted = list(dict.fromkeys(key for results in all_results for key in threshold_keys(results)))
    headings = ["run", "settings", "attack", "budget"]
    headings += [f"{key}{part}" for key in keys for part in ("", " 95%")]
    headings += [f"{key} {bound}" for key in keys for bound in ("low", "high")]
    headings += ["version", "effort", "doubt", "aim", "threshold"]
    headings += [f"{key}{part}" for key in counted for part in ("", " low", " high", *COUNTS)]
    headings += [*WORK_KEYS, "group", "seed", "test seed"]
    varied = [key for key in varied_keys(settings) if key not in headings]

    lines: list[Sequence[Cell]] = [[*headings, *varied]]
    for place, run in enumerate(runs):
        for row in rows_of(run.results):
            line: list[Cell] = [run.name, overrides[place], row.name, row.budget]
            for key in keys:
                line += [row.figure(key), row.interval(key)]
            for key in keys:
                line += row.bounds(key)
            doubt = FALSE_MARK if row.name in run.false_rows else ""
            line += [row.version or row.revision, efforts[place].get(row.name, ""), doubt]
            line += [row.aim, run.results.threshold]
            for key in counted:
                line += [row.figure(key), *row.bounds(key), *(row.counts(key) or (None, None))]
            line += [work_per_image(run.results, row.name, key) for key in WORK_KEYS]
            line += [group_names[place], seed_of(run.results), run.results.seed]
            lines.append([*line, *(settings[place].get(key, UNSET) for key in varied)])
    return Comparison(lines, notes=[])
