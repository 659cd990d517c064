"""Candidates and losses for an attack, where a model shows nothing but its final outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from mart.bpda import straight_through
from mart.types import Candidates, Detections, Target

# The log-odds of a class that a detection doesn't have.
_ABSENT = -30.0
_MATCH_IOU = 0.5


def as_logits(scores: Tensor) -> Tensor:
    """Give finite log-odds, with a gradient also where a score has rounded to 1."""
    return straight_through(scores.detach().clamp(1e-12, 1 - 1e-7), scores).logit()


def as_candidates(found: Detections, class_count: int) -> Candidates:
    """Give each detection a row, in which only its own class has a score."""
    classes = max([class_count, 1, *found["labels"].tolist()])
    own_class = F.one_hot(found["labels"] - 1, classes).bool()
    logits = torch.where(own_class, as_logits(found["scores"])[:, None], _ABSENT)
    # A last row of nothing, because an objective needs at least one.
    boxes = torch.cat([found["boxes"], found["boxes"].new_tensor([[0, 0, 1, 1]])])
    return Candidates(
        boxes=boxes[:, None].expand(-1, classes, -1),
        logits=F.pad(logits, (0, 0, 0, 1), value=_ABSENT),
    )


def candidate_losses(candidates: Candidates, target: Target) -> dict[str, Tensor]:
    """A detection loss: cross-entropy for every score, and 1 - IoU for the boxes on an object."""
    right = torch.zeros_like(candidates.logits)
    misplaced = candidates.boxes.new_zeros(())
    for label in target["labels"].unique().tolist():
        objects = target["boxes"][target["labels"] == label]
        iou = box_iou(candidates.boxes[:, label - 1], objects).nan_to_num(0).amax(dim=1)
        matches = (iou > _MATCH_IOU) & (candidates.logits[:, label - 1] > _ABSENT)
        right[:, label - 1] = matches
        misplaced = misplaced + (1 - iou[matches]).sum()
    wrong = F.binary_cross_entropy_with_logits(candidates.logits, right, reduction="sum")
    count = right.sum().clamp(min=1)
    return {"loss_scores": wrong / count, "loss_boxes": misplaced / count}
