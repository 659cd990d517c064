"""Large float32 matrix products on a CPU, through oneDNN, which runs torch's convolutions.

torch gives products to MKL, which on AMD's CPUs with AVX-512 reaches half of oneDNN's rate. With
only AVX2 the two are level and MKL starts sooner, so there the products are left to torch.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

_HAS_MKL_AND_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Give `F.linear` for (N, features). A trainable weight or bias is left to torch."""
    is_trainable = weight.requires_grad or (bias is not None and bias.requires_grad)
    if is_trainable or not _suits_onednn(x, weight):
        return F.linear(x, weight, bias)
    return torch.as_tensor(_linear(x, weight, bias))


def product(first: Tensor, second: Tensor) -> Tensor:
    """Give `first @ second` for (N, K) and (K, M), where no gradient is needed."""
    if not _suits_onednn(first, second):
        return first @ second
    return _by_onednn(first, second.T, None)


def paired_products(first: Tensor, second: Tensor) -> Tensor:
    """Give `first @ second` for (B, N, K) and (B, K, M), where no gradient is needed."""
    if not _suits_onednn(first, second):
        return first @ second
    return torch.stack(list(map(product, first, second)))


def _suits_onednn(first: Tensor, second: Tensor) -> bool:
    return (
        _HAS_MKL_AND_ONEDNN
        and not ONLY_AVX2
        and first.is_cpu
        and first.dtype == second.dtype == torch.float32
        and first.numel() > 0
        and not torch.is_autocast_enabled("cpu")
    )


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.as_tensor(torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""))


# As an operator of its own, it can have a backward pass, be compiled and have its FLOPs counted.
_linear = torch.library.custom_op("mart::linear", _by_onednn, mutates_args=())


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    _, weight, _ = inputs
    ctx.save_for_backward(weight)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    (weight,) = ctx.saved_tensors
    return _linear(gradient, weight.T, None), None, None


_linear.register_autograd(_backward, setup_context=_save_for_backward)


@_linear.register_fake
def _shape_only(x: Tensor, weight: Tensor, _bias: Tensor | None) -> Tensor:
    """Give an empty result of the right shape, for `torch.compile` to trace with."""
    return x.new_empty(x.shape[0], weight.shape[0])


@register_flop_formula(torch.ops.mart.linear)
def _flops(x: torch.Size, weight: torch.Size, *_shapes: object, **_named: object) -> int:
    return 2 * x[0] * weight.numel()
