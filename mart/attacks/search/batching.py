"""Run several images' searches side by side, and let them share the detector's passes."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Generic

import torch

from mart.attacks.objectives.base import shared_reading
from mart.attacks.search.answers import detect, measure
from mart.attacks.search.requests import DetectionRequest, GradientRequest, Result, Search
from mart.errors import UserError, require_int
from mart.runtime.console import say
from mart.runtime.isolation import Draws, drawing_by_image, frozen
from mart.runtime.stopwatch import Stopwatch

_LARGEST_DEFAULT_BATCH = 8


class _UnsharableDraws(Exception):
    """The detector drew at random for a whole batch, so a result would depend on the batch."""


class Batcher(Generic[Result]):
    """Serves up to `batch_size` searches at a time. A finished one gives its place to the next.

    Only images of one size share a pass, because padding would change their outputs. The
    detector's weights must not change while the driver lives.

    Args:
        batch_size: By default 1 on a CPU, and elsewhere as many as fit, up to 8.
        stopwatch: Counts the passes that are scored as `model`.
    """

    def __init__(
        self,
        detector: Any,
        device: torch.device,
        batch_size: int | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        if batch_size is None:
            batch_size = 1 if device.type == "cpu" else _LARGEST_DEFAULT_BATCH
        self.batch_size = require_int("batch_size", batch_size, minimum=1)
        self._detector, self._device = detector, device
        self._stopwatch = stopwatch or Stopwatch()
        self._waiting: deque[Search[Result]] = deque()
        self._asking: dict[Search[Result], DetectionRequest | GradientRequest] = {}
        self._unshared: set[Hashable] = set()
        self._from_the_weights: dict[Hashable, Any] = {}

    def run(self, searches: Iterable[Search[Result]]) -> list[Result]:
        """Finish the searches, and give their results in the same order."""
        searches = list(searches)
        finished = self.advance(searches, more_coming=False)
        return [finished[search] for search in searches]

    def advance(
        self, searches: Iterable[Search[Result]], *, more_coming: bool
    ) -> dict[Search[Result], Result]:
        """Take on these searches, and give those that finish, earlier ones too.

        With `more_coming`, it returns as soon as a place is free, and leaves the others midway.
        """
        self._waiting.extend(searches)
        finished: dict[Search[Result], Result] = {}
        with self._isolated():
            while True:
                while self._waiting and len(self._asking) < self.batch_size:
                    self._send(self._waiting.popleft(), None, finished)
                if len(self._asking) < (self.batch_size if more_coming else 1):
                    return finished
                for group in self._groups():
                    answers = deque(self._serve([self._asking[search] for search in group]))
                    for search in group:
                        self._send(search, answers.popleft(), finished)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                frozen(self._detector, self._from_the_weights),
            ):
                yield
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The device ran out of memory on a single image. Lower model.min_size and "
                "model.max_size, set trainer.precision=16, or lower datamodule.eval_batch_size "
                "(in Python: precision=16, batch_size=1)."
            ) from error

    def _send(
        self, search: Search[Result], answer: Any, finished: dict[Search[Result], Result]
    ) -> None:
        self._asking.pop(search, None)
        try:
            self._asking[search] = search.send(answer)
        except StopIteration as stop:
            finished[search] = stop.value

    def _groups(self) -> list[list[Search[Result]]]:
        groups: dict[Any, list[Search[Result]]] = defaultdict(list)
        for search, request in self._asking.items():
            kind = self._kind(request) if len(self._asking) > 1 else None
            if kind is None or kind in self._unshared:
                groups[search, None].append(search)
            else:
                shape = (
                    request.image.shape if isinstance(request, DetectionRequest) else request.shape
                )
                groups[kind, tuple(shape)].append(search)
        return list(groups.values())

    def _kind(self, request: DetectionRequest | GradientRequest) -> Hashable | None:
        """Requests of one kind can share a pass, and those of kind None with no other."""
        detector = self._asked(request)
        if isinstance(request, DetectionRequest):
            return "detections", id(detector)
        reading = shared_reading(request.objective, detector)
        return reading and (reading, request.with_gradients, id(detector))

    def _serve(self, requests: Sequence[DetectionRequest | GradientRequest]) -> list[Any]:
        if len(requests) > (size := self.batch_size):
            return self._serve(requests[:size]) + self._serve(requests[size:])
        rewinds = [each.draws.bookmark() if each.draws else lambda: None for each in requests]
        answers, draws_as_a_batch = None, False
        try:
            answers = self._pass(requests)
        except _UnsharableDraws:
            draws_as_a_batch = True
            self._unshared.add(self._kind(requests[0]))
        except torch.OutOfMemoryError:
            if len(requests) == 1:
                raise
            self.batch_size = len(requests) // 2
            say(f"{len(requests)} images don't fit the device, so a pass takes {self.batch_size}.")
        # Outside the handlers, whose traceback holds on to the failed pass's memory.
        if answers is None:
            for rewind in rewinds:
                rewind()
            if draws_as_a_batch:
                return [self._serve([request])[0] for request in requests]
            return self._serve(requests)

        for index, request in enumerate(requests):
            if answers[index][1] and torch.is_autocast_enabled(self._device.type):
                rewinds[index]()
                with torch.autocast(self._device.type, enabled=False):
                    (answers[index],), request.redone = self._pass([request]), True
        return [answer for answer, _ in answers]

    def _pass(self, requests: Sequence[Any]) -> list[tuple[Any, bool]]:
        first = requests[0]
        answer = partial(
            detect if isinstance(first, DetectionRequest) else measure, self._asked(first)
        )
        with ExitStack() as stack:
            if isinstance(first, DetectionRequest) and first.for_the_score:
                stack.enter_context(self._stopwatch.during("model"))
            if first.detector is not None:
                stack.enter_context(frozen(first.detector))
            if len(requests) == 1:
                with first.draws.resumed() if first.draws else nullcontext():
                    return list(answer(requests))
            # A stream for the whole pass, so that any draw from it shows, and leaves no trace.
            shared = Draws(0, self._device)
            with shared.resumed(), drawing_by_image([each.draws for each in requests]):
                answers = list(answer(requests))
            if shared.were_used():
                raise _UnsharableDraws
            return answers

    def _asked(self, request: DetectionRequest | GradientRequest) -> Any:
        return self._detector if request.detector is None else request.detector
