"""Objectives: what an attack maximises, for one image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from mart.errors import UserError, require_int
from mart.types import Candidates, Detector, Target

# Detectors drop what scores below 0.05, so that is where a candidate stops mattering.
_DROPPED_LOGIT = math.log(0.05 / 0.95)
_MATCH_IOU = 0.5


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
    """Aim at average precision itself: no true detection, and false ones above any that remain.

    A candidate stops being true when its score falls or when its box slips off the object, so both
    get a gradient. False candidates are raised only in the classes that the image holds, because
    AP is ranked class by class. `false_weight` trades the two aims.
    """

    false_weight: float = 1.0
    false_per_object: int = 4
    iou_softness: float = 0.1

    def __call__(self, detector: Detector, image: Tensor, target: Target) -> Tensor:
        candidates = detector.candidates([image])[0]
        if not len(target["labels"]):
            return _confidence(candidates.logits.amax(dim=1), self.false_per_object)
        logits, iou = _against_objects(candidates, target)
        # Far-off candidates are the false ones, and must not count as weak true ones.
        matches = torch.sigmoid((iou - _MATCH_IOU) / self.iou_softness) * (iou > _MATCH_IOU - 0.15)
        evidence = (F.softplus(logits - _DROPPED_LOGIT) * matches).sum(dim=0)
        # Concave, so that objects which are nearly gone get finished off.
        value = -torch.log1p(evidence).sum()
        for label in target["labels"].unique():
            of_class = target["labels"] == label
            is_false = iou[:, of_class].detach().amax(dim=1) < _MATCH_IOU - 0.1
            count = self.false_per_object * int(of_class.sum())
            confidence = _confidence(candidates.logits[is_false, label - 1], count)
            value = value + self.false_weight * confidence / self.false_per_object
        return value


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
