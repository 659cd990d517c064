"""A rectangular patch, warped onto four corners. Its variable is the patch's own picture.

The threat model is that of Brown et al. (2017), "Adversarial Patch". Patches on the objects
themselves follow Thys et al. (2019), "Fooling Automated Surveillance Cameras".
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor

from mart.attacks.scene import Scene
from mart.attacks.threats.base import ThreatModel, level_changes
from mart.errors import UserError, require_choice, require_int, require_number
from mart.pixels import sampled_at

PLACEMENTS = ("auto", "corners", "center", "objects")
_UNIT_SQUARE = torch.tensor([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]])
# How bright CARLA's green screen is in full light.
_LIT_SCREEN = 0.5647


@dataclass(kw_only=True)
class Patch(ThreatModel):
    """Any picture, in each of the patch's places. What lies outside the image is cut off.

    Attributes:
        placement: `corners` takes the data's `patch_corners`, and its mask says where objects hide
            the patch. `center` is a square in the middle of the image, `objects` one in the middle
            of each object. `auto` is `corners` where the data has them, else `center`.
        size: A square's side, as a share of the shorter side of the image or the object.
        resolution: The side of the patch's own picture; by default, as large as it appears.
        enlarge: Grow the corners by this share, to cover the rim of a green screen.
        shade: Darken the patch where the green screen lies in shadow.
    """

    placement: str = "auto"
    size: float = 0.25
    resolution: int | None = None
    enlarge: float = 0.0
    shade: bool = False
    radius = 0.5

    def __post_init__(self) -> None:
        require_choice("placement", self.placement, PLACEMENTS)
        require_number("size", self.size, maximum=1)
        require_number("enlarge", self.enlarge, maximum=1)
        if self.resolution is not None:
            require_int("resolution", self.resolution, minimum=1)

    @property
    def kind(self) -> str:
        size = "" if self.placement == "corners" else f" {self.size:g}"
        return f"patch {self.placement}{size}"

    def places(self, scene: Scene) -> Tensor:
        """Give (P, 4, 2) corners as (x, y), clockwise from the top left, on the CPU."""
        if self._on_corners(scene):
            corners = torch.as_tensor(scene.annotation["patch_corners"]).float().cpu()
            middle = corners.mean(dim=0)
            return (middle + (corners - middle) * (1 + self.enlarge))[None]
        height, width = scene.image.shape[-2:]
        boxes = torch.tensor([[0.0, 0.0, width, height]])
        if self.placement == "objects":
            boxes = scene.target["boxes"].cpu()
        sides = ((boxes[:, 2:] - boxes[:, :2]).amin(dim=1) * self.size).round()
        # Whole pixels, so that a patch at its own resolution is not blurred.
        top_left = ((boxes[:, :2] + boxes[:, 2:] - sides[:, None]) / 2).round()
        squares = top_left[:, None] + (_UNIT_SQUARE + 1) / 2 * sides[:, None, None]
        return squares[sides > 0]

    def region(self, scene: Scene) -> Tensor:
        covered = ~scene.everywhere
        for warp in self._warps(scene):
            covered[warp.window] |= warp.inside
        return covered & self.visible(scene)

    def visible(self, scene: Scene) -> Tensor:
        """Give the bool (H, W) pixels where no object stands in front of the patch."""
        hidden_by_objects = self._on_corners(scene) and "perturbable_mask" in scene.annotation
        return scene.mask if hidden_by_objects else scene.everywhere

    def initialize(self, scene: Scene, *, random: bool) -> Tensor:
        places = self.places(scene)
        edges = (places - places.roll(-1, dims=1)).norm(dim=2).amax(dim=0).round().long().tolist()
        top, right, bottom, left = edges
        longest = max(scene.image.shape)
        width, height = min(max(top, bottom, 1), longest), min(max(left, right, 1), longest)
        grey = scene.colours.new_full(
            (3, self.resolution or height, self.resolution or width), 127 / 255
        )
        return grey.uniform_() if random else grey

    def project(self, variable: Tensor, scene: Scene) -> Tensor:
        return variable.clamp(0, 1)

    def apply(self, variable: Tensor, scene: Scene) -> Tensor:
        pasted = _paste_on(variable, scene.colours, self._warps(scene))
        visible = self.visible(scene)
        if self.shade:
            pasted = (pasted * scene.colours.amax(dim=0) / _LIT_SCREEN).clamp(0, 1)
            visible = self.region(scene)
        return torch.where(visible, pasted, scene.colours)

    def verify(self, attacked: Tensor, scene: Scene) -> None:
        # Drawn by Pillow rather than by `paste`; the two may differ by one pixel along an edge.
        outline = Image.new("L", (scene.image.shape[-1], scene.image.shape[-2]))
        for corners in self.places(scene).tolist():
            ImageDraw.Draw(outline).polygon([(x, y) for x, y in corners], fill=255)
        allowed = torch.from_numpy(np.array(outline.filter(ImageFilter.MaxFilter(3))) > 0)
        level_changes(attacked, scene, allowed.to(attacked.device) & self.visible(scene))

    def _warps(self, scene: Scene) -> list["_Warp"]:
        key = ("warps", self.placement, self.size, self.enlarge, type(self))
        if key not in scene.known:
            scene.known[key] = _warps(self.places(scene), scene.image)
        return list(scene.known[key])

    def _on_corners(self, scene: Scene) -> bool:
        has_corners = "patch_corners" in scene.annotation
        if self.placement == "corners" and not has_corners:
            raise UserError(
                "placement=corners needs a patch_metadata/ folder with each image's corners. "
                "Use placement=center or placement=objects."
            )
        return has_corners and self.placement in ("auto", "corners")


class _Warp(NamedTuple):
    window: tuple[slice, slice]  # the rows and columns around one place
    grid: Tensor  # (h, w, 2) on the image's device, as `grid_sample` takes it
    inside: Tensor  # (h, w) bool


def paste(picture: Tensor, image: Tensor, places: Tensor) -> Tensor:
    """Warp `picture` (C, h, w) onto each (4, 2) place: over the pixels whose centres lie inside."""
    return _paste_on(picture, image, _warps(places, image))


def _warps(places: Tensor, image: Tensor) -> list[_Warp]:
    """Work out where in the picture each pixel of each place lies. Empty places are left out."""
    warps, size = [], torch.tensor([image.shape[-1], image.shape[-2]])
    for corners in places:
        left, top = corners.amin(dim=0).floor().long().clamp(min=0).tolist()
        right, bottom = corners.amax(dim=0).ceil().long().minimum(size).tolist()
        if right <= left or bottom <= top or _area(corners) < 0.5:
            continue
        y, x = torch.meshgrid(torch.arange(top, bottom), torch.arange(left, right), indexing="ij")
        centres = torch.stack([x + 0.5, y + 0.5, torch.ones(x.shape)], dim=-1).double()
        mapped = centres @ _homography(corners).T
        grid = (mapped[..., :2] / mapped[..., 2:]).nan_to_num(2).clamp(-2, 2).float()
        grid, window = grid.to(image.device), (slice(top, bottom), slice(left, right))
        warps.append(_Warp(window, grid, grid.abs().amax(dim=-1) <= 1))
    return warps


def _paste_on(picture: Tensor, image: Tensor, warps: list[_Warp]) -> Tensor:
    """If the picture has one channel more than the image, the last one is its opacity."""
    image, has_alpha = image.clone(), len(picture) > len(image)
    if has_alpha:  # multiplied first, or the colours of transparent pixels would bleed in
        picture = torch.cat([picture[:-1] * picture[-1], picture[-1:]])
    for (rows, columns), grid, inside in warps:
        warped = sampled_at(picture, grid, padding_mode="border")
        if has_alpha:
            warped = warped[:-1] + (1 - warped[-1]) * image[:, rows, columns]
        image[:, rows, columns] = torch.where(inside, warped, image[:, rows, columns])
    return image


def jitter(places: Tensor, *, shift: Tensor, scale: float, degrees: float) -> Tensor:
    """Move each place by up to `shift` (P, 2), and scale and turn it, all at random."""

    def draw(*shape: int) -> Tensor:
        return torch.empty(len(places), *shape).uniform_(-1, 1)

    middles = places.mean(dim=1, keepdim=True)
    turns = torch.polar(1 + draw(1) * scale, draw(1) * math.radians(degrees))
    offsets = torch.view_as_real(torch.view_as_complex(places - middles) * turns)
    return middles + offsets + draw(1, 2) * shift[:, None]


def _area(corners: Tensor) -> float:
    x, y = corners.double().T
    return abs((x * y.roll(-1) - y * x.roll(-1)).sum().item()) / 2


def _homography(corners: Tensor) -> Tensor:
    """The 3x3 matrix that takes the corners to those of `grid_sample`'s square."""
    equations = []
    for (x, y), (u, v) in zip(corners.tolist(), _UNIT_SQUARE.tolist(), strict=True):
        equations.append([x, y, 1, 0, 0, 0, -u * x, -u * y, -u])
        equations.append([0, 0, 0, x, y, 1, -v * x, -v * y, -v])
    return torch.linalg.svd(torch.tensor(equations, dtype=torch.float64)).Vh[-1].reshape(3, 3)
