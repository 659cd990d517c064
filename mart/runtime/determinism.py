"""Run on the CPU what a GPU refuses under `torch.use_deterministic_algorithms(True)`.

Autograd takes each gradient back the way that its value came, so only forward passes need this.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

# torch's functions that have no repeatable CUDA kernel for their value, or for their gradient.
_VARYING_VALUE = {"median", "nanmedian", "histc", "cross_entropy", "nll_loss"}
_VARYING_GRADIENT = {"grid_sample", "interpolate", "pad", "avg_pool3d"}
_VARYING_GRADIENT |= {"adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool2d"}
_VARYING_GRADIENT |= {"roi_align"}  # torchvision calls this kernel only where Triton is missing
_REPEATABLE_RESIZING = ("nearest", "nearest-exact", "bilinear")


def repeatable_kernels() -> AbstractContextManager[object]:
    """Give the block in which this happens. Outside torch's deterministic mode it does nothing."""
    return _CpuFallback() if torch.are_deterministic_algorithms_enabled() else nullcontext()


class _CpuFallback(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name not in _VARYING_VALUE and name not in _VARYING_GRADIENT:
            return func(*args, **kwargs)
        if kwargs.get("out") is not None:  # the result would be written into a copy
            return func(*args, **kwargs)

        source = args[0] if args else kwargs["input"]
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        may_vary = name in _VARYING_VALUE or needs_gradient
        if source.is_cpu or not may_vary or _is_repeatable(name, source, args, kwargs):
            return func(*args, **kwargs)

        cpu_args, cpu_kwargs = tree_map_only(Tensor, _to_cpu, (args, kwargs))
        result = func(*cpu_args, **cpu_kwargs)
        return tree_map_only(Tensor, lambda each: _back_beside(source, each), result)


def _is_repeatable(
    name: str, source: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """Whether the GPU has a repeatable kernel for these arguments, which saves the transfer."""
    if name == "pad":
        return kwargs.get("mode") != "reflect"
    if name == "interpolate":
        return kwargs["mode"] in _REPEATABLE_RESIZING and not kwargs["antialias"]
    if name == "adaptive_avg_pool2d":
        return args[1] in (1, (1, 1), [1, 1])  # torch takes the mean
    if name in ("cross_entropy", "nll_loss"):
        return source.ndim <= 2
    return False


def _to_cpu(tensor: Tensor) -> Tensor:
    """Widen it too, since the CPU lacks some kernels for half precision."""
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.cpu().float() if is_half else tensor.cpu()


def _back_beside(source: Tensor, result: Tensor) -> Tensor:
    # Autocast, too, computes losses and resampling in float32 and leaves them so.
    if result.is_floating_point() and not torch.is_autocast_enabled(source.device.type):
        return result.to(source.device, source.dtype)
    return result.to(source.device)
