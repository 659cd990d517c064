"""The objective of `standard`: lower the whole test set's `map`, from within one image.

N counts an image's candidates, M its objects, and T the IoU thresholds of `map`. Masks take the
place of selections throughout, because each selection would wait for a GPU.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from mart.attacks.objectives.base import OutputKind, SharedObjective, against_objects, paired_iou
from mart.attacks.objectives.sensitivity import THRESHOLDS, APSensitivity
from mart.attacks.search.damage import measure_damage
from mart.boxes import inside_crowds
from mart.bpda import straight_through
from mart.metrics.matches import UNMATCHED, match_image, outside_crowds
from mart.types import Candidates, Detections, Detector, Target

USUAL_NMS_IOU = 0.5
# An object's NMS neighbours are the best few candidates that overlap it.
_NMS_NEIGHBOURS, _NEIGHBOUR_IOU = 12, 0.35
_IOU_SOFTNESS, _NMS_IOU_SOFTNESS = 0.04, 0.05
# The pairs of a box and a class that go through NMS: some for each object, and some others.
_PAIRS_PER_OBJECT, _OTHER_PAIRS, _MOST_PAIRS = 30, 150, 1000
_NMS_PASSES = 3
_FALSE_DETECTIONS = 20
_NEGLIGIBLE = 0.001  # of an image's AP; see `Damage`
_LARGEST_LOGIT = 17.0  # the log-odds at which a float32 score becomes 1
_NEVER = -1e4  # log-odds that leave a candidate out, and keep the gradient finite


class _Pairs(NamedTuple):
    """The P best pairs of a box and a class, by falling score."""

    labels: Tensor  # (P,)
    logits: Tensor  # (P,), differentiable
    kept: Tensor  # (P,) bool: whether NMS keeps it
    in_crowd: Tensor  # (P,) bool: whether it would be ignored, and not be false
    iou: Tensor  # (P, M + 1): with each object of its class, after a column of zeros


@dataclass
class SetAPLoss(SharedObjective):
    """Minus what an image's detections add to the set's `map`, by their AP sensitivity.

    `judge` gives that for finished detections. `of` gives it for the detections that NMS would
    make of the candidates, so each gradient's pass also tells how good its image is. The gradient
    is that of a smooth form, in which no candidate wins or misses outright.

    Attributes:
        annotation: The image's full truth, if it has crowd regions. Detections there are ignored.
        logit_scale: Divides the log-odds of finished detections; see `ProbeResult`.
        nms_iou: The overlap from which the detector drops the weaker of two boxes.
        nms_softness: The gap in log-odds over which one candidate comes to win over another.
    """

    sensitivity: APSensitivity = field(default_factory=APSensitivity)
    annotation: Target | None = None
    logit_scale: float = 1.0
    nms_iou: float = USUAL_NMS_IOU
    nms_softness: float = 0.6

    def reads(self, detector: Detector) -> OutputKind:
        return "candidates_near_objects"

    def of(self, candidates: Candidates, target: Target) -> Tensor:
        thresholds = THRESHOLDS.to(candidates.logits.device, non_blocking=True)
        pairs = self._best_pairs(candidates, target)
        smooth = self._on_objects(candidates, target, thresholds) + self._off_objects(pairs)
        return -straight_through(self._of_detections(pairs, thresholds), smooth)

    def match(self, detections: Detections, target: Target) -> tuple[Detections, Tensor, Tensor]:
        """Give the detections that count, their log-odds, and their hits at the T thresholds."""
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

    def _best_pairs(self, candidates: Candidates, target: Target) -> _Pairs:
        classes = candidates.logits.shape[1]
        every_label = torch.arange(1, classes + 1, device=candidates.logits.device)
        is_absent = self.sensitivity.weight_of(every_label) == 0  # from the set, and so from `map`
        scored = candidates.logits.masked_fill(is_absent, _NEVER).flatten()
        count = min(_OTHER_PAIRS + _PAIRS_PER_OBJECT * len(target["labels"]), _MOST_PAIRS)
        logits, places = scored.topk(min(count, len(scored)))
        boxes = candidates.boxes.detach()[places // classes, places % classes].float()
        labels = places % classes + 1

        iou = box_iou(boxes, target["boxes"]).nan_to_num(0) * (labels[:, None] == target["labels"])
        in_crowd = torch.zeros_like(labels, dtype=torch.bool)
        if self.annotation is not None:
            in_crowd = inside_crowds(boxes, labels, self.annotation)
        kept = _kept_by_nms(boxes, labels, self.nms_iou)
        return _Pairs(labels, logits, kept, in_crowd, F.pad(iou, (1, 0)))

    @torch.no_grad()
    def _of_detections(self, pairs: _Pairs, thresholds: Tensor) -> Tensor:
        """What the kept pairs add. At each threshold, an object takes the first that fits it."""
        fit, nearest = pairs.iou.max(dim=1)
        claims = nearest[:, None] == torch.arange(pairs.iou.shape[1], device=fit.device)
        passes = pairs.kept[:, None] & (fit[:, None] >= thresholds)  # (P, T)
        passes = claims[:, :, None] & passes[:, None]  # (P, M + 1, T)
        hits = (passes & (passes.cumsum(dim=0) == 1)).any(dim=1)
        counts = pairs.kept & (hits[:, 0] | ~pairs.in_crowd)
        added = self.sensitivity.contribution(pairs.labels, pairs.logits, hits.float())
        return (counts * added).sum()

    def _on_objects(self, candidates: Candidates, target: Target, thresholds: Tensor) -> Tensor:
        """What the objects' K neighbours are likely to add."""
        logits, iou = against_objects(candidates, target)  # both (N, M)
        is_near = iou.detach() > _NEIGHBOUR_IOU
        count = min(_NMS_NEIGHBOURS, len(logits))
        logits, rows = logits.masked_fill(~is_near, _NEVER).topk(count, dim=0)  # both (K, M)
        is_near, iou = is_near.gather(0, rows), iou.gather(0, rows)
        # Half precision could not hold the exponentials below, nor an infinite logit the gaps.
        logits = logits.float().clamp(_NEVER, -_NEVER)
        boxes = candidates.boxes[rows, target["labels"] - 1].float()
        fits = torch.sigmoid((iou[..., None] - thresholds) / _IOU_SOFTNESS)  # (K, M, T)

        # These are (K, K, M): a rival, the neighbour that it may win over, and their object.
        is_rival = (
            is_near[:, None] & ~torch.eye(count, dtype=torch.bool, device=iou.device)[..., None]
        )
        lead = ((logits[:, None] - logits) / self.nms_softness).clamp(max=30).exp() * is_rival
        overlap = paired_iou(boxes[:, None], boxes)
        suppresses = torch.sigmoid((overlap - self.nms_iou) / _NMS_IOU_SOFTNESS)
        # A softmax over a neighbour and those of its rivals that would suppress it, or that would
        # take the object from it.
        suppressing = 1 + (lead * suppresses).sum(dim=0)
        taking = ((lead * (1 - suppresses))[..., None] * fits[:, None]).sum(dim=0)
        hits_if_kept = fits * suppressing[..., None] / (suppressing[..., None] + taking)

        labels = target["labels"].expand_as(rows).flatten()
        added = self.sensitivity.contribution(labels, logits.flatten(), hits_if_kept.flatten(0, 1))
        return ((is_near / suppressing).flatten() * added).sum()

    def _off_objects(self, pairs: _Pairs) -> Tensor:
        """What the best false detections add that are no object's neighbours."""
        is_false = pairs.kept & ~pairs.in_crowd & (pairs.iou.amax(dim=1) <= _NEIGHBOUR_IOU)
        # Any more would make a two-stage detector's backward pass slower, and do no harm.
        is_false &= is_false.cumsum(dim=0) <= _FALSE_DETECTIONS
        no_hits = pairs.logits.new_zeros(len(is_false), len(THRESHOLDS))
        return (is_false * self.sensitivity.contribution(pairs.labels, pairs.logits, no_hits)).sum()


