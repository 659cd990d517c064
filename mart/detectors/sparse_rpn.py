"""The RPN's loss from its sampled anchors alone.

The loss looks at 256 anchors an image, yet autograd would convolve a gradient of zeros back over
every feature map. Running the head again on just those anchors' 3x3 windows is the same arithmetic.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.rpn import RPNHead

from mart.detectors.winograd import is_listened_to


def can_sample(head: RPNHead) -> bool:
    """Whether this is the stock head of one 3x3 convolution and a ReLU, with no hooks."""
    if type(head) is not RPNHead or len(head.conv) != 1 or is_listened_to(head):
        return False
    layers = list(head.conv[0])
    return [type(layer) for layer in layers] == [nn.Conv2d, nn.ReLU] and (
        (layers[0].kernel_size, layers[0].padding, layers[0].stride) == ((3, 3), (1, 1), (1, 1))
    )


def sampled_rpn_loss(
    rpn: Any,
    features: list[Tensor],
    anchors: list[Tensor],
    labels: list[Tensor],
    matched_boxes: list[Tensor],
) -> tuple[Tensor, Tensor]:
    """Give the objectness and box losses that `rpn.compute_loss` would, from the same draws."""
    positives, negatives = rpn.fg_bg_sampler(labels)
    image, anchor = torch.where(torch.stack(positives) | torch.stack(negatives))
    per_cell = rpn.head.cls_logits.out_channels

    conv = rpn.head.conv[0][0]
    windows = _windows(features, image, anchor // per_cell)
    hidden = F.linear(windows, conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias).relu()
    rows, shape = torch.arange(len(anchor), device=anchor.device), anchor % per_cell
    objectness = _pointwise(hidden, rpn.head.cls_logits)[rows, shape]
    deltas = _pointwise(hidden, rpn.head.bbox_pred).unflatten(1, (per_cell, 4))[rows, shape]

    is_object = torch.stack(labels)[image, anchor]
    chosen = torch.where(is_object > 0)[0]
    offsets = rpn.box_coder.encode_single(
        torch.stack(matched_boxes)[image[chosen], anchor[chosen]], anchors[0][anchor[chosen]]
    )
    box_loss = F.smooth_l1_loss(deltas[chosen], offsets, beta=1 / 9, reduction="sum") / len(anchor)
    return F.binary_cross_entropy_with_logits(objectness, is_object), box_loss


def _pointwise(hidden: Tensor, conv: nn.Conv2d) -> Tensor:
    return F.linear(hidden, conv.weight.flatten(1), conv.bias).float()


def _windows(features: list[Tensor], image: Tensor, cell: Tensor) -> Tensor:
    """Give (N, 9 * C) zero-padded windows around cells, which are counted across the levels."""
    steps = torch.arange(-1, 2, device=cell.device)
    windows, order, first_cell = [], [], 0
    for level in features:
        _, channels, height, width = level.shape
        here = torch.where((cell >= first_cell) & (cell < first_cell + height * width))[0]
        position = cell[here] - first_cell
        y = (position // width)[:, None, None] + steps[:, None]
        x = (position % width)[:, None, None] + steps
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        pixel = (image[here, None, None] * height + y.clamp(0, height - 1)) * width
        pixel = pixel + x.clamp(0, width - 1)
        values = F.embedding(pixel, level.permute(0, 2, 3, 1).reshape(-1, channels))
        windows.append((values * inside[..., None]).flatten(1))
        order.append(here)
        first_cell += height * width
    return torch.cat(windows)[torch.cat(order).argsort()]
