"""What an objective reads of a detector, so that several images can share that pass."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch import Tensor

from mart.errors import UserError
from mart.types import Capability, SeparatesLosses, Target, candidates_through_proposals

OutputKind: TypeAlias = Literal["losses", "candidates", "candidates_through_proposals"]


class Objective(Protocol):
    def __call__(self, detector: Any, image: Tensor, target: Target) -> Tensor:
        """Give a scalar that is differentiable in `image` (C, H, W). Higher is worse harm."""


class SharedObjective(ABC):
    """An objective that is a function of one pass's output, and leaves the pass to its caller."""

    def reads(self, detector: Any) -> OutputKind:
        return "candidates"

    @abstractmethod
    def of(self, output: Any, target: Target, /) -> Tensor:
        """Give the value from one image's `Candidates`, or from its loss terms."""

    def __call__(self, detector: Any, image: Tensor, target: Target) -> Tensor:
        (output,) = read(detector, self.reads(detector), [image], [target])
        return self.of(output, target)


def read(
    detector: Any, reading: OutputKind, images: Sequence[Tensor], targets: Sequence[Target]
) -> Sequence[Any]:
    """Make one pass, and give each image's own output."""
    if reading == "candidates":
        return list(detector.candidates(images))
    if reading == "candidates_through_proposals":
        return candidates_through_proposals(detector, images)
    if len(images) > 1:
        return list(detector.losses_per_image(images, targets))
    return [detector(images, targets, detect=False).losses]


def total_loss(losses: dict[str, Tensor], terms: Sequence[str] | None = None) -> Tensor:
    """The sum of the named loss terms, or of all."""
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


def shared_reading(objective: Objective, detector: Any) -> OutputKind | None:
    """Give None if the objective must call the detector itself, one image at a time."""
    if not isinstance(objective, SharedObjective):
        return None
    if type(objective).__call__ is not SharedObjective.__call__:
        return None
    reading = objective.reads(detector)
    return None if reading == "losses" and not isinstance(detector, SeparatesLosses) else reading


def needs_of(objective: Objective, detector: Any) -> frozenset[Capability]:
    """What the detector must give. Another objective than ours may say so in its `needs`."""
    if not isinstance(objective, SharedObjective):
        return frozenset(getattr(objective, "needs", ()))
    return frozenset({"losses" if objective.reads(detector) == "losses" else "candidates"})
