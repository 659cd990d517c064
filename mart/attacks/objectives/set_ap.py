"""Lower the whole test set's `map`, from within one image."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from mart.attacks.objectives.base import OutputKind, SharedObjective, against_objects
from mart.attacks.objectives.sensitivity import THRESHOLDS, APSensitivity
from mart.attacks.search.damage import measure_damage, outside_crowds, passed_thresholds
from mart.boxes import inside_crowds
from mart.metrics.matches import MATCH_IOU
from mart.types import Candidates, Detections, Target

_NEAR_IOU, _IOU_SOFTNESS = 0.45, 0.04
_RIVAL_SOFTNESS = 0.6  # in log-odds
_RIVALS = 8  # the candidates for each object that NMS may keep
_ABSENT_CLASSES, _BEFORE_NMS, _FALSE_DETECTIONS = 2, 200, 50
_NEGLIGIBLE = 0.001
_SUREST = 17.0  # the log-odds at which a float32 score becomes 1


@dataclass
class SetAPLoss(SharedObjective):
    """Lower the worth of the likely detections, by the `sensitivity` that the set gives them.

    Attributes:
        annotation: The image's full truth, if it has crowd regions. Detections there are ignored.
        logit_scale: Divides the log-odds of finished detections; see `ProbeResult`.
    """

    sensitivity: APSensitivity = field(default_factory=APSensitivity)
    annotation: Target | None = None
    logit_scale: float = 1.0

    def reads(self, detector: Any) -> OutputKind:
        return "candidates_through_proposals"

    def of(self, candidates: Candidates, target: Target) -> Tensor:
        logits, iou = against_objects(candidates, target)
        near = iou.detach() > _NEAR_IOU
        rivals, rows = logits.masked_fill(~near, -1e4).topk(min(_RIVALS, len(logits)), dim=0)
        kept = (rivals / _RIVAL_SOFTNESS).softmax(dim=0) * near.gather(0, rows)
        margins = iou.gather(0, rows).reshape(-1, 1) - THRESHOLDS.to(iou.device, non_blocking=True)
        labels = target["labels"].expand_as(rows).flatten()
        true = self.sensitivity.worth(
            labels, rivals.flatten(), torch.sigmoid(margins / _IOU_SOFTNESS)
        )
        labels, false = self._false(candidates, target, iou.detach() > MATCH_IOU)
        never = false.new_zeros(len(false), len(THRESHOLDS))
        return -(kept.flatten() * true).sum() - self.sensitivity.worth(labels, false, never).sum()

    def read(self, detections: Detections, target: Target) -> tuple[Detections, Tensor, Tensor]:
        """Give the detections that count, their log-odds, and the thresholds that they pass."""
        if self.annotation is not None:
            detections = outside_crowds(detections, target, self.annotation)
        passed = passed_thresholds(detections, target, THRESHOLDS)
        logits = detections["scores"].float().logit().clamp(-_SUREST, _SUREST)
        return detections, logits / self.logit_scale, passed

    def judge(self, detections: Detections, target: Target) -> tuple[float, bool]:
        """Give the harm that these detections do to `map`, and whether the image is defeated."""
        detections, logits, passed = self.read(detections, target)
        worth = self.sensitivity.worth(detections["labels"], logits, passed.float())
        return -worth.sum().item(), measure_damage(detections, target, _NEGLIGIBLE).defeated

    def _false(self, found: Candidates, target: Target, matches: Tensor) -> tuple[Tensor, Tensor]:
        """Give the labels and logits of the best false detections that NMS would leave."""
        count, classes = found.logits.shape
        every_label = torch.arange(1, classes + 1, device=matches.device)
        own = target["labels"][:, None] == every_label
        taken = (
            (matches[:, :, None] & own).any(dim=1) if len(own) else own.new_zeros(count, classes)
        )
        free = found.logits.detach().masked_fill(taken, -torch.inf)
        promise = free.logsumexp(dim=0) + self.sensitivity.weight_of(every_label).log()
        present = own.any(dim=0)
        chosen = min(len(own) + _ABSENT_CLASSES, classes)
        columns = promise.masked_fill(present, torch.inf).topk(chosen).indices
        best, rows = free[:, columns].topk(min(_BEFORE_NMS, count), dim=0)
        best, rows, columns = best.flatten(), rows.flatten(), columns.expand_as(rows).flatten()
        boxes = found.boxes.detach()[rows, columns]
        if self.annotation is not None:
            best = best.masked_fill(inside_crowds(boxes, columns + 1, self.annotation), -torch.inf)
        left = batched_nms(boxes.float(), best.float(), columns, MATCH_IOU)[:_FALSE_DETECTIONS]
        logits = found.logits[rows[left], columns[left]]
        return columns[left] + 1, logits.masked_fill(best[left].isinf(), -1e4)
