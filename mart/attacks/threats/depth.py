"""A limited change of the depth channel, beside a change of the colours."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mart.attacks.scene import Scene
from mart.attacks.threats.base import BudgetError, ThreatModel
from mart.errors import UserError
from mart.pixels import DEPTH_LEVELS, DEPTH_RANGE_M
from mart.types import Target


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

    def for_image(self, target: Target) -> "DepthBall":
        if not self.per_image:
            return self
        if "depth_eps_m" not in target:
            raise UserError(
                "depth_eps_m=data needs CARLA's dev or test split. Give metres instead."
            )
        return DepthBall(target["depth_eps_m"] / DEPTH_RANGE_M, self.colours)

    def variable_of(self, channels: Tensor, scene: Scene) -> Tensor:
        return channels - scene.depth

    def region(self, scene: Scene) -> Tensor:
        return self.colours.region(scene)

    def initialize(self, scene: Scene, *, random: bool) -> Tensor:
        if not len(scene.depth):
            raise UserError("depth_eps_m needs images with depth. Set modalities=[rgb,depth].")
        start = torch.zeros_like(scene.depth)
        if not random:
            return start
        return self.project(start.uniform_(-self.radius, self.radius), scene)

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
    """Give the whole steps that a file stores. They need float64, which some devices lack."""
    return (depth.cpu().double() * DEPTH_LEVELS).round()
