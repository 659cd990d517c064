"""Detectors behind the `Detector` protocol."""

from mart.detectors.adapter import Adapter
from mart.detectors.adapters.onnx import OnnxDetector, onnx_model
from mart.detectors.adapters.torchvision.base import TorchvisionDetector, count_outputs
from mart.detectors.adapters.torchvision.builders import (
    faster_rcnn,
    fcos,
    retinanet,
    small_faster_rcnn,
)
from mart.detectors.adapters.torchvision.models import torchvision_model
from mart.detectors.adapters.torchvision.one_stage import OneStageDetector
from mart.detectors.adapters.torchvision.ssd import SSDDetector
from mart.detectors.adapters.torchvision.two_stage import FasterRCNNDetector
from mart.detectors.adapters.transformers.adapter import (
    HuggingFaceDetector,
    hugging_face,
    transformers_model,
)
from mart.detectors.adapters.ultralytics.adapter import YoloDetector
from mart.detectors.adapters.ultralytics.models import yolo
from mart.detectors.class_map import ClassMap
from mart.detectors.defenses.defended import Defended
from mart.detectors.defenses.transforms import (
    BitDepth,
    Blur,
    Jpeg,
    Median,
    Moved,
    Noise,
    RandomResize,
)
from mart.detectors.families import as_detector, from_factory, open_weights
from mart.types import Candidates, Detector, DetectorOutput

__all__ = [
    "Adapter",
    "BitDepth",
    "Blur",
    "Candidates",
    "ClassMap",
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
    "OnnxDetector",
    "RandomResize",
    "SSDDetector",
    "TorchvisionDetector",
    "YoloDetector",
    "as_detector",
    "count_outputs",
    "faster_rcnn",
    "fcos",
    "from_factory",
    "hugging_face",
    "onnx_model",
    "open_weights",
    "retinanet",
    "small_faster_rcnn",
    "torchvision_model",
    "transformers_model",
    "yolo",
]
