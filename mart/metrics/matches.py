"""Which detection found which object, by COCO's rules."""

from dataclasses import dataclass

import numpy as np

from mart.metrics.average_precision import IOUS, coco_evaluation, limit_on
from mart.metrics.records import Array, Records, rows_of_groups

THRESHOLDS = len(IOUS)
_IMAGES_AT_ONCE = 100  # hotcoco gives its matches as Python lists, which are large


@dataclass(frozen=True)
class Matches:
    """A column for each of the records' detections, and a row for each IoU threshold.

    Attributes:
        hits: It found an object.
        ignored: It counts neither way: it lies on a crowd or on a difficult object, LVIS's rules
            excuse it, or it is beyond the limit of detections.
        objects: The row in the truth of the object that it found at IoU 0.5, or -1.
    """

    hits: Array
    ignored: Array
    objects: Array


def match(records: Records, max_detections: int | None = None) -> Matches:
    max_detections = limit_on(records, max_detections)
    count, asked = len(records.detection_labels), _in_doubt(records, max_detections)
    # A detection on a difficult object finds no other: it is ignored, or false at a higher IoU.
    on_difficult = records.difficult_overlaps() >= IOUS[:, None]
    asked &= ~on_difficult[0]
    hits, ignored = np.zeros((THRESHOLDS, count), bool), asked | on_difficult
    objects, fewer = np.full(count, -1), records.with_detections(asked)
    for first in range(0, len(records), _IMAGES_AT_ONCE):
        images = np.arange(first, min(first + _IMAGES_AT_ONCE, len(records)))
        detections = np.flatnonzero(asked)[rows_of_groups(fewer.detection_counts, images)]
        if not detections.size:
            continue
        evaluation = coco_evaluation(fewer.select(images), [max_detections])
        evaluation.evaluate()
        cells = [cell for cell in evaluation.eval_imgs if cell and cell["dtIds"]]
        # Its ids count from 1, in the order of our rows. An unmatched detection has the match 0.
        rows = detections[np.concatenate([cell["dtIds"] for cell in cells]) - 1]
        found = np.hstack([cell["dtMatches"] for cell in cells])
        ignored[:, rows] = np.hstack([cell["dtIgnore"] for cell in cells])
        hits[:, rows] = (found > 0) & ~ignored[:, rows]
        first_object = records.truth_counts[:first].sum()
        objects[rows] = np.where(hits[0, rows], first_object + found[0] - 1, -1)
    return Matches(hits, ignored, objects)


def _in_doubt(records: Records, max_detections: int) -> Array:
    """The others are plainly false: within the limit, and of a class that their image lacks."""
    labels = records.labels()
    own = records.detection_images() * len(labels) + labels.searchsorted(records.detection_labels)
    true = records.truth_images() * len(labels) + labels.searchsorted(records.truth_labels)
    _, groups, sizes = np.unique(own, return_inverse=True, return_counts=True)
    in_doubt = np.isin(own, true) | records.detection_excused | (sizes[groups] > max_detections)
    return np.asarray(in_doubt)
