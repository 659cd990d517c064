"""torchvision's Faster R-CNN as a `Detector`."""

from collections.abc import Sequence

from torch import Tensor

from mart.detectors.lean_heads import LeanHeads, has_stock_heads
from mart.detectors.log_odds import softmax_log_odds
from mart.detectors.roi_pooling import can_pool
from mart.detectors.stock_heads import StockHeads
from mart.detectors.torchvision_base import Encoded, TorchvisionDetector
from mart.isolation import own_draws
from mart.types import Candidates, DetectorOutput, Target


class FasterRCNNDetector(TorchvisionDetector):
    """Losses, detections or both from one pass of the backbone and the RPN, in either mode.

    Boxes are decoded and classes scored in float32, also under autocast.
    """

    def forward(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        *,
        detect: bool = True,
    ) -> DetectorOutput:
        heads, output = self._heads(self.encode(images, targets)), DetectorOutput()
        if targets is not None:
            output.losses = heads.losses()
        if detect:
            found, output.overflowed = heads.detections()
            output.detections = found if self.training and targets is not None else list(found)
        return output

    def losses_per_image(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> list[dict[str, Tensor]]:
        return self._heads(self.encode(images, targets, own_draws)).losses_per_image()

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        return self._candidates(images, through_proposals=False)

    def candidates_through_proposals(self, images: Sequence[Tensor]) -> list[Candidates]:
        """The same candidates, whose gradient also knows that the image moves the proposals."""
        return self._candidates(
            images, through_proposals=can_pool(self.model.roi_heads.box_roi_pool)
        )

    def _candidates(self, images: Sequence[Tensor], *, through_proposals: bool) -> list[Candidates]:
        encoded = self.encode(images)
        counts, logits, boxes = self._heads(encoded).predictions(
            through_proposals=through_proposals
        )
        per_image = zip(
            boxes[:, 1:].split(counts), softmax_log_odds(logits)[:, 1:].split(counts), strict=True
        )
        return [
            Candidates(boxes=encoded.to_original(image_boxes, index), logits=image_logits)
            for index, (image_boxes, image_logits) in enumerate(per_image)
        ]

    def _heads(self, encoded: Encoded) -> LeanHeads | StockHeads:
        is_lean = self.fast_paths and has_stock_heads(self.model)
        return (LeanHeads if is_lean else StockHeads)(self.model, encoded)
