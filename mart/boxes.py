"""Box helpers that data, attacks and models share."""

import torch
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

from mart.types import Target


def learnable_target(target: Target, image: Tensor) -> Target:
    """Keep what a loss can use: boxes clipped to the image, without crowds and empty boxes.

    The result lies on the image's device. Scoring keeps the original target.
    """
    boxes = target["boxes"].as_subclass(Tensor).float().reshape(-1, 4)
    boxes = clip_boxes_to_image(boxes, (image.shape[-2], image.shape[-1]))
    keep = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    if "iscrowd" in target:
        keep &= target["iscrowd"] == 0
    return {
        "boxes": boxes[keep].to(image.device, non_blocking=image.is_cuda),
        "labels": target["labels"][keep].to(image.device, torch.int64, non_blocking=image.is_cuda),
    }


def outside_boxes(boxes: Tensor, height: int, width: int) -> Tensor:
    """Give the bool (H, W) mask of the pixels that no box touches."""
    mask = torch.ones(height, width, dtype=torch.bool)
    corners = torch.cat([boxes[:, :2].floor(), boxes[:, 2:].ceil()], dim=1).clamp(min=0)
    for left, top, right, bottom in corners.long().tolist():
        mask[top:bottom, left:right] = False
    return mask
