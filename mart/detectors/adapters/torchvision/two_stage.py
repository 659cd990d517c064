"""torchvision's Faster R-CNN as a `Detector`, and Mask and Keypoint R-CNN by their boxes.

See Ren et al., 2015, "Faster R-CNN", arXiv:1506.01497.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from mart.detectors.adapters.candidates import softmax_log_odds
from mart.detectors.adapters.temporary import recorded_inputs
from mart.detectors.adapters.torchvision.base import Encoded, TorchvisionDetector
from mart.detectors.fast.box_coding import rescaled
from mart.detectors.fast.rcnn.lean_heads import LeanHeads, has_stock_heads
from mart.detectors.fast.rcnn.roi_pooling import can_pool
from mart.detectors.fast.rcnn.stock_heads import StockHeads
from mart.runtime.randomness import own_draws
from mart.types import Candidates, Detections, DetectorOutput, Losses, Target


class FasterRCNNDetector(TorchvisionDetector):
    """Losses, detections or both from one pass of the backbone and the RPN, in either mode.

    Boxes are decoded and classes scored in float32, also under autocast.
    """

    def candidates_through_proposals(self, images: Sequence[Tensor]) -> list[Candidates]:
        """The same candidates, whose gradient also knows that the image moves the proposals."""
        return self._read_candidates(images, partial(self._candidates, through_proposals=True))

    def candidates_near_objects(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> list[Candidates]:
        """Those of them that can matter to these objects, which spares most of the box head."""

        def read(encoded: Encoded) -> list[Candidates]:
            if self._forward_pre_hooks or self._between_parts():  # that code may move the objects
                return self._candidates(encoded, through_proposals=True)
            objects = [target["boxes"] for target in targets]
            return self._candidates(encoded, through_proposals=True, objects=objects)

        return self._read_candidates(images, read)

    def _output(self, encoded: Encoded, *, detect: bool) -> DetectorOutput:
        heads = self._heads(encoded)
        output = DetectorOutput()
        if encoded.targets:
            output.losses = heads.losses()
        if detect:
            found, output.overflowed = heads.detections()
            # They are computed when first read, which a training step seldom does.
            output.detections = found if self.training and encoded.targets else list(found)
        return output

    def _losses_per_image(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> list[Losses]:
        return self._heads(self.encode(images, targets, own_draws)).losses_per_image()

    def _candidates(
        self, encoded: Encoded, *, through_proposals: bool = False, objects: Sequence[Tensor] = ()
    ) -> list[Candidates]:
        # Only our own pooling has a gradient for the regions, and it stands in for a stock one.
        is_stock = not any(each.is_inside("roi_heads.box_roi_pool") for each in self._altered)
        sizes = zip(encoded.original_sizes, encoded.images.image_sizes, strict=True)
        counts, logits, boxes = self._heads(encoded).predictions(
            through_proposals=through_proposals and is_stock and can_pool(self._pooler),
            objects=[rescaled(own, *size) for own, size in zip(objects, sizes, strict=False)],
        )
        per_image = zip(
            boxes[:, 1:].split(counts), softmax_log_odds(logits)[:, 1:].split(counts), strict=True
        )
        return [
            Candidates(boxes=encoded.to_original(image_boxes, index), logits=image_logits)
            for index, (image_boxes, image_logits) in enumerate(per_image)
        ]

    def _heads(self, encoded: Encoded) -> LeanHeads | StockHeads:
        is_stock = all(each.is_inside("backbone") for each in self._altered)
        if self.fast_paths and is_stock and has_stock_heads(self.model):
            return LeanHeads(self.model, encoded)
        return StockHeads(self.model, encoded)

    @property
    def _pooler(self) -> object:
        return getattr(self.model.roi_heads, "box_roi_pool", None)

    @property
    def _anchor_generator(self) -> object:
        return getattr(self.model.rpn, "anchor_generator", None)

    def _parts_called_whole(self) -> Sequence[str]:
        return "backbone", "rpn.head", "roi_heads.box_head", "roi_heads.box_predictor"

    def _own_pass(
        self, images: Sequence[Tensor], targets: Sequence[Target] | None = None
    ) -> tuple[list[Detections], Encoded | None]:
        with recorded_inputs(self._pooler) as calls:
            found, encoded = super()._own_pass(images, targets)
        if encoded is None or len(calls) != 1:
            return found, None
        return found, replace(encoded, pooled_features=calls[0][0])
