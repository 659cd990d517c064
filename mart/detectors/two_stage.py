"""torchvision's Faster R-CNN as a `Detector`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.models.detection.rpn import concat_box_prediction_layers

from mart.detectors.log_odds import softmax_log_odds
from mart.detectors.roi_pooling import can_pool, pool_regions
from mart.detectors.sparse_rpn import can_sample, sampled_rpn_loss
from mart.detectors.torchvision_base import Encoded, TorchvisionDetector
from mart.detectors.winograd import run_layers
from mart.types import Candidates, Detections, DetectorOutput, Target


@dataclass
class _AnchorScores:
    anchors: list[Tensor]
    objectness: Tensor
    deltas: Tensor
    per_level: list[int]


class FasterRCNNDetector(TorchvisionDetector):
    """Losses, detections or both from one pass of the backbone and the RPN, in either mode.

    Boxes are decoded and classes scored in float32, also under autocast.
    """

    _last_match: tuple[list[Tensor], Any] = ([], None)

    def forward(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        *,
        detect: bool = True,
    ) -> DetectorOutput:
        encoded = self.encode(images, targets)
        sparse = self.fast_paths and can_sample(self.model.rpn.head)
        scored = self._score_anchors(encoded, gradients=targets is not None and not sparse)
        output = DetectorOutput()
        if targets is not None:
            output.losses = self._losses(encoded, scored, sparse=sparse)
        if detect:
            output.detections = self._detections(encoded, scored)
        return output

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        return self._candidates(images, through_proposals=False)

    def candidates_through_proposals(self, images: Sequence[Tensor]) -> list[Candidates]:
        """The same candidates, whose gradient also knows that the image moves the proposals."""
        return self._candidates(
            images, through_proposals=can_pool(self.model.roi_heads.box_roi_pool)
        )

    def _candidates(self, images: Sequence[Tensor], *, through_proposals: bool) -> list[Candidates]:
        encoded = self.encode(images)
        scored = self._score_anchors(encoded, gradients=through_proposals)
        proposals = self._proposals(encoded, scored, for_loss=False, gradients=through_proposals)
        logits, deltas = self._box_head(encoded, proposals)
        boxes = self.model.roi_heads.box_coder.decode(deltas, proposals)
        boxes = boxes.reshape(*logits.shape, 4)[:, 1:]
        counts = [len(regions) for regions in proposals]
        per_image = zip(
            boxes.split(counts), softmax_log_odds(logits)[:, 1:].split(counts), strict=True
        )
        return [
            Candidates(boxes=encoded.to_original(image_boxes, index), logits=image_logits)
            for index, (image_boxes, image_logits) in enumerate(per_image)
        ]

    def _score_anchors(self, encoded: Encoded, *, gradients: bool) -> _AnchorScores:
        rpn = self.model.rpn
        features = list(encoded.features.values())
        # Not `no_grad`: under autocast that would cache weights that are cut off from the graph.
        features = features if gradients else [level.detach() for level in features]
        if self.fast_paths and can_sample(rpn.head):
            hidden = [run_layers(rpn.head.conv, level) for level in features]
            objectness = [rpn.head.cls_logits(level) for level in hidden]
            deltas = [rpn.head.bbox_pred(level) for level in hidden]
        else:
            objectness, deltas = rpn.head(features)
        per_level = [level[0].numel() for level in objectness]
        objectness, deltas = concat_box_prediction_layers(objectness, deltas)
        if not gradients:
            objectness, deltas = objectness.detach(), deltas.detach()
        anchors = encoded.anchors(rpn.anchor_generator)
        return _AnchorScores(anchors, objectness.float(), deltas.float(), per_level)

    def _proposals(
        self, encoded: Encoded, scored: _AnchorScores, *, for_loss: bool, gradients: bool = False
    ) -> list[Tensor]:
        rpn = self.model.rpn
        deltas = scored.deltas if gradients else scored.deltas.detach()
        boxes = rpn.box_coder.decode(deltas, scored.anchors)
        # The RPN's mode decides how many proposals it keeps.
        mode, rpn.training = rpn.training, for_loss
        try:
            proposals, _ = rpn.filter_proposals(
                boxes.view(len(scored.anchors), -1, 4),
                scored.objectness,
                encoded.images.image_sizes,
                scored.per_level,
            )
        finally:
            rpn.training = mode
        return list(proposals)

    def _box_head(self, encoded: Encoded, regions: list[Tensor]) -> tuple[Tensor, Tensor]:
        heads = self.model.roi_heads
        arguments = encoded.features, regions, encoded.images.image_sizes
        is_quicker = self.fast_paths and regions[0].is_cpu and can_pool(heads.box_roi_pool)
        # torchvision's kernel has no gradient for the regions.
        if is_quicker or regions[0].requires_grad:
            pooled = pool_regions(heads.box_roi_pool, *arguments)
        else:
            pooled = heads.box_roi_pool(*arguments)
        hidden = heads.box_head(pooled)
        with torch.autocast(hidden.device.type, enabled=False):
            logits, deltas = heads.box_predictor(hidden.float())
        return logits, deltas

    def _losses(
        self, encoded: Encoded, scored: _AnchorScores, *, sparse: bool
    ) -> dict[str, Tensor]:
        rpn, heads = self.model.rpn, self.model.roi_heads
        labels, matched = self._match_anchors(scored.anchors, encoded.targets)
        if sparse:
            features = list(encoded.features.values())
            rpn_losses = sampled_rpn_loss(rpn, features, scored.anchors, labels, matched)
        else:
            offsets = rpn.box_coder.encode(matched, scored.anchors)
            rpn_losses = rpn.compute_loss(scored.objectness, scored.deltas, labels, offsets)
        proposals = self._proposals(encoded, scored, for_loss=True)
        regions, _, classes, offsets = heads.select_training_samples(proposals, encoded.targets)
        logits, deltas = self._box_head(encoded, regions)
        head_losses = fastrcnn_loss(logits, deltas, classes, offsets)
        names = "loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg"
        return dict(zip(names, (*head_losses, *rpn_losses), strict=True))

    def _match_anchors(self, anchors: list[Tensor], targets: list[Target]) -> Any:
        """Remember the last answer: every step of an attack asks the same question."""
        if not (self.fast_paths and anchors[0].is_cpu):  # comparing would wait for a GPU
            return self.model.rpn.assign_targets_to_anchors(anchors, targets)
        question = [anchors[0], *(target["boxes"] for target in targets)]
        asked, answer = self._last_match
        if len(asked) != len(question) or not all(map(torch.equal, asked, question)):
            answer = self.model.rpn.assign_targets_to_anchors(anchors, targets)
            self._last_match = question, answer
        return answer

    @torch.no_grad()
    def _detections(self, encoded: Encoded, scored: _AnchorScores) -> list[Detections]:
        proposals = self._proposals(encoded, scored, for_loss=False)
        if not any(len(regions) for regions in proposals):  # all NaN: stock decoding would raise
            empty = proposals[0]
            return [
                {"boxes": empty, "scores": empty[:, 0], "labels": empty[:, 0].long()}
                for _ in proposals
            ]
        logits, deltas = self._box_head(encoded, proposals)
        found = self.model.roi_heads.postprocess_detections(
            logits, deltas, proposals, encoded.images.image_sizes
        )
        return [
            {"boxes": encoded.to_original(boxes, index), "scores": scores, "labels": labels}
            for index, (boxes, scores, labels) in enumerate(zip(*found, strict=True))
        ]
