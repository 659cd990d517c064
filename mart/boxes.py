"""Box helpers that data, attacks and models share."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.ops import box_iou, clip_boxes_to_image

from mart.errors import UserError
from mart.types import RULE_KEYS, Target

LARGEST_NORMALIZED = 1.5  # boxes on a scale of 0 to 1 may overshoot a little
SMALLEST_SIDE = 8  # in a picture up to this size, such small numbers may well be pixels


def learnable_target(target: Target, image: Tensor) -> Target:
    """Keep what a loss can use: boxes clipped to the image, without empty ones.

    Crowds and difficult objects are left out. The result lies on the image's device. Scoring keeps
    the original target.
    """
    boxes = target["boxes"].as_subclass(Tensor).float().reshape(-1, 4)
    boxes = clip_boxes_to_image(boxes, (image.shape[-2], image.shape[-1]))
    keep = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    if "iscrowd" in target or "difficult" in target:
        keep &= is_object(target)
    return {
        "boxes": boxes[keep].to(image.device, non_blocking=image.is_cuda),
        "labels": target["labels"][keep].to(image.device, torch.int64, non_blocking=image.is_cuda),
    }


def is_object(target: Target) -> Tensor:
    """Give (M,) bool: the boxes that a detector must find."""
    counts = torch.ones_like(target["labels"], dtype=torch.bool)
    if "iscrowd" in target:
        counts &= target["iscrowd"] == 0
    if "difficult" in target:
        counts &= target["difficult"] == 0
    return counts


def ignores_some(annotation: Target) -> bool:
    """Whether `inside_crowds` can be true of any box in this image."""
    has_crowds = "iscrowd" in annotation and bool(annotation["iscrowd"].any())
    return has_crowds or any(key in annotation for key in RULE_KEYS)


def inside_crowds(boxes: Tensor, labels: Tensor, annotation: Target) -> Tensor:
    """Give (N,) bool: the boxes that never count as false at an IoU of 0.5.

    They lie in a crowd of their class or on a difficult object, or LVIS's rules excuse them.
    """
    ignored = excused_by_lvis(labels, annotation)
    if "iscrowd" in annotation:
        ignored |= _in_a_crowd(boxes, labels, annotation)
    if "difficult" in annotation:
        ignored |= difficult_overlaps(boxes, labels, annotation) >= 0.5
    return ignored


def excused_by_lvis(labels: Tensor, annotation: Target) -> Tensor:
    """Give (N,) bool: the labels that this image was not checked for, or not completely."""
    excused = torch.zeros_like(labels, dtype=torch.bool)
    if "neg_category_ids" in annotation:
        lists = annotation["labels"], annotation["neg_category_ids"]
        checked = torch.cat([torch.as_tensor(each).to(labels) for each in lists])
        excused |= ~torch.isin(labels, checked)
    if "not_exhaustive_category_ids" in annotation:
        incomplete = torch.as_tensor(annotation["not_exhaustive_category_ids"]).to(labels)
        excused |= torch.isin(labels, incomplete)
    return excused


def difficult_overlaps(boxes: Tensor, labels: Tensor, annotation: Target) -> Tensor:
    """Give (N,): each box's IoU with its best object, or 0 unless that object is difficult.

    VOC gives a detection the object of its class that it overlaps most, the first on a tie.
    """
    if not len(annotation["labels"]):
        return boxes.new_zeros(len(labels))
    truth = annotation["boxes"].as_subclass(Tensor).to(boxes)
    own_class = labels[:, None] == annotation["labels"].to(labels)
    overlaps, best = (box_iou(boxes.reshape(-1, 4), truth).nan_to_num() * own_class).max(dim=1)
    return overlaps * (annotation["difficult"].to(best.device) != 0)[best]


def _in_a_crowd(boxes: Tensor, labels: Tensor, annotation: Target) -> Tensor:
    """Give (N,) bool: the boxes of which a crowd of their class covers at least half."""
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


def look_normalized(boxes: Tensor | NDArray[Any], height: int, width: int) -> bool:
    """Whether one picture's boxes (N, 4) are on a scale of 0 to 1, in any order of the numbers.

    A placeholder such as (0, 0, 1, 1) is not taken for that.
    """
    values = torch.as_tensor(boxes).as_subclass(Tensor).double()
    is_small = (values.abs() <= LARGEST_NORMALIZED).all() and (values % 1 != 0).any()
    return bool(is_small) and max(height, width) > SMALLEST_SIDE


def require_canvas(boxes: object, height: int, width: int) -> None:
    """Refuse torchvision's `BoundingBoxes` that were made for a picture of another size."""
    canvas = getattr(boxes, "canvas_size", None)
    if canvas is not None and tuple(canvas) != (height, width):
        raise UserError(
            f"The boxes have canvas_size={tuple(canvas)}, but the picture's height and width are "
            f"{(height, width)}. Resize the boxes with the picture, or correct their canvas_size."
        )


def possible_areas(areas: NDArray[Any], xywh: NDArray[Any]) -> NDArray[Any]:
    """Give the stated `areas` (M,), or the area of the box (M, 4) where one is NaN or impossible.

    COCO states the area of an object's mask, which is positive and no larger than its box.
    """
    own = xywh[:, 2] * xywh[:, 3]
    # Tools round the sides and the area to two decimals.
    fits = (areas > 0) & (areas <= (xywh[:, 2] + 0.01) * (xywh[:, 3] + 0.01) + 0.01)
    fits |= (areas > 0) & (own < 0)  # scoring would ignore an object of negative area
    is_a_share = (areas < 1) & (own > 32**2)  # of the picture, from 0 to 1
    return np.where(fits & ~is_a_share, areas, own)
