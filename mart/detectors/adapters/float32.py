"""Run models whose weights are not in float32, which is what mart's pictures and attacks use."""

import copy
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from mart.detectors.adapter import Adapter
from mart.detectors.adapters.alterations import Alteration, alterations
from mart.detectors.registry import family_libraries
from mart.errors import UserError

Result = TypeVar("Result")
_HALVES = {torch.float16, torch.bfloat16}
_IN_TORCHS_ERRORS = {"Half": torch.float16, "BFloat16": torch.bfloat16}
_MOST_PICTURE_CHANNELS = 4


def in_float32(detector: Adapter, *, keep_float64: bool = False) -> Adapter:
    """Give a library's model in float32, as a copy if its weights have another precision.

    Half precision converts exactly. Left as it is, it would round boxes by whole pixels and
    gradients to zero. The run's `precision` still decides how the layers compute.
    """
    network = detector.network
    unwanted = _HALVES if keep_float64 else _HALVES | {torch.float64}
    if not _is_from_a_library(network) or not _dtypes_of(network) & unwanted:
        return detector
    users_code = alterations(network)
    _require_copyable(users_code)
    try:
        with torch.inference_mode(False):
            copied = copy.deepcopy(detector).float()
    except (RuntimeError, TypeError) as error:  # such as a lock that the model holds
        raise _refusal(f"The model can't be copied ({error})") from error
    if users_code:  # it may convert the picture for the weights that it knows
        for layer in copied.network.modules():
            if isinstance(layer, nn.Conv2d) and layer.in_channels <= _MOST_PICTURE_CHANNELS:
                layer.register_forward_pre_hook(_input_in_float32)
    return copied


def in_own_precision(
    call: Callable[[Sequence[Tensor]], Result], images: Sequence[Tensor], module: nn.Module
) -> Result:
    """Call a user's own code, with the pictures in its weights' dtype if it takes no other.

    Float32 is tried in every pass, which costs little since the first layer refuses it. Code that
    converts the pictures by itself, or runs under autocast, so gets them unrounded.
    """
    try:
        return call(images)
    except RuntimeError as error:
        others = _dtypes_of(module) - {images[0].dtype}
        if not others:  # a function shows no weights
            others = {dtype for name, dtype in _IN_TORCHS_ERRORS.items() if name in str(error)}
        if len(others) != 1 or "type" not in str(error):
            raise
    (dtype,) = others
    return call([image.to(dtype) for image in images])


def _is_from_a_library(network: nn.Module) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(network).__mro__}
    return not packages.isdisjoint(family_libraries() - {"torch"})


def _dtypes_of(module: nn.Module) -> set[torch.dtype]:
    return {weight.dtype for weight in module.parameters() if weight.is_floating_point()}


def _require_copyable(users_code: Sequence[Alteration]) -> None:
    """A function that was set on the model holds on to it, so a copy would call the original."""
    for each in users_code:
        if each.what == "a replaced forward":
            raise _refusal(str(each))


def _refusal(cause: str) -> UserError:
    return UserError(
        f"{cause}, and its weights are not in float32. Give it as model.float(), and choose the "
        "arithmetic with precision=."
    )


def _input_in_float32(_layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each.float() for each in args)
