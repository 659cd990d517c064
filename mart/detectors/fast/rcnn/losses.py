"""The anchors and regions that Faster R-CNN's losses look at, from torchvision's very draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from mart.detectors.fast.box_coding import encode
from mart.types import Target

_BACKGROUND, _IGNORED = 0, -1


@dataclass
class Sample:
    """What a head is asked about in one image, with the objects first, and the right answers."""

    places: Tensor  # (N,) positions of anchors, or (N, 4) regions
    labels: Tensor  # (N,)
    deltas: Tensor  # (objects, 4)


class AnchorMatches:
    """Which anchors cover an object, and which the background. All steps of an attack share it."""

    def __init__(self, rpn: Any, anchors: Tensor, boxes: Tensor) -> None:
        self._sampler = rpn.fg_bg_sampler
        objects = boxes.new_ones(len(boxes))
        self._labels, matched = _match(rpn.proposal_matcher, anchors, boxes, objects)
        self._positives, self._negatives = _sides(self._labels)
        wanted = boxes[matched[self._positives]]
        self._deltas = encode(rpn.box_coder, wanted, anchors[self._positives])

    def draw(self) -> Sample:
        positives, negatives = _draw(self._sampler, self._positives, self._negatives)
        anchors = torch.cat([self._positives[positives], self._negatives[negatives]])
        return Sample(anchors, self._labels[anchors], self._deltas[positives])


def draw_regions(heads: Any, proposals: Tensor, target: Target) -> Sample:
    """Sample among the proposals and the true boxes."""
    boxes = target["boxes"].to(proposals.dtype)
    regions = torch.cat([proposals, boxes])
    labels, matched = _match(heads.proposal_matcher, regions, boxes, target["labels"].long())
    sides = _sides(labels)
    drawn = zip(sides, _draw(heads.fg_bg_sampler, *sides), strict=True)
    positives, negatives = (side[positions] for side, positions in drawn)
    chosen = torch.cat([positives, negatives])
    regions = regions[chosen]
    deltas = encode(heads.box_coder, boxes[matched[positives]], regions[: len(positives)])
    return Sample(regions, labels[chosen], deltas)


def _match(matcher: Any, places: Tensor, boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Give each place its label, and the position of the true box that it overlaps most."""
    if not len(boxes):
        return labels.new_zeros(len(places)), places.new_zeros(len(places), dtype=torch.int64)
    iou = box_iou(boxes, places)
    overlaps, matched = iou.max(dim=0)
    if matcher.allow_low_quality_matches:  # each box gets its best places, however poor
        overlaps.masked_fill_((iou == iou.amax(dim=1, keepdim=True)).any(dim=0), torch.inf)
    given = labels[matched]
    if matcher.high_threshold > matcher.low_threshold:
        given.masked_fill_(overlaps < matcher.high_threshold, _IGNORED)
    return given.masked_fill_(overlaps < matcher.low_threshold, _BACKGROUND), matched


def _sides(labels: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(labels > _BACKGROUND)[0], torch.where(labels == _BACKGROUND)[0]


def _draw(sampler: Any, positives: Tensor, negatives: Tensor) -> tuple[Tensor, Tensor]:
    """Give random positions among the positives, and among the negatives."""
    size, device = sampler.batch_size_per_image, positives.device
    first = torch.randperm(len(positives), device=device)[: int(size * sampler.positive_fraction)]
    return first, torch.randperm(len(negatives), device=device)[: size - len(first)]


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
