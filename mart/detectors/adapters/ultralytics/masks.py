"""Find the detections of a segmentation model whose mask is empty, which its predictor drops.

A mask is a weighted sum of the picture's prototypes. It is scaled up to the canvas, and holds the
pixels inside the box where that sum is positive.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def with_a_mask(
    rows: Tensor, scores: Tensor, classes: Tensor, prototypes: Tensor, scale: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Give the rows, scores and classes of the detections whose mask has a pixel.

    Args:
        rows: (N, 4 + M): an xyxy box on the canvas, and the weight of each prototype.
        prototypes: (M, h, w), in which a cell is `scale` pixels wide.
    """
    if not len(rows):
        return rows, scores, classes
    with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
        sums = torch.tensordot(rows[:, 4:].float(), prototypes.float(), dims=1)
        boxes = rows[:, :4].nan_to_num().tolist()
        peaks = [_peak_inside(box, each, scale) for box, each in zip(boxes, sums, strict=True)]
        kept = ~(torch.stack(peaks) <= 0)  # what overflowed stays, so that it is noticed
    return rows[kept], scores[kept], classes[kept]


def _peak_inside(box: list[float], cells: Tensor, scale: int) -> Tensor:
    """Only the cells around the box are scaled up: all of 300 masks would take 500 MB."""
    height, width = (side * scale for side in cells.shape)
    left, right = (min(max(math.ceil(x), 0), width) for x in box[0::2])
    top, bottom = (min(max(math.ceil(y), 0), height) for y in box[1::2])
    if left >= right or top >= bottom:
        return cells.new_zeros(())
    row, column = max(top // scale - 1, 0), max(left // scale - 1, 0)
    around = cells[row : bottom // scale + 2, column : right // scale + 2]
    pixels = F.interpolate(around[None, None], scale_factor=scale, mode="bilinear")[0, 0]
    y, x = row * scale, column * scale
    return pixels[top - y : bottom - y, left - x : right - x].amax()
