"""Data sets: reading annotations and pictures, and drawing synthetic scenes."""

from mart.data.annotations import Annotations
from mart.data.classes import ClassNames, labels_by_name, names_for_unnamed_head
from mart.data.dataset import CocoDetection
from mart.data.formats.reading import read_annotations
from mart.data.sources.synthetic import synthesize

__all__ = [
    "Annotations",
    "ClassNames",
    "CocoDetection",
    "labels_by_name",
    "names_for_unnamed_head",
    "read_annotations",
    "synthesize",
]
