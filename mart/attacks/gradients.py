"""The gradient of an objective with respect to the attack's variables alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Pixel gradients are tiny, and float16 would flush many of them to zero.
_FLOAT16_SCALE = 1024.0


def value_and_gradients(
    evaluate: Callable[[Sequence[Tensor]], Tensor], variables: Sequence[Tensor]
) -> tuple[float, list[Tensor], bool]:
    """Give the value, finite gradients, and whether they were dead: all zero, or not finite.

    Under autocast, a dead gradient is tried again in float32.
    """
    device = variables[0].device.type
    autocasting = torch.is_autocast_enabled(device)
    in_float16 = autocasting and torch.get_autocast_dtype(device) == torch.float16
    value, gradients = _differentiate(evaluate, variables, _FLOAT16_SCALE if in_float16 else 1.0)
    dead = _is_dead(gradients)
    if dead and autocasting:
        with torch.autocast(device, enabled=False):
            value, gradients = _differentiate(evaluate, variables, 1.0)
        dead = _is_dead(gradients)
    if dead:
        gradients = [gradient.nan_to_num(0, 0, 0) for gradient in gradients]
    return value, gradients, dead


def _differentiate(
    evaluate: Callable[[Sequence[Tensor]], Tensor], variables: Sequence[Tensor], scale: float
) -> tuple[float, list[Tensor]]:
    with torch.enable_grad():
        leaves = [variable.detach().requires_grad_() for variable in variables]
        value = evaluate(leaves)
        if not value.requires_grad:
            return value.item(), [torch.zeros_like(leaf) for leaf in leaves]
        scaled = value * scale
    # The backward pass follows the forward pass's dtypes, and must not be cast again.
    with torch.autocast(value.device.type, enabled=False):
        gradients = torch.autograd.grad(scaled, leaves, materialize_grads=True)
    return value.item(), [gradient / scale if scale != 1 else gradient for gradient in gradients]


def _is_dead(gradients: Sequence[Tensor]) -> bool:
    largest = torch.stack([gradient.abs().max() for gradient in gradients]).max().item()
    return not 0 < largest < float("inf")
