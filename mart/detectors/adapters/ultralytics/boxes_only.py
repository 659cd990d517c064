"""YOLOs that also give keypoints or masks. Their boxes are attacked and scored."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mart.detectors.adapters.letterbox import Letterbox
from mart.detectors.adapters.temporary import in_eval_mode
from mart.detectors.adapters.ultralytics.adapter import Predicted, YoloDetector
from mart.detectors.adapters.ultralytics.masks import with_a_mask
from mart.detectors.fast.prepared import widened
from mart.types import Detections


class _BoxesOnly(YoloDetector):
    """Its training loss is that of a detection model, since the data has only boxes."""

    def _init_criterion(self, model: Any) -> Any:
        from ultralytics.nn.tasks import DetectionModel

        return DetectionModel.init_criterion(model)


class PoseDetector(_BoxesOnly):
    training_refusal = (
        "mart reads only boxes, and training a pose model on them would spoil its keypoints."
    )


class SegmentDetector(_BoxesOnly):
    """As its predictor does, it drops a detection whose mask is empty."""

    training_refusal = (
        "mart reads only boxes, and training a segmentation model on them would spoil its masks."
    )

    def _detections(self, encoded: Predicted, boxes: Tensor, scores: Tensor) -> list[Detections]:
        coefficients, prototypes = self._mask_parts(encoded.raw["feats"])
        rows = torch.cat([boxes, coefficients.transpose(1, 2)], dim=2)
        chosen = [self._chosen(*each) for each in zip(rows, scores, strict=True)]
        return self._with_masks(encoded.frames, chosen, prototypes)

    def _own_detections(self, frames: Sequence[Letterbox], decoded: Any) -> list[Detections]:
        if not isinstance(decoded, list | tuple):  # the user's `forward` leaves the masks out
            return super()._own_detections(frames, decoded)
        chosen = [self._own_chosen(rows) for rows in decoded[0]]
        return self._with_masks(frames, chosen, decoded[1])

    def _mask_parts(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Give each cell's coefficients (B, M, N), and the prototypes (B, M, h, w)."""
        from ultralytics.nn.modules.head import Segment26

        head = self._head
        layers = head.cv4 if self.nms else head.one2one_cv4
        with in_eval_mode(head):
            by_level = [each(level).flatten(2) for each, level in zip(layers, levels, strict=True)]
            prototypes = head.proto(levels if isinstance(head, Segment26) else levels[0])
        return widened(torch.cat(by_level, dim=2)), widened(prototypes)

    def _with_masks(
        self,
        frames: Sequence[Letterbox],
        chosen: Sequence[tuple[Tensor, Tensor, Tensor]],
        prototypes: Tensor,
    ) -> list[Detections]:
        scale = max(frame.canvas[0] for frame in frames) // prototypes.shape[2]
        return [
            frame.detections(*with_a_mask(*each, own, scale))
            for frame, each, own in zip(frames, chosen, prototypes, strict=True)
        ]