def nms_iou_of(detections: Detections) -> float:
    """Estimate a detector's `nms_iou` by the largest overlap that it has left within a class."""
    boxes = detections["boxes"].float().reshape(-1, 4)
    overlaps = _overlaps_within_classes(boxes, detections["labels"])
    return max([USUAL_NMS_IOU, *overlaps.amax(dim=0).tolist()]) if len(boxes) else USUAL_NMS_IOU


def _kept_by_nms(boxes: Tensor, labels: Tensor, nms_iou: float) -> Tensor:
    """Give (P,) bool for boxes by falling score, with no wait for a GPU.

    This is Cluster-NMS (Zheng et al., 2020, arXiv:2005.03572), cut short: each pass brings back
    the boxes that only a dropped one had suppressed.
    """
    suppresses = _overlaps_within_classes(boxes, labels) > nms_iou
    kept = torch.ones_like(labels, dtype=torch.bool)
    for _ in range(_NMS_PASSES):
        kept = ~(suppresses & kept[:, None]).any(dim=0)
    return kept


def _overlaps_within_classes(boxes: Tensor, labels: Tensor) -> Tensor:
    """Give (P, P): each box's IoU with the later ones of its class, and 0 elsewhere."""
    return (box_iou(boxes, boxes).nan_to_num(0) * (labels[:, None] == labels)).triu(diagonal=1)
