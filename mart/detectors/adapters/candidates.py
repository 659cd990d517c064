"""From a head's raw outputs to candidates and detections, and back: the steps that families share.

N counts the predictions for one image, and K the classes.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from mart.bpda import stop_gradient, straight_through
from mart.types import ABSENT_LOGIT, Candidates, Detections, Losses, Target, with_classes_of

# Of up to 200,000 anchors, objectives get this many: those with the best scores.
_MOST_CANDIDATES = 2000
_MATCH_IOU = 0.5


def log_odds(log_p: Tensor) -> Tensor:
    """Give log(p / (1 - p)) from log(p)."""
    return log_p - torch.log(-torch.expm1(log_p.clamp(max=-1e-12)))


def softmax_log_odds(logits: Tensor) -> Tensor:
    """Give log(p / (1 - p)) for p = softmax(logits) of (N, K), exact also where p rounds to 1.

    Only a row's highest p can round to 1, so its odds are taken against the other logits directly.
    """
    is_top = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, logits.argmax(1, True), True)
    top_odds = logits - logits.masked_fill(is_top, -torch.inf).logsumexp(1, keepdim=True)
    others = log_odds(logits.log_softmax(1).masked_fill(is_top, -1.0))
    return torch.where(is_top, top_odds, others)


def as_logits(scores: Tensor) -> Tensor:
    """Give finite log-odds of probabilities, with a gradient also where one has rounded to 1."""
    return straight_through(scores.detach().clamp(1e-12, 1 - 1e-7), scores).logit()


def likeliest(logits: Tensor) -> Tensor:
    """Give the indices of the rows of (N, K) `logits` that become candidates, the best first."""
    return logits.detach().amax(dim=1).topk(min(_MOST_CANDIDATES, len(logits))).indices


def best_pairs(boxes: Tensor, scores: Tensor, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """Choose detections without NMS: the `limit` best pairs of a box and a class.

    Takes boxes (N, 4) and scores (N, K), and gives the pairs' boxes, scores and columns. A box may
    come several times.
    """
    best, places = scores.flatten().topk(min(limit, scores.numel()))
    return boxes[places // scores.shape[1]], best, places % scores.shape[1]


def not_finite(*batches: Tensor) -> Tensor:
    """Give (B,) bool: which images have a value that isn't finite in any tensor (B, ...)."""
    sums = [stop_gradient(each).flatten(1).sum(dim=1, dtype=torch.float32) for each in batches]
    return ~torch.stack(sums).isfinite().all(dim=0)


def as_candidates(found: Detections, class_count: int) -> Candidates:
    """Make candidates for a model that shows nothing but its final detections.

    Each detection gets a row, in which only its own class has a score.
    """
    classes = max([class_count, 1, *found["labels"].tolist()])
    own_class = F.one_hot(found["labels"] - 1, classes).bool()
    logits = torch.where(own_class, as_logits(found["scores"])[:, None], ABSENT_LOGIT)
    # A last row without any score, because an objective needs at least one.
    boxes = torch.cat([found["boxes"], found["boxes"].new_tensor([[0, 0, 1, 1]])])
    return Candidates(
        boxes=boxes[:, None].expand(-1, classes, -1),
        logits=F.pad(logits, (0, 0, 0, 1), value=ABSENT_LOGIT),
    )


def candidate_losses(candidates: Candidates, target: Target) -> Losses:
    """Stand in for the training losses of a model whose own can't be reached.

    The terms are the cross-entropy of every score, and 1 - IoU of the boxes that lie on an object.
    """
    candidates = with_classes_of(target, candidates)
    wanted = torch.zeros_like(candidates.logits)
    box_loss = candidates.boxes.new_zeros(())
    for label in target["labels"].unique().tolist():
        objects = target["boxes"][target["labels"] == label]
        iou = box_iou(candidates.boxes[:, label - 1], objects).nan_to_num(0).amax(dim=1)
        matches = (iou > _MATCH_IOU) & (candidates.logits[:, label - 1] > ABSENT_LOGIT)
        wanted[:, label - 1] = matches
        box_loss = box_loss + (1 - iou[matches]).sum()
    score_loss = F.binary_cross_entropy_with_logits(candidates.logits, wanted, reduction="sum")
    count = wanted.sum().clamp(min=1)
    return {"loss_scores": score_loss / count, "loss_boxes": box_loss / count}


def mean_candidate_losses(found: Sequence[Candidates], targets: Sequence[Target]) -> Losses:
    """Give `candidate_losses` for a batch."""
    losses = [candidate_losses(each, target) for each, target in zip(found, targets, strict=True)]
    return {name: torch.stack([each[name] for each in losses]).mean() for name in losses[0]}
