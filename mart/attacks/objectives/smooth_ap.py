"""Objectives that lower a smooth stand-in for average precision."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mart.attacks.objectives.base import (
    OutputKind,
    SharedObjective,
    against_objects,
    confidence,
    distinct_logits,
    total_loss,
)
from mart.errors import warn
from mart.metrics.matches import MATCH_IOU
from mart.types import Candidates, Detector, Losses, Target, capabilities

_NEAR_IOU = 0.3
_ALMOST_MATCH_IOU = 0.45
_IOU_SOFTNESS, _LOGIT_SOFTNESS = 0.04, 2.0
# A false detection does harm once it scores as the true ones do: about 0.9.
_HARMFUL_LOGIT = 2.0
_FALSE_PER_CLASS, _ABSENT_CLASSES = 20, 2


@dataclass
class Outrank(SharedObjective):
    """Lower a smooth stand-in for the image's own average precision.

    Each object adds the overlap of its likely box, times the precision at that box's score. So the
    attack moves the box, lowers its score or raises false detections above it, whichever is
    cheapest. Only the classes in the image take part, because AP is computed class by class.

    Attributes:
        softness: The gap in log-odds over which one score comes to outrank another.
    """

    softness: float = 2.0

    def of(self, candidates: Candidates, target: Target) -> Tensor:
        if not len(target["labels"]):
            return confidence(candidates.logits.amax(dim=1), count=4)
        logits, iou = against_objects(candidates, target)
        near = iou.detach() > _NEAR_IOU
        kept = _chance_to_be_kept(logits, near)
        fits = (kept * (iou - _NEAR_IOU)).sum(dim=0) / (1 - _NEAR_IOU)
        scores = (kept * logits).sum(dim=0)
        values = []
        for label in sorted(set(target["labels"].tolist())):
            (own,) = torch.where(target["labels"] == label)
            false = distinct_logits(candidates, label, ~near[:, own].any(dim=1))
            values.append(self._of_class(scores[own], fits[own], false[: 2 * len(own) + 2]))
        return torch.stack(values).sum()

    def _of_class(self, true: Tensor, fits: Tensor, false: Tensor) -> Tensor:
        """Take the logits and overlaps (M,) of one class's objects, and its false logits."""

        def above(others: Tensor) -> Tensor:
            return torch.sigmoid((others[None] - true[:, None]) / self.softness)

        hits = 0.5 + (above(true) * fits).sum(dim=1).detach()
        precision = hits / (hits + above(false).sum(dim=1))
        # An unsure detection also ranks below those of the other images.
        contribution = fits * precision * torch.sigmoid(true / self.softness)
        # The small term keeps a gradient where the objects are gone, or far above all false ones.
        return 0.002 * F.logsigmoid(false).sum() - contribution.sum()


@dataclass
class Erode(SharedObjective):
    """Lower what `map` counts: each object's score, times the IoU thresholds that its box passes.

    Both saturate, so the budget goes to the objects and thresholds that are nearly lost. False
    detections count by their score alone, because they also outrank other images' objects.

    Attributes:
        false_weight: The weight of a confident false detection, where a perfect true one has 1.
        through_proposals: Also move a two-stage detector's proposals, which its losses hold fixed.
    """

    false_weight: float = 0.05
    through_proposals: bool = True

    def reads(self, detector: Detector) -> OutputKind:
        return "candidates_through_proposals" if self.through_proposals else "candidates"

    def of(self, candidates: Candidates, target: Target) -> Tensor:
        logits, iou = against_objects(candidates, target)
        kept = _chance_to_be_kept(logits, iou.detach() > _ALMOST_MATCH_IOU)
        thresholds = torch.linspace(0.5, 0.95, 10, device=iou.device)
        passed = torch.sigmoid((iou[..., None] - thresholds) / _IOU_SOFTNESS).mean(dim=-1)
        true = (kept * passed * torch.sigmoid(logits / _LOGIT_SOFTNESS)).sum()
        false = _false_logits(candidates, target["labels"], iou.detach() > MATCH_IOU)
        harmful = torch.sigmoid((false - _HARMFUL_LOGIT) / _LOGIT_SOFTNESS).sum()
        return self.false_weight * harmful - true


@dataclass
class Flood(Erode):
    """`Erode` for patches, which reach few of the objects but can hold many false detections."""

    false_weight: float = 0.5
    through_proposals: bool = False

    def reads(self, detector: Detector) -> OutputKind:
        # This is the default of `patch`, which also serves detectors that give only losses.
        only_losses = capabilities(detector) & {"candidates", "losses"} == {"losses"}
        return "losses" if only_losses else super().reads(detector)

    def of(self, candidates: Candidates | Losses, target: Target) -> Tensor:
        if isinstance(candidates, Candidates):
            return super().of(candidates, target)
        warn("This detector has no `candidates` method, so objective=flood follows its loss.")
        return total_loss(candidates)


def _chance_to_be_kept(logits: Tensor, near: Tensor) -> Tensor:
    """Give (N, M): how likely each candidate is the one which NMS keeps for each object."""
    return logits.masked_fill(~near, -1e4).softmax(dim=0) * near


def _false_logits(candidates: Candidates, labels: Tensor, matches: Tensor) -> Tensor:
    """Give the best false detections of the image's own classes, and of the likeliest others."""
    present = sorted(set(labels.tolist()))
    by_likelihood = (candidates.logits.logsumexp(dim=0).argsort(descending=True) + 1).tolist()
    absent = [label for label in by_likelihood if label not in present][:_ABSENT_CLASSES]
    per_class = [
        distinct_logits(candidates, label, ~(matches & (labels == label)).any(dim=1))
        for label in present + absent
    ]
    return torch.cat([logits[:_FALSE_PER_CLASS] for logits in per_class])
