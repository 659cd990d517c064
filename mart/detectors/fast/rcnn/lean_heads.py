"""A stock Faster R-CNN's heads in few operators, and with few syncs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, BoxCoder, Matcher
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
    Sample,
    SampleLosses,
    anchor_losses,
    batch_losses,
    region_losses,
    sample_regions,
)
from mart.detectors.fast.rcnn.proposals import Proposals, Quota, propose, that_matter
from mart.detectors.fast.rcnn.sparse_rpn import (
    DenseAnchorOutputs,
    SparseAnchorOutputs,
    is_stock_rpn_head,
)
from mart.detectors.fast.rcnn.suppression import LazyDetections, Unsuppressed, overflowed
from mart.runtime.randomness import own_draws
from mart.types import Detections, Losses

_SMALLEST_SIDE = 1e-2  # of a detection, as in torchvision


def has_stock_heads(model: FasterRCNN) -> bool:
    """Whether matching, sampling and decoding are torchvision's own, which `LeanHeads` repeats."""
    return (
        type(model.rpn) is RegionProposalNetwork
        and type(model.roi_heads) is RoIHeads
        and _has_stock_parts(model.rpn)
        and _has_stock_parts(model.roi_heads)
        and model.rpn.box_similarity is box_iou
    )


def _has_stock_parts(stage: RegionProposalNetwork | RoIHeads) -> bool:
    return (
        type(stage.box_coder) is BoxCoder
        and type(stage.proposal_matcher) is Matcher
        and type(stage.fg_bg_sampler) is BalancedPositiveNegativeSampler
    )


