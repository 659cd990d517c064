"""torchvision's detection models."""

from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet

from mart.detectors.adapter import Adapter
from mart.detectors.one_stage import OneStageDetector
from mart.detectors.two_stage import FasterRCNNDetector


def adapt(model: object) -> Adapter | None:
    if isinstance(model, FasterRCNN):
        return FasterRCNNDetector(model)
    return OneStageDetector(model) if isinstance(model, RetinaNet | FCOS) else None
