"""Notice boxes that a file writes in another way than its format says."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mart.boxes import LARGEST_NORMALIZED, SMALLEST_SIDE
from mart.data.checks.problems import Problems

Array = NDArray[Any]
_ROUNDING = 0.02  # tools round to two decimals, and may overshoot by that much
_FEWEST_MISFITS = 5


def reach_outside(xywh: Array, sizes: Array) -> Array:
    """Give (M,) bool for (M, 4) boxes. `sizes` has their pictures' width and height, or zeros."""
    corner, extent = xywh[:, :2], xywh[:, 2:]
    too_far = (corner + extent > sizes + _ROUNDING).any(axis=1) & (sizes > 0).all(axis=1)
    return np.asarray((corner < -_ROUNDING).any(axis=1) | too_far)


def note_other_formats(
    xywh: Array, images: Array, sizes: Array, describe: Callable[[int], str], problems: Problems
) -> None:
    """Add to `problems` the boxes that seem to be normalized, or to be two corners.

    `images` and `sizes` have the position and the size of each box's picture.
    """

    def shown(row: int) -> str:
        return f"{describe(row)} is {xywh[row].round(4).tolist()}"

    problems.add_where(
        "Boxes that look normalized, on a scale of 0 to 1; they must be in pixels, so multiply "
        "them by their picture's width and height",
        _normalized(xywh, images, sizes),
        shown,
    )
    # As two corners, every box would fit. As a corner and a size, many don't.
    as_corners = np.hstack([xywh[:, :2], xywh[:, 2:] - xywh[:, :2]])
    misfits = reach_outside(xywh, sizes)
    corners_fit = (as_corners[:, 2:] > 0).all() and not reach_outside(as_corners, sizes).any()
    if corners_fit and misfits.sum() >= max(_FEWEST_MISFITS, len(xywh) / 10):
        kind = "Boxes that look like two corners (xyxy); they must be x, y, width and height"
        problems.add_where(kind, misfits, shown)


def _normalized(xywh: Array, images: Array, sizes: Array) -> Array:
    """Judge each picture alone, as `look_normalized` does, because a file may join two sources."""
    is_tiny_picture = (sizes > 0).all(axis=1) & (sizes <= SMALLEST_SIDE).all(axis=1)
    is_small = (np.abs(xywh) <= LARGEST_NORMALIZED).all(axis=1) & ~is_tiny_picture
    has_fractions = (xywh % 1 != 0).any(axis=1) & (xywh[:, 2:] > 0).all(axis=1)
    return is_small & has_fractions & ~np.isin(images, images[~is_small])
