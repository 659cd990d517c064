"""`report.html`: one file that opens offline, made from the run folder alone."""

import json
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2

from mart.files import write_bytes
from mart.job import repeatable
from mart.report.charts import progress_charts, score_charts, training_charts
from mart.report.results import (
    Results,
    is_synthetic,
    read_examples,
    read_results,
    rows_of,
    shown,
    tested_images,
    training_stages,
)

_GALLERY_BYTES = 6_000_000
_PER_CLASS = "test_metrics/map_per_class/"


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mart.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"shown": shown, "tested_images": tested_images}
    return environment.get_template(template).render(**values)


def render_scores(results: Results) -> str:
    """The table alone, for a notebook."""
    return render("notebook.html", results=results, rows=rows_of(results))


def write_report(run_folder: Path) -> Path:
    results = read_results(run_folder)
    rows = rows_of(results)
    scored = [row for row in rows[1:] if row.figure("map") is not None]
    page = render(
        "report.html",
        results=results,
        rows=rows,
        worst=min(scored, key=lambda row: row.figure("map") or 0, default=None),
        synthetic=is_synthetic(results),
        command=repeatable(results["command"]),  # release 0.1.0 stored it as given
        training=training_stages(results),
        classes=[
            k.removeprefix(_PER_CLASS) for k in results["metrics"] if k.startswith(_PER_CLASS)
        ],
        score_charts=list(score_charts(results)),
        progress_charts=list(progress_charts(results)),
        training_charts=list(training_charts(results)),
        gallery=_gallery(run_folder, results),
    )
    write_bytes(run_folder / "report.html", page.encode(errors="replace"))
    return run_folder / "report.html"


def _gallery(run_folder: Path, results: Results) -> dict[str, list[dict[str, Any]]]:
    """Each attack's worst example, then each one's second worst, for as long as they fit."""
    ranked = [
        [(name, each, len(json.dumps(each))) for each in read_examples(run_folder, name)]
        for name in results["attacks"]
    ]
    gallery: dict[str, list[dict[str, Any]]] = {}
    room = _GALLERY_BYTES
    for places in zip_longest(*ranked):
        for name, example, size in filter(None, places):
            if (room := room - size) >= 0:
                gallery.setdefault(name, []).append(example)
    return gallery
