"""The objective of `standard`: lower the whole test set's `map`, from within one image."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from mart.attacks.objectives.base import OutputKind, SharedObjective, against_objects
from mart.attacks.objectives.sensitivity import THRESHOLDS, APSensitivity
from mart.attacks.search.damage import measure_damage
from mart.boxes import inside_crowds
from mart.metrics.matches import MATCH_IOU, UNMATCHED, match_image, outside_crowds
from mart.types import Candidates, Detections, Detector, Target

# An object's NMS neighbours are its best few candidates, of which NMS will keep one.
_NMS_NEIGHBOURS, _NEIGHBOUR_IOU = 8, 0.45
_NMS_SOFTNESS = 0.6  # in log-odds
_IOU_SOFTNESS = 0.04
# False detections are sought in the image's own classes, and in this many others.
_ABSENT_CLASSES = 2
_BEFORE_NMS, _FALSE_DETECTIONS = 200, 50
_NEGLIGIBLE = 0.001  # of an image's AP; see `Damage`
_LARGEST_LOGIT = 17.0  # the log-odds at which a float32 score becomes 1
_NEVER = -1e4  # log-odds that leave a candidate out, and keep the gradient finite


@dataclass
class SetAPLoss(SharedObjective):
    """Minus what an image's likely detections add to the set's `map`, by their AP sensitivity.

    `of` is the differentiable form, on candidates. `judge` is the exact one, on detections.

    Attributes:
        annotation: The image's full truth, if it has crowd regions. Detections there are ignored.
        logit_scale: Divides the log-odds of finished detections; see `ProbeResult`.
    """

    sensitivity: APSensitivity = field(default_factory=APSensitivity)
    annotation: Target | None = None
    logit_scale: float = 1.0

    def reads(self, detector: Detector) -> OutputKind:
        return "candidates_through_proposals"

    def of(self, candidates: Candidates, target: Target) -> Tensor:
        logits, iou = against_objects(candidates, target)  # both (candidates, objects)
        near = iou.detach() > _NEIGHBOUR_IOU
        count = min(_NMS_NEIGHBOURS, len(logits))
        neighbour_logits, rows = logits.masked_fill(~near, _NEVER).topk(count, dim=0)
        # A softmax stands in for NMS, and a sigmoid for each IoU threshold.
        kept = (neighbour_logits / _NMS_SOFTNESS).softmax(dim=0) * near.gather(0, rows)
        margins = iou.gather(0, rows).reshape(-1, 1) - THRESHOLDS.to(iou.device, non_blocking=True)
        labels = target["labels"].expand_as(rows).flatten()
        true = self.sensitivity.contribution(
            labels, neighbour_logits.flatten(), torch.sigmoid(margins / _IOU_SOFTNESS)
        )

        matches = iou.detach() > MATCH_IOU
        false_labels, false_logits = self._false_detections(candidates, target, matches)
        no_hits = false_logits.new_zeros(len(false_logits), len(THRESHOLDS))
        loss = -(kept.flatten() * true).sum()
        return loss - self.sensitivity.contribution(false_labels, false_logits, no_hits).sum()

    def match(self, detections: Detections, target: Target) -> tuple[Detections, Tensor, Tensor]:
        """Give the N detections that count, their log-odds (N,) and their hits (N, thresholds)."""
        if self.annotation is not None:
            detections = outside_crowds(detections, target, self.annotation)
        hits = match_image(detections, target, THRESHOLDS) != UNMATCHED
        logits = detections["scores"].float().logit().clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        return detections, logits / self.logit_scale, hits

    def judge(self, detections: Detections, target: Target) -> tuple[float, bool]:
        """Give the harm that these detections do to `map`, and whether the image is defeated."""
        detections, logits, hits = self.match(detections, target)
        contributions = self.sensitivity.contribution(detections["labels"], logits, hits.float())
        defeated = measure_damage(detections, target, _NEGLIGIBLE).defeated
        return -contributions.sum().item(), defeated

    def _false_detections(
        self, candidates: Candidates, target: Target, matches: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Give the labels and logits of the best false detections that NMS would leave.

        `matches` (candidates, objects) tells which candidates would be true. Masks are used in
        place of selections, because each selection would wait for a GPU.
        """
        count, classes = candidates.logits.shape
        every_label = torch.arange(1, classes + 1, device=matches.device)
        object_classes = target["labels"][:, None] == every_label
        if len(object_classes):
            is_true = (matches[:, :, None] & object_classes).any(dim=1)
        else:
            is_true = object_classes.new_zeros(count, classes)
        false_logits = candidates.logits.detach().masked_fill(is_true, -torch.inf)

        # The classes that are present come first, and then those where most harm is in reach.
        promise = false_logits.logsumexp(dim=0) + self.sensitivity.weight_of(every_label).log()
        present = object_classes.any(dim=0)
        class_count = min(len(object_classes) + _ABSENT_CLASSES, classes)
        columns = promise.masked_fill(present, torch.inf).topk(class_count).indices

        best, rows = false_logits[:, columns].topk(min(_BEFORE_NMS, count), dim=0)
        best, rows, columns = best.flatten(), rows.flatten(), columns.expand_as(rows).flatten()
        boxes = candidates.boxes.detach()[rows, columns]
        if self.annotation is not None:
            best = best.masked_fill(inside_crowds(boxes, columns + 1, self.annotation), -torch.inf)
        kept = batched_nms(boxes.float(), best.float(), columns, MATCH_IOU)[:_FALSE_DETECTIONS]
        logits = candidates.logits[rows[kept], columns[kept]]
        return columns[kept] + 1, logits.masked_fill(best[kept].isinf(), _NEVER)
