"""What a search asks of the detector. It yields each request, and is sent the answer.

A search belongs to one image. Since it never calls the detector itself, `passes.Batcher` can serve
the requests of several images in one pass.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from torch import Tensor

from mart.attacks.objectives.base import Objective
from mart.runtime.isolation import Draws
from mart.types import Detections, Target

Result = TypeVar("Result")


@dataclass(kw_only=True)
class Request:
    draws: Draws | None = None  # what the pass draws from; by default the search's own stream
    detector: Any = None  # who answers, if not the detector under test
    redone: bool = False  # set by the driver if half precision failed, and float32 answered


@dataclass
class DetectionRequest(Request):
    """Answered with the `Detections` of `image`, on the CPU."""

    image: Tensor
    for_the_score: bool = False


@dataclass
class GradientRequest(Request):
    """Answered with the `ValueAndGradient` of `objective` at `show(variables)`, of this `shape`."""

    objective: Objective
    target: Target
    variables: Sequence[Tensor]
    show: Callable[[Sequence[Tensor]], Tensor]
    shape: Sequence[int]
    with_gradients: bool = True


Search: TypeAlias = Generator[DetectionRequest | GradientRequest, Any, Result]


def detections_of(image: Tensor) -> Search[Detections]:
    detections: Detections = yield DetectionRequest(image)
    return detections


def measuring_on(detector: Any, search: Search[Result]) -> Search[Result]:
    """Take a search's gradients from another detector. None stands for the one under test."""
    answer = None
    while True:
        try:
            request = search.send(answer)
        except StopIteration as finished:
            result: Result = finished.value
            return result
        del answer
        if isinstance(request, GradientRequest):
            request.detector = detector
        answer = yield request
        del request


def drawing_from(
    draws: Draws, search: Search[Result], on_redone: Callable[[], None]
) -> Search[Result]:
    """Give a search its own random stream, whatever runs between its requests."""
    answer = None
    while True:
        try:
            with draws.resumed():
                request = search.send(answer)
        except StopIteration as finished:
            result: Result = finished.value
            return result
        del answer  # a gradient is as large as its image
        request.draws = request.draws or draws
        answer = yield request
        if request.redone:
            on_redone()
        del request
