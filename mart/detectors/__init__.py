"""Build or adapt a detector, and put defences in front of it."""

from mart.detectors.adapters.onnx import onnx_model
from mart.detectors.adapters.torchvision.builders import (
    faster_rcnn,
    fcos,
    retinanet,
    small_faster_rcnn,
)
from mart.detectors.adapters.torchvision.models import torchvision_model
from mart.detectors.adapters.transformers.family import hugging_face, transformers_model
from mart.detectors.adapters.ultralytics.family import yolo
from mart.detectors.class_map import ClassMap
from mart.detectors.defenses.defended import Defended
from mart.detectors.defenses.lgs import LocalGradientSmoothing
from mart.detectors.defenses.transforms import (
    BitDepth,
    Blur,
    Jpeg,
    Median,
    Moved,
    Noise,
    RandomResize,
)
from mart.detectors.families import as_detector, from_factory

__all__ = [
    "BitDepth",
    "Blur",
    "ClassMap",
    "Defended",
    "Jpeg",
    "LocalGradientSmoothing",
    "Median",
    "Moved",
    "Noise",
    "RandomResize",
    "as_detector",
    "faster_rcnn",
    "fcos",
    "from_factory",
    "hugging_face",
    "onnx_model",
    "retinanet",
    "small_faster_rcnn",
    "torchvision_model",
    "transformers_model",
    "yolo",
]
