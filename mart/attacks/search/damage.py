"""How much of one image's average precision an attack has taken, false detections included."""

from dataclasses import dataclass

import torch
from torchvision.ops import box_iou

from mart.metrics.matches import UNMATCHED, match_image
from mart.types import Detections, Target

# A false detection in one image pushes down the true ones of all the others, by a little.
_FALSE_WEIGHT = 0.1
NEGLIGIBLE = 0.02
# Average precision has no threshold, so this doesn't follow the test's.
_CONFIDENT = 0.5


@dataclass(frozen=True)
class Damage:
    """What an attack has left of an image. Both sums are divided by its number of objects.

    Attributes:
        surviving: The sum over the true detections of score times IoU times the image's precision
            at that score. The IoU counts because `map` also asks for tight boxes.
        false: The sum of the scores of the confident false detections.
        negligible: The most that may survive in a defeated image.
    """

    surviving: float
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
    order = detections["scores"].argsort(descending=True, stable=True)
    boxes = detections["boxes"][order].cpu().float().reshape(-1, 4)
    scores = detections["scores"][order].cpu().float()
    labels = detections["labels"][order].cpu()
    true_boxes, true_labels = target["boxes"].cpu(), target["labels"].cpu()

    matches = match_image({"boxes": boxes, "scores": scores, "labels": labels}, target)[:, 0]
    is_true = matches != UNMATCHED
    iou = box_iou(boxes[is_true], true_boxes[matches[is_true]]).diagonal()
    # Each row marks the detections of its class that score at least as high.
    ranked_above = (labels[:, None] == labels[None]).tril()
    precision = (ranked_above & is_true).sum(dim=1) / ranked_above.sum(dim=1)
    # A class with no object here may have none anywhere, and then its false detections are free.
    counts = torch.isin(labels, true_labels) | (len(true_labels) == 0)
    objects = max(len(true_labels), 1)
    return Damage(
        surviving=((scores * precision)[is_true] * iou).sum().item() / objects,
        false=scores[~is_true & counts & (scores >= _CONFIDENT)].sum().item() / objects,
        negligible=negligible,
    )
