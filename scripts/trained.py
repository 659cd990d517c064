"""A finished run's Faster R-CNN, real pictures for it, and the figures that attacks leave."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import mart
from mart.data import CocoDetection
from mart.detectors.adapter import Adapter
from mart.metrics import MeanAveragePrecision
from mart.types import Detector, Target

Sample = tuple[Tensor, Target]


def trained_detector_and_samples(
    run: str | Path, root: str, annotations: str, images: int
) -> tuple[Adapter, list[Sample]]:
    """The pictures are spread evenly over the data set."""
    detector = mart.load_detector(Path(run, "checkpoints", "last.ckpt"))
    dataset = CocoDetection(root, annotations, class_names=detector.class_names)
    spread = np.linspace(0, len(dataset), images, endpoint=False, dtype=int).tolist()
    return detector, [dataset[index] for index in spread]


@torch.no_grad()
def figures_of(
    detector: Detector, attacked: Sequence[Tensor], samples: Sequence[Sample]
) -> dict[str, float]:
    metric = MeanAveragePrecision()
    for image, (_, target) in zip(attacked, samples, strict=True):
        metric.update(detector([image]).detections, [target])
    figures = metric.compute()
    return {key: figures[key].item() for key in ("map", "map_50")}
