"""The training loss, and objectives that each aim at one kind of failure.

`Vanish`, `Fabricate` and `Mislabel` have the three aims of the TOG attacks, from Chow et al.
(2020), "Adversarial Objectness Gradient Attacks in Real-time Object Detection Systems".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mart.attacks.objectives.base import (
    Objective,
    OutputKind,
    SharedObjective,
    against_objects,
    confidence,
    paired_iou,
    total_loss,
)
from mart.attacks.objectives.hide import Hide
from mart.attacks.objectives.smooth_ap import Erode, Flood, Outrank
from mart.errors import UserError, require_int
from mart.metrics.matches import MATCH_IOU
from mart.types import Candidates, Detector, Losses, Target

# Detectors drop what scores below 0.05, so that is where a candidate stops mattering.
_DROPPED_LOGIT = math.log(0.05 / 0.95)


@dataclass
class TrainingLoss(SharedObjective):
    """The sum of the detector's training losses, or of the named `terms`."""

    terms: Sequence[str] | None = None

    def reads(self, detector: Detector) -> OutputKind:
        return "losses"

    def of(self, losses: Losses, target: Target) -> Tensor:
        return total_loss(losses, self.terms)


class Vanish(SharedObjective):
    """Push every candidate's score below the point where the detector reports it."""

    def of(self, candidates: Candidates, target: Target) -> Tensor:
        return -F.softplus(candidates.logits - _DROPPED_LOGIT).sum()


@dataclass
class Fabricate(SharedObjective):
    """Raise the scores of the `count` best candidates that match no object."""

    count: int = 100

    def of(self, candidates: Candidates, target: Target) -> Tensor:
        best_logits, best_class = candidates.logits.max(dim=1)
        boxes = candidates.boxes.detach().take_along_dim(best_class[:, None, None], dim=1)[:, 0]
        free = (paired_iou(boxes[:, None], target["boxes"][None]) < MATCH_IOU).all(dim=1)
        return confidence(best_logits[free], self.count)


@dataclass
class Mislabel(SharedObjective):
    """Keep the objects found, but as `label`, or else as whichever wrong class is nearest."""

    label: int | None = None

    def __post_init__(self) -> None:
        if self.label is not None:
            require_int("label", self.label, minimum=1)

    def of(self, candidates: Candidates, target: Target) -> Tensor:
        classes = candidates.logits.shape[1]
        if classes < 2 or (self.label or 0) > classes:
            raise UserError(
                f"objective=mislabel has no wrong class to choose: the detector's labels are 1 to "
                f"{classes}. Use one of those, or objective=vanish."
            )
        right_logits, iou = against_objects(candidates, target)
        row, matched = torch.where(iou.detach() > MATCH_IOU)
        right_class = target["labels"][matched] - 1
        if self.label is None:
            wrong = candidates.logits[row].scatter(1, right_class[:, None], -torch.inf).amax(dim=1)
            to_change = torch.ones_like(right_class)
        else:
            wrong = candidates.logits[row, self.label - 1]
            to_change = right_class != self.label - 1
        still_right = F.softplus(right_logits[row, matched] - _DROPPED_LOGIT)
        return ((F.logsigmoid(wrong) - still_right) * to_change).sum()


OBJECTIVES: dict[str, type[Objective]] = {
    "loss": TrainingLoss,
    "hide": Hide,
    "vanish": Vanish,
    "fabricate": Fabricate,
    "mislabel": Mislabel,
    "outrank": Outrank,
    "erode": Erode,
    "flood": Flood,
}
