"""Tell from a YOLO data set's lines whether the long ones hold keypoints or polygons."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

Reading = Literal["keypoints", "polygons", "either"]
_SLACK = 0.02  # of the picture's side, by which a box may reach outside it
_NEARLY_ALL = 0.9
_ROUNDING = 0.002


def read_as(lines: Sequence[Sequence[float]]) -> Reading:
    """Each line has the numbers after its class. Four of them are a plain box.

    A polygon is pairs of x and y. Keypoints follow a box, as pairs too, or with a visibility of
    0, 1 or 2 as a third number. Every object has the same count of them.
    """
    if all(len(line) == 4 for line in lines):
        return "polygons"
    has_flags = all(len(line) % 3 == 1 and set(line[6::3]) <= {0, 1, 2} for line in lines)
    has_pairs = all(len(line) % 2 == 0 for line in lines)
    if has_flags and (not has_pairs or any(2 in line[6::3] for line in lines)):
        return "keypoints"
    if len({len(line) for line in lines}) > 1 or not has_pairs:
        return "polygons"
    values = np.array(lines)
    if _are_turned_boxes(values):
        return "polygons"
    fitting = (n for n in (2, 3) if (values.shape[1] - 4) % n == 0 and _lie_around_boxes(values, n))
    return "either" if any(fitting) else "polygons"


def _are_turned_boxes(values: np.ndarray) -> bool:
    """Whether each line has four corners whose diagonals share their middle."""
    if values.shape[1] != 8:
        return False
    gap = values[:, 0:2] + values[:, 4:6] - values[:, 2:4] - values[:, 6:8]
    return bool((np.abs(gap) <= _ROUNDING).all())


def _lie_around_boxes(values: np.ndarray, numbers_a_point: int) -> bool:
    """Whether the lines start with boxes inside the picture, and their points are near those."""
    centres, sizes = values[:, None, :2], values[:, None, 2:4]
    is_a_box = (sizes > 0) & (np.abs(centres - 0.5) + sizes / 2 <= 0.5 + _SLACK)
    points = values[:, 4:].reshape(len(values), -1, numbers_a_point)[..., :2]
    is_near = (np.abs(points - centres) <= sizes).all(axis=2)
    is_unlabelled = (points <= 0).all(axis=2)
    return bool(
        is_a_box.all(axis=2).mean() >= _NEARLY_ALL and (is_near | is_unlabelled).mean() >= 0.5
    )
