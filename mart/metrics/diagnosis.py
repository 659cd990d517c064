"""Which objects a detector finds at a threshold, and which of its detections are false.

`diagnose` sorts a test set's confident detections, those that reach the threshold, into true and
false ones, and `judge_boxes` shows one image's share of that. Both rest on the matching of
`matches.py`. `error_costs` answers another question, over all scores: how much mAP each kind of
error takes.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias, overload

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from mart.metrics.average_precision import coco_evaluation, limit_on
from mart.metrics.matches import MATCH_IOU, UNMATCHED, Matches, match, match_image
from mart.metrics.records import Array, Records, xywh_to_xyxy
from mart.metrics.reweighting import Reweighting
from mart.storage.results import ObjectCounts
from mart.types import Detections, Figures, Target

DEFAULT_THRESHOLD = 0.5  # the score from which a detection counts
CURVE_THRESHOLDS = np.arange(101) / 100  # at which the recall is stored, for its plot
NOTHING = "none"  # in a confusion, in place of a label
_BACKGROUND_IOU = 0.1  # below this, a box is not even a badly placed one
# Our name for each kind of error, and hotcoco's.
_ERRORS = {
    "class": "Cls",
    "localization": "Loc",
    "both": "Both",
    "duplicate": "Dupe",
    "background": "Bkg",
    "missed": "Miss",
}
_AREAS = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}


# By an object's label and a detection's, how often they met. `NOTHING` stands for no partner.
Confusion: TypeAlias = dict[str, dict[str, int]]


@overload
def reaches(scores: Tensor, threshold: float) -> Tensor: ...
@overload
def reaches(scores: Array, threshold: float) -> Array: ...
def reaches(scores: Tensor | Array, threshold: float) -> Tensor | Array:
    """Say of each score whether it counts. One that is exactly at the threshold does.

    Both sides are rounded to float32, in which detectors give their scores. There 0.35 is
    0.34999999, which in float64 would fall short of a threshold of 0.35.
    """
    least = np.float32(threshold)
    if isinstance(scores, Tensor):
        return scores.float() >= least.item()
    return np.asarray(scores.astype(np.float32) >= least)


@dataclass(frozen=True)
class Diagnosis:
    """What the confident detections of a test set amount to, at an IoU of 0.5.

    Attributes:
        found: (M,) bool, for each row of the truth: a detection of its class matches it.
        false: (N,) bool, for each detection: it is confident, matches nothing and is not ignored.
        confusion: From a matching that doesn't look at the classes.
        recalls: The recall at each of `CURVE_THRESHOLDS`, or NaN without objects.
    """

    found: Array
    false: Array
    confusion: Confusion
    recalls: list[float]

    def lost(self, clean: "Diagnosis") -> Array:
        """Give (M,) bool: the objects that are found in `clean`, and not here."""
        return np.asarray(clean.found & ~self.found)


def diagnose(
    records: Records,
    max_detections: int | None = None,
    threshold: float = DEFAULT_THRESHOLD,
    matches: Matches | None = None,
) -> Diagnosis:
    """Sort the detections at a threshold. Give `matches` if they are at hand, to save time."""
    # Higher scores choose first, so the matches above a threshold don't depend on those below it.
    matches = matches or match(records, max_detections)
    counted = reaches(records.detection_scores, threshold) & ~matches.ignored[0]
    is_true = matches.hits[0]
    true_scores, objects = records.detection_scores[is_true], records.is_object.sum().item()
    finds = [reaches(true_scores, each).sum().item() for each in CURVE_THRESHOLDS]
    return Diagnosis(
        found=np.isin(np.arange(len(records.truth_labels)), matches.objects[counted]),
        false=counted & ~is_true,
        confusion=_confusion(records.with_detections(counted)),
        recalls=[count / objects if objects else math.nan for count in finds],
    )


Verdict = Literal["found", "mislabelled", "invented", "missed"]


class JudgedBox(NamedTuple):
    verdict: Verdict
    box: list[float]  # xyxy
    label: int


def judge_boxes(
    detections: Detections, target: Target, threshold: float = DEFAULT_THRESHOLD
) -> list[JudgedBox]:
    """Give `diagnose`'s outcome for one image, box by box, as a picture shows it.

    The confident detections come first, by falling score. A false one is `mislabelled` if it lies
    on an object of another class, and else `invented`, as a second box on one object is. Then come
    the `missed` objects, without those that a mislabelled detection already marks.
    """
    order = detections["scores"].argsort(descending=True, stable=True)
    kept = order[reaches(detections["scores"][order], threshold)]
    confident = {key: detections[key][kept].cpu() for key in ("boxes", "scores", "labels")}
    boxes, labels = confident["boxes"].float().reshape(-1, 4), confident["labels"]
    true_boxes, true_labels = target["boxes"].cpu(), target["labels"].cpu()

    objects = match_image(confident, target)[:, 0]
    is_false = objects == UNMATCHED
    other_class = labels[:, None] != true_labels
    confused = (box_iou(boxes, true_boxes) >= MATCH_IOU) & other_class & is_false[:, None]

    judged = []
    for row, (box, label) in enumerate(zip(boxes.tolist(), labels.tolist(), strict=True)):
        verdict: Verdict = "found"
        if is_false[row]:
            verdict = "mislabelled" if confused[row].any() else "invented"
        judged.append(JudgedBox(verdict, box, label))
    for row, (box, label) in enumerate(zip(true_boxes.tolist(), true_labels.tolist(), strict=True)):
        if row not in objects and not confused[:, row].any():
            judged.append(JudgedBox("missed", box, label))
    return judged


def object_counts(records: Records) -> ObjectCounts:
    """Count the objects by COCO's sizes and by label. As there, a size includes both its ends."""
    areas = records.truth_areas[records.is_object]
    labels, counts = np.unique(records.truth_labels[records.is_object], return_counts=True)
    return ObjectCounts(
        by_size={
            size: int(((areas >= least) & (areas <= most)).sum())
            for size, (least, most) in _AREAS.items()
        },
        by_label=dict(zip(map(str, labels), counts.tolist(), strict=True)),
    )


