"""Changes of a limited size in the L-infinity or the L2 norm. Their variable is the change."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from mart.attacks.scene import Scene
from mart.attacks.threats.base import BudgetError, ThreatModel, level_changes, squared_length
from mart.pixels import from_levels, to_levels

_ROUNDING_SLACK = 1e-6  # so that 8 / 255 * 255 counts as 8 levels
_PIXELS_IN_A_BAND = 2**21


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

    def _inside_image(self, change: Tensor, scene: Scene) -> Tensor:
        """Clamp `change`, maybe in place, so that the changed colours stay between 0 and 1."""
        change = self._masked(change, scene)
        # Band by band, because the bounds of a whole large image would be two more copies of it.
        rows = max(_PIXELS_IN_A_BAND // change.shape[-1], 1)
        for top in range(0, change.shape[-2], rows):
            band, colours = change[..., top : top + rows, :], scene.colours[:, top : top + rows]
            band.clamp_(min=-colours, max=1 - colours)
        return change

    def _changes(self, attacked: Tensor, scene: Scene) -> Tensor:
        return level_changes(attacked, scene, scene.mask if self.masked else None)


class LinfBall(_Ball):
    """Each colour value moves by at most `radius`; if `masked`, only inside the mask."""

    norm = "L-inf"

    @property
    def whole_levels(self) -> int:
        """The largest change that an 8-bit image can have."""
        return math.floor(self.radius * 255 + _ROUNDING_SLACK)

    def initialize(self, scene: Scene, *, random: bool) -> Tensor:
        start = torch.zeros_like(scene.colours)
        if not random:
            return start
        return self.project(start.uniform_(-self.radius, self.radius), scene)

    def project(self, variable: Tensor, scene: Scene) -> Tensor:
        return self._inside_image(variable.clamp(-self.radius, self.radius), scene)

    def quantize(self, variable: Tensor, scene: Scene) -> Tensor:
        limit = self.whole_levels / 255
        return super().quantize(variable.clamp(-limit, limit), scene)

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
        # Rounding lengthens a change, or wipes out one that is spread thinly. So bisect for the
        # largest scale at which the rounded change is no longer than the given one.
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
