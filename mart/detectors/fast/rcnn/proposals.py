"""The RPN's proposals, as torchvision's `filter_proposals` chooses them.

torchvision decodes every anchor, keeps the best-scored ones of each level, drops small and weak
boxes, and runs NMS within each level. The best are chosen by their scores alone, so we choose first
and decode only those: a few thousand in place of a few hundred thousand.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import box_iou

from mart.detectors.fast.box_coding import Size, clipped, decode, nms_within_groups, shorter_side
from mart.detectors.fast.prepared import widened

_LIKELIEST, _PER_OBJECT = 100, 25


@dataclass(frozen=True)
class Quota:
    """How many proposals the RPN keeps: of each level before NMS, and in all after it."""

    per_level: int
    total: int

    @classmethod
    def of(cls, rpn: RegionProposalNetwork, stage: Literal["training", "testing"]) -> "Quota":
        return cls(rpn._pre_nms_top_n[stage], rpn._post_nms_top_n[stage])


@dataclass
class Proposals:
    """One image's K boxes, from the best `per_level` anchors of each level, and which survive NMS.

    The losses and the detections have quotas of their own. But NMS only ever drops a box for a
    better one of its level, so the survivors of a smaller quota are among these, and one NMS serves
    both.
    """

    boxes: Tensor  # (K, 4)
    anchors: Tensor  # (K,): the index of each box's anchor
    ranks: Tensor  # (K,): each box's place within its level, from 0 for the best
    survivors: Tensor  # indices among the K, by falling score
    per_level: int

    def within(self, quota: Quota) -> Tensor:
        """Give the indices of the proposals that this quota keeps."""
        if quota.per_level >= self.per_level:
            return self.survivors[: quota.total]
        is_within = self.ranks[self.survivors] < quota.per_level
        return self.survivors[is_within][: quota.total]

    def padded(self, quota: Quota) -> tuple[Tensor, Tensor | None]:
        """Give `within(quota)` without a sync, and so perhaps with other proposals at its end.

        Returns:
            The indices, and a mask of those that the quota really keeps, or None if it keeps all.
        """
        if quota.per_level >= self.per_level:
            return self.within(quota), None
        is_within = self.ranks[self.survivors] < quota.per_level
        is_within, order = is_within.sort(descending=True, stable=True)
        return self.survivors[order[: quota.total]], is_within[: quota.total]


@torch.no_grad()
def propose(
    rpn: RegionProposalNetwork,
    levels: Sequence[Tensor],
    anchors: Tensor,
    sizes: Sequence[Size],
    per_level: int,
) -> list[Proposals]:
    """Choose each image's proposals.

    Args:
        levels: For each level, (B, its anchors, 5): an anchor's objectness logit, then its deltas.
        anchors: (A, 4), level after level. All images of a batch have the same.
        sizes: Each image's size, without the batch's padding.
    """
    counts = tuple(level.shape[1] for level in levels)
    first_anchors, level_of, ranks = _layout(counts, per_level, anchors.device)
    outputs = widened(torch.cat(list(levels), dim=1))
    best = [
        objectness.topk(min(per_level, objectness.shape[1])).indices
        for objectness in outputs[..., 0].split(counts, dim=1)
    ]
    chosen = torch.cat(best, dim=1) + first_anchors  # (B, K)
    outputs = outputs.gather(1, chosen[..., None].expand(-1, -1, outputs.shape[2]))
    decoded = decode(rpn.box_coder, outputs[..., 1:], anchors[chosen])

    proposals, valid_counts = [], []
    for index, (scores, size) in enumerate(zip(outputs[..., 0].sigmoid(), sizes, strict=True)):
        boxes = clipped(decoded[index], size)
        is_valid = (shorter_side(boxes) >= rpn.min_size) & (scores >= rpn.score_thresh)
        # Taking the others out would be a sync for each image. So they go through NMS as empty
        # boxes with the lowest score, and are cut off its result.
        kept = nms_within_groups(
            boxes.where(is_valid[:, None], 0),
            scores.where(is_valid, -1),
            level_of,
            rpn.nms_thresh,
            size,
        )
        proposals.append(Proposals(boxes, chosen[index], ranks, kept, per_level))
        valid_counts.append(is_valid[kept].sum())
    for each, count in zip(proposals, torch.stack(valid_counts).tolist(), strict=True):
        each.survivors = each.survivors[:count]
    return proposals


def that_matter(proposals: Tensor, objects: Tensor) -> Tensor:
    """Give the indices of the proposals (N, 4), by falling score, that an attack needs to read.

    The likeliest may become false detections, and those that fit the objects (M, 4) best may stay
    true ones. Scores alone won't do, since an attack would only push the true ones out of sight.
    """
    fit = F.pad(box_iou(proposals, objects), (0, 1)).amax(dim=1)
    fit[:_LIKELIEST].fill_(1)
    order = fit.argsort(descending=True, stable=True)
    return order[: _LIKELIEST + _PER_OBJECT * len(objects)]


@lru_cache(maxsize=16)
def _layout(counts: tuple[int, ...], per_level: int, device: torch.device) -> tuple[Tensor, ...]:
    """Give three (K,) tensors: each chosen box's level's first anchor, its level and its rank."""
    with torch.inference_mode(False):
        taken = [min(count, per_level) for count in counts]
        levels = torch.repeat_interleave(torch.tensor(taken))
        first_anchors = torch.tensor(list(accumulate(counts, initial=0)))[levels]
        ranks = torch.cat([torch.arange(count) for count in taken])
        layout = torch.stack([first_anchors, levels, ranks])
        return tuple(layout.to(device, non_blocking=device.type == "cuda"))
