"""What a search asks of the detector, and the answers that it gets.

A search is a generator that belongs to one image. It yields each request and is sent the answer.
Since it never calls the detector itself, a `Batcher` can serve several images in one pass.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from torch import Tensor

from mart.attacks.objectives.base import Objective
from mart.runtime.randomness import Draws
from mart.types import Detections, Detector, Target

Result = TypeVar("Result")
# The variables that an attack optimises: one for the colours, and maybe one for the depth.
Point: TypeAlias = Sequence[Tensor]


@dataclass(kw_only=True)
class Request:
    """What both kinds of request have.

    Attributes:
        draws: The random stream of the detector's pass. By default it is the search's own.
        detector: The one that answers, if not the detector under test.
        redone: Set by the `Batcher` if half precision failed, and the answer is from float32.
    """

    draws: Draws | None = None
    detector: Detector | None = None
    redone: bool = False


@dataclass
class DetectionRequest(Request):
    """Answered with the `Detections` of `image` (C, H, W), on the CPU.

    Attributes:
        for_the_score: Whether the pass is timed as the model's, and not as the attack's.
    """

    image: Tensor
    for_the_score: bool = False


@dataclass
class GradientRequest(Request):
    """Answered with the `ValueAndGradient` of `objective` on the image `show(variables)`.

    Attributes:
        shape: That image's, since only images of one shape share a pass.
        with_gradients: If false, only the value is computed.
    """

    objective: Objective
    target: Target
    variables: Point
    show: Callable[[Point], Tensor]
    shape: Sequence[int]
    with_gradients: bool = True


class ValueAndGradient(NamedTuple):
    value: float
    gradients: list[Tensor]  # finite, and one for each variable
    dead: bool  # whether they were all zero, or not finite


# What is sent depends on the request, which a generator's type can't say.
Search: TypeAlias = Generator[DetectionRequest | GradientRequest, Any, Result]


def detections_of(image: Tensor) -> Search[Detections]:
    detections: Detections = yield DetectionRequest(image)
    return detections


def gradients_from(detector: Detector | None, search: Search[Result]) -> Search[Result]:
    """Take a search's gradients from another detector. None stands for the one under test."""
    answer = None
    while True:
        try:
            request = search.send(answer)
        except StopIteration as finished:
            result: Result = finished.value
            return result
        del answer  # a gradient is as large as its image
        if isinstance(request, GradientRequest):
            request.detector = detector
        answer = yield request
        del request


def drawing_from(
    draws: Draws, search: Search[Result], on_redone: Callable[[], None]
) -> Search[Result]:
    """Give a search its own random stream, whatever runs between its requests.

    Args:
        on_redone: Called for each request that had to be redone in float32.
    """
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
