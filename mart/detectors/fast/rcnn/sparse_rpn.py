"""The outputs of the RPN's head, with a gradient only for the anchors that are used.

The head is a 3x3 convolution and two 1x1 ones, which give each cell's anchors an objectness logit
and four deltas. The loss reads 256 anchors of an image, yet autograd would convolve a gradient that
is zero elsewhere back over every feature map. So we run the head on all cells without a graph, and
then again on just those anchors' 3x3 windows, where it is two linear layers with the same weights.

Anchors are numbered as in torchvision: by level, then by cell, then by their shape.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.rpn import RPNHead

from mart.bpda import stop_gradient
from mart.detectors.fast.prepared import Weights, joined, prepared, widened
from mart.detectors.fast.products import linear
from mart.detectors.fast.rcnn.feature_table import FeatureTable
from mart.detectors.fast.winograd import convolve

_OUTPUTS = 5  # for each anchor: its objectness, then its four deltas


def is_stock_rpn_head(head: RPNHead) -> bool:
    """Whether this is the stock head: a 3x3 convolution, a ReLU and two 1x1 convolutions."""
    if type(head) is not RPNHead or type(head.conv) is not nn.Sequential or len(head.conv) != 1:
        return False
    layers = [*head.conv[0].children(), head.cls_logits, head.bbox_pred]
    if [type(layer) for layer in layers] != [nn.Conv2d, nn.ReLU, nn.Conv2d, nn.Conv2d]:
        return False
    first, *last = [layer for layer in layers if isinstance(layer, nn.Conv2d)]
    return _is_plain(first, 3) and all(_is_plain(c, 1) and c.bias is not None for c in last)


def _is_plain(conv: nn.Conv2d, side: int) -> bool:
    return (
        (conv.kernel_size, conv.padding) == ((side, side), (side // 2, side // 2))
        and conv.stride == conv.dilation == (1, 1)
        and (conv.groups, conv.padding_mode) == (1, "zeros")
    )


class DenseAnchorOutputs:
    """The outputs of any RPN head, from its own `forward`.

    Attributes:
        levels: For each level, (B, anchors, 5): an anchor's objectness, then its deltas.
    """

    def __init__(self, head: nn.Module, features: Sequence[Tensor]) -> None:
        self.levels = [
            torch.cat([_by_anchor(objectness, 1), _by_anchor(deltas, 4)], dim=2)
            for objectness, deltas in zip(*head(list(features)), strict=True)
        ]

    def at(self, anchors: Sequence[Tensor]) -> Tensor:
        """Give (N, 5) differentiable outputs for each image's anchor indices, image after image."""
        per_image = zip(torch.cat(self.levels, dim=1), anchors, strict=True)
        return widened(torch.cat([outputs[chosen] for outputs, chosen in per_image]))


class SparseAnchorOutputs:
    """Serves as `DenseAnchorOutputs` for the stock head. Only `at` has a gradient."""

    def __init__(self, head: RPNHead, features: Sequence[Tensor], table: FeatureTable) -> None:
        conv = head.conv[0][0]
        self._table = table
        self._anchors_per_cell: int = head.cls_logits.out_channels
        self._first = prepared(conv, features[0], lambda: (conv.weight, conv.bias))
        self._last = prepared(head, table.values, lambda: _merged_last_layers(head), "merged")
        self.levels: list[Tensor] = []
        with torch.no_grad():
            for level in features:
                hidden = convolve(stop_gradient(level), conv, *self._first).relu_()
                by_cell = F.linear(hidden.permute(0, 2, 3, 1), *self._last)
                self.levels.append(by_cell.reshape(len(by_cell), -1, _OUTPUTS))

    def at(self, anchors: Sequence[Tensor]) -> Tensor:
        chosen, per_cell = joined(anchors), self._anchors_per_cell
        weight, bias = self._first
        windows = self._table.windows(chosen // per_cell, [len(each) for each in anchors])
        hidden = linear(windows, weight.permute(0, 2, 3, 1).flatten(1), bias).relu_()
        outputs = F.linear(hidden, *self._last).unflatten(1, (per_cell, _OUTPUTS))
        within_cell = (chosen % per_cell)[:, None, None].expand(-1, 1, _OUTPUTS)
        return widened(outputs.gather(1, within_cell).squeeze(1))


def _by_anchor(level: Tensor, outputs: int) -> Tensor:
    """Turn (B, anchors per cell * outputs, H, W) into (B, anchors, outputs)."""
    return level.permute(0, 2, 3, 1).reshape(len(level), -1, outputs)


def _merged_last_layers(head: RPNHead) -> Weights:
    """Give the two 1x1 convolutions as one linear layer, with each anchor's 5 outputs together."""
    layers, per_cell = (head.cls_logits, head.bbox_pred), head.cls_logits.out_channels
    weights = [layer.weight.reshape(per_cell, -1, layer.in_channels) for layer in layers]
    biases = [layer.bias.view(per_cell, -1) for layer in layers]
    return torch.cat(weights, dim=1).flatten(0, 1), torch.cat(biases, dim=1).flatten()
