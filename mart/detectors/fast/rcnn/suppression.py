"""The last step to detections: the score threshold and NMS.

How many boxes pass depends on their values, so on a GPU this step is a sync. A training step needs
its detections only when the training mAP is logged, so the step is put off until they are read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import overload

import torch
from torch import Tensor

from mart.bpda import stop_gradient
from mart.detectors.fast.box_coding import Size, nms_within_groups, rescaled
from mart.types import Detections


@dataclass
class Unsuppressed:
    """One image's N scored boxes before NMS, in the resized image's pixels and with no gradient."""

    boxes: Tensor  # (N, 4)
    scores: Tensor  # (N,)
    labels: Tensor  # (N,)
    passes: Tensor  # (N,) bool: whether a box may become a detection
    nms_threshold: float
    limit: int  # the most detections
    size: Size  # of the resized image
    original_size: Size

    def detections(self) -> Detections:
        """Give what survives NMS within each class, in the original image's pixels."""
        (passing,) = torch.where(self.passes)
        boxes, scores, labels = self.boxes[passing], self.scores[passing], self.labels[passing]
        kept = nms_within_groups(boxes, scores, labels, self.nms_threshold, self.size)[: self.limit]
        boxes = rescaled(boxes[kept], self.size, self.original_size)
        return {"boxes": boxes, "scores": scores[kept], "labels": labels[kept]}


class LazyDetections(Sequence[Detections]):
    """Each image's detections, worked out when the first of them is read."""

    def __init__(self, images: Sequence[Unsuppressed]) -> None:
        self._images = images

    @cached_property
    def _detections(self) -> list[Detections]:
        return [image.detections() for image in self._images]

    def __len__(self) -> int:
        return len(self._images)

    @overload
    def __getitem__(self, index: int) -> Detections: ...

    @overload
    def __getitem__(self, index: slice) -> list[Detections]: ...

    def __getitem__(self, index: int | slice) -> Detections | list[Detections]:
        return self._detections[index]


def overflowed(*outputs: Sequence[Tensor] | Tensor) -> Tensor:
    """Give (B,) bool: where a network's output isn't finite. Each output has a part per image."""
    # A NaN or an infinity shows in the sum, which is one operator and no sync.
    sums = [stop_gradient(part).sum(dtype=torch.float32) for output in outputs for part in output]
    return ~torch.stack(sums).view(len(outputs), -1).isfinite().all(dim=0)
