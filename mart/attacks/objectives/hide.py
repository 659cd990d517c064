"""Lose as many objects as possible, at the score threshold of the user's application."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mart.attacks.aim import Aim, Classes
from mart.attacks.objectives.base import OutputKind, SharedObjective, against_objects
from mart.metrics.diagnosis import DEFAULT_THRESHOLD
from mart.metrics.matches import MATCH_IOU
from mart.types import Candidates, Detector, Target

_IOU_SOFTNESS = 0.025
_LOGIT_SOFTNESS = 1.0
_LEAST_SCORE = 1e-4  # keeps the log-odds of the thresholds 0 and 1 finite


@dataclass
class Hide(SharedObjective):
    """Minus a smooth count of the objects that are still found.

    An object is found while a candidate of its class reaches the threshold and an IoU of 0.5. Its
    term fades once none does, so the budget goes to the objects that are left.

    Attributes:
        labels: Those of the objects to hide; empty for all.
        threshold: By default it is the test's, and 0.5 outside a test.
        classes: Names or labels, which `aimed` turns into `labels`.
        logit_scale: What the candidates' log-odds were divided by; see `ProbeResult`.
    """

    labels: Sequence[int] = ()
    threshold: float | None = None
    classes: Classes = None
    logit_scale: float = 1.0

    def aimed(self, aim: Aim) -> Self:
        threshold = aim.threshold if self.threshold is None else self.threshold
        labels = aim.labels_of(self.classes or list(self.labels) or None)
        return replace(self, labels=labels, threshold=threshold)

    @property
    def least_score(self) -> float:
        """The score from which a detection counts."""
        return DEFAULT_THRESHOLD if self.threshold is None else self.threshold

    def is_aimed_at(self, labels: Tensor) -> Tensor:
        """Give (M,) bool: which of the objects with these labels are to be hidden."""
        if not self.labels:
            return torch.ones_like(labels, dtype=torch.bool)
        return torch.isin(labels, labels.new_tensor(self.labels))

    def reads(self, detector: Detector) -> OutputKind:
        return "candidates_through_proposals"

    def of(self, candidates: Candidates, target: Target) -> Tensor:
        logits, iou = against_objects(candidates, target)  # both (candidates, objects)
        score = min(max(self.least_score, _LEAST_SCORE), 1 - _LEAST_SCORE)
        least_logit = math.log(score / (1 - score)) / self.logit_scale
        fits = F.logsigmoid((iou.float() - MATCH_IOU) / _IOU_SOFTNESS)
        margins = (logits.float() - least_logit + fits).logsumexp(dim=0)
        found = F.softplus(margins / _LOGIT_SOFTNESS)
        return -(found * self.is_aimed_at(target["labels"])).sum()
