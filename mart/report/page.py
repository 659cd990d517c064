"""`report.html`: one file that opens offline, made from the run folder alone."""

import json
import os
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2

from mart.errors import first_few
from mart.report import charts, failures
from mart.report.checks import false_figure_signs, false_rows
from mart.report.headline import attack_sentences, corruption_sentences
from mart.report.labels import caption_of, place_labels
from mart.report.outputs import write_page
from mart.report.results import (
    Results,
    Row,
    example_files,
    is_synthetic,
    read_examples,
    read_to_publish,
    rows_of,
    shown,
    tested_images,
    training_stages,
    whole_examples,
)
from mart.report.text import printable
from mart.report.verdict import FALSE_MARK, strongest_by_budget, verdict, why_no_intervals
from mart.storage.commands import repeatable
from mart.storage.privacy import without_home

_GALLERY_BYTES = 6_000_000


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mart.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        each.__name__: each
        for each in (shown, count_shown, tested_images, caption_of, place_labels)
    }
    return printable(environment.get_template(template).render(false_mark=FALSE_MARK, **values))


def count_shown(count: float | None) -> str:
    """A mean over the parts of an attack need not be whole."""
    return "-" if count is None else f"{count:,.1f}".removesuffix(".0")


def render_scores(results: Results) -> str:
    """The table alone, for a notebook."""
    rows, false = rows_of(results), false_rows(results)
    return render("notebook.html", results=results, rows=rows, false_rows=false)


def write_report(run_folder: Path) -> Path:
    results = read_to_publish(run_folder)
    rows = rows_of(results)
    signs = [sign.reason for sign in false_figure_signs(results)]
    warnings = [each for each in results["warnings"] if not each.startswith(tuple(signs))]
    leading = [*rows[:1], *strongest_by_budget(results)]
    page = render(
        "report.html",
        results=results,
        rows=rows,
        synthetic=is_synthetic(results),
        command=repeatable(results["command"]),  # release 0.1.0 stored it as given
        training=training_stages(results),
        headline=[*attack_sentences(results), *corruption_sentences(results)],
        verdict=verdict(results),
        doubtful=bool(signs),
        false_rows=false_rows(results),
        why_no_intervals=why_no_intervals(results),
        warnings=[*warnings, *_damaged_examples(run_folder, rows[1:])],
        budget_charts=list(charts.budget_charts(results)),
        leading=[row.name for row in leading],
        error_kinds=failures.ERROR_KINDS,
        costliest_errors=list(failures.costliest_errors(leading)),
        sizes=failures.size_groups(results),
        classes=failures.class_groups(rows) if rows else [],
        confusions={r.name: failures.confusion_of(r) for r in rows if results.get("diagnosis")},
        gallery=_gallery(run_folder, [*leading[1:], *rows[1:]]),
        precision_charts=list(charts.precision_charts(results)),
        progress_charts=[charts.Chart.of(plot) for plot in charts.progress_plots(results)],
        training_charts=list(charts.training_charts(results)),
    )
    write_page(run_folder / "report.html", page.encode())
    return run_folder / "report.html"


def _damaged_examples(run_folder: Path, rows: list[Row]) -> list[str]:
    damaged: list[Path] = []
    for row in rows:
        whole = whole_examples(run_folder, row.name)
        damaged += [path for path in example_files(run_folder, row.name) if path not in whole]
    if not damaged:
        return []
    names = first_few((os.path.relpath(path, run_folder) for path in damaged), 10)
    return [f"These files are damaged, so the gallery lacks their images: {names}."]


def _gallery(run_folder: Path, rows: list[Row]) -> dict[str, list[dict[str, Any]]]:
    """Each attack's worst example, then each one's second worst, for as long as they fit."""
    names = dict.fromkeys(row.name for row in rows if not row.is_control or row.corruptions[0])
    ranked = [
        [(name, each, len(json.dumps(each))) for each in read_examples(run_folder, name)]
        for name in names
    ]
    gallery: dict[str, list[dict[str, Any]]] = {}
    room = _GALLERY_BYTES
    for places in zip_longest(*ranked):
        for name, example, size in filter(None, places):
            if (room := room - size) >= 0:
                file_name = without_home(example["file_name"])
                gallery.setdefault(name, []).append(example | {"file_name": file_name})
    return gallery
