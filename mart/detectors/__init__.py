"""Detectors behind the `Detector` protocol."""

from mart.detectors.adapter import Adapter
from mart.detectors.builders import faster_rcnn, fcos, retinanet, small_faster_rcnn
from mart.detectors.class_map import ClassMap
from mart.detectors.defenses import Defended
from mart.detectors.families import as_detector, from_factory, open_weights
from mart.detectors.one_stage import OneStageDetector
from mart.detectors.onnx_adapter import OnnxDetector, onnx_model
from mart.detectors.ssd import SSDDetector
from mart.detectors.torchvision_base import TorchvisionDetector, count_outputs
from mart.detectors.torchvision_models import torchvision_model
from mart.detectors.transformers_adapter import (
    HuggingFaceDetector,
    hugging_face,
    transformers_model,
)
from mart.detectors.transforms import BitDepth, Blur, Jpeg, Median, Moved, Noise, RandomResize
from mart.detectors.two_stage import FasterRCNNDetector
from mart.detectors.ultralytics_adapter import YoloDetector
from mart.detectors.ultralytics_models import yolo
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
