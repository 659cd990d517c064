"""The anchors and regions that Faster R-CNN's losses look at, from torchvision's very draws."""

from dataclasses import dataclass
from typing import Any

import torch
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
