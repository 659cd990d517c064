"""Wide 3x3 convolutions on a CPU with a quarter of the multiplications.

This is Winograd's F(4x4, 3x3), from Lavin and Gray (2016), "Fast Algorithms for Convolutional
Neural Networks". cuDNN has it, and torch's CPU backend does not.

A 4x4 tile of the output depends on a 6x6 tile `d` of the input. With the 3x3 kernel `g`, it is

    A^T [(G g G^T) * (B^T d B)] A

where `*` multiplies entry by entry. That is exact apart from rounding, and takes 36 multiplications
for each pair of channels, where the plain convolution takes 16 * 9 = 144. The transforms are paid
for each channel and not for each pair, so they cost little in a wide layer. The sum over the input
channels turns the 36 multiplications into 36 matrix products.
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
from mart.runtime.freezing import is_frozen

_OUT, _IN = 4, 6  # the sides of an output tile and an input tile
# Below these, transforming the tiles and the kernel costs more than the products save.
_FEWEST_CHANNELS, _FEWEST_PIXELS = 128, 2000
# With only AVX2 the products are slower, so fewer pixels pay once the kernel's transform is cached.
_FEWEST_PIXELS_WHILE_FROZEN = 300 if ONLY_AVX2 else _FEWEST_PIXELS
_TILES_AT_ONCE = 256  # so that the work stays in the CPU's cache


def _transforms() -> list[Tensor]:
    """Give B^T, G and A^T as they act on a flattened tile: (36, 36), (36, 9) and (16, 36).

    They come from Toom-Cook interpolation. A convolution multiplies two polynomials, which can be
    done by evaluating both at six points, multiplying the values, and interpolating.
    """
    # These points round less than the usual 0, 1, -1, 2, -2. The sixth is at infinity.
    points = torch.tensor([0, 0.625, -0.625, 1.5, -1.5], dtype=torch.float64)

    def evaluation(terms: int) -> Tensor:
        """Give the (6, terms) matrix that evaluates a polynomial at the points."""
        return torch.cat([points[:, None] ** torch.arange(terms), torch.eye(terms)[-1:]])

    along_one_axis = evaluation(_IN).inverse().T, evaluation(3), evaluation(_OUT).T
    # M X M^T is the Kronecker product of M with itself, times the flattened X.
    return [torch.kron(each.contiguous(), each.contiguous()).float() for each in along_one_axis]


_INPUT_TRANSFORM, _KERNEL_TRANSFORM, _OUTPUT_TRANSFORM = _transforms()


def convolve(x: Tensor, conv: nn.Conv2d, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run `conv` with the weight and bias that were `prepared` for it, by the quicker method."""
    if not _suits(x, conv):
        return F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
    kernel = gradient_kernel = None
    if not weight.requires_grad:
        kernel = kept(("winograd kernel", conv), lambda: _transformed(weight))
        if x.requires_grad:
            gradient_kernel = kept(
                ("winograd gradient kernel", conv), lambda: _transformed(_mirrored(weight))
            )
    return torch.as_tensor(_winograd(x, weight, bias, kernel, gradient_kernel))


def run_layers(module: nn.Module, x: Tensor) -> Tensor:
    """Give `module(x)`, through `convolve` for a convolution or those of a plain sequence."""
    if _has_hooks(module):  # which only calling the module runs
        return torch.as_tensor(module(x))
    if type(module) in (nn.Sequential, Conv2dNormActivation):
        for layer in cast(nn.Sequential, module):
            x = run_layers(layer, x)
        return x
    if type(module) is nn.Conv2d and module.padding_mode == "zeros":
        weight, bias = prepared(module, x, lambda: (module.weight, module.bias))
        return convolve(x, module, weight, bias)
    return torch.as_tensor(module(x))


def _has_hooks(module: nn.Module) -> bool:
    return any(
        part._forward_hooks or part._forward_pre_hooks or part._backward_hooks
        for part in module.modules()
    )


def _suits(x: Tensor, conv: nn.Conv2d) -> bool:
    """Whether Winograd's method applies here, and is the quicker one."""
    fewest_pixels = _FEWEST_PIXELS_WHILE_FROZEN if is_frozen() else _FEWEST_PIXELS
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")  # half precision rounds too much for it
        and (conv.kernel_size, conv.groups, conv.padding_mode) == ((3, 3), 1, "zeros")
        and conv.stride == conv.padding == conv.dilation == (1, 1)
        and min(conv.in_channels, conv.out_channels) >= _FEWEST_CHANNELS
        and x.shape[2] * x.shape[3] >= fewest_pixels
    )


