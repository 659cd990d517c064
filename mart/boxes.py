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


def inside_crowds(boxes: Tensor, labels: Tensor, annotation: Target) -> Tensor:
    """Give (N,) bool: the boxes in a crowd of their class, which COCO never counts as false."""
    is_crowd = annotation["iscrowd"] != 0
    crowds = annotation["boxes"].as_subclass(Tensor)[is_crowd].to(boxes)
    own_class = labels[:, None] == annotation["labels"][is_crowd].to(labels)
    boxes = boxes.reshape(-1, 1, 4)
    sides = boxes[..., 2:].minimum(crowds[:, 2:]) - boxes[..., :2].maximum(crowds[:, :2])
    covered = sides.clamp(min=0).prod(dim=-1) / (boxes[..., 2:] - boxes[..., :2]).prod(dim=-1)
    return ((covered >= 0.5) & own_class).any(dim=1)


def outside_boxes(boxes: Tensor, height: int, width: int) -> Tensor:
    """Give the bool (H, W) mask of the pixels that no box touches."""
    mask = torch.ones(height, width, dtype=torch.bool)
    corners = torch.cat([boxes[:, :2].floor(), boxes[:, 2:].ceil()], dim=1).clamp(min=0)
    for left, top, right, bottom in corners.long().tolist():
        mask[top:bottom, left:right] = False
    return mask
