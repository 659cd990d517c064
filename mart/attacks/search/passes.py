"""Answer a group of requests, of one kind and one image size, with one pass of the detector."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mart.attacks.objectives.base import SharedObjective, read
from mart.attacks.objectives.hide import NOTHING_LEFT, Hide
from mart.attacks.search.requests import DetectionRequest, GradientRequest, Point, ValueAndGradient
from mart.types import Detections, Detector

_KEYS = ("boxes", "scores", "labels")
# Pixel gradients are tiny, and float16 would flush many of them to zero.
_FLOAT16_SCALE = 1024.0


class Answer(NamedTuple):
    content: Detections | ValueAndGradient
    suspect: bool  # whether it looks as it would if half precision had overflowed or underflowed


def detection_pass(detector: Detector, requests: Sequence[DetectionRequest]) -> list[Answer]:
    output = detector([request.image for request in requests])
    count = len(output.detections)
    if count != len(requests):
        raise ValueError(f"The detector gave {count} detections for {len(requests)} images.")
    on_device = [each[key].detach() for each in output.detections for key in _KEYS]
    if output.overflowed is not None:
        on_device.append(output.overflowed)
    on_host = iter(_to_host(on_device))
    found = [{key: next(on_host) for key in _KEYS} for _ in requests]
    if not _in_float16(requests[0].image.device.type):
        return [Answer(each, suspect=False) for each in found]

    if output.overflowed is not None:
        overflowed = next(on_host).tolist()
    else:  # a detector drops what is not finite, so finding nothing is the only sign
        overflowed = [not len(each["scores"]) for each in found]
    return [
        Answer(each, suspect=flag or not _is_finite(each))
        for each, flag in zip(found, overflowed, strict=True)
    ]


def gradient_pass(detector: Detector, requests: Sequence[GradientRequest]) -> list[Answer]:
    """Several requests must all have a `SharedObjective` that reads the same kind of output."""

    def evaluate(points: Sequence[Point]) -> list[Tensor]:
        images = [request.show(point) for request, point in zip(requests, points, strict=True)]
        if len(requests) == 1:
            return [requests[0].objective(detector, images[0], requests[0].target)]
        objectives = [r.objective for r in requests if isinstance(r.objective, SharedObjective)]
        targets = [request.target for request in requests]
        outputs = read(detector, objectives[0].reads(detector), images, targets)
        return [
            objective.of(output, target)
            for objective, output, target in zip(objectives, outputs, targets, strict=True)
        ]

    points = [request.variables for request in requests]
    if requests[0].with_gradients:
        return list(map(_gradient_answer, requests, _differentiate(evaluate, points)))
    values = torch.stack([value.reshape(()) for value in evaluate(points)]).tolist()
    return [
        Answer(ValueAndGradient(value, [], dead=False), suspect=not math.isfinite(value))
        for value in values
    ]


def _gradient_answer(request: GradientRequest, found: ValueAndGradient) -> Answer:
    # Once every object is hidden, a gradient of zero is a success and no sign of masking.
    is_done = isinstance(request.objective, Hide) and found.value > NOTHING_LEFT
    return Answer(found._replace(dead=found.dead and not is_done), suspect=found.dead)


def _differentiate(
    evaluate: Callable[[Sequence[Point]], Sequence[Tensor]], points: Sequence[Point]
) -> list[ValueAndGradient]:
    """Differentiate each point's value, in one backward pass and with one wait for the device."""
    device = points[0][0].device
    scale = _FLOAT16_SCALE if _in_float16(device.type) else 1.0
    with torch.enable_grad():
        leaves = [[variable.detach().requires_grad_() for variable in point] for point in points]
        values = torch.stack([value.reshape(()).to(device) for value in evaluate(leaves)])
    all_leaves = [leaf for point in leaves for leaf in point]
    if values.requires_grad:
        # The backward pass follows the forward pass's dtypes, and must not be cast again.
        with torch.autocast(device.type, enabled=False):
            weights = torch.full_like(values, scale)
            all_gradients = torch.autograd.grad(values, all_leaves, weights, materialize_grads=True)
    else:
        all_gradients = tuple(torch.zeros_like(leaf) for leaf in all_leaves)

    # A gradient's minimum and maximum show whether it is all zero, or not finite.
    extremes = torch.stack([each for gradient in all_gradients for each in gradient.aminmax()])
    numbers = torch.cat([values.detach(), extremes]).tolist()
    host_values, host_extremes = numbers[: len(points)], numbers[len(points) :]

    results, start = [], 0
    for value, point in zip(host_values, points, strict=True):
        end = start + len(point)
        own_extremes = host_extremes[2 * start : 2 * end]
        dead = not any(own_extremes) or not all(map(math.isfinite, own_extremes))
        gradients = list(all_gradients[start:end])
        if scale != 1:
            gradients = [gradient / scale for gradient in gradients]
        if dead:
            gradients = [gradient.nan_to_num(0, 0, 0) for gradient in gradients]
        results.append(ValueAndGradient(value, gradients, dead))
        start = end
    return results


def _in_float16(device_type: str) -> bool:
    is_on = torch.is_autocast_enabled(device_type)
    return is_on and torch.get_autocast_dtype(device_type) == torch.float16


def _is_finite(detections: Detections) -> bool:
    return bool(detections["boxes"].isfinite().all() and detections["scores"].isfinite().all())


def _to_host(tensors: list[Tensor]) -> list[Tensor]:
    """Copy the tensors to the CPU in one transfer, since each one waits for the device."""
    if all(each.is_cpu for each in tensors) or len({each.device for each in tensors}) > 1:
        return [each.cpu() for each in tensors]
    # The empty tensor makes the whole at least float32: half precision would round the labels.
    flat = torch.cat([tensors[0].new_empty(0).float(), *(each.reshape(-1) for each in tensors)])
    parts = flat.cpu().split([each.numel() for each in tensors])
    return [
        part.reshape(tensor.shape).to(tensor.dtype, copy=True)
        for part, tensor in zip(parts, tensors, strict=True)
    ]
