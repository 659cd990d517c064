"""The gradients of objectives with respect to the attack's variables alone."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Pixel gradients are tiny, and float16 would flush many of them to zero.
_FLOAT16_SCALE = 1024.0

Point = Sequence[Tensor]


class ValueAndGradient(NamedTuple):
    value: float
    gradients: list[Tensor]  # finite, and one for each variable
    dead: bool  # they were all zero, or not finite


def in_float16(device: str) -> bool:
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16


def slopes_at(
    points: Sequence[Point], evaluate: Callable[[Sequence[Point]], Sequence[Tensor]]
) -> list[ValueAndGradient]:
    """Differentiate each point's value, in one backward pass and with one wait for the device."""
    device = points[0][0].device
    scale = _FLOAT16_SCALE if in_float16(device.type) else 1.0
    with torch.enable_grad():
        leaves = [[variable.detach().requires_grad_() for variable in point] for point in points]
        values = torch.stack([value.reshape(()).to(device) for value in evaluate(leaves)])
    flat = [leaf for point in leaves for leaf in point]
    if values.requires_grad:
        # The backward pass follows the forward pass's dtypes, and must not be cast again.
        with torch.autocast(device.type, enabled=False):
            weights = torch.full_like(values, scale)
            found = torch.autograd.grad(values, flat, weights, materialize_grads=True)
    else:
        found = tuple(torch.zeros_like(leaf) for leaf in flat)
    extremes = torch.stack([extreme for gradient in found for extreme in gradient.aminmax()])
    read = torch.cat([values.detach(), extremes]).tolist()

    slopes, first = [], 0
    for value, point in zip(read, points, strict=False):
        last = first + len(point)
        own = read[len(points) + 2 * first : len(points) + 2 * last]
        dead = not any(own) or not all(map(math.isfinite, own))
        gradients = [each / scale if scale != 1 else each for each in found[first:last]]
        if dead:
            gradients = [gradient.nan_to_num(0, 0, 0) for gradient in gradients]
        slopes.append(ValueAndGradient(value, gradients, dead))
        first = last
    return slopes


def value_and_gradients(evaluate: Callable[[Point], Tensor], variables: Point) -> ValueAndGradient:
    """Differentiate at one point. Under autocast, a dead gradient is tried again in float32."""

    def slope() -> ValueAndGradient:
        return slopes_at([variables], lambda points: [evaluate(points[0])])[0]

    device, found = variables[0].device.type, slope()
    if found.dead and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return slope()
    return found
