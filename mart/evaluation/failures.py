"""What a test stores of why the detector fails: in `results.json`, and for each image."""

from collections import Counter
from typing import Any

import numpy as np

from mart.evaluation.parts import mean_array, pooled
from mart.evaluation.scoreboard import Scoreboard
from mart.evaluation.store.folder import RunFolder
from mart.metrics.diagnosis import object_counts
from mart.metrics.records import Array
from mart.report.spreadsheets import csv_text
from mart.storage.files import write_bytes
from mart.types import CLEAN


def describe_failures(folder: RunFolder, board: Scoreboard) -> dict[str, Any]:
    split, clean = folder.split, board.records[CLEAN]
    names = {label: name for label, name in enumerate(split.class_names, start=1) if name}
    names |= {label: each["name"] for label, each in split.categories(clean).items()}
    confusions: dict[str, Any] = {name: each.confusion for name, each in board.diagnoses.items()}
    return {
        "names": {str(label): name for label, name in sorted(names.items())},
        "objects": object_counts(clean),
        "counts": {
            name: {key: values.sum().item() for key, values in own.items()}
            for name, own in _counts_by_image(board).items()
        },
        "confusion": pooled(confusions, _mean_confusion),
    }


def write_image_table(folder: RunFolder, board: Scoreboard) -> None:
    split, clean = folder.split, board.records[CLEAN]
    places = [split.index_of(number) for number in clean.image_ids.tolist()]
    columns = {
        "image_id": [split.own_id(place) for place in places],
        "file_name": [split.file_name(place) for place in places],
        "objects": _by_image(board, clean.is_object).tolist(),
    }
    for name, own in _counts_by_image(board).items():
        columns |= {f"{name}/{key}": values.tolist() for key, values in own.items()}
    rows = sorted(zip(places, *columns.values(), strict=True))
    text = csv_text([columns, *(row[1:] for row in rows)])
    write_bytes(folder.path / "images.csv", text.encode(errors="replace"))


def _counts_by_image(board: Scoreboard) -> dict[str, dict[str, Array]]:
    is_object, counts = board.records[CLEAN].is_object, {}
    for name, diagnosis in board.diagnoses.items():
        counts[name] = {
            "found": _by_image(board, diagnosis.found),
            "missed": _by_image(board, is_object & ~diagnosis.found),
            "false": diagnosis.false,
        }
        if name != CLEAN:
            counts[name]["lost"] = _by_image(board, diagnosis.lost(board.diagnoses[CLEAN]))
    return pooled(counts, lambda parts: {k: mean_array([p[k] for p in parts]) for k in parts[0]})


def _mean_confusion(parts: list[dict[str, dict[str, int]]]) -> dict[str, dict[str, float]]:
    sums: dict[str, Counter[str]] = {}
    for part in parts:
        for true, row in part.items():
            sums.setdefault(true, Counter()).update(row)
    return {true: {k: n / len(parts) for k, n in row.items()} for true, row in sums.items()}


def _by_image(board: Scoreboard, objects: Array) -> Array:
    clean = board.records[CLEAN]
    return np.bincount(clean.truth_images()[objects], minlength=len(clean))
