"""How much of one image's average precision an attack has taken, false detections included."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from mart.boxes import ignores_some, inside_crowds
from mart.types import Detections, Target

_MATCH_IOU = 0.5
_CONFIDENT = 0.5
# A false detection in one image pushes down the true ones of all the others, by a little.
_FALSE_WEIGHT = 0.1
NEGLIGIBLE = 0.02


@dataclass(frozen=True)
class Damage:
    """Both numbers are per object, so that images compare."""

    # The sum over true detections of score, IoU and the image's precision at that score,
    # multiplied. The IoU counts because `map` also asks for tight boxes.
    surviving: float
    # The sum of the scores of the confident false detections.
    false: float
    negligible: float = NEGLIGIBLE

    @property
    def total(self) -> float:
        """Higher is more damaging."""
        return _FALSE_WEIGHT * self.false / (1 + self.false) - self.surviving

    @property
    def defeated(self) -> bool:
        """Next to nothing true is left, and there is a confident false detection per object."""
        return self.surviving <= self.negligible and self.false >= _CONFIDENT


def measure_damage(
    detections: Detections, target: Target, negligible: float = NEGLIGIBLE
) -> Damage:
    boxes, scores, labels = _by_falling_score(detections)
    true_labels = target["labels"].cpu()
    matches = _match(boxes, labels, target)
    is_true = matches >= 0
    iou = box_iou(boxes[is_true], target["boxes"].cpu()[matches[is_true]]).diagonal()
    ranked_with = (labels[:, None] == labels[None]).tril()
    precision = (ranked_with & is_true).sum(dim=1) / ranked_with.sum(dim=1)
    # A class with no object here may have none anywhere, and then its false detections are free.
    counts = torch.isin(labels, true_labels) | (len(true_labels) == 0)
    objects = max(len(true_labels), 1)
    return Damage(
        surviving=((scores * precision)[is_true] * iou).sum().item() / objects,
        false=scores[~is_true & counts & (scores >= _CONFIDENT)].sum().item() / objects,
        negligible=negligible,
    )


def passed_thresholds(detections: Detections, target: Target, thresholds: Tensor) -> Tensor:
    """Give (N, thresholds): where each detection is true, matched as COCO does. All on the CPU."""
    overlaps = box_iou(detections["boxes"].float().reshape(-1, 4), target["boxes"])
    iou = (overlaps * (detections["labels"][:, None] == target["labels"])).numpy()
    bars, order = thresholds.numpy(), detections["scores"].argsort(descending=True, stable=True)
    passed = np.zeros((len(iou), len(bars)), dtype=bool)
    free = np.ones((len(bars), iou.shape[1]), dtype=bool)
    for row in order.numpy()[(iou >= bars.min()).any(axis=1)[order.numpy()]]:
        offers = iou[row] * free
        passed[row] = hit = offers.max(axis=1) >= bars
        free[hit, offers.argmax(axis=1)[hit]] = False
    return torch.from_numpy(passed)


def outside_crowds(detections: Detections, target: Target, annotation: Target) -> Detections:
    """Drop the unmatched detections on `annotation`'s crowd regions, which COCO ignores."""
    if not ignores_some(annotation):
        return detections
    crowded = inside_crowds(detections["boxes"], detections["labels"], annotation)
    counted = ~crowded | passed_thresholds(detections, target, torch.tensor([_MATCH_IOU]))[:, 0]
    return {key: each[counted] for key, each in detections.items()}


def judge_boxes(detections: Detections, target: Target) -> list[tuple[str, list[float], int]]:
    """Give `(verdict, box, label)` for each confident detection and each object without one.

    The verdicts are `found`, `mislabelled`, `missed` and `invented`, as a second box is too.
    """
    boxes, scores, labels = _by_falling_score(detections)
    boxes, labels = boxes[scores >= _CONFIDENT], labels[scores >= _CONFIDENT]
    true_boxes, true_labels = target["boxes"].cpu(), target["labels"].cpu()
    matches = _match(boxes, labels, target)
    confused = (box_iou(boxes, true_boxes) >= _MATCH_IOU) & (labels[:, None] != true_labels[None])
    confused &= matches[:, None] < 0
    judged = [
        ("found" if match >= 0 else "mislabelled" if wrong.any() else "invented", box, label)
        for match, wrong, box, label in zip(matches, confused, boxes, labels, strict=True)
    ]
    judged += [
        ("missed", true_boxes[thing], true_labels[thing])
        for thing in range(len(true_labels))
        if thing not in matches and not confused[:, thing].any()
    ]
    return [(verdict, box.tolist(), int(label)) for verdict, box, label in judged]


def _by_falling_score(detections: Detections) -> tuple[Tensor, Tensor, Tensor]:
    order = detections["scores"].argsort(descending=True, stable=True)
    boxes, scores, labels = (detections[key][order].cpu() for key in ("boxes", "scores", "labels"))
    return boxes.float().reshape(-1, 4), scores.float(), labels


def _match(boxes: Tensor, labels: Tensor, target: Target) -> Tensor:
    """Give each detection the position of its object, or -1, greedily as COCO does."""
    iou = box_iou(boxes, target["boxes"].cpu()) * (labels[:, None] == target["labels"].cpu()[None])
    matches = torch.full((len(boxes),), -1)
    for row in torch.where((iou >= _MATCH_IOU).any(dim=1))[0].tolist():
        best, column = iou[row].max(dim=0)
        if best >= _MATCH_IOU:
            matches[row], iou[:, column] = column, 0
    return matches
