"""Threat models: what an attack may change."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from mart.attacks.scene import Scene
from mart.errors import UserError
from mart.pixels import DEPTH_LEVELS, DEPTH_RANGE_M, from_levels, to_levels

_ROUNDING_SLACK = 1e-6  # so that 8 / 255 * 255 counts as 8 levels
_PIXELS_IN_A_BAND = 2**21


class BudgetError(RuntimeError):
    """An attacked image is outside its threat model, so no figure may be reported for it."""


class ThreatModel(ABC):
    """Maps a float32 variable, which the attack optimises, to an image's colours (or its depth)."""

    # How far the variable can move from the middle of its range. Default step sizes follow it.
    radius: float

    @abstractmethod
    def region(self, scene: Scene) -> Tensor:
        """The bool (H, W) pixels that may change."""

    @abstractmethod
    def initialize(self, scene: Scene, *, random: bool) -> Tensor: ...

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

    def variable_of(self, channels: Tensor, scene: Scene) -> Tensor | None:
        """The inverse of `apply`, if there is one, so that a search can go on from any image."""
        return None

    def direction(self, gradient: Tensor) -> Tensor:
        """The step of length one that follows the gradient best."""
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
    """The exact sum of the squares of integer changes (C, H, W), without an int64 copy of all."""
    return torch.stack([channel.int().square_().sum() for channel in changes]).sum()


