"""Objectives: what an attack maximises, for one image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import nms

from mart.errors import UserError, require_int
from mart.types import Candidates, Detector, Target

# Detectors drop what scores below 0.05, so that is where a candidate stops mattering.
_DROPPED_LOGIT = math.log(0.05 / 0.95)
_MATCH_IOU = 0.5
_NEAR_IOU = 0.3
_BEFORE_NMS = 1000


class Objective(Protocol):
    def __call__(self, detector: Detector, image: Tensor, target: Target) -> Tensor:
        """Give a scalar that is differentiable in `image` (C, H, W). Higher is worse harm."""


@dataclass
class TrainingLoss:
    """The sum of the detector's training losses, or of the named `terms`."""

    terms: Sequence[str] | None = None

    def __call__(self, detector: Detector, image: Tensor, target: Target) -> Tensor:
        losses = detector([image], [target], detect=False).losses
        if unknown := set(self.terms or ()) - losses.keys():
            raise UserError(
                f"objective: this detector has no loss term {min(unknown)}. "
                f"Choose from: {', '.join(losses)}."
            )
        return torch.stack([losses[term].float() for term in self.terms or losses]).sum()


class Vanish:
    """Push every candidate's score below the point where the detector reports it."""

    def __call__(self, detector: Detector, image: Tensor, target: Target) -> Tensor:
        logits = detector.candidates([image])[0].logits
        return -F.softplus(logits - _DROPPED_LOGIT).sum()


@dataclass
class Fabricate:
    """Make the `count` most promising candidates that match no object confident."""

    count: int = 100

    def __call__(self, detector: Detector, image: Tensor, target: Target) -> Tensor:
        candidates = detector.candidates([image])[0]
        best_logits, best_class = candidates.logits.max(dim=1)
        boxes = candidates.boxes[torch.arange(len(best_class)), best_class].detach()
        free = (_iou(boxes[:, None], target["boxes"][None]) < _MATCH_IOU).all(dim=1)
        return _confidence(best_logits[free], self.count)


@dataclass
class Mislabel:
    """Keep the objects found, but as `label`, or else as whichever wrong class is nearest."""

    label: int | None = None

    def __post_init__(self) -> None:
        if self.label is not None:
            require_int("label", self.label, minimum=1)

    def __call__(self, detector: Detector, image: Tensor, target: Target) -> Tensor:
        candidates = detector.candidates([image])[0]
        classes = candidates.logits.shape[1]
        if classes < 2 or (self.label or 0) > classes:
            raise UserError(
                f"objective=mislabel has no wrong class to choose: the detector's labels are 1 to "
                f"{classes}. Use one of those, or objective=vanish."
            )
        right_logits, iou = _against_objects(candidates, target)
        row, thing = torch.where(iou.detach() > _MATCH_IOU)
        right_class = target["labels"][thing] - 1
        if self.label is None:
            wrong = candidates.logits[row].scatter(1, right_class[:, None], -torch.inf).amax(dim=1)
            to_change = torch.ones_like(right_class)
        else:
            wrong = candidates.logits[row, self.label - 1]
            to_change = right_class != self.label - 1
        still_right = F.softplus(right_logits[row, thing] - _DROPPED_LOGIT)
        return ((F.logsigmoid(wrong) - still_right) * to_change).sum()


@dataclass
class Outrank:
    """Lower a smooth stand-in for average precision itself.

    An object is worth the fit of its likely box, times the precision at that box's score. So the
    box slips, its score falls, and false detections rise above it, whichever is cheapest. Only the
    classes that the image holds take part, because AP is ranked class by class.

    Attributes:
        softness: The gap in log-odds over which one score comes to outrank another.
    """

    softness: float = 2.0

    def __call__(self, detector: Detector, image: Tensor, target: Target) -> Tensor:
        candidates = detector.candidates([image])[0]
        if not len(target["labels"]):
            return _confidence(candidates.logits.amax(dim=1), count=4)
        logits, iou = _against_objects(candidates, target)
        near = iou.detach() > _NEAR_IOU
        # The chance that a candidate is the one which NMS keeps for the object.
        kept = logits.masked_fill(~near, -1e4).softmax(dim=0) * near
        fits = (kept * (iou - _NEAR_IOU)).sum(dim=0) / (1 - _NEAR_IOU)
        scores = (kept * logits).sum(dim=0)
        values = []
        for label in target["labels"].unique():
            own = target["labels"] == label
            false = _distinct_logits(candidates, int(label), ~near[:, own].any(dim=1))
            values.append(self._of_class(scores[own], fits[own], false[: 2 * int(own.sum()) + 2]))
        return torch.stack(values).sum()

    def _of_class(self, true: Tensor, fits: Tensor, false: Tensor) -> Tensor:
        def above(others: Tensor) -> Tensor:
            return torch.sigmoid((others[None] - true[:, None]) / self.softness)

        hits = 0.5 + (above(true) * fits).sum(dim=1).detach()
        precision = hits / (hits + above(false).sum(dim=1))
        # An unsure detection also ranks below those of the other images.
        worth = fits * precision * torch.sigmoid(true / self.softness)
        # The small term leads on where the objects are gone, or far ahead of anything false.
        return 0.002 * F.logsigmoid(false).sum() - worth.sum()


def _distinct_logits(candidates: Candidates, label: int, chosen: Tensor) -> Tensor:
    """Give the logits of the best `chosen` candidates that survive NMS, highest first."""
    logits, boxes = candidates.logits[chosen, label - 1], candidates.boxes[chosen, label - 1]
    best = logits.topk(min(_BEFORE_NMS, len(logits))).indices
    return logits[best[nms(boxes[best].detach(), logits[best].detach(), _MATCH_IOU)]]


def _confidence(logits: Tensor, count: int) -> Tensor:
    return F.logsigmoid(logits.topk(min(count, len(logits))).values).sum()


def _against_objects(candidates: Candidates, target: Target) -> tuple[Tensor, Tensor]:
    """Give (N, M) logits and IoUs of each candidate, read in each object's own class."""
    columns = target["labels"] - 1
    return candidates.logits[:, columns], _iou(candidates.boxes[:, columns], target["boxes"][None])


def _iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU of boxes (..., 4) that broadcast; torchvision's takes every pair."""
    sides = first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])
    overlap = sides.clamp(min=0).prod(dim=-1)
    areas = sum((boxes[..., 2:] - boxes[..., :2]).prod(dim=-1) for boxes in (first, second))
    return overlap / (areas - overlap).clamp(min=1e-6)


OBJECTIVES: dict[str, type[Objective]] = {
    "loss": TrainingLoss,
    "vanish": Vanish,
    "fabricate": Fabricate,
    "mislabel": Mislabel,
    "outrank": Outrank,
}
