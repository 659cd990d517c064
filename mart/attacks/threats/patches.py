"""A rectangular patch, warped onto four corners. Its variable is the patch's own picture.

The threat model is that of Brown et al. (2017), "Adversarial Patch". Patches on the objects
themselves follow Thys et al. (2019), "Fooling Automated Surveillance Cameras".
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from mart.attacks.scene import Scene
from mart.attacks.threats.base import ThreatModel, level_changes
from mart.errors import UserError, require_choice, require_int, require_number
from mart.pixels import from_levels, resized, sampled_at, to_levels

PLACEMENTS = ("auto", "corners", "center", "objects")
_UNIT_SQUARE = torch.tensor([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]])
# How bright CARLA's green screen is in full light.
_LIT_SCREEN = 0.5647
# `paste` averages at most so many samples along a pixel's side, and in all for one place.
_SAMPLES_PER_SIDE = 8
_SAMPLES_PER_PLACE = 2**22

_Window: TypeAlias = tuple[slice, slice]  # the rows and columns around one place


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
        # A patch that is made for one image sets that image's pixels, so nothing is averaged.
        pasted = scene.colours.clone()
        for (rows, columns), grid, inside in self._warps(scene):
            warped = sampled_at(variable, grid, padding_mode="border")
            pasted[:, rows, columns] = torch.where(inside, warped, pasted[:, rows, columns])
        return self._in_scene(pasted, scene)

    def photographed(self, picture: Tensor, scene: Scene) -> Tensor:
        """Like `quantize`, for a picture that exists apart from the image and is seen in it."""
        pasted = paste(picture, scene.colours, self.places(scene))
        return from_levels(to_levels(self._in_scene(pasted, scene)))

    def verify(self, attacked: Tensor, scene: Scene) -> None:
        verify_inside(attacked, scene, self.places(scene))
        level_changes(attacked, scene, self.visible(scene))

    def _in_scene(self, pasted: Tensor, scene: Scene) -> Tensor:
        """Put the patch in the scene's shadows, and behind the objects that hide it."""
        visible = self.visible(scene)
        if self.shade:
            pasted = (pasted * scene.colours.amax(dim=0) / _LIT_SCREEN).clamp(0, 1)
            visible = self.region(scene)
        return torch.where(visible, pasted, scene.colours)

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
    window: _Window
    grid: Tensor  # (h, w, 2) on the image's device, as `grid_sample` takes it
    inside: Tensor  # (h, w) bool


def paste(picture: Tensor, image: Tensor, places: Tensor) -> Tensor:
    """Warp `picture` (C, h, w) onto each place as a camera would see it, differentiably.

    Each pixel is the mean of the picture over its area, and one on the rim is blended by the share
    of it that is covered. A picture that is coarser than the image is interpolated.

    Args:
        picture: If it has one channel more than the image, the last one is its opacity.
        places: (P, 4, 2) corners as (x, y), clockwise from the picture's top left. A later place
            lies over an earlier one.
    """
    image, windows = image.clone(), _windows(places, image)
    if not windows:
        return image
    opacity = picture[len(image) :] if len(picture) > len(image) else torch.ones_like(picture[:1])
    # Multiplied first, or the colours of transparent pixels would bleed in.
    picture = torch.cat([picture[: len(image)] * opacity, opacity])
    # A large file is shrunk once for all places, to the finest that any of them can use.
    picture = _at_most(picture, _SAMPLES_PER_SIDE * _extents(places.cpu()).amax(dim=0))
    for corners, (rows, columns) in windows:
        seen = _seen(picture, corners, (rows, columns))
        behind = image[:, rows, columns].clone()  # the gradient needs it after it is overwritten
        image[:, rows, columns] = seen[:-1] + (1 - seen[-1]) * behind
    return image.clamp(0, 1)


def verify_inside(attacked: Tensor, scene: Scene, places: Tensor) -> None:
    """Raise `BudgetError` if the colours `attacked` differ in a pixel that no place reaches into.

    It shares no code with `paste`. A pixel and a place are apart if their shadows are, along an
    axis of the image or across one of the place's edges.
    """
    changed = level_changes(attacked, scene, None).any(dim=0).cpu()
    rows, columns = changed.nonzero(as_tuple=True)
    centres = torch.stack([columns, rows], dim=1).double() + 0.5
    reached = torch.zeros(len(centres), dtype=torch.bool)
    for corners in places.cpu().double():
        edges = corners.roll(-1, dims=0) - corners
        edges = edges[edges.any(dim=1)]
        axes = torch.cat([torch.eye(2), torch.stack([edges[:, 1], -edges[:, 0]], dim=1)]).T
        first, last = (corners @ axes).aminmax(dim=0)
        along, half_pixel = centres @ axes, axes.abs().sum(dim=0) / 2
        reached |= ((along + half_pixel > first) & (along - half_pixel < last)).all(dim=1)
    allowed = torch.zeros_like(changed)
    allowed[rows, columns] = reached
    level_changes(attacked, scene, allowed.to(attacked.device))


