"""`report.html`: one file that opens offline, made from the run folder alone."""

import json
import os
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import jinja2

from mart.errors import first_few
from mart.report import charts, failures, sentences
from mart.report.checks import FALSE_MARK, false_figure_signs, false_rows
from mart.report.examples import damaged_example_files, load_examples
from mart.report.hardening import change_lines, verdict_of
from mart.report.headline import headline, strongest_by_budget
from mart.report.outputs import write_page
from mart.report.patches import patch_sections
from mart.report.pictures import caption_of, place_labels
from mart.report.results import read_to_publish
from mart.report.rows import (
    AttackRow,
    attack_rows,
    count_shown,
    is_at_threshold,
    keys_with_intervals,
    rows_of,
    shown,
    summary_keys,
    threshold_keys,
)
from mart.report.text import printable
from mart.storage.examples import Example
from mart.storage.files import as_plain
from mart.storage.privacy import without_home
from mart.storage.results import RunResults

_GALLERY_BYTES = 6_000_000  # so that the page can be mailed
_STAGES = {"training": "throughput", "validation": "throughput/val", "test": "throughput/test"}
# By the speed monitor's key: the column's label, and its unit.
_SPEEDS = {
    "samples_per_sec": ("images/s", 1),
    "attack_steps_per_sec": ("attack steps/s", 1),
    "flops_per_sec": ("GFLOP/s", 1e9),
    "device/mfu": ("% of peak FLOP/s", 0.01),
}


def render(template: str, **values: object) -> str:
    """Fill one of `templates/`. Every value is escaped, since most of them are users' text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mart.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "shown": shown,
        "count_shown": count_shown,
        "tested_images": sentences.tested_images,
        "caption_of": caption_of,
        "place_labels": place_labels,
    }
    return printable(environment.get_template(template).render(false_mark=FALSE_MARK, **values))


def render_scores(results: RunResults) -> str:
    """The tables and the headline alone, for a notebook."""
    return render(
        "notebook.html",
        results=results,
        rows=rows_of(results),
        keys=summary_keys(results),
        with_intervals=keys_with_intervals(results),
        false_rows=false_rows(results),
        headline=headline(results),
        threshold_keys=threshold_keys(results),
        table_notes=list(sentences.table_notes(results)),
        classes=failures.leading_classes(results),
    )


def write_report(run_folder: Path) -> Path:
    results = read_to_publish(run_folder)
    rows, attacks = rows_of(results), attack_rows(results)
    strongest = strongest_by_budget(results)
    leading = [*rows[:1], *strongest]
    signs = tuple(sign.reason for sign in false_figure_signs(results))
    # The verdict has the signs already.
    warnings = [warning for warning in results.warnings if not warning.startswith(signs)]
    diagnosed = [row for row in rows if not row.is_patch_control]
    confusions = {}
    if results.diagnosis is not None:
        for row in diagnosed:
            confusions[row.name] = failures.confusion_of(results.diagnosis, row.name)
    by_class = {
        each: failures.class_groups(results, each) for each in results.figures_in("classes")
    }
    at_threshold = [each for each in by_class if is_at_threshold(results, each.key)]
    page = render(
        "report.html",
        results=results,
        rows=rows,
        diagnosed=diagnosed,
        keys=summary_keys(results),
        hardening_lines=change_lines(results.hardening) if results.hardening else [],
        hardening_verdict=verdict_of(results.hardening) if results.hardening else [],
        training=sentences.training_stages(results),
        headline=headline(results),
        verdict=sentences.verdict(results),
        doubtful=bool(signs),
        false_rows=false_rows(results),
        why_no_intervals=sentences.why_no_intervals(results),
        warnings=[*warnings, *_damaged_examples(run_folder, attacks)],
        budget_charts=list(charts.budget_charts(results)),
        threshold_keys=threshold_keys(results),
        table_notes=list(sentences.table_notes(results)),
        threshold_charts=[charts.Chart.of(plot) for plot in charts.threshold_plots(results)],
        threshold_tables={each: by_class[each] for each in at_threshold},
        patches=patch_sections(run_folder, results),
        size_charts=[charts.Chart.of(plot) for plot in charts.size_plots(results)],
        leading=[row.name for row in leading],
        costliest_errors=list(failures.costliest_errors(leading)),
        sizes=failures.size_groups(results),
        class_tables={each: by_class[each] for each in by_class if each not in at_threshold},
        confusions=confusions,
        gallery=_gallery(run_folder, [*strongest, *attacks]),
        precision_charts=list(charts.precision_charts(results)),
        progress_charts=[charts.Chart.of(plot) for plot in charts.progress_plots(results)],
        training_charts=list(charts.training_charts(results)),
        speed_labels=[label for label, _ in _SPEEDS.values()],
        speeds=_speeds(results),
    )
    path = run_folder / "report.html"
    write_page(path, page.encode())
    return path


def _speeds(results: RunResults) -> dict[str, list[str]]:
    """Give the cells of each stage that the speed monitor has measured."""
    speeds = {}
    for stage, prefix in _STAGES.items():
        cells = []
        for key, (_, unit) in _SPEEDS.items():
            value = results.throughput.get(f"{prefix}/{key}")
            cells.append("" if value is None else f"{value / unit:,.2f}")
        if any(cells):
            speeds[stage] = cells
    return speeds


def _damaged_examples(run_folder: Path, rows: Sequence[AttackRow]) -> list[str]:
    attacks = [row.name for row in rows]
    damaged = [
        path for name in attacks for path in damaged_example_files(run_folder, name, attacks)
    ]
    if not damaged:
        return []
    names = first_few((os.path.relpath(path, run_folder) for path in damaged), 10)
    return [f"These files are damaged, so the gallery lacks their images: {names}."]


def _gallery(run_folder: Path, rows: Sequence[AttackRow]) -> dict[str, list[Example]]:
    """Take each attack's worst example, then each one's second worst, for as long as they fit."""
    names = dict.fromkeys(row.name for row in rows if row.is_corruptions or not row.is_control)
    ranked = [load_examples(run_folder, name, [row.name for row in rows]) for name in names]
    gallery: dict[str, list[Example]] = {}
    room = _GALLERY_BYTES
    for examples in zip_longest(*ranked):
        for name, example in zip(names, examples, strict=True):
            if example is None:
                continue
            room -= len(json.dumps(as_plain(example)))
            if room < 0:
                return gallery
            example.file_name = without_home(example.file_name)
            gallery.setdefault(name, []).append(example)
    return gallery
