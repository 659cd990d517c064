"""Join the records of a picture that a file lists more than once."""

import posixpath
from dataclasses import replace

import numpy as np
import torch
from torchvision.ops import box_convert, box_iou

from mart.data.annotations import Annotations, Array, LvisLists, PackedValues
from mart.data.checks.problems import Problems

_SAME_OBJECT_IOU = 0.7


def join_repeats(annotations: Annotations) -> Annotations:
    """Give a picture its lowest id, and the boxes of all its records.

    Raises:
        DataError: If its records contradict one another.
    """
    names = annotations.file_names.tolist()
    records: dict[tuple[str, int], list[int]] = {}
    for index, frame in enumerate(annotations.frames.tolist()):
        records.setdefault((posixpath.normpath(names[index]), frame), []).append(index)
    if len(records) == len(annotations):
        return annotations

    groups = list(records.values())
    problems, warnings = Problems(), Problems()
    rows = [_rows_of(annotations, group, problems) for group in groups]
    for group in groups:
        if len(group) == 1:
            continue
        warnings.add("Pictures listed more than once; each is read once", names[group[0]])
        if len({(w, h) for w, h in annotations.image_sizes[group].tolist() if w and h}) > 1:
            problems.add("Pictures listed more than once, with different sizes", names[group[0]])
    problems.raise_if_any(annotations.source)

    kept = np.concatenate(rows)
    used = np.bincount(annotations.box_categories[kept], minlength=len(annotations.categories))
    lists = annotations.lvis_lists
    return replace(
        annotations.select(np.array([group[0] for group in groups])),
        categories=[
            replace(category, boxes=int(count))
            for category, count in zip(annotations.categories, used, strict=True)
        ],
        lvis_lists=lists and PackedValues([_joined_lists(lists, group) for group in groups]),
        first_box=np.cumsum([0, *map(len, rows)]),
        boxes=annotations.boxes[kept],
        box_categories=annotations.box_categories[kept],
        crowds=annotations.crowds[kept],
        difficult=annotations.difficult[kept],
        areas=annotations.areas[kept],
        warnings=[*annotations.warnings, *warnings.lines()],
    )


def _rows_of(annotations: Annotations, group: list[int], problems: Problems) -> Array:
    """Give the rows of one picture's boxes. A box that a later record repeats is taken once."""
    kept, *later = (np.arange(*annotations.first_box[at : at + 2]) for at in group)
    for rows in later:
        new, old = (
            box_convert(torch.from_numpy(annotations.boxes[each]), "xywh", "xyxy")
            for each in (rows, kept)
        )
        same_class = annotations.box_categories[rows, None] == annotations.box_categories[kept]
        overlaps = (box_iou(new, old).nan_to_num().numpy() * same_class).max(axis=1, initial=0)
        is_repeat = overlaps > 0.999
        if (overlaps[~is_repeat] > _SAME_OBJECT_IOU).any():
            problems.add(
                "Pictures listed more than once, with boxes that may be one object or two; list "
                "each picture once, with the right boxes",
                annotations.file_names[group[0]],
            )
        kept = np.concatenate([kept, rows[~is_repeat]])
    return kept


def _joined_lists(lists: PackedValues[LvisLists], group: list[int]) -> LvisLists:
    joined: LvisLists = {}
    for index in group:
        for key, categories in lists[index].items():
            joined.setdefault(key, []).extend(categories)
    return joined
