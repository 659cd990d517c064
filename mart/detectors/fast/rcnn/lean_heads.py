"""A stock Faster R-CNN's heads in few operators, and with few waits for the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from torchvision.models.detection import _utils as stock
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import box_iou

from mart.detectors.adapters.by_parts import Drawing, shared_draws
from mart.detectors.adapters.torchvision.base import Encoded
from mart.detectors.fast.box_coding import clipped, decode, shorter_side
from mart.detectors.fast.prepared import constant, joined, kept
from mart.detectors.fast.rcnn.box_head import run_box_head
from mart.detectors.fast.rcnn.feature_table import FeatureTable
from mart.detectors.fast.rcnn.losses import (
    LOSS_NAMES,
    AnchorMatches,
    Losses,
    Sample,
    anchor_losses,
    draw_regions,
    pooled,
    region_losses,
)
from mart.detectors.fast.rcnn.proposals import Proposals, Quota, propose
from mart.detectors.fast.rcnn.sparse_rpn import DenseAnchorOutputs, SparseAnchorOutputs, can_sample
from mart.detectors.fast.rcnn.suppression import LazyDetections, Unsuppressed, overflowed
from mart.runtime.isolation import own_draws
from mart.types import Detections

_SMALLEST_SIDE = 1e-2  # of a detection, as in torchvision
_STOCK_PARTS = {
    "box_coder": stock.BoxCoder,
    "proposal_matcher": stock.Matcher,
    "fg_bg_sampler": stock.BalancedPositiveNegativeSampler,
}


def has_stock_heads(model: Any) -> bool:
    """Whether matching, sampling and decoding are torchvision's own, which `LeanHeads` repeats."""
    return (
        all(
            type(stage) is kind
            and all(type(getattr(stage, name)) is part for name, part in _STOCK_PARTS.items())
            for stage, kind in ((model.rpn, RegionProposalNetwork), (model.roi_heads, RoIHeads))
        )
        and model.rpn.box_similarity is box_iou
    )


