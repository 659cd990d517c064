"""Which detection found which object, by the rule of COCO (Lin et al., 2014, arXiv:1405.0312).

`match_greedily` is the rule. The attacks apply it to one image between their steps, through
`match_image`, and the figures to a whole test set, through `match`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from mart.boxes import ignores_some, inside_crowds
from mart.metrics.average_precision import IOUS, limit_on
from mart.metrics.records import Array, Records
from mart.types import Detections, Target

UNMATCHED = -1
MATCH_IOU = 0.5  # the overlap from which an object counts as found
_LARGEST_AREA = 1e10  # COCO scores boxes with an area from 0 to this


def match_greedily(iou: Array, thresholds: Array) -> Array:
    """Let each detection in turn take the free object that it overlaps most, the first on a tie.

    Args:
        iou: (N, M) for N detections by falling score and M objects; 0 where the classes differ.
        thresholds: (T,), the least IoU of a match. The matching starts afresh for each.

    Returns:
        (N, T): the column of each detection's object, or `UNMATCHED`.
    """
    # Few pairs overlap enough, so a loop over them is quicker than operations on whole rows.
    rows, columns = np.nonzero(iou >= thresholds.min())
    overlaps = iou[rows, columns]
    pairs = sorted(
        zip(rows.tolist(), columns.tolist(), overlaps.tolist(), strict=True),
        key=lambda pair: (pair[0], -pair[2]),
    )
    matches = np.full((len(iou), len(thresholds)), UNMATCHED)
    for place, threshold in enumerate(thresholds.tolist()):
        taken, last_matched_row = set(), None
        for row, column, overlap in pairs:
            if overlap >= threshold and row != last_matched_row and column not in taken:
                matches[row, place] = column
                taken.add(column)
                last_matched_row = row
    return matches


def match_image(detections: Detections, target: Target, thresholds: Tensor | None = None) -> Tensor:
    """Give (N, T): the position in `target` of each detection's object, or `UNMATCHED`.

    The detections keep their order. `thresholds` (T,) are IoUs, and 0.5 alone by default. All of
    `target`'s boxes count as objects; `outside_crowds` applies the rules for the others. The work
    is done on the CPU, in the detections' float32.
    """
    order = detections["scores"].cpu().argsort(descending=True, stable=True).numpy()
    iou = box_iou(detections["boxes"].cpu().float().reshape(-1, 4), target["boxes"].cpu())
    iou *= detections["labels"].cpu()[:, None] == target["labels"].cpu()
    least = np.array([MATCH_IOU]) if thresholds is None else thresholds.numpy()
    by_score = match_greedily(iou.detach().numpy()[order], least)
    return torch.from_numpy(by_score[np.argsort(order)])


def outside_crowds(detections: Detections, target: Target, annotation: Target) -> Detections:
    """Drop the detections that count neither as true nor as false at an IoU of 0.5.

    Args:
        detections: Those of one image, on the CPU.
        target: The image's objects alone.
        annotation: Its whole truth, with crowds, difficult objects and LVIS's lists.
    """
    if not ignores_some(annotation):
        return detections
    may_be_ignored = inside_crowds(detections["boxes"], detections["labels"], annotation)
    is_true = match_image(detections, target)[:, 0] != UNMATCHED
    counted = is_true | ~may_be_ignored
    return {key: values[counted] for key, values in detections.items()}


@dataclass(frozen=True)
class Matches:
    """The matches of a test set's N detections, at COCO's ten IoU thresholds from 0.5 to 0.95.

    Attributes:
        hits: (10, N) bool. The detection found an object.
        ignored: (10, N) bool. It counts neither way: it lies on a crowd or on a difficult object,
            LVIS's rules excuse it, or it is beyond the limit of detections.
        objects: (N,). The row in the truth of the object that it found at 0.5, or `UNMATCHED`.
    """

    hits: Array
    ignored: Array
    objects: Array


def match(records: Records, max_detections: int | None = None) -> Matches:
    """Match a whole test set, with the outcome on which hotcoco bases the reported mAP."""
    # A detection on a difficult object finds no other: it is ignored, or false at a higher IoU.
    on_difficult = records.difficult_overlaps() >= IOUS[:, None]
    competes = ~on_difficult[0]
    beyond_limit = competes & (_ranks(records, competes) >= limit_on(records, max_detections))
    may_match = competes & ~beyond_limit

    hits = np.zeros_like(on_difficult)
    objects = np.full(len(competes), UNMATCHED)
    crowd_overlaps = np.zeros(len(competes))
    for rows, columns in _by_image_and_class(records, may_match):
        iou, is_crowd = _coco_iou(records, rows, columns), records.truth_crowds[columns]
        crowd_overlaps[rows] = iou[:, is_crowd].max(axis=1, initial=0)
        iou[:, is_crowd] = 0
        chosen = match_greedily(iou, IOUS).T
        hits[:, rows] = chosen != UNMATCHED
        objects[rows] = np.where(chosen[0] == UNMATCHED, UNMATCHED, columns[chosen[0]])

    never_false = (crowd_overlaps >= IOUS[:, None]) | _never_false(records)
    ignored = on_difficult | beyond_limit | (may_match & never_false & ~hits)
    return Matches(hits, ignored, objects)


def _by_image_and_class(records: Records, may_match: Array) -> Iterator[tuple[Array, Array]]:
    """Give the detections and the truth that can meet, as their positions in `records`.

    The detections come by falling score. The truth lacks the difficult objects, and is reversed,
    since on a tie COCO takes the last object.
    """
    for found, true in records.image_slices():
        rows = found.start + np.flatnonzero(may_match[found])
        rows = rows[np.argsort(-records.detection_scores[rows], kind="stable")]
        columns = true.start + np.flatnonzero(~records.truth_difficult[true])[::-1]
        found_labels, true_labels = records.detection_labels[rows], records.truth_labels[columns]
        for label in set(true_labels.tolist()).intersection(found_labels.tolist()):
            yield rows[found_labels == label], columns[true_labels == label]


def _ranks(records: Records, counted: Array) -> Array:
    """Give each counted detection's rank by score, from 0, within its image and class."""
    groups = np.stack([records.detection_labels, records.detection_images()])[:, counted]
    order = np.lexsort([-records.detection_scores[counted], *groups])
    begins_group = np.diff(groups[:, order], prepend=-1).any(axis=0)
    places = np.arange(len(order))
    ranks = np.zeros(len(counted), dtype=int)
    ranks[np.flatnonzero(counted)[order]] = places - np.maximum.accumulate(places * begins_group)
    return ranks


