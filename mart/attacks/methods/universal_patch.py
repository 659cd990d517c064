"""One patch for all images, after Brown et al. (2017, arXiv:1712.09665)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mart.attacks.methods.universal import UniversalAttack
from mart.attacks.scene import Scene
from mart.attacks.threats.patches import Patch, jitter, paste
from mart.errors import require_number
from mart.pixels import resized

# The largest random shift of a patch that has a given place, as a share of its side.
_SHIFT = 0.08
# By how much the gradient is shrunk for each of its smoothed copies, and that copy's weight.
_COARSE_COPIES = ((4, 2.0), (8, 4.0))


@dataclass(kw_only=True)
class UniversalPatch(UniversalAttack):
    """Fitted under random placement, scale, rotation and brightness; scored where `threat` puts it.

    Attributes:
        scale, brightness: The largest random change, as a share.
        rotation: The largest random turn, in degrees.
    """

    threat: Patch
    scale: float = 0.2
    rotation: float = 10
    brightness: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("scale", self.scale, maximum=0.9)
        require_number("rotation", self.rotation, maximum=180)
        require_number("brightness", self.brightness, maximum=1)

    def bounds(self) -> tuple[float, float]:
        return 0.0, 1.0

    def start(self, device: torch.device) -> Tensor:
        """A fit starts from grey, so that all its contrast comes from the gradients."""
        random = super().start(device)
        return torch.full_like(random, 0.5) if self.steps else random

    def heading(self, gradient: Tensor) -> Tensor:
        """On objects of many sizes only coarse shapes show on all, so those are favoured."""
        if self.threat.placement != "objects":
            return gradient
        heading, side = gradient, self.resolution
        for factor, weight in _COARSE_COPIES:
            coarse = math.ceil(side / factor)
            heading = heading + weight * resized(resized(gradient, coarse, coarse), side, side)
        return heading

    def random_view(self, scene: Scene) -> Callable[[Tensor], Tensor]:
        places = self.threat.places(scene)
        extent = places.amax(dim=1) - places.amin(dim=1)
        shift = extent * _SHIFT
        if self.threat.placement != "objects" and "patch_corners" not in scene.annotation:
            shift = (torch.tensor(scene.image.shape[:0:-1]) - extent) / 2  # anywhere in the image
        places = jitter(places, shift=shift, scale=self.scale, degrees=self.rotation)
        light = 1 + self.brightness * (2 * torch.rand(()).item() - 1)
        return lambda picture: paste((picture * light).clamp(0, 1), scene.colours, places)

    def show(self, picture: Tensor, scene: Scene) -> Tensor:
        return self.threat.photographed(picture, scene)
