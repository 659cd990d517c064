"""The interface of an objective, and the pieces that several objectives are made of."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import nms

from mart.errors import UserError
from mart.metrics.matches import MATCH_IOU
from mart.types import (
    Candidates,
    Capability,
    Detector,
    Losses,
    SeparatesLosses,
    Target,
    candidates_near_objects,
    candidates_of,
    candidates_through_proposals,
    follows_detections,
    losses_of,
    with_classes_of,
)

OutputKind: TypeAlias = Literal[
    "losses", "candidates", "candidates_through_proposals", "candidates_near_objects"
]

_BEFORE_NMS = 1000


class Objective(Protocol):
    """What an attack maximises. It may list in `needs` the outputs that the detector must give."""

    def __call__(self, detector: Detector, image: Tensor, target: Target) -> Tensor:
        """Give a scalar that is differentiable in `image` (C, H, W). Higher means more harm."""


class SharedObjective(ABC):
    """An objective that is given the detector's output, so that several images can share a pass.

    A subclass implements `of`, and `reads` if it wants another output than the candidates.
    One that has its own `__call__` shares no pass.
    """

    def reads(self, detector: Detector) -> OutputKind:
        """Say which output of this detector `of` is to be given."""
        return "candidates"

    @abstractmethod
    def of(self, output: Any, target: Target, /) -> Tensor:
        """Give the value from one image's `Candidates`, or from its loss terms."""

    def __call__(self, detector: Detector, image: Tensor, target: Target) -> Tensor:
        (output,) = read(detector, self.reads(detector), [image], [target])
        return self.of(output, target)


def read(
    detector: Detector, kind: OutputKind, images: Sequence[Tensor], targets: Sequence[Target]
) -> Sequence[Candidates | Losses]:
    """Make one pass, and give each image's own output."""
    if kind != "losses":
        if kind == "candidates_near_objects":
            found = candidates_near_objects(detector, images, targets)
        elif kind == "candidates_through_proposals":
            found = candidates_through_proposals(detector, images)
        else:
            found = candidates_of(detector, images)
        return list(map(with_classes_of, targets, found)) if follows_detections(detector) else found
    if len(images) == 1:
        return [losses_of(detector, images, targets)]
    # `shared_output_kind` has checked this, and a protocol's check is too slow to repeat.
    return cast(SeparatesLosses, detector).losses_per_image(images, targets)


def shared_output_kind(objective: Objective, detector: Detector) -> OutputKind | None:
    """Give what the objective reads from a shared pass, or None if it needs a pass of its own."""
    if not isinstance(objective, SharedObjective):
        return None
    if type(objective).__call__ is not SharedObjective.__call__:  # a shared pass would skip it
        return None
    kind = objective.reads(detector)
    if kind == "losses" and not isinstance(detector, SeparatesLosses):
        return None
    return kind


def needs_of(objective: Objective, detector: Detector) -> frozenset[Capability]:
    """Give the outputs that the detector must have for this objective."""
    if not isinstance(objective, SharedObjective):
        return frozenset(getattr(objective, "needs", ()))
    if objective.reads(detector) == "losses":
        return frozenset({"losses"})
    return frozenset({"candidates"})


def total_loss(losses: Losses, terms: Sequence[str] | None = None) -> Tensor:
    """Sum the named loss terms, or all of them."""
    if not losses:
        raise UserError(
            "objective=loss needs training losses, and this detector gave none. If it has "
            "`candidates`, use objective=erode. attack=noise needs neither."
        )
    if unknown := set(terms or ()) - losses.keys():
        raise UserError(
            f"objective: this detector has no loss term {min(unknown)}. "
            f"Choose from: {', '.join(losses)}."
        )
    return torch.stack([losses[term].float() for term in terms or losses]).sum()


def distinct_logits(candidates: Candidates, label: int, chosen: Tensor) -> Tensor:
    """Of the `chosen` (N,) candidates, give the logits in `label` that survive NMS, best first."""
    (rows,) = torch.where(chosen)  # each use of a mask would wait for a GPU, backwards too
    logits, boxes = candidates.logits[rows, label - 1], candidates.boxes[rows, label - 1]
    best = logits.topk(min(_BEFORE_NMS, len(logits))).indices
    return logits[best[nms(boxes[best].detach(), logits[best].detach(), MATCH_IOU)]]


def confidence(logits: Tensor, count: int) -> Tensor:
    """Sum the log-probabilities of the `count` highest logits."""
    return F.logsigmoid(logits.topk(min(count, len(logits))).values).sum()


def against_objects(candidates: Candidates, target: Target) -> tuple[Tensor, Tensor]:
    """Give the logits and IoUs (N, M) of N candidates, read in the class of each of M objects."""
    columns = target["labels"] - 1
    logits = candidates.logits[:, columns]
    return logits, paired_iou(candidates.boxes[:, columns], target["boxes"][None])


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """Give the IoU of boxes (..., 4) that broadcast. torchvision's would take every pair."""
    sides = first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])
    overlap = sides.clamp(min=0).prod(dim=-1)
    areas = sum((boxes[..., 2:] - boxes[..., :2]).prod(dim=-1) for boxes in (first, second))
    return overlap / (areas - overlap).clamp(min=1e-6)