def _coco_iou(records: Records, rows: Array, columns: Array) -> Array:
    """Give the IoU of these detections (rows) with this truth (columns).

    The overlap with a crowd is the share of the detection that it covers. The operations are
    pycocotools' own, on xywh, so that an IoU right at a threshold rounds as it does there.
    """
    x, y, width, height = records.detection_boxes[rows].T[:, :, None]
    true_x, true_y, true_width, true_height = records.truth_boxes[columns].T
    shared = _shared_length(x, width, true_x, true_width)
    shared *= _shared_length(y, height, true_y, true_height)
    union = width * height + true_width * true_height - shared
    union[:, records.truth_crowds[columns]] = width * height
    return np.divide(shared, union, out=shared, where=shared > 0)


def _shared_length(start: Array, length: Array, other_start: Array, other_length: Array) -> Array:
    """Give (N, M): how far N stretches (N, 1) overlap M others (M,) along one axis."""
    shared: Array = np.minimum(start + length, other_start + other_length)
    shared -= np.maximum(start, other_start)  # in place, since a crowded image makes these large
    return np.maximum(shared, 0, out=shared)


def _never_false(records: Records) -> Array:
    """Give (N,) bool: the detections that LVIS's rules excuse, or whose area COCO doesn't score."""
    widths, heights = records.detection_boxes[:, 2:].T
    areas = widths * heights
    # hotcoco excuses by a crowd over the whole image, which an empty box doesn't overlap.
    excused = records.detection_excused & (widths > 0) & (heights > 0)
    return np.asarray(excused | (areas < 0) | (areas > _LARGEST_AREA))