class LeanHeads:
    """One batch's pass through the RPN and the box head. `StockHeads` explains the methods."""

    def __init__(self, model: Any, encoded: Encoded) -> None:
        self._rpn, self._heads, self._encoded = model.rpn, model.roi_heads, encoded
        self._sizes = encoded.images.image_sizes
        self._anchors = encoded.anchors(self._rpn.anchor_generator)[0]
        self._table, features = FeatureTable(encoded.features), list(encoded.features.values())
        self._outputs = (
            SparseAnchorOutputs(self._rpn.head, features, self._table)
            if can_sample(self._rpn.head)
            else DenseAnchorOutputs(self._rpn.head, features)
        )
        self._for_losses = Quota.of(self._rpn, "training")
        self._for_detections = Quota.of(self._rpn, "testing")
        self._proposed: list[Proposals] = []

    def losses(self) -> dict[str, Tensor]:
        regions, anchors = self._losses(shared_draws)
        return dict(zip(LOSS_NAMES, [*pooled(regions), *pooled(anchors)], strict=True))

    def losses_per_image(self) -> list[dict[str, Tensor]]:
        return [
            dict(zip(LOSS_NAMES, [*regions.terms, *anchors.terms], strict=True))
            for regions, anchors in zip(*self._losses(own_draws), strict=True)
        ]

    def predictions(self, *, through_proposals: bool) -> tuple[list[int], Tensor, Tensor]:
        proposed = self._proposals(self._for_detections)
        positions = [(each, each.within(self._for_detections)) for each in proposed]
        regions = [each.boxes[chosen] for each, chosen in positions]
        counts = [len(each) for each in regions]
        if through_proposals:
            regions = self._moving(regions, [each.anchors[chosen] for each, chosen in positions])
        logits, deltas = run_box_head(
            self._heads, self._encoded, self._table, regions, few_matter=True
        )
        deltas = deltas.unflatten(1, (-1, 4))
        return counts, logits, decode(self._heads.box_coder, deltas, joined(regions)[:, None])

    @torch.no_grad()
    def detections(self) -> tuple[Sequence[Detections], Tensor]:
        proposed = self._proposals(self._for_detections)
        positions, counted = zip(*(p.padded(self._for_detections) for p in proposed), strict=True)
        regions = [each.boxes[chosen] for each, chosen in zip(proposed, positions, strict=True)]
        outputs = run_box_head(self._heads, self._encoded, self._table, regions)
        logits, deltas = (output.split([len(each) for each in regions]) for output in outputs)
        images = zip(range(len(regions)), regions, logits, deltas, counted, strict=True)
        found = LazyDetections([self._unsuppressed(*image) for image in images])
        return found, overflowed(torch.cat(self._outputs.levels, dim=1), logits, deltas)

    def _proposals(self, quota: Quota) -> list[Proposals]:
        if not self._proposed or self._proposed[0].per_level < quota.per_level:
            levels = self._outputs.levels
            self._proposed = propose(self._rpn, levels, self._anchors, self._sizes, quota.per_level)
        return self._proposed

    def _moving(self, regions: list[Tensor], anchors: list[Tensor]) -> list[Tensor]:
        """Give the same regions, with the gradient of their anchors' deltas."""
        deltas = self._outputs.at(anchors)[:, 1:]
        decoded = decode(self._rpn.box_coder, deltas, self._anchors[joined(anchors)])
        moved = map(clipped, decoded.split([len(each) for each in anchors]), self._sizes)
        return [same + (each - each.detach()) for same, each in zip(regions, moved, strict=True)]

    def _losses(self, drawing: Drawing) -> tuple[list[Losses], list[Losses]]:
        """Give each image's losses on its sample of regions, and on its sample of anchors."""
        anchors, regions = [], []
        for index in range(len(self._sizes)):
            with drawing(index):
                anchors.append(self._matches(index).draw())
        at_anchors = _split(self._outputs.at([each.places for each in anchors]), anchors)
        for index, proposals in enumerate(self._proposals(self._for_losses)):
            boxes = proposals.boxes[proposals.within(self._for_losses)]
            with drawing(index):
                regions.append(draw_regions(self._heads, boxes, self._encoded.targets[index]))
        places = [each.places for each in regions]
        logits, deltas = run_box_head(self._heads, self._encoded, self._table, places)
        return (
            list(map(region_losses, regions, _split(logits, regions), _split(deltas, regions))),
            list(map(anchor_losses, anchors, at_anchors)),
        )

    def _matches(self, index: int) -> AnchorMatches:
        """Remember them while the caller's boxes live: each step of an attack asks for the same."""
        known = kept(("anchor matches", self._rpn), WeakTensorKeyDictionary)
        given = self._encoded.original_boxes[index]
        version = None if given.is_inference() else given._version
        question = version, self._encoded.original_sizes[index], self._sizes[index]
        anchors, asked, matches = known.get(given, (None, None, None))
        if anchors is not self._anchors or asked != question:
            matches = AnchorMatches(self._rpn, self._anchors, self._encoded.targets[index]["boxes"])
            known[given] = self._anchors, question, matches
        return matches

    def _unsuppressed(
        self, index: int, regions: Tensor, logits: Tensor, deltas: Tensor, counted: Tensor | None
    ) -> Unsuppressed:
        heads, size = self._heads, self._sizes[index]
        scores, deltas = logits.softmax(dim=1)[:, 1:], deltas.unflatten(1, (-1, 4))[:, 1:]
        labels = constant(tuple(range(1, logits.shape[1])), logits.device, torch.int64)
        if heads.score_thresh * len(labels) > 1:  # a region's scores add up to 1, so few can pass
            scores, columns = scores.topk(math.ceil(1 / heads.score_thresh))
            labels, deltas = labels[columns], deltas.take_along_dim(columns[..., None], dim=1)
        boxes = clipped(decode(heads.box_coder, deltas, regions[:, None]), size)
        passes = (scores > heads.score_thresh) & (shorter_side(boxes) >= _SMALLEST_SIDE)
        if counted is not None:
            passes &= counted[:, None]
        return Unsuppressed(
            boxes=boxes.flatten(0, 1),
            scores=scores.flatten(),
            labels=labels.expand_as(scores).flatten(),
            passes=passes.flatten(),
            nms_threshold=heads.nms_thresh,
            limit=heads.detections_per_img,
            size=size,
            original_size=self._encoded.original_sizes[index],
        )


def _split(outputs: Tensor, samples: Sequence[Sample]) -> Sequence[Tensor]:
    return [outputs] if len(samples) == 1 else outputs.split([len(s.labels) for s in samples])
