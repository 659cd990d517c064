"""Why a detector fails: the objects that it misses, its false boxes, and what each error costs.

`diagnose` sorts a test set's confident detections into true and false ones, and `judge_boxes` shows
one image's share of that. Both rest on the matching of `matches.py`. `error_costs` answers another
question, over all scores: how much mAP each kind of error takes.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, overload

import numpy as np
from torch import Tensor
from torchvision.ops import box_iou

from mart.metrics.average_precision import coco_evaluation, limit_on
from mart.metrics.matches import MATCH_IOU, UNMATCHED, match, match_image
from mart.metrics.records import Array, Records
from mart.storage.results import ObjectCounts
from mart.types import Detections, Figures, Target

DEFAULT_THRESHOLD = 0.5  # the score from which a detection counts
CONFIDENT = DEFAULT_THRESHOLD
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
    """

    found: Array
    false: Array
    confusion: Confusion

    def lost(self, clean: "Diagnosis") -> Array:
        """Give (M,) bool: the objects that are found in `clean`, and not here."""
        return np.asarray(clean.found & ~self.found)

    def lost_rate(self, clean: "Diagnosis") -> float:
        """Give the share of the objects found in `clean` that are lost; NaN if there are none."""
        if not clean.found.any():
            return math.nan
        return float(self.lost(clean)[clean.found].mean())


def diagnose(
    records: Records, max_detections: int | None = None, threshold: float = DEFAULT_THRESHOLD
) -> Diagnosis:
    is_confident = reaches(records.detection_scores, threshold)
    confident = records.with_detections(is_confident)
    matches = match(confident, max_detections)
    counted = ~matches.ignored[0]
    found = np.isin(np.arange(len(records.truth_labels)), matches.objects)
    false = np.zeros_like(is_confident)
    false[is_confident] = counted & ~matches.hits[0]
    return Diagnosis(found, false, _confusion(confident.with_detections(counted)))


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


def error_costs(records: Records, max_detections: int | None = None) -> Figures:
    """Give the `map_50` that mending each kind of error would bring back; NaN without objects.

    The kinds are those of TIDE (Bolya et al., 2020, arXiv:2008.08115), which hotcoco computes.
    """
    if not records.is_object.any():
        return dict.fromkeys(_ERRORS, math.nan)
    limit = limit_on(records, max_detections)
    records = records.without_difficult()
    evaluation = coco_evaluation(records, [limit])
    evaluation.evaluate()
    gains = evaluation.tide_errors(pos_thr=MATCH_IOU, bg_thr=_BACKGROUND_IOU)["delta_ap"]
    gains["Miss"] += _share_of_unseen_classes(records)
    return {kind: gains[theirs] for kind, theirs in _ERRORS.items()}


def _share_of_unseen_classes(records: Records) -> float:
    """Give the share of the classes whose objects are never detected, under any label.

    Mending the misses would make such a class perfect. hotcoco mends a miss by dropping the object,
    and then scores the emptied class 0 instead of 1, so this share is missing from its cost.
    """
    classes = np.unique(records.truth_labels[records.is_object])
    undetected = np.setdiff1d(classes, records.detection_labels)
    confusion = _confusion(records) if undetected.size else {}
    return sum(confusion[str(label)].keys() == {NOTHING} for label in undetected) / len(classes)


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
