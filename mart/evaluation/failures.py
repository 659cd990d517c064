"""What a test stores of why the detector fails: in `results.json`, and for each image."""

from typing import TypeAlias

from mart.evaluation.parts import mean_array
from mart.evaluation.scoreboard import Scoreboard
from mart.evaluation.store.folder import RunFolder
from mart.metrics.diagnosis import object_counts
from mart.metrics.records import Array
from mart.report.spreadsheets import csv_text
from mart.storage.files import write_bytes
from mart.storage.results import FailureCounts
from mart.types import CLEAN

# A confusion whose counts may be means over the parts of an attack.
_MeanConfusion: TypeAlias = dict[str, dict[str, float]]


def count_failures(folder: RunFolder, board: Scoreboard) -> FailureCounts:
    """Count the whole test's found, missed, false and lost objects, and its confused classes."""
    split, clean = folder.split, board.records[CLEAN]
    names = {label: name for label, name in enumerate(split.class_names, start=1) if name}
    names |= {label: each["name"] for label, each in split.categories(clean).items()}
    confusions: dict[str, _MeanConfusion] = {
        name: {true: dict(row) for true, row in each.confusion.items()}
        for name, each in board.diagnoses.items()
    }
    return FailureCounts(
        names={str(label): name for label, name in sorted(names.items())},
        objects=object_counts(clean),
        counts={
            name: {key: values.sum().item() for key, values in own.items()}
            for name, own in _counts_by_image(board).items()
        },
        confusion=board.parts.pooled(confusions, _mean_confusion),
    )


def write_image_table(folder: RunFolder, board: Scoreboard) -> None:
    """Write `images.csv`, which has those counts for each image, in the order of the data."""
    split, clean = folder.split, board.records[CLEAN]
    places = [split.index_of(number) for number in clean.image_ids.tolist()]
    columns = {
        "image_id": [split.own_id(place) for place in places],
        "file_name": [split.file_name(place) for place in places],
        "objects": clean.truths_by_image(clean.is_object).tolist(),
    }
    for name, own in _counts_by_image(board).items():
        columns |= {f"{name}/{key}": values.tolist() for key, values in own.items()}
    rows = sorted(zip(places, *columns.values(), strict=True))
    text = csv_text([columns, *(row[1:] for row in rows)])
    write_bytes(folder.path / "images.csv", text.encode(errors="replace"))


def _counts_by_image(board: Scoreboard) -> dict[str, dict[str, Array]]:
    """Give (images,) by attack and kind of count. An attack in parts gets the mean of those."""
    clean, counts = board.records[CLEAN], {}
    for name, diagnosis in board.diagnoses.items():
        counts[name] = {
            "found": clean.truths_by_image(diagnosis.found),
            "missed": clean.truths_by_image(clean.is_object & ~diagnosis.found),
            "false": board.records[name].detections_by_image(diagnosis.false),
        }
        if name != CLEAN:
            lost = diagnosis.lost(board.diagnoses[CLEAN]) & board.at_stake(name)
            counts[name]["lost"] = clean.truths_by_image(lost)
    return board.parts.pooled(counts, _mean_counts)


def _mean_counts(parts: list[dict[str, Array]]) -> dict[str, Array]:
    return {kind: mean_array([part[kind] for part in parts]) for kind in parts[0]}


def _mean_confusion(parts: list[_MeanConfusion]) -> _MeanConfusion:
    sums: _MeanConfusion = {}
    for part in parts:
        for true, row in part.items():
            totals = sums.setdefault(true, {})
            for detected, count in row.items():
                totals[detected] = totals.get(detected, 0) + count
    return {
        true: {detected: total / len(parts) for detected, total in row.items()}
        for true, row in sums.items()
    }
