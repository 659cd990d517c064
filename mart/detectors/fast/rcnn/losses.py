"""Faster R-CNN's training losses, on the very samples that torchvision would draw.

Each of the two stages matches its boxes (anchors or regions) to the true ones by IoU, and draws a
random sample of positives and negatives. It has a classification loss on that sample, and a smooth
L1 loss on the positives' deltas.

torchvision marks a sample in masks over all boxes, and each use of one is a sync. We keep indices
with the positives first, so a slice finds those. We call `randperm` with the same lengths in the
same order, so one seed draws the same samples. Only the order of the terms in each sum differs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, Matcher
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import box_iou

from mart.detectors.fast.box_coding import encode
from mart.types import Target

# The box head's two terms, then the RPN's.
LOSS_NAMES = "loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg"
_BACKGROUND, _IGNORED = 0, -1


@dataclass
class Sample:
    """The boxes of one image that a stage is trained on, with the positives first."""

    chosen: Tensor  # (N,) indices of anchors, or (N, 4) regions
    labels: Tensor  # (N,): the right classes
    deltas: Tensor  # (positives, 4): the right deltas


@dataclass
class SampleLosses:
    """The classification loss and the box loss, each divided by the sample's `size`."""

    terms: Sequence[Tensor]
    size: int


class AnchorMatches:
    """Which anchors of one image cover an object, and which the background.

    That depends on no pixel, so all steps of an attack share it.
    """

    def __init__(self, rpn: RegionProposalNetwork, anchors: Tensor, boxes: Tensor) -> None:
        self._sampler = rpn.fg_bg_sampler
        is_object = boxes.new_ones(len(boxes))  # the RPN has one class
        self._labels, matched = _match(rpn.proposal_matcher, anchors, boxes, is_object)
        self._positives, self._negatives = _positives_and_negatives(self._labels)
        wanted = boxes[matched[self._positives]]
        self._deltas = encode(rpn.box_coder, wanted, anchors[self._positives])

    def sample(self) -> Sample:
        positives, negatives = _draw(self._sampler, self._positives, self._negatives)
        anchors = torch.cat([self._positives[positives], self._negatives[negatives]])
        return Sample(anchors, self._labels[anchors], self._deltas[positives])


def sample_regions(heads: RoIHeads, proposals: Tensor, target: Target) -> Sample:
    """Draw among the (N, 4) proposals and the true boxes, as `select_training_samples` does."""
    boxes = target["boxes"].to(proposals.dtype)
    regions = torch.cat([proposals, boxes])
    labels, matched = _match(heads.proposal_matcher, regions, boxes, target["labels"].long())
    positives, negatives = _positives_and_negatives(labels)
    drawn_positives, drawn_negatives = _draw(heads.fg_bg_sampler, positives, negatives)
    positives, negatives = positives[drawn_positives], negatives[drawn_negatives]
    chosen = torch.cat([positives, negatives])
    regions = regions[chosen]
    deltas = encode(heads.box_coder, boxes[matched[positives]], regions[: len(positives)])
    return Sample(regions, labels[chosen], deltas)


def region_losses(sample: Sample, logits: Tensor, deltas: Tensor) -> SampleLosses:
    """Give the box head's losses, from its (N, K) logits and (N, 4 * K) deltas on the sample."""
    classes = sample.labels[: len(sample.deltas), None, None].expand(-1, 1, 4)
    own_class_deltas = deltas.unflatten(1, (-1, 4)).gather(1, classes).squeeze(1)
    class_loss = F.cross_entropy(logits, sample.labels)
    return SampleLosses([class_loss, _box_loss(own_class_deltas, sample)], len(logits))


def anchor_losses(sample: Sample, outputs: Tensor) -> SampleLosses:
    """Give the RPN's losses, from its (N, 5) objectness logits and deltas on the sample."""
    objectness, deltas = outputs.split([1, 4], dim=1)
    is_object = sample.labels[:, None].to(outputs.dtype)
    objectness_loss = F.binary_cross_entropy_with_logits(objectness, is_object)
    box_loss = _box_loss(deltas[: len(sample.deltas)], sample)
    return SampleLosses([objectness_loss, box_loss], len(outputs))


def batch_losses(images: Sequence[SampleLosses]) -> Sequence[Tensor]:
    """Give the two terms over all the images' samples together, as torchvision does for a batch."""
    if len(images) == 1:
        return images[0].terms
    total = sum(image.size for image in images) or 1
    shares = [torch.stack(list(image.terms)) * (image.size / total) for image in images]
    return torch.stack(shares).sum(dim=0).unbind()


def _match(
    matcher: Matcher, boxes: Tensor, true_boxes: Tensor, true_labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Give each of N boxes its label, and the index of the true box that it overlaps most.

    A box below the matcher's low threshold is background, and one between the two is ignored.
    """
    if not len(true_boxes):
        return true_labels.new_zeros(len(boxes)), boxes.new_zeros(len(boxes), dtype=torch.int64)
    iou = box_iou(true_boxes, boxes)
    overlaps, matched = iou.max(dim=0)
    if matcher.allow_low_quality_matches:  # each true box gets its best boxes, however poor
        is_best = (iou == iou.amax(dim=1, keepdim=True)).any(dim=0)
        overlaps.masked_fill_(is_best, torch.inf)
    labels = true_labels[matched]
    if matcher.high_threshold > matcher.low_threshold:
        labels.masked_fill_(overlaps < matcher.high_threshold, _IGNORED)
    labels.masked_fill_(overlaps < matcher.low_threshold, _BACKGROUND)
    return labels, matched


def _positives_and_negatives(labels: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(labels > _BACKGROUND)[0], torch.where(labels == _BACKGROUND)[0]


def _draw(
    sampler: BalancedPositiveNegativeSampler, positives: Tensor, negatives: Tensor
) -> tuple[Tensor, Tensor]:
    """Give random indices into `positives`, and enough into `negatives` to fill the sample."""
    size, device = sampler.batch_size_per_image, positives.device
    most_positives = int(size * sampler.positive_fraction)
    drawn_positives = torch.randperm(len(positives), device=device)[:most_positives]
    drawn_negatives = torch.randperm(len(negatives), device=device)[: size - len(drawn_positives)]
    return drawn_positives, drawn_negatives


def _box_loss(deltas: Tensor, sample: Sample) -> Tensor:
    summed = F.smooth_l1_loss(deltas, sample.deltas, beta=1 / 9, reduction="sum")
    return summed / len(sample.labels)