@dataclass
class _Ball(ThreatModel):
    radius: float
    masked: bool = False
    norm: ClassVar[str]

    @property
    def kind(self) -> str:
        return f"{self.norm} in the mask" if self.masked else self.norm

    @property
    def eps(self) -> float:
        levels = round(self.radius * 255, 6)
        return int(levels) if levels % 1 == 0 else levels

    def variable_of(self, channels: Tensor, scene: Scene) -> Tensor:
        return channels - scene.colours

    def region(self, scene: Scene) -> Tensor:
        return scene.mask if self.masked else scene.everywhere

    def apply(self, variable: Tensor, scene: Scene) -> Tensor:
        return scene.colours + self._masked(variable, scene)

    def _masked(self, variable: Tensor, scene: Scene) -> Tensor:
        return variable * scene.mask if self.masked else variable

    def _inside_image(self, own: Tensor, scene: Scene) -> Tensor:
        """May change `own` in place. Band by band, since a large picture's bounds are as large."""
        own = self._masked(own, scene)
        rows = max(_PIXELS_IN_A_BAND // own.shape[-1], 1)
        for top in range(0, own.shape[-2], rows):
            band, colours = own[..., top : top + rows, :], scene.colours[:, top : top + rows]
            band.clamp_(min=-colours, max=1 - colours)
        return own

    def _changes(self, attacked: Tensor, scene: Scene) -> Tensor:
        return level_changes(attacked, scene, scene.mask if self.masked else None)


class LinfBall(_Ball):
    """Each colour value moves by at most `radius`; if `masked`, only inside the mask."""

    norm = "L-inf"

    def initialize(self, scene: Scene, *, random: bool) -> Tensor:
        start = torch.zeros_like(scene.colours)
        return self.project(start.uniform_(-self.radius, self.radius), scene) if random else start

    def project(self, variable: Tensor, scene: Scene) -> Tensor:
        return self._inside_image(variable.clamp(-self.radius, self.radius), scene)

    def quantize(self, variable: Tensor, scene: Scene) -> Tensor:
        whole_levels = math.floor(self.radius * 255 + _ROUNDING_SLACK) / 255
        return super().quantize(variable.clamp(-whole_levels, whole_levels), scene)

    def verify(self, attacked: Tensor, scene: Scene) -> None:
        largest = int(self._changes(attacked, scene).abs().max())
        if largest > self.radius * 255 + _ROUNDING_SLACK:
            raise BudgetError(f"A value moved by {largest} levels; eps is {self.radius * 255:g}.")


class L2Ball(_Ball):
    """The change to the whole image has a Euclidean length of at most `radius`."""

    norm = "L2"

    def initialize(self, scene: Scene, *, random: bool) -> Tensor:
        if not random:
            return torch.zeros_like(scene.colours)
        heading = self.direction(self._masked(torch.randn_like(scene.colours), scene))
        return self.project(heading * self.radius * torch.rand(()), scene)

    def direction(self, gradient: Tensor) -> Tensor:
        # Scaled first, or the squares of a tiny gradient would vanish.
        gradient = gradient / gradient.abs().max().clamp(min=torch.finfo(torch.float32).tiny)
        return gradient / gradient.norm().clamp(min=1)

    def project(self, variable: Tensor, scene: Scene) -> Tensor:
        variable = self._inside_image(variable.clone(), scene)
        return variable * (self.radius / variable.norm().clamp(min=1e-12)).clamp(max=1)

    def quantize(self, variable: Tensor, scene: Scene) -> Tensor:
        # Rounding lengthens a change, or wipes out one that is spread thinly. So look for the
        # largest scale at which it is no longer than before.
        length = 255 * min(self.radius, variable.norm().item() * 1.001)
        fitting, low, high = scene.levels, 2.0**-2, 2.0**12
        for _ in range(18):
            scale = math.sqrt(low * high)
            levels = to_levels(self.apply(variable * scale, scene))
            if squared_length(levels.short() - scene.levels).item() <= length**2:
                fitting, low = levels, scale
            else:
                high = scale
        return from_levels(fitting)

    def verify(self, attacked: Tensor, scene: Scene) -> None:
        length = math.sqrt(squared_length(self._changes(attacked, scene)).item())
        if length > self.radius * 255 + _ROUNDING_SLACK:
            raise BudgetError(
                f"The change is {length:g} levels long; eps is {self.radius * 255:g}."
            )


@dataclass(unsafe_hash=True)
class FreeInMask(ThreatModel):
    """Any colour inside the mask. The start that is not random is grey."""

    radius = 0.5
    kind = "the mask"

    def variable_of(self, channels: Tensor, scene: Scene) -> Tensor:
        return channels

    def region(self, scene: Scene) -> Tensor:
        return scene.mask

    def initialize(self, scene: Scene, *, random: bool) -> Tensor:
        grey = torch.full_like(scene.colours, 127 / 255)
        return grey.uniform_() if random else grey

    def project(self, variable: Tensor, scene: Scene) -> Tensor:
        return variable.clamp(0, 1)

    def apply(self, variable: Tensor, scene: Scene) -> Tensor:
        return torch.where(scene.mask, variable, scene.colours)

    def verify(self, attacked: Tensor, scene: Scene) -> None:
        level_changes(attacked, scene, scene.mask)


@dataclass
class DepthBall(ThreatModel):
    """The depth moves by at most `radius` (a share of 1000 m), where `colours` may change.

    With `per_image`, the budget is each target's `depth_eps_m`, and `radius` is not used.
    """

    radius: float
    colours: ThreatModel
    per_image: bool = False

    @property
    def kind(self) -> str:
        if self.per_image:
            return "depth by the data's budget"
        return f"depth {self.radius * DEPTH_RANGE_M:g} m" if self.radius else ""

    def variable_of(self, channels: Tensor, scene: Scene) -> Tensor:
        return channels - scene.depth

    def region(self, scene: Scene) -> Tensor:
        return self.colours.region(scene)

    def initialize(self, scene: Scene, *, random: bool) -> Tensor:
        if not len(scene.depth):
            raise UserError("depth_eps_m needs images with depth. Set modalities=[rgb,depth].")
        start = torch.zeros_like(scene.depth)
        return self.project(start.uniform_(-self.radius, self.radius), scene) if random else start

    def project(self, variable: Tensor, scene: Scene) -> Tensor:
        return variable.clamp(-self.radius, self.radius).clamp(-scene.depth, 1 - scene.depth)

    def apply(self, variable: Tensor, scene: Scene) -> Tensor:
        return scene.depth + variable * self.region(scene)

    def quantize(self, variable: Tensor, scene: Scene) -> Tensor:
        limit = math.floor(self.radius * DEPTH_LEVELS)
        moved = _depth_steps(variable * self.region(scene)).clamp(-limit, limit)
        steps = (_depth_steps(scene.depth) + moved).clamp(0, DEPTH_LEVELS)
        return (steps / DEPTH_LEVELS).float().to(variable.device)

    def verify(self, attacked: Tensor, scene: Scene) -> None:
        moved = (_depth_steps(attacked) - _depth_steps(scene.depth)).abs()
        if (moved > self.radius * DEPTH_LEVELS * self.region(scene).cpu()).any():
            raise BudgetError("The depth moved further than depth_eps_m, or outside its area.")


def _depth_steps(depth: Tensor) -> Tensor:
    return (depth.cpu().double() * DEPTH_LEVELS).round()
