"""Faster R-CNN's losses on one image's samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mart.detectors.fast.rcnn.sampling import Sample

# The regions' two terms, then the anchors'.
LOSS_NAMES = "loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg"


@dataclass
class Losses:
    """The classification loss and the box loss, as means over a sample of `size`."""

    terms: Sequence[Tensor]
    size: int


def region_losses(sample: Sample, logits: Tensor, deltas: Tensor) -> Losses:
    classes = sample.labels[: len(sample.deltas), None, None].expand(-1, 1, 4)
    own_deltas = deltas.unflatten(1, (-1, 4)).gather(1, classes).squeeze(1)
    wrong = F.cross_entropy(logits, sample.labels)
    return Losses([wrong, _misplacement(own_deltas, sample)], len(logits))


def anchor_losses(sample: Sample, outputs: Tensor) -> Losses:
    objectness, deltas = outputs.split([1, 4], dim=1)
    wrong = F.binary_cross_entropy_with_logits(objectness, sample.labels[:, None].to(outputs.dtype))
    return Losses([wrong, _misplacement(deltas[: len(sample.deltas)], sample)], len(outputs))


def pooled(images: Sequence[Losses]) -> Sequence[Tensor]:
    """Give the terms as means over all the images' samples."""
    if len(images) == 1:
        return images[0].terms
    total = sum(image.size for image in images) or 1
    shares = [torch.stack(list(image.terms)) * (image.size / total) for image in images]
    return torch.stack(shares).sum(dim=0).unbind()


def _misplacement(deltas: Tensor, sample: Sample) -> Tensor:
    summed = F.smooth_l1_loss(deltas, sample.deltas, beta=1 / 9, reduction="sum")
    return summed / len(sample.labels)
