"""How far two readings of one picture agree."""

import torch
from torch import Tensor
from torchvision.ops import box_iou

from mart.types import Candidates, Detections

# What rounding may do. A GPU's convolutions keep fewer digits, also in float32.
_SCORE_ON_A_CPU, _SCORE_ELSEWHERE, _SHARE_OF_A_SIDE, _TIE = 1e-3, 2e-2, 0.02, 1e-6
# Rounding may tip an NMS or a threshold for a few detections.
_MOST = 0.8
_SAME_OBJECT = 0.5
_LEADERS = 20


def are_same(first: Detections, second: Detections) -> bool:
    """Whether they differ by no more than rounding could explain."""
    return _mostly(torch.cat([_have_partners(first, second), _have_partners(second, first)]))


def show_same_objects(found: Detections, others: Detections) -> bool:
    """Whether the best of `found` are among `others` in class and place, whatever their scores."""
    best = _leaders(found)
    overlap = box_iou(best["boxes"], others["boxes"]) > _SAME_OBJECT
    same_place = overlap | _are_near(best["boxes"][:, None], others["boxes"])  # or has no area
    return _mostly((same_place & (best["labels"][:, None] == others["labels"])).any(dim=1))


def are_among(found: Detections, candidates: Candidates, image: Tensor) -> bool:
    """Whether each of the best detections is a candidate, with the same class, score and box."""
    best = _leaders(found)
    columns = best["labels"] - 1
    if (columns >= candidates.logits.shape[1]).any():
        return False
    height, width = image.shape[-2:]
    corner = best["boxes"].new_tensor([width, height] * 2)
    boxes = candidates.boxes.detach()[:, columns].clamp(min=0).minimum(corner)
    scores = candidates.logits.detach()[:, columns].sigmoid()
    same = _are_near(best["boxes"], boxes) & _are_close(best["scores"], scores)
    return bool(same.any(dim=0).all())


def _have_partners(found: Detections, others: Detections) -> Tensor:
    scores = found["scores"][:, None]
    same_place = _are_near(found["boxes"][:, None], others["boxes"])
    same_class = found["labels"][:, None] == others["labels"]
    # Of equal scores, as an untrained model gives them, either side may keep any.
    ties = ((scores - found["scores"]).abs() <= _TIE * scores).sum(dim=1, keepdim=True) > 1
    return (((same_place & same_class) | ties) & _are_close(scores, others["scores"])).any(dim=1)


def _are_near(boxes: Tensor, others: Tensor) -> Tensor:
    longer_side = (boxes[..., 2:] - boxes[..., :2]).amax(dim=-1).clamp(min=1)
    return (boxes - others).abs().amax(dim=-1) <= _SHARE_OF_A_SIDE * longer_side


def _are_close(scores: Tensor, others: Tensor) -> Tensor:
    return (scores - others).abs() <= (_SCORE_ON_A_CPU if scores.is_cpu else _SCORE_ELSEWHERE)


def _leaders(found: Detections) -> Detections:
    best = found["scores"].argsort(descending=True)[:_LEADERS]
    return {key: values.detach()[best] for key, values in found.items()}


def _mostly(flags: Tensor) -> bool:
    return bool(flags.sum() >= _MOST * len(flags))
