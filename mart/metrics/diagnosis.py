"""Why a detector fails: the kinds of error, the confused classes and the objects that are lost."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from torchvision.ops import box_iou

from mart.metrics.average_precision import coco_evaluation, limit_on
from mart.metrics.matches import MATCH_IOU, UNMATCHED, match, match_image
from mart.metrics.records import Array, Records
from mart.types import Detections, Figures, Target

CONFIDENT = 0.5
NOTHING = "none"  # in a confusion, in place of a label
# hotcoco's names for the kinds of Bolya et al. (2020).
_ERRORS = {
    "class": "Cls",
    "localization": "Loc",
    "both": "Both",
    "duplicate": "Dupe",
    "background": "Bkg",
    "missed": "Miss",
}
_AREAS = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}


def error_costs(records: Records, max_detections: int | None = None) -> Figures:
    """Give the `map_50` that mending each kind of error would bring back; NaN without objects."""
    if not records.is_object.any():
        return dict.fromkeys(_ERRORS, float("nan"))
    limit, records = limit_on(records, max_detections), records.without_difficult()
    evaluation = coco_evaluation(records, [limit])
    evaluation.evaluate()
    gains = evaluation.tide_errors(pos_thr=0.5, bg_thr=0.1)["delta_ap"]
    gains["Miss"] += _share_of_unseen_classes(records)
    return {kind: gains[theirs] for kind, theirs in _ERRORS.items()}


@dataclass(frozen=True)
class Diagnosis:
    """What the detections that score 0.5 or more amount to, at an IoU of 0.5.

    Attributes:
        found: For each row of the truth, whether a detection of its class matches it.
        false: For each image, the detections that match no object and are not ignored.
        confusion: By an object's label and a detection's, how often they met, whatever the class.
    """

    found: Array
    false: Array
    confusion: dict[str, dict[str, int]]

    def lost(self, clean: "Diagnosis") -> Array:
        return np.asarray(clean.found & ~self.found)

    def lost_rate(self, clean: "Diagnosis") -> float:
        """The share of the objects found in `clean` that are not found here."""
        return float(self.lost(clean)[clean.found].mean()) if clean.found.any() else float("nan")


def diagnose(records: Records, max_detections: int | None = None) -> Diagnosis:
    confident = records.with_detections(records.detection_scores >= CONFIDENT)
    matches = match(confident, max_detections)
    found = np.isin(np.arange(len(records.truth_labels)), matches.objects)
    is_false = ~matches.hits[0] & ~matches.ignored[0]
    false = np.bincount(confident.detection_images()[is_false], minlength=len(records))
    return Diagnosis(found, false, _confusion(confident.with_detections(~matches.ignored[0])))


Verdict = Literal["found", "mislabelled", "invented", "missed"]


class JudgedBox(NamedTuple):
    verdict: Verdict
    box: list[float]  # xyxy
    label: int


def judge_boxes(detections: Detections, target: Target) -> list[JudgedBox]:
    """Give `diagnose`'s outcome for one image, box by box, as a picture shows it.

    The confident detections come first, by falling score. A false one is `mislabelled` if it lies
    on an object of another class, and else `invented`, as a second box on one object is. Then come
    the `missed` objects, without those that a mislabelled detection already marks.
    """
    order = detections["scores"].argsort(descending=True, stable=True)
    kept = order[detections["scores"][order].float() >= CONFIDENT]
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


def object_counts(records: Records) -> dict[str, dict[str, int]]:
    """Count the objects by COCO's sizes and by label. As there, a size includes both its ends."""
    areas, labels = (e[records.is_object] for e in (records.truth_areas, records.truth_labels))
    return {
        "by_size": {k: int(((areas >= a) & (areas <= b)).sum()) for k, (a, b) in _AREAS.items()},
        "by_label": {str(label): int((labels == label).sum()) for label in np.unique(labels)},
    }


def _share_of_unseen_classes(records: Records) -> float:
    """Missing is the only fault of a class that is never detected, under any label.

    hotcoco mends a miss by dropping the object, and scores the emptied class 0 instead of 1.
    """
    classes = np.unique(records.truth_labels[records.is_object])
    undetected = np.setdiff1d(classes, records.detection_labels)
    confusion = _confusion(records) if undetected.size else {}
    return sum(confusion[str(label)].keys() == {NOTHING} for label in undetected) / len(classes)


def _confusion(records: Records) -> dict[str, dict[str, int]]:
    names = [*map(str, records.labels()), NOTHING]
    if len(names) == 1:
        return {}
    most = max(int(records.detection_counts.max()), 1)
    matrix = coco_evaluation(records, [most]).confusion_matrix(iou_thr=0.5, max_det=most)["matrix"]
    return {
        true: {names[column]: int(row[column]) for column in np.flatnonzero(row)}
        for true, row in zip(names, matrix, strict=True)
        if row.any()
    }
