"""The RPN's outputs, with a gradient only for the anchors that are used.

A loss looks at 256 anchors an image, yet autograd would convolve a gradient of zeros back over
every feature map. Running the head again on just those anchors' 3x3 windows is the same arithmetic.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.rpn import RPNHead

from mart.detectors.fast.prepared import Weights, joined, prepared, widened
from mart.detectors.fast.products import linear
from mart.detectors.fast.rcnn.feature_table import FeatureTable
from mart.detectors.fast.winograd import convolve

_OUTPUTS = 5  # for each anchor: its objectness, then its four deltas


def can_sample(head: RPNHead) -> bool:
    """Whether this is the stock head: a 3x3 convolution, a ReLU and two 1x1 convolutions."""
    if type(head) is not RPNHead or type(head.conv) is not nn.Sequential or len(head.conv) != 1:
        return False
    layers: list[Any] = [*head.conv[0].children(), head.cls_logits, head.bbox_pred]
    if [type(layer) for layer in layers] != [nn.Conv2d, nn.ReLU, nn.Conv2d, nn.Conv2d]:
        return False
    first, _, *last = layers
    return _is_plain(first, 3) and all(_is_plain(c, 1) and c.bias is not None for c in last)


def _is_plain(conv: nn.Conv2d, side: int) -> bool:
    return (
        (conv.kernel_size, conv.padding) == ((side, side), (side // 2, side // 2))
        and conv.stride == conv.dilation == (1, 1)
        and (conv.groups, conv.padding_mode) == (1, "zeros")
    )


class DenseAnchorOutputs:
    """The outputs of any RPN head.

    Attributes:
        levels: For each level, (B, anchors, 5): an anchor's objectness, then its deltas.
    """

    def __init__(self, head: nn.Module, features: Sequence[Tensor]) -> None:
        self.levels = [
            torch.cat([_by_anchor(objectness, 1), _by_anchor(deltas, 4)], dim=2)
            for objectness, deltas in zip(*head(list(features)), strict=True)
        ]

    def at(self, anchors: Sequence[Tensor]) -> Tensor:
        """Give the differentiable outputs of these anchors of each image, joined: (N, 5)."""
        per_image = zip(torch.cat(self.levels, dim=1), anchors, strict=True)
        return widened(torch.cat([outputs[chosen] for outputs, chosen in per_image]))


class SparseAnchorOutputs:
    """The same, for a head that we `can_sample`. Here `levels` has no gradient."""

    def __init__(self, head: Any, features: Sequence[Tensor], table: FeatureTable) -> None:
        conv, self._table = head.conv[0][0], table
        self._per_cell: int = head.cls_logits.out_channels
        self._first = prepared(conv, features[0], lambda: (conv.weight, conv.bias))
        self._last = prepared(head, table.values, lambda: _as_one(head), "as one")
        with torch.no_grad():
            hidden = (convolve(level.detach(), conv, *self._first).relu_() for level in features)
            cells = (F.linear(level.permute(0, 2, 3, 1), *self._last) for level in hidden)
            self.levels = [level.reshape(len(level), -1, _OUTPUTS) for level in cells]

    def at(self, anchors: Sequence[Tensor]) -> Tensor:
        chosen, (weight, bias) = joined(anchors), self._first
        windows = self._table.windows(chosen // self._per_cell, [len(each) for each in anchors])
        hidden = linear(windows, weight.permute(0, 2, 3, 1).flatten(1), bias).relu_()
        outputs = F.linear(hidden, *self._last).unflatten(1, (self._per_cell, _OUTPUTS))
        shapes = (chosen % self._per_cell)[:, None, None].expand(-1, 1, _OUTPUTS)
        return widened(outputs.gather(1, shapes).squeeze(1))


def _by_anchor(level: Tensor, outputs: int) -> Tensor:
    return level.permute(0, 2, 3, 1).reshape(len(level), -1, outputs)


def _as_one(head: Any) -> Weights:
    """The head's last two layers as one, which gives each anchor's outputs side by side."""
    layers, shapes = (head.cls_logits, head.bbox_pred), head.cls_logits.out_channels
    weights = [layer.weight.reshape(shapes, -1, layer.in_channels) for layer in layers]
    biases = [layer.bias.view(shapes, -1) for layer in layers]
    return torch.cat(weights, dim=1).flatten(0, 1), torch.cat(biases, dim=1).flatten()
