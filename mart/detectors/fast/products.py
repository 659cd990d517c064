"""Large float32 matrix products on a CPU, through the library that runs its convolutions.

torch gives products to MKL, which on AMD's CPUs with AVX-512 reaches half of oneDNN's rate. With
AVX2 the two are level, and MKL starts sooner.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

_HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for (N, features). A weight that learns is left to torch."""
    learns = weight.requires_grad or (bias is not None and bias.requires_grad)
    if learns or not _suits(x, weight):
        return F.linear(x, weight, bias)
    return torch.as_tensor(_linear(x, weight, bias))


def product(first: Tensor, second: Tensor) -> Tensor:
    """`first @ second` for two matrices, with no gradient."""
    if not _suits(first, second):
        return first @ second
    return _by_onednn(first, second.T, None)


def paired_products(first: Tensor, second: Tensor) -> Tensor:
    """The same for two stacks of matrices."""
    if not _suits(first, second):
        return first @ second
    return torch.stack(list(map(product, first, second)))


def _suits(first: Tensor, second: Tensor) -> bool:
    return (
        _HAS_BOTH
        and not ONLY_AVX2
        and first.is_cpu
        and first.dtype == second.dtype == torch.float32
        and first.numel() > 0
        and not torch.is_autocast_enabled("cpu")
    )


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.as_tensor(torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""))


_linear = torch.library.custom_op("mart::linear", _by_onednn, mutates_args=())


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    return _linear(gradient, ctx.saved_tensors[0].T, None), None, None


_linear.register_autograd(_backward, setup_context=_remember)


@_linear.register_fake
def _shape_only(x: Tensor, weight: Tensor, _bias: Tensor | None) -> Tensor:
    """What `torch.compile` traces with."""
    return x.new_empty(x.shape[0], weight.shape[0])


@register_flop_formula(torch.ops.mart.linear)
def _flops(x: torch.Size, weight: torch.Size, *_shapes: Any, **_named: Any) -> int:
    return 2 * x[0] * weight.numel()
