"""torchvision's box arithmetic in fewer operators. Only NMS costs a sync.

torchvision computes x, y, width and height one column at a time, and we compute x and y together.
Boxes are xyxy in pixels. Deltas are (dx, dy, dw, dh), times the coder's weights: the centre's shift
in shares of the box's sides, and the logarithms of the factors by which those sides grow.
"""

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import batched_nms, nms

from mart.detectors.fast.prepared import constant

Size = tuple[int, int]  # height and width


def decode(coder: BoxCoder, deltas: Tensor, boxes: Tensor) -> Tensor:
    """Move and stretch `boxes` by `deltas`. Both are (..., 4), and they broadcast."""
    centres, sides = _centres_and_sides(boxes)
    if set(coder.weights) != {1}:
        deltas = deltas / constant(tuple(coder.weights), deltas.device)
    shifts, stretches = deltas.chunk(2, dim=-1)
    centres = centres.addcmul(shifts, sides)
    sides = stretches.clamp(max=coder.bbox_xform_clip).exp() * sides
    return torch.cat([centres.sub(sides, alpha=0.5), centres.add(sides, alpha=0.5)], dim=-1)


def encode(coder: BoxCoder, wanted: Tensor, boxes: Tensor) -> Tensor:
    """Give the deltas with which `decode` turns `boxes` into `wanted`. All are (N, 4)."""
    centres, sides = _centres_and_sides(boxes)
    wanted_centres, wanted_sides = _centres_and_sides(wanted)
    shifts = (wanted_centres - centres) / sides
    stretches = (wanted_sides / sides).log()
    deltas = torch.cat([shifts, stretches], dim=-1)
    return deltas * constant(tuple(coder.weights), deltas.device)


def clipped(boxes: Tensor, size: Size) -> Tensor:
    """Cut (..., 4) boxes to an image of this size."""
    height, width = size
    lowest = constant(0, boxes.device)
    highest = constant((width, height, width, height), boxes.device)
    return boxes.clamp(lowest, highest)


def rescaled(boxes: Tensor, size: Size, new_size: Size) -> Tensor:
    """Give (..., 4) boxes in the pixels of the same image at `new_size`."""
    x_ratio, y_ratio = new_size[1] / size[1], new_size[0] / size[0]
    return boxes * constant((x_ratio, y_ratio, x_ratio, y_ratio), boxes.device)


def shorter_side(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amin(dim=-1)


def nms_within_groups(
    boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, size: Size
) -> Tensor:
    """Give the indices that `batched_nms` keeps, for (N, 4) boxes inside an image of this size."""
    if boxes.is_cpu:  # where one group after another is quicker
        return torch.as_tensor(batched_nms(boxes, scores, groups, threshold))
    # Moved apart by more than the image, no two groups overlap, so one NMS serves them all.
    moved_apart = boxes.add(groups[:, None], alpha=max(size) + 1)
    return torch.as_tensor(nms(moved_apart, scores, threshold))


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    starts, ends = boxes.chunk(2, dim=-1)
    sides = ends - starts
    return starts.add(sides, alpha=0.5), sides
