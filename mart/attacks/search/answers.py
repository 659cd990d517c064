"""Answer a group of requests of one kind and image size with one detector pass."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from mart.attacks.objectives.base import SharedObjective, read
from mart.attacks.search.gradients import Point, ValueAndGradient, in_float16, slopes_at
from mart.attacks.search.requests import DetectionRequest, GradientRequest
from mart.types import Detections

_KEYS = ("boxes", "scores", "labels")


def measure(
    detector: Any, requests: Sequence[GradientRequest]
) -> list[tuple[ValueAndGradient, bool]]:
    """Give each request's answer, and whether it may be the work of rounding."""

    def evaluate(points: Sequence[Point]) -> list[Tensor]:
        images = [request.show(point) for request, point in zip(requests, points, strict=True)]
        if len(requests) == 1:
            return [requests[0].objective(detector, images[0], requests[0].target)]
        objectives = [cast(SharedObjective, request.objective) for request in requests]
        targets = [request.target for request in requests]
        outputs = read(detector, objectives[0].reads(detector), images, targets)
        return [o.of(*pair) for o, *pair in zip(objectives, outputs, targets, strict=True)]

    points = [request.variables for request in requests]
    if requests[0].with_gradients:
        return [(slope, slope.dead) for slope in slopes_at(points, evaluate)]
    values = torch.stack([value.reshape(()) for value in evaluate(points)]).tolist()
    return [(ValueAndGradient(value, [], False), not math.isfinite(value)) for value in values]


def detect(detector: Any, requests: Sequence[DetectionRequest]) -> list[tuple[Detections, bool]]:
    """Give each request's answer, and whether float16 may have overflowed on the way to it."""
    output = detector([request.image for request in requests])
    found = [{key: each[key].detach() for key in _KEYS} for each in output.detections]
    if len(found) != len(requests):
        raise ValueError(f"The detector gave {len(found)} detections for {len(requests)} images.")
    flags = [] if output.overflowed is None else [output.overflowed]
    tensors = iter(_to_host([*(each[key] for each in found for key in _KEYS), *flags]))
    found = [{key: next(tensors) for key in _KEYS} for _ in found]
    if not in_float16(requests[0].image.device.type):
        return [(each, False) for each in found]
    # A detector drops what is not finite, so of one that doesn't say, finding nothing is a sign.
    signs = next(tensors).tolist() if flags else [not len(each["scores"]) for each in found]
    return [
        (each, sign or not (each["boxes"].isfinite().all() and each["scores"].isfinite().all()))
        for each, sign in zip(found, signs, strict=True)
    ]


def _to_host(tensors: list[Tensor]) -> list[Tensor]:
    """Copy the tensors to the CPU in one transfer, since each one waits for the device."""
    if all(each.is_cpu for each in tensors) or len({each.device for each in tensors}) > 1:
        return [each.cpu() for each in tensors]
    # Labels count exactly in float32, and not in half precision.
    flat = torch.cat([tensors[0].new_empty(0).float(), *(each.reshape(-1) for each in tensors)])
    parts = flat.cpu().split([each.numel() for each in tensors])
    return [p.reshape(t.shape).to(t.dtype, copy=True) for p, t in zip(parts, tensors, strict=True)]
