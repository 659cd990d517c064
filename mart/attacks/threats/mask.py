"""Any change inside a mask. Its variable is the image's new colours."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mart.attacks.scene import Scene
from mart.attacks.threats.base import ThreatModel, level_changes


@dataclass(unsafe_hash=True)
class FreeInMask(ThreatModel):
    """Any colour inside the mask. A search starts from grey, unless it starts at random."""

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
