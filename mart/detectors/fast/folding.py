"""Run a ResNet with each frozen batch norm folded into the convolution before it.

torchvision convolves, and then `FrozenBatchNorm2d` multiplies and shifts each channel by constants.
A convolution is linear, so scaling its kernel and giving it a bias has the same result. That saves
two passes over every feature map, forwards and backwards. The modules are only read, so their
weights keep their names and can go on learning.

Images and feature maps are (B, C, H, W).
"""

from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet
from torchvision.ops import FeaturePyramidNetwork, FrozenBatchNorm2d

from mart.detectors.adapters.alterations import alterations
from mart.detectors.fast.prepared import Weights, prepared
from mart.detectors.fast.winograd import convolve, run_layers

_STEM = ["conv1", "bn1", "relu", "maxpool"]
# A whole ResNet, or the layers of it that a detector keeps.
ResNetBody: TypeAlias = ResNet | IntermediateLayerGetter


def can_fold(backbone: BackboneWithFPN) -> bool:
    """Whether this is an FPN on a ResNet that is laid out as torchvision's, with frozen norms."""
    if type(backbone) is not BackboneWithFPN or type(backbone.body) is not IntermediateLayerGetter:
        return False
    names = list(backbone.body)
    return (
        names[:4] == _STEM
        and all(name.startswith("layer") for name in [*names[4:], *backbone.body.return_layers])
        and _is_stock_resnet(backbone.body)
    )


def resnet_stages(body: ResNetBody, images: Tensor) -> dict[str, Tensor]:
    """Give a ResNet's stages by `folded_stages`, or by its own modules if someone changed any."""
    if _is_stock_resnet(body) and not any(each.path for each in alterations(body)):
        return folded_stages(body, images)
    x = body.maxpool(body.relu(body.bn1(body.conv1(images))))
    stages = {}
    for name, stage in _stages(body).items():
        x = stage(x)
        stages[name] = x
    return stages


def _stages(body: ResNetBody) -> dict[str, nn.Sequential]:
    return {name: stage for name, stage in body.named_children() if name.startswith("layer")}


def _is_stock_resnet(body: ResNetBody) -> bool:
    stages = _stages(body).values()
    return (
        _is_foldable(body.conv1, body.bn1)
        and (type(body.relu), type(body.maxpool)) == (nn.ReLU, nn.MaxPool2d)
        and all(type(stage) is nn.Sequential for stage in stages)
        and all(_is_stock_block(block) for stage in stages for block in stage)
    )


def _is_stock_block(block: BasicBlock | Bottleneck) -> bool:
    if type(block) not in (BasicBlock, Bottleneck) or type(block.relu) is not nn.ReLU:
        return False
    pairs = [(block.conv1, block.bn1), (block.conv2, block.bn2)]
    if type(block) is Bottleneck:
        pairs.append((block.conv3, block.bn3))
    if block.downsample is not None:
        if type(block.downsample) is not nn.Sequential or len(block.downsample) != 2:
            return False
        pairs.append((block.downsample[0], block.downsample[1]))
    return all(_is_foldable(conv, norm) for conv, norm in pairs)


def _is_foldable(conv: object, norm: object) -> bool:
    is_plain = type(conv) is nn.Conv2d and conv.bias is None and conv.padding_mode == "zeros"
    return is_plain and type(norm) is FrozenBatchNorm2d


def folded_features(backbone: BackboneWithFPN, images: Tensor) -> dict[str, Tensor]:
    """Give `backbone(images)`, the pyramid's levels by name, for a backbone that we `can_fold`."""
    names = backbone.body.return_layers
    stages = folded_stages(backbone.body, images)
    inputs = {names[stage]: stages[stage] for stage in stages if stage in names}
    if type(backbone.fpn) is not FeaturePyramidNetwork:
        return dict(backbone.fpn(inputs))
    return _pyramid(backbone.fpn, inputs)


def _pyramid(fpn: FeaturePyramidNetwork, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give `fpn(inputs)` through `run_layers`, from the coarsest level down.

    See Lin et al. (2017), "Feature Pyramid Networks for Object Detection".
    """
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


def folded_stages(body: ResNetBody, images: Tensor) -> dict[str, Tensor]:
    """Give the outputs of a stock ResNet's `layer1`, `layer2` and so on, by those names."""
    # ReLU commutes with max pooling, and is cheaper after it.
    x = body.maxpool(_conv_norm(images, body.conv1, body.bn1)).relu_()
    stages = {}
    for name, stage in _stages(body).items():
        for block in stage:
            x = _residual_block(x, block)
        stages[name] = x
    return stages


def _residual_block(x: Tensor, block: BasicBlock | Bottleneck) -> Tensor:
    out = _conv_norm(x, block.conv1, block.bn1).relu_()
    out = _conv_norm(out, block.conv2, block.bn2)
    if isinstance(block, Bottleneck):
        out = _conv_norm(out.relu_(), block.conv3, block.bn3)
    shortcut = x
    if block.downsample is not None:
        shortcut = _conv_norm(x, *block.downsample)
    return out.add_(shortcut).relu_()


def _conv_norm(x: Tensor, conv: nn.Conv2d, norm: FrozenBatchNorm2d) -> Tensor:
    """Give `norm(conv(x))` by one convolution."""
    has_even_sides = x.shape[2] % 2 == 0 and x.shape[3] % 2 == 0
    if x.requires_grad and x.is_cpu and has_even_sides and _is_stem(conv):
        return _unshuffled_stem(x, conv, norm)
    weight, bias = prepared(conv, x, lambda: _folded(conv, norm), "folded")
    return convolve(x, conv, weight, bias)


def _is_stem(conv: nn.Conv2d) -> bool:
    return (
        conv.kernel_size == (7, 7)
        and conv.stride == (2, 2)
        and conv.padding == (3, 3)
        and conv.dilation == (1, 1)
        and conv.groups == 1
    )


def _folded(conv: nn.Conv2d, norm: FrozenBatchNorm2d) -> Weights:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale


def _unshuffled_stem(pixels: Tensor, conv: nn.Conv2d, norm: FrozenBatchNorm2d) -> Tensor:
    """Run the stem as a 4x4 convolution with stride 1 over 2x2 blocks of pixels.

    A gradient for 3 channels leaves most of a CPU's vector lanes idle, and one for 12 does not.
    The 7x7 kernel is padded with zeros to 8x8, so its stride of 2 is one block. Rearranging the
    kernel and the image alike, from (3, H, W) to (12, H / 2, W / 2), keeps every product.
    """

    def unshuffled() -> Weights:
        weight, bias = _folded(conv, norm)
        return F.pixel_unshuffle(F.pad(weight, (1, 0, 1, 0)), 2), bias

    blocks = F.pixel_unshuffle(F.pad(pixels, (4, 2, 4, 2)), 2)
    blocks = blocks.contiguous(memory_format=torch.channels_last)
    weight, bias = prepared(conv, blocks, unshuffled, "unshuffled")
    return F.conv2d(blocks, weight, bias)
