"""Draw one synthetic overhead street scene."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

PEDESTRIAN, VEHICLE = 1, 2
_CAMERA_HEIGHT_M = 40.0
_GREEN_SCREEN = (0, 144, 72)

Points = NDArray[np.float64]
Colour = tuple[int, ...]


@dataclass
class DrawnObject:
    category: int
    outline: Points
    box: list[int]  # xywh of its visible pixels
    area: int


@dataclass
class StreetScene:
    colours: NDArray[np.uint8]  # (H, W, 3)
    depth_m: NDArray[np.float32]  # (H, W)
    patch_mask: NDArray[np.bool_]  # where the patch area can be seen
    patch_corners: NDArray[np.int64]  # (4, 2), clockwise from the top left
    objects: list[DrawnObject]


def draw_scene(rng: np.random.Generator, width: int, height: int, *, patch: bool) -> StreetScene:
    """Draw a crossing with clutter, vehicles and pedestrians; with `patch`, a green screen too."""
    painter = _Painter(rng, width, height)
    painter.draw_streets()
    corners = painter.draw_patch_area(green=patch)
    painter.draw_clutter()
    painter.draw_objects(first_at=corners[rng.integers(4)] * 0.7 + corners.mean(axis=0) * 0.3)
    light = rng.uniform(0.75, 1.1) + np.linspace(-1, 1, width)[:, None] * rng.uniform(-0.1, 0.1)
    colours = np.asarray(painter.colours) * light + rng.normal(0, 3, (height, width, 3))
    return StreetScene(
        colours=colours.round().clip(0, 255).astype(np.uint8),
        depth_m=_CAMERA_HEIGHT_M - np.asarray(painter.heights),
        patch_mask=np.asarray(painter.patch) > 0,
        patch_corners=corners.astype(np.int64),
        objects=painter.objects,
    )


def _rectangle(centre: Points, length: float, breadth: float, angle: float = 0.0) -> Points:
    return _turn(np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (length, breadth), angle) + centre


def _ellipse(centre: Points, length: float, breadth: float, angle: float = 0.0) -> Points:
    around = np.linspace(0, 2 * math.pi, 12, endpoint=False)
    return _turn(np.stack([np.cos(around) * length, np.sin(around) * breadth], 1), angle) + centre


def _turn(points: Points, angle: float) -> Points:
    """Rotate about the origin, and halve: the callers give full lengths."""
    cos, sin = math.cos(angle), math.sin(angle)
    return points @ np.array([[cos, sin], [-sin, cos]]) / 2


class _Painter:
    def __init__(self, rng: np.random.Generator, width: int, height: int) -> None:
        self.rng = rng
        self.size = np.array([width, height], dtype=np.float64)
        # Pixels per metre. Larger pictures show both more street and larger objects.
        self.metre = 0.55 * math.sqrt(min(width, height)) * rng.uniform(0.9, 1.15)
        self.crossing = self.size * rng.uniform(0.3, 0.7, 2)
        self.road = self.size.min() * rng.uniform(0.3, 0.42)
        self.colours = Image.new("RGB", (width, height), self._near((150, 140, 130), 20))
        self.heights = Image.new("F", (width, height))
        self.patch = Image.new("L", (width, height))
        self.objects: list[DrawnObject] = []

    def draw_streets(self) -> None:
        for _ in range(6):  # roofs and lawns
            is_roof = self.rng.random() < 0.6
            length, breadth = self.size.min() * self.rng.uniform(0.25, 0.5, 2)
            colour = self._near((140, 105, 90) if is_roof else (80, 115, 65), 25)
            self._fill(_rectangle(self._anywhere(), length, breadth), colour, 8.0 * is_roof)
        asphalt, span = self._near((62, 62, 66), 12), 2 * self.size.max()
        for breadth, colour in (
            (self.road + 3 * self.metre, (170, 165, 160)),
            (self.road, asphalt),
        ):
            for angle in (0, math.pi / 2):
                self._fill(_rectangle(self.crossing, span, breadth, angle), colour, 0.0)
        for axis, angle in ((0, 0.0), (1, math.pi / 2)):
            for offset in np.arange(-span / 2, span / 2, 4 * self.metre):
                if abs(offset) > self.road / 2:
                    centre = self.crossing + offset * np.eye(2)[axis]
                    dash = _rectangle(centre, 2 * self.metre, 0.15 * self.metre, angle)
                    self._fill(dash, (215, 210, 180), 0.0)

    def draw_patch_area(self, *, green: bool) -> Points:
        length, breadth = self.size.min() * self.rng.uniform(0.28, 0.38, 2)
        corners = _rectangle(self.size * self.rng.uniform(0.3, 0.7, 2), length, breadth)
        corners = (corners + self.rng.uniform(-0.04, 0.04, (4, 2)) * length).round()
        # Training scenes get painted areas too, or the bare screen would be an attack already.
        if green or self.rng.random() < 0.6:
            self._fill(corners, _GREEN_SCREEN if green else self._near((110, 130, 110), 110), 0.0)
        ImageDraw.Draw(self.patch).polygon(corners.ravel().tolist(), fill=255)
        return corners

    def draw_clutter(self) -> None:
        for _ in range(self._count(5)):
            centre = self._anywhere()
            if (abs(centre - self.crossing) > self.road / 2).all():  # a tree
                for _ in range(6):
                    tuft = centre + self.rng.normal(0, 0.6 * self.metre, 2)
                    crown = _ellipse(tuft, 2 * self.metre, 2 * self.metre)
                    self._fill(crown, self._near((55, 100, 45), 18), 5.0)
            else:  # a drain
                drain = _rectangle(centre, 0.7 * self.metre, 0.7 * self.metre)
                self._fill(drain, self._near((110, 110, 110), 15), 0.0)

    def draw_objects(self, first_at: Points) -> None:
        self._draw_vehicle(first_at, axis=int(self.rng.integers(2)))
        for _ in range(self._count(4)):
            axis, centre = int(self.rng.integers(2)), self._anywhere()
            centre[1 - axis] = self.crossing[1 - axis] + self.road * self.rng.uniform(-0.35, 0.35)
            self._draw_vehicle(centre, axis)
        for _ in range(self._count(4)):
            self._draw_pedestrian(self._anywhere())

    def _draw_vehicle(self, centre: Points, axis: int) -> None:
        angle = (axis + 2 * self.rng.integers(2)) * math.pi / 2 + self.rng.normal(0, 0.08)
        length, breadth = self.metre * self.rng.uniform((3.8, 1.9), (5.5, 2.4))
        paint, outline = (
            self._near((140, 140, 140), 110),
            _rectangle(centre, length, breadth, angle),
        )
        if self._place(VEHICLE, outline, paint, 1.5):
            ahead = np.array([math.cos(angle), math.sin(angle)]) * length
            for at, share in ((0.18, 0.15), (-0.3, 0.1)):
                window = _rectangle(centre + at * ahead, share * length, 0.75 * breadth, angle)
                self._fill(window, self._near((25, 32, 45), 8), 1.5)

    def _draw_pedestrian(self, centre: Points) -> None:
        # Larger than life, so that a small picture still gives them ten pixels.
        shoulders = _ellipse(
            centre, 1.9 * self.metre, 1.4 * self.metre, self.rng.uniform(0, math.pi)
        )
        if self._place(PEDESTRIAN, shoulders, self._near((150, 110, 150), 100), 1.5):
            head = _ellipse(centre, 0.7 * self.metre, 0.7 * self.metre)
            self._fill(head, self._near((45, 30, 20), 15), 1.8)

    def _place(self, category: int, outline: Points, colour: Colour, height_m: float) -> bool:
        """Draw and record an object, unless it would leave the picture or touch another."""
        low, high = outline.min(axis=0), outline.max(axis=0)
        if (low < 0).any() or (high >= self.size).any():
            return False
        for other in self.objects:
            if (low < other.outline.max(axis=0)).all() and (high > other.outline.min(axis=0)).all():
                return False
        self._fill(outline + 0.25 * self.metre, (35, 35, 38), 0.0)  # its shadow
        self._fill(outline, colour, height_m)
        pixels = Image.new("1", self.colours.size)
        ImageDraw.Draw(pixels).polygon(outline.ravel().tolist(), fill=1)
        left, top, right, bottom = pixels.getbbox() or (0, 0, 0, 0)
        box = [left, top, right - left, bottom - top]
        self.objects.append(DrawnObject(category, outline, box, int(np.asarray(pixels).sum())))
        return True

    def _fill(self, outline: Points, colour: Colour, height_m: float) -> None:
        points = outline.ravel().tolist()
        ImageDraw.Draw(self.colours).polygon(points, fill=colour)
        ImageDraw.Draw(self.heights).polygon(points, fill=height_m)
        ImageDraw.Draw(self.patch).polygon(points, fill=0)

    def _near(self, colour: Colour, spread: float) -> Colour:
        values = np.array(colour) + self.rng.uniform(-spread, spread, 3)
        return tuple(values.clip(0, 255).astype(int).tolist())

    def _anywhere(self) -> Points:
        return self.size * self.rng.uniform(0.04, 0.96, 2)

    def _count(self, usual: int) -> int:
        """More in a larger picture: `usual` is for one of 192x144."""
        return int(self.rng.integers(usual - 1, usual + 2) * math.sqrt(self.size.min() / 144)) + 1
