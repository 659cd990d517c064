"""Lose as many objects as possible, at the score threshold of the user's application."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mart.attacks.aim import Aim, Classes
from mart.attacks.objectives.base import OutputKind, SharedObjective, against_objects, paired_iou
from mart.errors import UserError, require_number
from mart.metrics.diagnosis import DEFAULT_THRESHOLD, reaches
from mart.metrics.matches import MATCH_IOU, match_image
from mart.types import ABSENT_LOGIT, Candidates, Detections, Detector, Target

_IOU_SOFTNESS = 0.05
_LOGIT_SOFTNESS = 1.0
_LEAST_SCORE = 1e-7  # keeps the log-odds of 0 and 1 finite
# A search stops only where the objects are lost by this share of the threshold or of the IoU. The
# pass that is scored may round otherwise.
_SPARE = 0.02
# Above this value of `Hide`, no candidate is anywhere near an object.
NOTHING_LEFT = -1e-4


@dataclass
class Hide(SharedObjective):
    """Minus a smooth count of the objects that are still found.

    An object is found while a detection of its class reaches the threshold and an IoU of 0.5. Its
    term fades once no candidate does, so the budget goes to the objects that are left. `of` is the
    differentiable form, on candidates. `judge` is the exact one, on detections.

    Attributes:
        labels: Those of the objects to hide; empty for all.
        threshold: By default 0.5. A test puts its own in its place.
        classes: Names or labels, which `aimed` turns into `labels`.
        logit_scale: What the candidates' log-odds were divided by; see `ProbeResult`.
    """

    labels: Sequence[int] = ()
    threshold: float | None = None
    classes: Classes = None
    logit_scale: float = 1.0

    def __post_init__(self) -> None:
        if any(isinstance(label, str) for label in self.labels):
            raise UserError(f"labels={self.labels} must be numbers. Give names as classes=.")
        if self.threshold is not None:
            require_number("threshold", self.threshold, maximum=1)

    def aimed(self, aim: Aim) -> Self:
        labels = self.labels if self.classes is None else aim.labels_of(self.classes)
        return replace(self, labels=labels, threshold=aim.threshold)

    @property
    def least_score(self) -> float:
        """The score from which a detection counts."""
        return DEFAULT_THRESHOLD if self.threshold is None else self.threshold

    def is_aimed_at(self, labels: Tensor) -> Tensor:
        """Give (M,) bool: which of the objects with these labels are to be hidden."""
        if self.classes is not None and not self.labels:
            raise UserError(
                f"Hide(classes={self.classes}) gets its labels only as an attack's own objective. "
                "Inside another objective, write Hide(labels=[...], threshold=...)."
            )
        if not self.labels:
            return torch.ones_like(labels, dtype=torch.bool)
        return torch.stack([labels == label for label in self.labels]).any(dim=0)

    def objects_in(self, target: Target) -> Target:
        """Give the boxes and labels of the objects to hide."""
        chosen = self.is_aimed_at(target["labels"])
        return {"boxes": target["boxes"][chosen], "labels": target["labels"][chosen]}

    def reads(self, detector: Detector) -> OutputKind:
        return "candidates_through_proposals"

    def of(self, candidates: Candidates, target: Target) -> Tensor:
        logits, iou = against_objects(candidates, target)  # both (candidates, objects)
        margins = self._margins(logits.float(), iou.float()).logsumexp(dim=0)
        found = F.softplus(margins / _LOGIT_SOFTNESS)
        # A mask in place of a selection, which would wait for a GPU.
        return -(found * self.is_aimed_at(target["labels"])).sum()

    def judge(self, detections: Detections, target: Target) -> tuple[float, bool]:
        """Give the harm that these detections show, and whether all objects are safely lost."""
        objects = self.objects_in(target)
        is_close = reaches(detections["scores"], (1 - _SPARE) * self.least_score)
        fits = _iou_in_class(detections, objects)[is_close] >= (1 - _SPARE) * MATCH_IOU
        return -self.left_of(detections, objects).sum().item(), not fits.any()

    def left_of(self, detections: Detections, objects: Target) -> Tensor:
        """Give (M,): 1 for each object that is found, as a test counts it, and 0 for the others.

        To break ties, each also gets a little for how firmly it is found or how nearly. All that
        together is less than one object.
        """
        counts = reaches(detections["scores"], self.least_score)
        matched = match_image({key: each[counts] for key, each in detections.items()}, objects)
        is_found = torch.isin(torch.arange(len(objects["labels"])), matched)

        logits = detections["scores"].double().logit(_LEAST_SCORE) / self.logit_scale
        margins = self._margins(logits[:, None], _iou_in_class(detections, objects))
        best = F.pad(margins, (0, 0, 0, 1), value=ABSENT_LOGIT).amax(dim=0)
        return is_found + best.sigmoid() / (len(is_found) + 1)

    def _margins(self, logits: Tensor, iou: Tensor) -> Tensor:
        """Give the log-odds above the threshold's, less a penalty for a box that slips off."""
        score = min(max(self.least_score, _LEAST_SCORE), 1 - _LEAST_SCORE)
        least_logit = math.log(score / (1 - score)) / self.logit_scale
        margins = logits - least_logit + F.logsigmoid((iou - MATCH_IOU) / _IOU_SOFTNESS)
        return margins.masked_fill(iou == 0, ABSENT_LOGIT)


def _iou_in_class(detections: Detections, objects: Target) -> Tensor:
    """Give (N, M), with 0 where the classes differ."""
    iou = paired_iou(detections["boxes"].float().reshape(-1, 1, 4), objects["boxes"][None])
    return iou * (detections["labels"][:, None] == objects["labels"])
