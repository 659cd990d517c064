"""`report.html`: one file that opens offline, made from the run folder alone."""

import json
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2

from mart.files import write_bytes
from mart.job import repeatable
from mart.report import charts, failures
from mart.report.checks import false_figure_signs
from mart.report.headline import attack_sentences, corruption_sentences
from mart.report.labels import caption_of, place_labels
from mart.report.results import (
    Results,
    Row,
    is_synthetic,
    read_examples,
    read_results,
    rows_of,
    shown,
    tested_images,
    training_stages,
)
from mart.report.verdict import strongest_by_budget, verdict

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
    return environment.get_template(template).render(**values)


def count_shown(count: float | None) -> str:
    """A mean over the parts of an attack need not be whole."""
    return "-" if count is None else f"{count:,.1f}".removesuffix(".0")


def render_scores(results: Results) -> str:
    """The table alone, for a notebook."""
    return render("notebook.html", results=results, rows=rows_of(results))


def write_report(run_folder: Path) -> Path:
    results = read_results(run_folder)
    rows = rows_of(results)
    signs = list(false_figure_signs(results))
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
        warnings=[each for each in results["warnings"] if each not in signs],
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
    write_bytes(run_folder / "report.html", page.encode(errors="replace"))
    return run_folder / "report.html"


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
                gallery.setdefault(name, []).append(example)
    return gallery
