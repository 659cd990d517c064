"""Run a ResNet with each frozen norm folded into the convolution before it.

That saves two passes over every feature map, forwards and backwards. The modules are only read, so
their weights keep their names and can go on learning.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import FeaturePyramidNetwork, FrozenBatchNorm2d

from mart.detectors.prepared import Weights, prepared
from mart.detectors.winograd import convolve, is_listened_to, run_layers

_STEM = ["conv1", "bn1", "relu", "maxpool"]
_KNOWN = (
    nn.Conv2d,
    FrozenBatchNorm2d,
    nn.ReLU,
    nn.MaxPool2d,
    nn.Sequential,
    BasicBlock,
    Bottleneck,
)


def can_fold(backbone: BackboneWithFPN) -> bool:
    """Whether this is a stock ResNet FPN with frozen norms, and nobody listens to its layers."""
    if type(backbone) is not BackboneWithFPN or list(backbone.body)[:4] != _STEM:
        return False
    layers = list(backbone.body.modules())[1:]
    return (
        all(type(layer) in _KNOWN for layer in layers)
        and all(layer.bias is None for layer in layers if isinstance(layer, nn.Conv2d))
        and not is_listened_to(backbone)
    )


def folded_features(backbone: BackboneWithFPN, images: Tensor) -> dict[str, Tensor]:
    names = backbone.body.return_layers
    stages = folded_stages(backbone.body, images)
    inputs = {names[stage]: stages[stage] for stage in stages if stage in names}
    if type(backbone.fpn) is not FeaturePyramidNetwork:
        return dict(backbone.fpn(inputs))
    return _pyramid(backbone.fpn, inputs)


def _pyramid(fpn: FeaturePyramidNetwork, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    names, stages = list(inputs), list(inputs.values())
    levels: list[Tensor] = []
    above = None
    for index in reversed(range(len(stages))):
        merged = run_layers(fpn.inner_blocks[index], stages[index])
        if above is not None:
            with torch.autocast(above.device.type, enabled=False):  # it would copy into float32
                merged = F.interpolate(above, size=merged.shape[-2:]).add_(merged)
        levels.insert(0, run_layers(fpn.layer_blocks[index], merged))
        above = merged
    if fpn.extra_blocks is not None:
        levels, names = fpn.extra_blocks(levels, stages, names)
    return dict(zip(names, levels, strict=True))


def folded_stages(body: Any, images: Tensor) -> dict[str, Tensor]:
    """Give the outputs of a torchvision ResNet's `layer1`, `layer2` and so on."""
    # ReLU commutes with max pooling, and is cheaper after it.
    x = body.maxpool(_conv_norm(images, body.conv1, body.bn1)).relu_()
    stages = {}
    for name, stage in body.named_children():
        if name.startswith("layer"):
            for block in stage:
                x = _residual_block(x, block)
            stages[name] = x
    return stages


def _residual_block(x: Tensor, block: Any) -> Tensor:
    out = _conv_norm(x, block.conv1, block.bn1).relu_()
    out = _conv_norm(out, block.conv2, block.bn2)
    if isinstance(block, Bottleneck):
        out = _conv_norm(out.relu_(), block.conv3, block.bn3)
    shortcut = x if block.downsample is None else _conv_norm(x, *block.downsample)
    return out.add_(shortcut).relu_()


def _conv_norm(x: Tensor, conv: nn.Conv2d, norm: FrozenBatchNorm2d) -> Tensor:
    is_stem = (conv.kernel_size, conv.stride, conv.padding) == ((7, 7), (2, 2), (3, 3))
    if is_stem and x.requires_grad and x.is_cpu and x.shape[2] % 2 == x.shape[3] % 2 == 0:
        return _unshuffled_stem(x, conv, norm)
    return convolve(x, conv, *prepared(conv, x, lambda: _folded(conv, norm), "folded"))


def _folded(conv: nn.Conv2d, norm: FrozenBatchNorm2d) -> Weights:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale


def _unshuffled_stem(pixels: Tensor, conv: nn.Conv2d, norm: FrozenBatchNorm2d) -> Tensor:
    """The stem as a 4x4 convolution over 2x2 blocks of pixels.

    A gradient for 3 channels leaves most of a CPU's vector lanes idle; one for 12 does not.
    """

    def unshuffled() -> Weights:
        weight, bias = _folded(conv, norm)
        return F.pixel_unshuffle(F.pad(weight, (1, 0, 1, 0)), 2), bias

    blocks = F.pixel_unshuffle(F.pad(pixels, (4, 2, 4, 2)), 2)
    blocks = blocks.contiguous(memory_format=torch.channels_last)
    return F.conv2d(blocks, *prepared(conv, blocks, unshuffled, "unshuffled"))
