"""The RPN's proposals as torchvision chooses them, decoding only the best anchors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mart.detectors.fast.box_coding import Size, clipped, decode, nms_within_groups, shorter_side
from mart.detectors.fast.prepared import widened


@dataclass(frozen=True)
class Quota:
    """How many proposals the RPN keeps: of each level before NMS, and in all after it."""

    per_level: int
    total: int

    @classmethod
    def of(cls, rpn: Any, stage: str) -> "Quota":
        """`stage` is `training` or `testing`."""
        return cls(rpn._pre_nms_top_n[stage], rpn._post_nms_top_n[stage])


@dataclass
class Proposals:
    """One image's best `per_level` anchors of each level, and which of them survive NMS.

    NMS only ever drops a box for a better one of its level, so the survivors of a smaller quota are
    among these: one NMS serves the losses and the detections.
    """

    boxes: Tensor  # (K, 4)
    anchors: Tensor  # (K,): each box's anchor
    ranks: Tensor  # (K,): each box's place within its level
    survivors: Tensor  # positions among the K, by falling score
    per_level: int

    def within(self, quota: Quota) -> Tensor:
        """Give the positions of the proposals that this quota keeps."""
        if quota.per_level >= self.per_level:
            return self.survivors[: quota.total]
        return self.survivors[self.ranks[self.survivors] < quota.per_level][: quota.total]

    def padded(self, quota: Quota) -> tuple[Tensor, Tensor | None]:
        """The same without waiting for the device: positions, and which count (None for all)."""
        if quota.per_level >= self.per_level:
            return self.within(quota), None
        counts, order = (self.ranks[self.survivors] < quota.per_level).sort(
            descending=True, stable=True
        )
        return self.survivors[order[: quota.total]], counts[: quota.total]


@torch.no_grad()
def propose(
    rpn: Any, levels: Sequence[Tensor], anchors: Tensor, sizes: Sequence[Size], per_level: int
) -> list[Proposals]:
    """Choose each image's proposals from each level's (B, anchors, 5) objectness and deltas."""
    counts = tuple(level.shape[1] for level in levels)
    first_anchors, level_of, ranks = _layout(counts, per_level, anchors.device)
    outputs = widened(torch.cat(list(levels), dim=1))
    best = [
        level.topk(min(per_level, level.shape[1])).indices
        for level in outputs[..., 0].split(counts, dim=1)
    ]
    chosen = torch.cat(best, dim=1) + first_anchors
    outputs = outputs.gather(1, chosen[..., None].expand(-1, -1, outputs.shape[2]))
    decoded = decode(rpn.box_coder, outputs[..., 1:], anchors[chosen])

    proposals = []
    for index, (scores, size) in enumerate(zip(outputs[..., 0].sigmoid(), sizes, strict=True)):
        boxes = clipped(decoded[index], size)
        (fit,) = torch.where((shorter_side(boxes) >= rpn.min_size) & (scores >= rpn.score_thresh))
        kept = nms_within_groups(boxes[fit], scores[fit], level_of[fit], rpn.nms_thresh, size)
        proposals.append(Proposals(boxes, chosen[index], ranks, fit[kept], per_level))
    return proposals


@lru_cache(maxsize=16)
def _layout(counts: tuple[int, ...], per_level: int, device: torch.device) -> tuple[Tensor, ...]:
    """For each of the best anchors, give its level's first anchor, its level and its rank."""
    with torch.inference_mode(False):
        taken = [min(count, per_level) for count in counts]
        levels = torch.repeat_interleave(torch.tensor(taken))
        first_anchors = torch.tensor(list(accumulate(counts, initial=0)))[levels]
        ranks = torch.cat([torch.arange(count) for count in taken])
        layout = torch.stack([first_anchors, levels, ranks])
        return tuple(layout.to(device, non_blocking=device.type == "cuda"))
