"""A square picture on the middle of each object, as a camera sees it under one random view.

The size of the square and the ranges of turn, contrast and brightness are those of Thys et al.
(2019), "Fooling Automated Surveillance Cameras".
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mart.attacks.aim import Classes
from mart.attacks.objectives.hide import Hide
from mart.attacks.scene import Scene
from mart.attacks.threats.base import ThreatModel
from mart.attacks.threats.patches import jitter, paste, verify_inside
from mart.errors import UserError, require_number
from mart.pixels import resized

RESOLUTION = 64  # the side of a picture that mart makes itself
_RANDOM_CELLS = 16  # along a side. Finer noise would shrink to grey on a small object
_LEAST_SIDE = 3  # pixels

# The most by which a view differs from the plain picture, in either direction.
_TURN_DEGREES = 20
_SCALE = 0.1
_SHIFT = 0.1  # of the square's side
_CONTRAST = 0.2
_BRIGHTNESS = 0.1
_NOISE = 0.05

_UNIT_SQUARE = torch.tensor([[-1, -1], [1, -1], [1, 1], [-1, 1]])
_VIEW = "view"  # its key in `Scene.known`


def checked_size(size: float) -> float:
    if not require_number("size", size, maximum=1):
        raise UserError("size=0 is no patch. It is a share of the box's diagonal, such as 0.2.")
    return size


@dataclass(frozen=True)
class _View:
    """Each sticker has its own turn, shift and size. All in one image lie in the same light."""

    places: Tensor  # (P, 4, 2) corners on the CPU
    contrast: float
    brightness: float
    noise: Tensor  # (3, H, W): the camera's, so it is added after the picture is shrunk


@dataclass(kw_only=True)
class Stickers(ThreatModel):
    """Any one picture, on all objects of some classes. Call `draw_view` before `apply`.

    The variable is the picture (3, h, w), which may have its opacity as a fourth channel.

    Attributes:
        size: A sticker's side, as a share of the diagonal of its object's box.
        labels: Those of the objects that bear one; empty for all.
    """

    size: float
    labels: Sequence[int] = ()
    radius = 0.5

    @property
    def kind(self) -> str:
        return "standard patch"

    def bears(self, labels: Tensor) -> Tensor:
        """Give (M,) bool: which of the objects with these labels bear a sticker."""
        return Hide(self.labels).is_aimed_at(labels)

    def sides(self, boxes: Tensor) -> Tensor:
        """Give the (M,) sides in pixels of the stickers on these boxes, before any view."""
        sides: Tensor = self.size * (boxes[:, 2:] - boxes[:, :2]).norm(dim=1)
        return sides

    def require_objects(self, boxes: Tensor, labels: Tensor, where: str, classes: Classes) -> None:
        """Refuse a split without bearers, or with too small ones. `classes` are as the user's."""
        sides = self.sides(boxes[self.bears(labels)].float())
        if not len(sides):
            of_classes = f" of classes={classes}" if classes else ""
            raise UserError(f"There is no object{of_classes} in {where} to put the patch on.")
        side = sides.median().item()
        if side < _LEAST_SIDE:
            raise UserError(
                f"With size={self.size:g}, the patch is {side:.1f} px wide on the median "
                f"object of {where}. Under {_LEAST_SIDE} px it can't show a picture. Raise size "
                f"above {self.size * _LEAST_SIDE / side:.2f}, or choose larger classes."
            )

    def covered_boxes(self, scene: Scene) -> Tensor:
        """Give the (P, 4) boxes that get a sticker on their middle, on the CPU."""
        boxes: Tensor = scene.target["boxes"].cpu()
        return boxes[self.bears(scene.target["labels"].cpu())]

    def draw_view(self, scene: Scene) -> None:
        """Draw from torch's generators how the stickers appear in this scene."""
        boxes = self.covered_boxes(scene)
        middles, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, self.sides(boxes)[:, None]
        squares = middles[:, None] + _UNIT_SQUARE * sides[:, None] / 2
        places = jitter(squares, shift=_SHIFT * sides, scale=_SCALE, degrees=_TURN_DEGREES)
        contrast = torch.empty(()).uniform_(1 - _CONTRAST, 1 + _CONTRAST).item()
        brightness = torch.empty(()).uniform_(-_BRIGHTNESS, _BRIGHTNESS).item()
        noise = scene.colours.new_empty(scene.colours.shape).uniform_(-_NOISE, _NOISE)
        scene.known[_VIEW] = _View(places, contrast, brightness, noise)

    def region(self, scene: Scene) -> Tensor:
        """A view may put a sticker anywhere near its object, and `verify` knows where it has."""
        return scene.everywhere

    def initialize(self, scene: Scene, *, random: bool) -> Tensor:
        """Give a grey picture, or one of random colours."""
        if not random:
            return scene.colours.new_full((3, RESOLUTION, RESOLUTION), 0.5)
        cells = torch.rand(3, _RANDOM_CELLS, _RANDOM_CELLS)
        return resized(cells, RESOLUTION, RESOLUTION).to(scene.image.device)

    def project(self, variable: Tensor, scene: Scene) -> Tensor:
        return variable.clamp(0, 1)

    def apply(self, variable: Tensor, scene: Scene) -> Tensor:
        view: _View = scene.known[_VIEW]
        lit = (variable[:3] * view.contrast + view.brightness).clamp(0, 1)
        # A white channel is pasted on a black one as well, which shows how much is covered.
        picture = torch.cat([lit, torch.ones_like(lit[:1]), variable[3:]])
        image = torch.cat([scene.colours, torch.zeros_like(scene.colours[:1])])
        colours, covered = paste(picture, image, view.places).split(3)
        return (colours + covered * view.noise).clamp(0, 1)

    def verify(self, attacked: Tensor, scene: Scene) -> None:
        verify_inside(attacked, scene, scene.known[_VIEW].places)
