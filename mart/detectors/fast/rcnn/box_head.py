"""Faster R-CNN's second stage: from regions to class logits and box deltas.

torchvision pools each region to (C, 7, 7), flattens that, and applies two linear layers, `fc6` and
`fc7`, and the predictor. Our pooling gives (7, 7, C), so we reorder the columns of `fc6` once
instead of every region. An attack's objective reads few of the regions, so the backward pass can
also skip those whose gradient is zero.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.roi_heads import RoIHeads

from mart.detectors.adapters.torchvision.base import Encoded
from mart.detectors.fast.prepared import Weights, is_trainable, joined, prepared, widened
from mart.detectors.fast.products import linear
from mart.detectors.fast.rcnn.feature_table import FeatureTable
from mart.detectors.fast.rcnn.roi_pooling import RoIAlign, can_pool, settle_scales


def run_box_head(
    heads: RoIHeads,
    encoded: Encoded,
    table: FeatureTable,
    regions: Sequence[Tensor],
    *,
    sparse_gradient: bool = False,
) -> tuple[Tensor, Tensor]:
    """Give (N, K) logits and (N, 4 * K) deltas for K classes, the background included.

    Args:
        regions: Each image's (n, 4) boxes. The outputs have those of all images, one after another.
        sparse_gradient: Expect a gradient of zeros for most regions, and skip them backwards.
    """
    pooler, head = heads.box_roi_pool, heads.box_head
    sizes = encoded.images.image_sizes
    boxes = joined(regions)
    if not can_pool(pooler) or (boxes.is_mps and not boxes.requires_grad):
        return predict(heads, head(pooler(encoded.features, list(regions), sizes)))

    settle_scales(pooler, encoded.features, sizes)
    pool, values = RoIAlign(pooler, table), table.values
    first_rows = table.first_rows([len(each) for each in regions])
    if not _is_stock_head(head):
        pooled = pool(values, boxes, first_rows).permute(0, 3, 1, 2)
        return predict(heads, head(pooled))

    def channels_last_fc6() -> Weights:
        weight = head.fc6.weight.unflatten(1, (values.shape[1], -1))  # (outputs, C, bins)
        return weight.transpose(1, 2).flatten(1), head.fc6.bias

    fc6 = prepared(head.fc6, values, channels_last_fc6, "channels last")
    # On a GPU, finding the regions that have a gradient would be a sync.
    if sparse_gradient and values.is_cpu and not is_trainable(head.fc6):
        hidden = _PoolAndLinear.apply(values, boxes, first_rows, *fc6, pool)
    else:
        hidden = linear(pool(values, boxes, first_rows).flatten(1), *fc6)
    fc7 = prepared(head.fc7, hidden, lambda: (head.fc7.weight, head.fc7.bias))
    return predict(heads, linear(hidden.relu(), *fc7).relu())


def predict(heads: RoIHeads, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Give the predictor's logits and deltas, in float32 also under autocast."""
    with torch.autocast(hidden.device.type, enabled=False):
        logits, deltas = heads.box_predictor(widened(hidden))
    return logits, deltas


def _is_stock_head(head: nn.Module) -> bool:
    return type(head) is TwoMLPHead and type(head.fc6) is type(head.fc7) is nn.Linear


class _PoolAndLinear(torch.autograd.Function):
    """RoIAlign and then a fixed linear layer, with a backward pass that skips zeros.

    The forward pass keeps no graph. The backward pass pools again, but only the regions whose
    gradient is not zero, and differentiates that. The others would have added nothing.
    """

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        regions: Tensor,
        first_rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        pool: RoIAlign,
    ) -> Tensor:
        ctx.save_for_backward(values, regions, first_rows, weight)
        ctx.pool = pool
        pooled = pool(values.detach(), regions.detach(), first_rows)
        return linear(pooled.flatten(1), weight, bias)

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
