"""Faster R-CNN's second stage: from regions to class logits and box deltas."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torchvision.models.detection.faster_rcnn import TwoMLPHead

from mart.detectors.adapters.torchvision.base import Encoded
from mart.detectors.fast.prepared import joined, learns, prepared, widened
from mart.detectors.fast.products import linear
from mart.detectors.fast.rcnn.feature_table import FeatureTable
from mart.detectors.fast.rcnn.roi_pooling import Pooling, can_pool, settle_scales


def run_box_head(
    heads: Any,
    encoded: Encoded,
    table: FeatureTable,
    regions: Sequence[Tensor],
    *,
    few_matter: bool = False,
) -> tuple[Tensor, Tensor]:
    """Give (N, K) logits and (N, 4 * K) deltas for the regions of all images, joined.

    Args:
        few_matter: Expect a gradient of zeros for most regions, and skip those going backwards.
    """
    pooler, head, sizes = heads.box_roi_pool, heads.box_head, encoded.images.image_sizes
    boxes = joined(regions)
    if not can_pool(pooler) or (boxes.is_mps and not boxes.requires_grad):
        return predict(heads, head(pooler(encoded.features, list(regions), sizes)))
    settle_scales(pooler, encoded.features, sizes)
    pool, values = Pooling(pooler, table), table.values
    first_rows = table.first_rows([len(each) for each in regions])
    if not _is_two_layers(head):
        return predict(heads, head(pool(values, boxes, first_rows).permute(0, 3, 1, 2)))

    def by_cell() -> tuple[Tensor, Tensor]:
        """Reordering the weight saves reordering what was pooled."""
        weight = head.fc6.weight.unflatten(1, (values.shape[1], -1))
        return weight.transpose(1, 2).flatten(1), head.fc6.bias

    first = prepared(head.fc6, values, by_cell, "by cell")
    # A GPU would have to be waited for to tell which regions matter.
    if few_matter and values.is_cpu and not learns(head.fc6):
        hidden = _SkippingZeros.apply(values, boxes, first_rows, *first, pool)
    else:
        hidden = linear(pool(values, boxes, first_rows).flatten(1), *first)
    second = prepared(head.fc7, hidden, lambda: (head.fc7.weight, head.fc7.bias))
    return predict(heads, linear(hidden.relu(), *second).relu())


def predict(heads: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Give the logits and deltas, in float32 also under autocast."""
    with torch.autocast(hidden.device.type, enabled=False):
        logits, deltas = heads.box_predictor(widened(hidden))
    return logits, deltas


def _is_two_layers(head: Any) -> bool:
    return type(head) is TwoMLPHead and type(head.fc6) is type(head.fc7) is nn.Linear


class _SkippingZeros(torch.autograd.Function):
    """Pooling and a fixed linear layer, whose backward pass takes only regions with a gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        regions: Tensor,
        first_rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        pool: Pooling,
    ) -> Tensor:
        ctx.save_for_backward(values, regions, first_rows, weight)
        ctx.pool = pool
        return linear(pool(values.detach(), regions.detach(), first_rows).flatten(1), weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, regions, first_rows, weight = ctx.saved_tensors
        (live,) = torch.where(gradient.any(dim=1))
        values = values.detach().requires_grad_()
        regions = regions.detach().requires_grad_(ctx.needs_input_grad[1])
        with torch.enable_grad():
            pooled = ctx.pool(values, regions[live], first_rows[live]).flatten(1)
        pooled.backward(linear(gradient[live], weight.T).to(pooled.dtype))
        return values.grad, regions.grad, None, None, None, None
