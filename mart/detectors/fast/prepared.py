"""Values that every pass needs, made once instead of in each pass."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mart.runtime.isolation import once_while_frozen

Value = TypeVar("Value")
Weights = tuple[Tensor, Tensor | None]


def kept(key: Hashable, make: Callable[[], Value]) -> Value:
    """Give `make()`, made once while the detector is frozen, and fit for a later gradient."""

    def outside_inference_mode() -> Value:
        with torch.inference_mode(False), torch.no_grad():
            return make()

    return once_while_frozen(key, outside_inference_mode)


def prepared(
    layer: nn.Module, x: Tensor, make: Callable[[], Weights], form: str = "plain"
) -> Weights:
    """Give the weight and bias that `make` derives from `layer`, ready to be applied to `x`.

    They are in the memory format of `x` and in autocast's dtype; the layer stays as it is.
    """
    device = x.device.type
    is_cast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if is_cast else None
    is_channels_last = x.ndim == 4 and x.stride(1) == 1

    def ready() -> Weights:
        weight, bias = make()
        if is_channels_last:
            weight = weight.contiguous(memory_format=torch.channels_last)
        return weight.to(dtype), None if bias is None else bias.to(dtype)

    return ready() if learns(layer) else kept((form, layer, dtype, is_channels_last), ready)


def learns(layer: nn.Module) -> bool:
    return any(each.requires_grad for each in layer.parameters())


@lru_cache(maxsize=256)
def constant(values: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Give a number, or nested tuples of them, on `device` without waiting for it. Read only."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def widened(values: Tensor) -> Tensor:
    """Give half precision as float32, and leave float64."""
    return values if values.dtype == torch.float64 else values.float()


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, without a copy of a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
