"""Wide 3x3 convolutions on a CPU with a quarter of the multiplications.

This is Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), which cuDNN has and torch's CPU backend does
not. Each 6x6 tile is moved to a basis in which convolving is one product per entry, and moved back.
"""

import math
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight
from torch.utils.flop_counter import register_flop_formula
from torchvision.ops import Conv2dNormActivation

from mart.detectors.fast.prepared import kept, prepared
from mart.detectors.fast.products import ONLY_AVX2, paired_products, product
from mart.runtime.isolation import is_frozen

_OUT, _IN = 4, 6  # a tile's side
# Below these, moving the tiles and the kernel costs more than the products save.
_FEWEST_CHANNELS, _FEWEST_PIXELS = 128, 2000
# Where products are slow, less is enough, if the kernel is moved only once.
_FEWEST_PIXELS_WHILE_FROZEN = 300 if ONLY_AVX2 else _FEWEST_PIXELS
_TILES_AT_ONCE = 256  # so that the work stays in the cache


def _transforms() -> list[Tensor]:
    """Give the matrices for a flattened tile, kernel and result, by Toom-Cook interpolation."""
    # These points round less than the usual 0, 1, -1, 2, -2. The sixth is at infinity.
    points = torch.tensor([0, 0.625, -0.625, 1.5, -1.5], dtype=torch.float64)

    def evaluation(terms: int) -> Tensor:
        return torch.cat([points[:, None] ** torch.arange(terms), torch.eye(terms)[-1:]])

    sides = evaluation(_IN).inverse().T, evaluation(3), evaluation(_OUT).T
    return [torch.kron(side.contiguous(), side.contiguous()).float() for side in sides]


_TILE, _KERNEL, _RESULT = _transforms()


def convolve(x: Tensor, conv: nn.Conv2d, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run `conv` with the weight and bias that were `prepared` for it, by the quicker method."""
    if not _suits(x, conv):
        return F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
    ahead = back = None
    if not weight.requires_grad:
        ahead = kept(("tiled", conv), lambda: _tiled(weight))
        if x.requires_grad:
            back = kept(("tiled back", conv), lambda: _tiled(_mirrored(weight)))
    return torch.as_tensor(_by_tiles(x, weight, bias, ahead, back))


def run_layers(module: nn.Module, x: Tensor) -> Tensor:
    """Give `module(x)`, with prepared weights for the convolutions of a plain sequence."""
    if not _is_listened_to(module):
        if type(module) in (nn.Sequential, Conv2dNormActivation):
            for layer in cast(nn.Sequential, module):
                x = run_layers(layer, x)
            return x
        if type(module) is nn.Conv2d and module.padding_mode == "zeros":
            return convolve(x, module, *prepared(module, x, lambda: (module.weight, module.bias)))
    return torch.as_tensor(module(x))


def _is_listened_to(module: nn.Module) -> bool:
    return any(
        part._forward_hooks or part._forward_pre_hooks or part._backward_hooks
        for part in module.modules()
    )


def _suits(x: Tensor, conv: nn.Conv2d) -> bool:
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")  # half precision rounds too much for it
        and (conv.kernel_size, conv.groups, conv.padding_mode) == ((3, 3), 1, "zeros")
        and conv.stride == conv.padding == conv.dilation == (1, 1)
        and min(conv.in_channels, conv.out_channels) >= _FEWEST_CHANNELS
        and x.shape[2] * x.shape[3]
        >= (_FEWEST_PIXELS_WHILE_FROZEN if is_frozen() else _FEWEST_PIXELS)
    )


def _tiled(weight: Tensor) -> Tensor:
    """Move (outputs, channels, 3, 3) to the tiles' basis: (36, channels, outputs)."""
    outputs, channels = weight.shape[:2]
    return (_KERNEL @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(-1, channels, outputs)


def _mirrored(weight: Tensor) -> Tensor:
    """The weight whose convolution gives the input's gradient."""
    return weight.transpose(0, 1).flip(2, 3)


@torch.library.custom_op("mart::winograd", mutates_args=())
def _by_tiles(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tiled: Tensor | None = None,
    tiled_back: Tensor | None = None,
) -> Tensor:
    """`tiled` and `tiled_back` are the weight and its mirror in the tiles' basis, if at hand."""
    images, channels, height, width = x.shape
    outputs, rows, columns = len(weight), math.ceil(height / _OUT), math.ceil(width / _OUT)
    kernel = _tiled(weight) if tiled is None else tiled
    result = x.new_empty(images, rows, _OUT, columns, _OUT, outputs)
    band = max(_TILES_AT_ONCE // columns, 1)
    for image in range(images):
        for row in range(0, rows, band):
            tiles = _tiles(x[image], row, min(band, rows - row), columns)
            entries = product(_TILE, tiles).view(_IN**2, -1, channels)
            products = paired_products(entries, kernel)
            back = product(_RESULT, products.flatten(1)).view(_OUT, _OUT, -1, columns, outputs)
            back = back.permute(2, 0, 3, 1, 4)
            torch.add(back, 0 if bias is None else bias, out=result[image, row : row + band])
    result = result.view(images, rows * _OUT, columns * _OUT, outputs)[:, :height, :width]
    # Detached, because autograd forbids changing a view in place, as a ReLU would.
    return result.contiguous().permute(0, 3, 1, 2).detach()


def _tiles(image: Tensor, first_row: int, rows: int, columns: int) -> Tensor:
    """Cut rows of overlapping, zero-padded tiles out of (C, H, W): (36, rows * columns * C)."""
    _, height, width = image.shape
    top, bottom = first_row * _OUT - 1, (first_row + rows) * _OUT + 1
    strip = image[:, max(top, 0) : bottom].permute(1, 2, 0)
    strip = F.pad(
        strip, (0, 0, 1, columns * _OUT + 1 - width, max(-top, 0), max(bottom - height, 0))
    )
    tiles = strip.unfold(0, _IN, _OUT).unfold(1, _IN, _OUT)
    return tiles.permute(3, 4, 0, 1, 2).reshape(_IN**2, -1)


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    x, weight, _, _, tiled_back = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight, tiled_back)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, tiled_back = ctx.saved_tensors
    of_x, of_weight, *of_bias = ctx.needs_input_grad
    # Beside `tiled_back`, only the mirror's shape is read.
    mirrored = _mirrored(weight) if tiled_back is None else weight.transpose(0, 1)
    return (
        _by_tiles(gradient, mirrored, None, tiled_back) if of_x else None,
        conv2d_weight(x, weight.shape, gradient, padding=1) if of_weight else None,
        gradient.sum(dim=(0, 2, 3)) if any(of_bias) else None,
        None,
        None,
    )


_by_tiles.register_autograd(_backward, setup_context=_remember)


@_by_tiles.register_fake
def _shape_only(x: Tensor, weight: Tensor, *_others: Tensor | None) -> Tensor:
    """What `torch.compile` traces with."""
    return x.new_empty(x.shape[0], *x.shape[2:], weight.shape[0]).permute(0, 3, 1, 2)


@register_flop_formula(torch.ops.mart.winograd)
def _flops(x: torch.Size, weight: torch.Size, *_shapes: Any, **_named: Any) -> int:
    """Count the plain convolution, as is usual, so that FLOPs don't depend on the method."""
    return 2 * x[0] * x[2] * x[3] * weight.numel()
