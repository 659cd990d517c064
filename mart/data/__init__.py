"""Data sets: COCO, Pascal VOC and YOLO annotations with their pictures, and synthetic scenes.

`formats/` reads annotations into a table, `checks/` finds what is wrong with them and the pictures,
and `CocoDetection` serves both as a PyTorch data set. `sources/` downloads or draws data.
"""

from mart.data.dataset import CocoDetection
from mart.data.sources.synthetic import synthesize

__all__ = ["CocoDetection", "synthesize"]
