"""A Faster R-CNN's heads, run by their own methods: for models that `LeanHeads` doesn't cover.

torchvision's `forward` gives either losses or detections, by its mode, and no scores before NMS.
Calling its steps one by one gives all three from one pass of the backbone.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.models.detection.rpn import concat_box_prediction_layers

from mart.detectors.adapters.torchvision.base import Encoded
from mart.detectors.fast.prepared import widened
from mart.detectors.fast.rcnn.box_head import predict
from mart.detectors.fast.rcnn.losses import LOSS_NAMES
from mart.detectors.fast.rcnn.proposals import that_matter
from mart.detectors.fast.rcnn.roi_pooling import pool_regions
from mart.detectors.fast.rcnn.suppression import overflowed
from mart.runtime.randomness import own_draws
from mart.types import Detections, Losses


class StockHeads:
    """One batch's pass through the RPN and the box head, whatever they are made of."""

    def __init__(self, model: FasterRCNN, encoded: Encoded) -> None:
        self._rpn, self._heads, self._encoded = model.rpn, model.roi_heads, encoded
        objectness, deltas = self._rpn.head(list(encoded.features.values()))
        self._per_level = [level[0].numel() for level in objectness]
        self._anchors = encoded.anchors(self._rpn.anchor_generator)
        # (B, anchors, 1) and (B, anchors, 4)
        self._objectness, self._deltas = (
            widened(output).unflatten(0, (len(self._anchors), -1))
            for output in concat_box_prediction_layers(objectness, deltas)
        )

    def losses(self) -> Losses:
        """Give the batch's loss terms."""
        return self._losses(slice(None))

    def losses_per_image(self) -> list[Losses]:
        """Give each image the loss terms that it would get alone."""
        losses = []
        for index in range(len(self._anchors)):
            with own_draws(index):
                losses.append(self._losses(slice(index, index + 1)))
        return losses

    def predictions(
        self, *, through_proposals: bool, objects: Sequence[Tensor] = ()
    ) -> tuple[list[int], Tensor, Tensor]:
        """Give each image's number of proposals, and all their (N, K) logits and (N, K, 4) boxes.

        Args:
            through_proposals: Let the gradient also flow through the proposals' coordinates, which
                torchvision treats as constants.
            objects: Each resized image's true boxes. If they are given, only the proposals
                `that_matter` are read.
        """
        proposals = self._proposals(for_loss=False, gradients=through_proposals)
        for index, own in enumerate(objects):
            proposals[index] = proposals[index][that_matter(proposals[index].detach(), own)]
        logits, deltas = self._box_head(proposals)
        boxes = self._heads.box_coder.decode(deltas, proposals).reshape(*logits.shape, 4)
        return [len(regions) for regions in proposals], logits, boxes

    @torch.no_grad()
    def detections(self) -> tuple[Sequence[Detections], Tensor]:
        """Give the detections in the original pixels, and (B,) bool: where the heads overflowed."""
        proposals = self._proposals(for_loss=False)
        sizes = self._encoded.images.image_sizes
        counts = [len(regions) for regions in proposals]
        if not any(counts):  # all NaN: stock decoding would raise
            nothing = [{"boxes": p, "scores": p[:, 0], "labels": p[:, 0].long()} for p in proposals]
            return nothing, overflowed(self._objectness, self._deltas)
        logits, deltas = self._box_head(proposals)
        found = self._heads.postprocess_detections(logits, deltas, proposals, sizes)
        detections = [
            {"boxes": self._encoded.to_original(boxes, index), "scores": scores, "labels": labels}
            for index, (boxes, scores, labels) in enumerate(zip(*found, strict=True))
        ]
        outputs = self._objectness, self._deltas, logits.split(counts), deltas.split(counts)
        return detections, overflowed(*outputs)

    def _losses(self, images: slice) -> Losses:
        rpn, anchors, targets = self._rpn, self._anchors[images], self._encoded.targets[images]
        labels, matched = rpn.assign_targets_to_anchors(anchors, targets)
        outputs = self._objectness[images].flatten(0, 1), self._deltas[images].flatten(0, 1)
        rpn_losses = rpn.compute_loss(*outputs, labels, rpn.box_coder.encode(matched, anchors))
        proposals = self._proposals(images, for_loss=True)
        regions, _, classes, offsets = self._heads.select_training_samples(proposals, targets)
        head_losses = fastrcnn_loss(*self._box_head(regions, images), classes, offsets)
        return dict(zip(LOSS_NAMES, (*head_losses, *rpn_losses), strict=True))

    def _proposals(
        self, images: slice = slice(None), *, for_loss: bool, gradients: bool = False
    ) -> list[Tensor]:
        rpn, anchors = self._rpn, self._anchors[images]
        deltas = self._deltas[images].flatten(0, 1)
        if not gradients:
            deltas = deltas.detach()
        boxes = rpn.box_coder.decode(deltas, anchors)
        # The RPN's mode decides how many proposals it keeps.
        was_training = rpn.training
        rpn.training = for_loss
        try:
            proposals, _ = rpn.filter_proposals(
                boxes.view(len(anchors), -1, 4),
                self._objectness[images].flatten(0, 1),
                self._encoded.images.image_sizes[images],
                self._per_level,
            )
        finally:
            rpn.training = was_training
        return list(proposals)

    def _box_head(
        self, regions: list[Tensor], images: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        pooler = self._heads.box_roi_pool
        levels = self._encoded.pooled_features or self._encoded.features
        features = {name: level[images] for name, level in levels.items()}
        sizes = self._encoded.images.image_sizes[images]
        if regions[0].requires_grad:  # torchvision's kernel has no gradient for the regions
            pooled = pool_regions(pooler, features, regions, sizes)
        else:
            pooled = pooler(features, regions, sizes)
        return predict(self._heads, self._heads.box_head(pooled))