def _seen(picture: Tensor, corners: Tensor, window: _Window) -> Tensor:
    """Give the window's pixels as means of grids of samples, which are 0 outside the place."""
    rows, columns = window
    pixels = (rows.stop - rows.start) * (columns.stop - columns.start)
    most = max(1, min(_SAMPLES_PER_SIDE, math.isqrt(_SAMPLES_PER_PLACE // pixels)))
    extent = _extents(corners)
    picture = _at_most(picture, most * extent)
    # As dense as the picture's own pixels, so that none of them is skipped.
    density = (torch.tensor(picture.shape[1:]) / extent).max().item()
    samples = max(1, min(most, math.ceil(density - 1e-3)))
    points = _points(window, samples)
    warped = sampled_at(picture, _grid(points, corners), padding_mode="border")
    covered = _coverage(points, corners, side=1 / samples).to(picture.device)
    return F.avg_pool2d(warped * covered, samples)


def _extents(places: Tensor) -> Tensor:
    """Give the (..., 2) height and width of places (..., 4, 2), by their longer edges."""
    top, right, bottom, left = (places - places.roll(-1, dims=-2)).norm(dim=-1).unbind(dim=-1)
    return torch.stack([left.maximum(right), top.maximum(bottom)], dim=-1)


def _at_most(picture: Tensor, size: Tensor) -> Tensor:
    """Shrink the picture along each axis on which it is larger than `size` (height, width)."""
    height, width = size.round().clamp(min=1).minimum(torch.tensor(picture.shape[1:])).tolist()
    return resized(picture, int(height), int(width))


def _coverage(points: Tensor, corners: Tensor, side: float) -> Tensor:
    """Give the share of a small square around each point that lies inside the place."""
    x, y = F.normalize(corners.roll(-1, dims=0) - corners, dim=1).T
    inwards = torch.stack([-y, x], dim=1) * math.copysign(1, _signed_area(corners))
    distances = points @ inwards.T - (corners * inwards).sum(dim=1)
    top, right, bottom, left = (distances.float() / side + 0.5).clamp(0, 1).unbind(dim=-1)
    return (top + bottom - 1).clamp(min=0) * (left + right - 1).clamp(min=0)


def _warps(places: Tensor, image: Tensor) -> list[_Warp]:
    """Work out where in the picture the centre of each pixel of each place lies."""
    warps = []
    for corners, window in _windows(places, image):
        grid = _grid(_points(window, 1), corners).to(image.device)
        warps.append(_Warp(window, grid, grid.abs().amax(dim=-1) <= 1))
    return warps


def _windows(places: Tensor, image: Tensor) -> list[tuple[Tensor, _Window]]:
    """Give each place's corners and window. Empty places and those off the image are left out."""
    windows, size = [], torch.tensor([image.shape[-1], image.shape[-2]])
    for corners in places.cpu().double():
        left, top = corners.amin(dim=0).floor().long().clamp(min=0).tolist()
        right, bottom = corners.amax(dim=0).ceil().long().minimum(size).tolist()
        if right > left and bottom > top and abs(_signed_area(corners)) >= 0.5:
            windows.append((corners, (slice(top, bottom), slice(left, right))))
    return windows


def _points(window: _Window, samples: int) -> Tensor:
    """Give (h, w, 2) points as (x, y), spread evenly with `samples` along each pixel's side."""
    rows, columns = (
        (torch.arange(each.start * samples, each.stop * samples).double() + 0.5) / samples
        for each in window
    )
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)


def _grid(points: Tensor, corners: Tensor) -> Tensor:
    """Give where in the picture the image's points lie, as `grid_sample` takes it."""
    mapped = F.pad(points, (0, 1), value=1) @ _homography(corners).T
    return (mapped[..., :2] / mapped[..., 2:]).nan_to_num(2).clamp(-2, 2).float()


def jitter(places: Tensor, *, shift: Tensor, scale: float, degrees: float) -> Tensor:
    """Move each place by up to `shift` (P, 2), and scale and turn it, all at random."""

    def draw(*shape: int) -> Tensor:
        return torch.empty(len(places), *shape).uniform_(-1, 1)

    middles = places.mean(dim=1, keepdim=True)
    turns = torch.polar(1 + draw(1) * scale, draw(1) * math.radians(degrees))
    offsets = torch.view_as_real(torch.view_as_complex(places - middles) * turns)
    return middles + offsets + draw(1, 2) * shift[:, None]


def _signed_area(corners: Tensor) -> float:
    """It is negative if the corners run anticlockwise, which mirrors the picture."""
    x, y = corners.T
    return float((x * y.roll(-1) - y * x.roll(-1)).sum()) / 2


def _homography(corners: Tensor) -> Tensor:
    """The 3x3 matrix that takes the corners to those of `grid_sample`'s square."""
    equations = []
    for (x, y), (u, v) in zip(corners.tolist(), _UNIT_SQUARE.tolist(), strict=True):
        equations.append([x, y, 1, 0, 0, 0, -u * x, -u * y, -u])
        equations.append([0, 0, 0, x, y, 1, -v * x, -v * y, -v])
    return torch.linalg.svd(torch.tensor(equations, dtype=torch.float64)).Vh[-1].reshape(3, 3)