def _transformed(weight: Tensor) -> Tensor:
    """Give G g G^T for a weight (outputs, channels, 3, 3), as (36, channels, outputs)."""
    outputs, channels = weight.shape[:2]
    flat_kernels = weight.permute(2, 3, 1, 0).reshape(9, -1)
    return (_KERNEL_TRANSFORM @ flat_kernels).view(-1, channels, outputs)


def _mirrored(weight: Tensor) -> Tensor:
    """Give the weight whose convolution turns the output's gradient into the input's."""
    return weight.transpose(0, 1).flip(2, 3)


@torch.library.custom_op("mart::winograd", mutates_args=())
def _winograd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel: Tensor | None = None,
    gradient_kernel: Tensor | None = None,
) -> Tensor:
    """Convolve (B, channels, H, W) to a channels-last (B, outputs, H, W), with a padding of 1.

    Args:
        kernel: `_transformed(weight)`, if it is cached.
        gradient_kernel: The same for the mirrored weight. Only the backward pass reads it.
    """
    images, channels, height, width = x.shape
    outputs = len(weight)
    rows, columns = math.ceil(height / _OUT), math.ceil(width / _OUT)  # of tiles
    if kernel is None:
        kernel = _transformed(weight)
    shift = 0 if bias is None else bias
    result = x.new_empty(images, rows, _OUT, columns, _OUT, outputs)
    band = max(_TILES_AT_ONCE // columns, 1)  # the rows of tiles that are done at once
    for image in range(images):
        for row in range(0, rows, band):
            tiles = _tiles(x[image], row, min(band, rows - row), columns)
            transformed = product(_INPUT_TRANSFORM, tiles).view(_IN**2, -1, channels)
            products = paired_products(transformed, kernel)  # (36, tiles, outputs)
            out = product(_OUTPUT_TRANSFORM, products.flatten(1))
            out = out.view(_OUT, _OUT, -1, columns, outputs).permute(2, 0, 3, 1, 4)
            torch.add(out, shift, out=result[image, row : row + band])
    result = result.view(images, rows * _OUT, columns * _OUT, outputs)[:, :height, :width]
    # Detached, because autograd forbids changing a view in place, as a ReLU would.
    return result.contiguous().permute(0, 3, 1, 2).detach()


def _tiles(image: Tensor, first_row: int, rows: int, columns: int) -> Tensor:
    """Cut rows of overlapping, zero-padded tiles out of (C, H, W): (36, rows * columns * C)."""
    _, height, width = image.shape
    top, bottom = first_row * _OUT - 1, (first_row + rows) * _OUT + 1
    strip = image[:, max(top, 0) : bottom].permute(1, 2, 0)
    left_and_right = 1, columns * _OUT + 1 - width
    above_and_below = max(-top, 0), max(bottom - height, 0)
    strip = F.pad(strip, (0, 0, *left_and_right, *above_and_below))
    tiles = strip.unfold(0, _IN, _OUT).unfold(1, _IN, _OUT)  # (rows, columns, C, 6, 6)
    return tiles.permute(3, 4, 0, 1, 2).reshape(_IN**2, -1)


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    x, weight, _, _, gradient_kernel = inputs
    # Only the weight's gradient needs the input, so an attack doesn't keep it.
    ctx.save_for_backward(x if weight.requires_grad else None, weight, gradient_kernel)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The input's gradient is a 3x3 convolution too. The weight's is left to torch."""
    x, weight, gradient_kernel = ctx.saved_tensors
    needs_x, needs_weight, *needs_bias = ctx.needs_input_grad
    # Beside a `gradient_kernel`, only the mirrored weight's shape is read.
    mirrored = _mirrored(weight) if gradient_kernel is None else weight.transpose(0, 1)
    x_gradient = weight_gradient = bias_gradient = None
    if needs_x:
        x_gradient = _winograd(gradient, mirrored, None, gradient_kernel)
    if needs_weight:
        weight_gradient = conv2d_weight(x, weight.shape, gradient, padding=1)
    if any(needs_bias):
        bias_gradient = gradient.sum(dim=(0, 2, 3))
    return x_gradient, weight_gradient, bias_gradient, None, None


_winograd.register_autograd(_backward, setup_context=_save_for_backward)


@_winograd.register_fake
def _shape_only(x: Tensor, weight: Tensor, *_others: Tensor | None) -> Tensor:
    """Give an empty result of the right shape, for `torch.compile` to trace with."""
    return x.new_empty(x.shape[0], *x.shape[2:], weight.shape[0]).permute(0, 3, 1, 2)


@register_flop_formula(torch.ops.mart.winograd)
def _flops(x: torch.Size, weight: torch.Size, *_shapes: object, **_named: object) -> int:
    """Count the plain convolution, as is usual, so that FLOPs don't depend on the method."""
    return 2 * x[0] * x[2] * x[3] * weight.numel()
