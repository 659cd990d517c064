"""Detectors behind the `Detector` protocol."""

from mart.detectors.adapter import Adapter
from mart.detectors.builders import faster_rcnn, fcos, retinanet, small_faster_rcnn
from mart.detectors.defenses import Defended
from mart.detectors.families import as_detector
from mart.detectors.one_stage import OneStageDetector
from mart.detectors.torchvision_base import TorchvisionDetector, count_outputs
from mart.detectors.transformers_adapter import HuggingFaceDetector, hugging_face
from mart.detectors.transforms import BitDepth, Blur, Jpeg, Median, Moved, Noise, RandomResize
from mart.detectors.two_stage import FasterRCNNDetector
from mart.types import Candidates, Detector, DetectorOutput

__all__ = [
    "Adapter",
    "BitDepth",
    "Blur",
    "Candidates",
    "Defended",
    "Detector",
    "DetectorOutput",
    "FasterRCNNDetector",
    "HuggingFaceDetector",
    "Jpeg",
    "Median",
    "Moved",
    "Noise",
    "OneStageDetector",
    "RandomResize",
    "TorchvisionDetector",
    "as_detector",
    "count_outputs",
    "faster_rcnn",
    "fcos",
    "hugging_face",
    "retinanet",
    "small_faster_rcnn",
]