class LeanHeads:
    """One batch's pass through the RPN and the box head.

    The public methods give what those of `StockHeads` do, and are described there.
    """

    def __init__(self, model: FasterRCNN, encoded: Encoded) -> None:
        self._rpn, self._heads, self._encoded = model.rpn, model.roi_heads, encoded
        self._sizes = encoded.images.image_sizes
        self._anchors = encoded.anchors(self._rpn.anchor_generator)[0]  # the same for all images
        self._table = FeatureTable(encoded.features)
        features = list(encoded.features.values())
        self._rpn_outputs: SparseAnchorOutputs | DenseAnchorOutputs
        if is_stock_rpn_head(self._rpn.head):
            self._rpn_outputs = SparseAnchorOutputs(self._rpn.head, features, self._table)
        else:
            self._rpn_outputs = DenseAnchorOutputs(self._rpn.head, features)
        self._loss_quota = Quota.of(self._rpn, "training")
        self._detection_quota = Quota.of(self._rpn, "testing")
        self._proposed: list[Proposals] = []

    def losses(self) -> Losses:
        regions, anchors = self._losses(shared_draws)
        return dict(zip(LOSS_NAMES, [*batch_losses(regions), *batch_losses(anchors)], strict=True))

    def losses_per_image(self) -> list[Losses]:
        return [
            dict(zip(LOSS_NAMES, [*regions.terms, *anchors.terms], strict=True))
            for regions, anchors in zip(*self._losses(own_draws), strict=True)
        ]

    def predictions(
        self, *, through_proposals: bool, objects: Sequence[Tensor] = ()
    ) -> tuple[list[int], Tensor, Tensor]:
        quota = self._detection_quota
        chosen = [(proposals, proposals.within(quota)) for proposals in self._proposals(quota)]
        for index, own in enumerate(objects):
            proposals, indices = chosen[index]
            chosen[index] = proposals, indices[that_matter(proposals.boxes[indices], own)]
        regions = [proposals.boxes[indices] for proposals, indices in chosen]
        counts = [len(each) for each in regions]
        if through_proposals:
            anchors = [proposals.anchors[indices] for proposals, indices in chosen]
            regions = self._differentiable(regions, anchors)
        logits, deltas = run_box_head(
            self._heads, self._encoded, self._table, regions, sparse_gradient=True
        )
        deltas = deltas.unflatten(1, (-1, 4))
        return counts, logits, decode(self._heads.box_coder, deltas, joined(regions)[:, None])

    @torch.no_grad()
    def detections(self) -> tuple[Sequence[Detections], Tensor]:
        quota = self._detection_quota
        proposed = self._proposals(quota)
        indices, masks = zip(*(proposals.padded(quota) for proposals in proposed), strict=True)
        regions = [each.boxes[chosen] for each, chosen in zip(proposed, indices, strict=True)]
        counts = [len(each) for each in regions]
        all_logits, all_deltas = run_box_head(self._heads, self._encoded, self._table, regions)
        logits, deltas = all_logits.split(counts), all_deltas.split(counts)
        images = [
            self._unsuppressed(index, regions[index], logits[index], deltas[index], masks[index])
            for index in range(len(regions))
        ]
        rpn_outputs = torch.cat(self._rpn_outputs.levels, dim=1)
        return LazyDetections(images), overflowed(rpn_outputs, logits, deltas)

    def _proposals(self, quota: Quota) -> list[Proposals]:
        """Give each image's proposals. Those that were made for a larger quota serve again."""
        if not self._proposed or self._proposed[0].per_level < quota.per_level:
            levels = self._rpn_outputs.levels
            self._proposed = propose(self._rpn, levels, self._anchors, self._sizes, quota.per_level)
        return self._proposed

    def _differentiable(self, regions: list[Tensor], anchors: list[Tensor]) -> list[Tensor]:
        """Give the same regions, with a gradient through the deltas of their anchors."""
        deltas = self._rpn_outputs.at(anchors)[:, 1:]
        decoded = decode(self._rpn.box_coder, deltas, self._anchors[joined(anchors)])
        per_image = decoded.split([len(each) for each in anchors])
        result = []
        for exact, boxes, size in zip(regions, per_image, self._sizes, strict=True):
            # Computed again, the boxes may round otherwise. So they give only the gradient.
            boxes = clipped(boxes, size)
            result.append(exact + (boxes - boxes.detach()))
        return result

    def _losses(self, drawing: Drawing) -> tuple[list[SampleLosses], list[SampleLosses]]:
        """Give each image's losses on its sample of regions, and on its sample of anchors.

        As in torchvision, the anchors of all images are drawn before any regions.

        Args:
            drawing: Gives the context in which the image of an index draws its random numbers.
        """
        anchor_samples = []
        for index in range(len(self._sizes)):
            with drawing(index):
                anchor_samples.append(self._anchor_matches(index).sample())
        all_outputs = self._rpn_outputs.at([sample.chosen for sample in anchor_samples])
        rpn_outputs = _by_image(all_outputs, anchor_samples)

        region_samples = []
        for index, proposals in enumerate(self._proposals(self._loss_quota)):
            boxes = proposals.boxes[proposals.within(self._loss_quota)]
            target = self._encoded.targets[index]
            with drawing(index):
                region_samples.append(sample_regions(self._heads, boxes, target))
        regions = [sample.chosen for sample in region_samples]
        all_logits, all_deltas = run_box_head(self._heads, self._encoded, self._table, regions)
        logits = _by_image(all_logits, region_samples)
        deltas = _by_image(all_deltas, region_samples)
        return (
            list(map(region_losses, region_samples, logits, deltas)),
            list(map(anchor_losses, anchor_samples, rpn_outputs)),
        )

    def _anchor_matches(self, index: int) -> AnchorMatches:
        """Match one image's anchors to its truth, once for all steps of an attack.

        The cache's key is the caller's tensor of true boxes, and an entry lives as long as that
        does. It is used only if the boxes, the image's sizes and the anchors are still the same.
        """
        cache = kept(("anchor matches", self._rpn), WeakTensorKeyDictionary)
        true_boxes = self._encoded.original_boxes[index]
        version = None if true_boxes.is_inference() else true_boxes._version  # counts its changes
        state = version, self._encoded.original_sizes[index], self._sizes[index]
        cached_anchors, cached_state, matches = cache.get(true_boxes, (None, None, None))
        if cached_anchors is not self._anchors or cached_state != state:
            matches = AnchorMatches(self._rpn, self._anchors, self._encoded.targets[index]["boxes"])
            cache[true_boxes] = self._anchors, state, matches
        return matches

    def _unsuppressed(
        self, index: int, regions: Tensor, logits: Tensor, deltas: Tensor, mask: Tensor | None
    ) -> Unsuppressed:
        """Do what `postprocess_detections` does before NMS, for one image's N regions.

        Args:
            mask: (N,): which regions are proposals and not padding. None if all are.
        """
        heads, size = self._heads, self._sizes[index]
        scores = logits.softmax(dim=1)[:, 1:]  # without the background
        deltas = deltas.unflatten(1, (-1, 4))[:, 1:]
        labels = constant(tuple(range(1, logits.shape[1])), logits.device, torch.int64)
        # A region's scores add up to 1, so at most 1 / threshold of its classes can pass.
        if heads.score_thresh * len(labels) > 1:
            scores, columns = scores.topk(math.ceil(1 / heads.score_thresh))
            labels = labels[columns]
            deltas = deltas.take_along_dim(columns[..., None], dim=1)
        boxes = clipped(decode(heads.box_coder, deltas, regions[:, None]), size)
        passes = (scores > heads.score_thresh) & (shorter_side(boxes) >= _SMALLEST_SIDE)
        if mask is not None:
            passes &= mask[:, None]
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


def _by_image(outputs: Tensor, samples: Sequence[Sample]) -> Sequence[Tensor]:
    if len(samples) == 1:
        return [outputs]
    return outputs.split([len(sample.labels) for sample in samples])
