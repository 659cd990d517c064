"""The interface of a threat model, and the integer arithmetic that checks a budget."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from mart.attacks.scene import Scene
from mart.pixels import from_levels, to_levels
from mart.types import Target


class BudgetError(RuntimeError):
    """An attacked image is outside its threat model, so no figure may be reported for it."""


class ThreatModel(ABC):
    """What an attack may change in an image's colours (3, H, W), or in its depth (1, H, W).

    The attack optimises a float32 variable, such as the change itself or a patch's picture. The
    threat model keeps that variable within the budget, and turns it into the changed channels.

    Attributes:
        radius: How far the variable can move from the middle of its range. The default step sizes
            follow from it.
    """

    radius: float

    @abstractmethod
    def region(self, scene: Scene) -> Tensor:
        """Give the bool (H, W) pixels that may change."""

    @abstractmethod
    def initialize(self, scene: Scene, *, random: bool) -> Tensor:
        """Give the variable that a search starts from."""

    @abstractmethod
    def project(self, variable: Tensor, scene: Scene) -> Tensor:
        """Give the nearest allowed variable."""

    @abstractmethod
    def apply(self, variable: Tensor, scene: Scene) -> Tensor:
        """Give the changed channels, differentiably. No gradient flows from outside the region."""

    @abstractmethod
    def verify(self, attacked: Tensor, scene: Scene) -> None:
        """Raise `BudgetError` if the final channels break the budget, without using `project`."""

    @property
    def kind(self) -> str:
        """The threat model in a few words, without its `eps`. Figures compare within one kind."""
        return type(self).__name__

    @property
    def eps(self) -> float | None:
        """The budget in 8-bit levels, if the kind has one."""
        return None

    def for_image(self, target: Target) -> "ThreatModel":
        """Give a threat model of the depth with the budget that the data sets for one image."""
        return self

    def variable_of(self, channels: Tensor, scene: Scene) -> Tensor | None:
        """Invert `apply`, where that is possible, so that a search can go on from any image."""
        return None

    def direction(self, gradient: Tensor) -> Tensor:
        """Normalise the gradient: give the step of length one that follows it best."""
        return gradient.sign()

    def quantize(self, variable: Tensor, scene: Scene) -> Tensor:
        """Like `apply`, but rounded to what a file can store, and still inside the budget."""
        return from_levels(to_levels(self.apply(variable, scene)))


def level_changes(attacked: Tensor, scene: Scene, allowed: Tensor | None) -> Tensor:
    """Give the integer change of each colour value, which must be zero outside `allowed`."""
    changes = to_levels(attacked).short() - scene.levels
    if allowed is not None and (outside := int((changes.any(dim=0) & ~allowed).sum())):
        raise BudgetError(f"{outside} pixels changed outside the area that may be attacked.")
    return changes


def squared_length(changes: Tensor) -> Tensor:
    """Sum the squares of integer changes (C, H, W) exactly, without an int64 copy of them."""
    return torch.stack([channel.int().square_().sum() for channel in changes]).sum()
