"""Tensors that every pass needs, made once instead of in each pass.

An attack runs hundreds of passes with the same weights. So whatever depends on the weights alone is
cached while the detector is `frozen`. During training it is made anew, and passes a gradient on.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from mart.runtime.freezing import once_while_frozen

Value = TypeVar("Value")
Weights = tuple[Tensor, Tensor | None]  # a layer's weight and bias
Numbers: TypeAlias = "float | tuple[Numbers, ...]"


def kept(key: Hashable, make: Callable[[], Value]) -> Value:
    """Give `make()`, which is made only once for this `key` while the detector is frozen."""

    # Autograd refuses a tensor from inference mode, and a later pass may want a gradient.
    def outside_inference_mode() -> Value:
        with torch.inference_mode(False), torch.no_grad():
            return make()

    return once_while_frozen(key, outside_inference_mode)


def prepared(
    layer: nn.Module, x: Tensor, make: Callable[[], Weights], form: str = "plain"
) -> Weights:
    """Give the weight and bias that `make` derives from `layer`, ready to be applied to `x`.

    They are in the memory format of `x` and in autocast's dtype, to which torch would otherwise
    convert them in every pass. The layer stays as it is.

    Args:
        form: Names what `make` does, so that one layer can be cached in several forms.
    """
    device_type = x.device.type
    dtype = None
    if torch.is_autocast_enabled(device_type) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device_type)
    is_channels_last = x.ndim == 4 and x.stride(1) == 1

    def converted() -> Weights:
        weight, bias = make()
        if is_channels_last:
            weight = weight.contiguous(memory_format=torch.channels_last)
        if bias is None:
            return weight.to(dtype), None
        return weight.to(dtype), bias.to(dtype)

    if is_trainable(layer):
        return converted()
    return kept((form, layer, dtype, is_channels_last), converted)


def is_trainable(layer: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters())


@lru_cache(maxsize=256)
def constant(values: Numbers, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Give a number, or nested tuples of them, as a tensor on `device`, without a sync.

    All callers share the tensor, so none may change it.
    """
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def widened(values: Tensor) -> Tensor:
    """Give at least float32: half precision is converted, and float64 stays."""
    if values.dtype == torch.float64:
        return values
    return values.float()


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Give `torch.cat(parts)`, without the copy if there is only one part."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts))
