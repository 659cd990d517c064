"""How objectives read a detector's candidates."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import nms

from mart.types import Candidates, Target

MATCH_IOU = 0.5
_BEFORE_NMS = 1000


def distinct_logits(candidates: Candidates, label: int, chosen: Tensor) -> Tensor:
    """Give the logits of the best `chosen` candidates that survive NMS, highest first."""
    (rows,) = torch.where(chosen)  # each use of a mask would wait for a GPU, backwards too
    logits, boxes = candidates.logits[rows, label - 1], candidates.boxes[rows, label - 1]
    best = logits.topk(min(_BEFORE_NMS, len(logits))).indices
    return logits[best[nms(boxes[best].detach(), logits[best].detach(), MATCH_IOU)]]


def confidence(logits: Tensor, count: int) -> Tensor:
    return F.logsigmoid(logits.topk(min(count, len(logits))).values).sum()


def against_objects(candidates: Candidates, target: Target) -> tuple[Tensor, Tensor]:
    """Give (N, M) logits and IoUs of each candidate, read in each object's own class."""
    columns = target["labels"] - 1
    return candidates.logits[:, columns], paired_iou(
        candidates.boxes[:, columns], target["boxes"][None]
    )


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU of boxes (..., 4) that broadcast; torchvision's takes every pair."""
    sides = first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])
    overlap = sides.clamp(min=0).prod(dim=-1)
    areas = sum((boxes[..., 2:] - boxes[..., :2]).prod(dim=-1) for boxes in (first, second))
    return overlap / (areas - overlap).clamp(min=1e-6)
