"""torchvision's SSD and SSDlite as a `Detector`.

SSD is from Liu et al., 2016, "SSD: Single Shot MultiBox Detector".
"""

import torch
from torch import Tensor
from torchvision.ops import box_iou

from mart.detectors.adapters.candidates import likeliest, not_finite, softmax_log_odds
from mart.detectors.adapters.torchvision.base import Encoded, TorchvisionDetector
from mart.detectors.fast.prepared import widened
from mart.types import Candidates, DetectorOutput, Target


class SSDDetector(TorchvisionDetector):
    """Losses, detections or both from one pass, in either mode. Boxes are decoded in float32."""

    def _output(self, encoded: Encoded, *, detect: bool) -> DetectorOutput:
        output = DetectorOutput()
        outputs, anchors = self._head(encoded)
        if encoded.targets:
            matches = list(map(self._match, encoded.targets, anchors))
            output.losses = self.model.compute_loss(encoded.targets, outputs, anchors, matches)
        if detect:
            with torch.no_grad():
                sizes = encoded.images.image_sizes
                output.detections = self.model.postprocess_detections(outputs, anchors, sizes)
            for index, found in enumerate(output.detections):
                found["boxes"] = encoded.to_original(found["boxes"], index)
            output.overflowed = not_finite(*outputs.values())
        return output

    def _candidates(self, encoded: Encoded) -> list[Candidates]:
        outputs, anchors = self._head(encoded)
        found = []
        for index, image_anchors in enumerate(anchors):
            logits = softmax_log_odds(outputs["cls_logits"][index])[:, 1:]
            best = likeliest(logits)
            deltas = outputs["bbox_regression"][index, best]
            boxes = self.model.box_coder.decode_single(deltas, image_anchors[best])
            boxes = encoded.to_original(boxes, index)[:, None].expand(-1, logits.shape[1], -1)
            found.append(Candidates(boxes=boxes, logits=logits[best]))
        return found

    def _head(self, encoded: Encoded) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Give the head's outputs (B, N, ...), and each image's anchors (N, 4)."""
        outputs = self.model.head(list(encoded.features.values()))
        anchors = encoded.anchors(self.model.anchor_generator)
        return {name: widened(values) for name, values in outputs.items()}, anchors

    def _match(self, target: Target, anchors: Tensor) -> Tensor:
        """Give (N,): for each anchor the index of its object, or -1 for the background."""
        if not len(target["boxes"]):
            return anchors.new_full((len(anchors),), -1, dtype=torch.int64)
        return torch.as_tensor(self.model.proposal_matcher(box_iou(target["boxes"], anchors)))
