"""torchvision's box arithmetic in fewer operators, none of which waits for a GPU."""

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import batched_nms, nms

from mart.detectors.fast.prepared import constant

Size = tuple[int, int]  # height and width


def decode(coder: BoxCoder, deltas: Tensor, boxes: Tensor) -> Tensor:
    """Move and stretch `boxes` by `deltas`. Both are (..., 4), and broadcast."""
    centres, sides = _centres_and_sides(boxes)
    if set(coder.weights) != {1}:
        deltas = deltas / constant(tuple(coder.weights), deltas.device)
    shifts, stretches = deltas.chunk(2, dim=-1)
    centres = centres.addcmul(shifts, sides)
    sides = stretches.clamp(max=coder.bbox_xform_clip).exp() * sides
    return torch.cat([centres.sub(sides, alpha=0.5), centres.add(sides, alpha=0.5)], dim=-1)


def encode(coder: BoxCoder, wanted: Tensor, boxes: Tensor) -> Tensor:
    """Give the deltas with which `decode` turns `boxes` into `wanted`."""
    (centres, sides), (new_centres, new_sides) = map(_centres_and_sides, (boxes, wanted))
    deltas = torch.cat([(new_centres - centres) / sides, (new_sides / sides).log()], dim=-1)
    return deltas * constant(tuple(coder.weights), deltas.device)


def clipped(boxes: Tensor, size: Size) -> Tensor:
    height, width = size
    return boxes.clamp(constant(0, boxes.device), constant((width, height) * 2, boxes.device))


def rescaled(boxes: Tensor, size: Size, new_size: Size) -> Tensor:
    ratios = new_size[1] / size[1], new_size[0] / size[0]
    return boxes * constant(ratios * 2, boxes.device)


def shorter_side(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amin(dim=-1)


def nms_within_groups(
    boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, size: Size
) -> Tensor:
    """Give what `batched_nms` would, for boxes inside an image of this size."""
    if boxes.is_cpu:  # where one group after another is quicker
        return torch.as_tensor(batched_nms(boxes, scores, groups, threshold))
    return torch.as_tensor(nms(boxes.add(groups[:, None], alpha=max(size) + 1), scores, threshold))


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    starts, ends = boxes.chunk(2, dim=-1)
    sides = ends - starts
    return starts.add(sides, alpha=0.5), sides
