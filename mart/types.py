"""What the packages hand to one another.

Images are float CHW in [0, 1], boxes are xyxy in pixels, and label 0 is the background.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from torch import Tensor

# torchvision's format: `boxes` (N, 4) and `labels` (N,). `CocoDetection` lists the optional keys.
Target: TypeAlias = dict[str, Any]
# `boxes` (N, 4), `scores` (N,) and `labels` (N,), by falling score.
Detections: TypeAlias = dict[str, Tensor]
Batch: TypeAlias = tuple[list[Tensor], list[Target]]
# Flat metric keys to numbers; NaN is an undefined figure.
Figures: TypeAlias = dict[str, float]
# A few training and validation keys, each with its `[step, value]` pairs.
History: TypeAlias = dict[str, list[list[float]]]
# Stands where an attack's name would, for the images as they are.
CLEAN = "clean"


@dataclass
class DetectorOutput:
    """Scalar loss terms for the batch and detections per image; empty unless asked for."""

    losses: dict[str, Tensor] = field(default_factory=dict)
    detections: list[Detections] = field(default_factory=list)


@dataclass
class Candidates:
    """One image's N predictions for K classes before NMS, differentiable in the image.

    Column k is label k + 1. Scores are kept as log-odds, whose gradient does not saturate.
    """

    boxes: Tensor  # (N, K, 4)
    logits: Tensor  # (N, K)

    @property
    def scores(self) -> Tensor:
        return self.logits.sigmoid()


class Detector(Protocol):
    """A `torch.nn.Module` that gives losses and detections in training and eval mode alike."""

    def __call__(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        *,
        detect: bool = True,
    ) -> DetectorOutput:
        """Give the losses if there are targets, and the detections if `detect` is true."""

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]: ...


def candidates_through_proposals(detector: Detector, images: Sequence[Tensor]) -> list[Candidates]:
    """Give the candidates, with a gradient through the proposals if the detector offers one."""
    return list(getattr(detector, "candidates_through_proposals", detector.candidates)(images))