def error_costs(
    records: Records, max_detections: int | None = None, matches: Matches | None = None
) -> Figures:
    """Give the `map_50` that mending each kind of error would bring back; NaN without objects.

    The kinds are those of TIDE (Bolya et al., 2020, arXiv:2008.08115), which hotcoco computes.
    """
    if not records.is_object.any():
        return dict.fromkeys(_ERRORS, math.nan)
    limit = limit_on(records, max_detections)
    evaluation = coco_evaluation(records.without_difficult(), [limit])
    evaluation.evaluate()
    gains = evaluation.tide_errors(pos_thr=MATCH_IOU, bg_thr=_BACKGROUND_IOU)["delta_ap"]
    gains["Miss"] += _hidden_cost_of_misses(records, matches or match(records, limit))
    return {kind: gains[theirs] for kind, theirs in _ERRORS.items()}


def _hidden_cost_of_misses(records: Records, matches: Matches) -> float:
    """Give what TIDE leaves out of the cost of the misses, in classes that are nearly all missed.

    It mends a miss by dropping the object. If that leaves a class no objects, or very few, then the
    class's AP hangs on single boxes, however weak: it is 0 without a true one, and 1 with it. So
    the mended AP is taken to be at least the missed share to the power of the objects left. That
    is 1 if none is left, the missed share if one is, and soon nothing. This never overstates the
    cost, since finding the missed objects would raise the AP by at least their share.
    """
    missed = _missed(records, matches)
    labels, classes = np.unique(records.truth_labels[records.is_object], return_inverse=True)
    objects = np.bincount(classes)
    left = np.bincount(classes[~missed[records.is_object]], minlength=len(labels))

    mended = np.zeros(len(labels))  # as hotcoco scores a class with no objects left
    if left.any():
        dropped = replace(records, truth_difficult=records.truth_difficult | missed)
        without_misses = Reweighting(dropped, matches)
        mended[left > 0] = without_misses.class_scores(np.ones((1, len(records)), dtype=int))[0, 1]
    least = (1 - left / objects) ** left
    return float(np.maximum(least - mended, 0).mean())


def _missed(records: Records, matches: Matches) -> Array:
    """Give (M,) bool: the objects that no detection finds, not even misplaced or mislabelled."""
    missed = records.is_object.copy()
    missed[matches.objects[matches.hits[0]]] = False
    is_false = ~matches.hits[0] & ~matches.ignored[0]
    found_boxes = torch.from_numpy(xywh_to_xyxy(records.detection_boxes))
    true_boxes = torch.from_numpy(xywh_to_xyxy(records.truth_boxes))
    for found, true in records.image_slices():
        if not missed[true].any():
            continue
        rows = found.start + np.flatnonzero(is_false[found])
        # As in hotcoco, a box that overlaps a crowd most is no attempt at an object beside it.
        columns = true.start + np.flatnonzero(~records.truth_difficult[true])
        iou = np.nan_to_num(box_iou(found_boxes[rows], true_boxes[columns]).numpy())
        same_class = records.detection_labels[rows, None] == records.truth_labels[columns]
        own, other = iou * same_class, iou * ~same_class
        misplaced = (own.max(axis=1) >= _BACKGROUND_IOU) & (own.max(axis=1) <= MATCH_IOU)
        mislabelled = ~misplaced & (other.max(axis=1) >= MATCH_IOU)
        missed[columns[own[misplaced].argmax(axis=1)]] = False
        missed[columns[other[mislabelled].argmax(axis=1)]] = False
    return missed


def _confusion(records: Records) -> Confusion:
    names = [*map(str, records.labels()), NOTHING]
    if len(names) == 1:
        return {}
    most = max(int(records.detection_counts.max()), 1)
    evaluation = coco_evaluation(records, [most])
    matrix = evaluation.confusion_matrix(iou_thr=MATCH_IOU, max_det=most)["matrix"]
    return {
        true: {names[column]: int(row[column]) for column in np.flatnonzero(row)}
        for true, row in zip(names, matrix, strict=True)
        if row.any()
    }
