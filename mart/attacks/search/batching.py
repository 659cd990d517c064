"""Run several images' searches side by side, and let them share the detector's passes."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Generic, TypeAlias

import torch

from mart.attacks.objectives.base import shared_output_kind
from mart.attacks.search.passes import Answer, detection_pass, gradient_pass
from mart.attacks.search.requests import DetectionRequest, GradientRequest, Result, Search
from mart.errors import UserError, require_int
from mart.runtime.console import say
from mart.runtime.freezing import frozen
from mart.runtime.randomness import Draws, drawing_by_image
from mart.runtime.stopwatch import Stopwatch
from mart.types import Detector

_LARGEST_DEFAULT_BATCH = 8

_Request: TypeAlias = DetectionRequest | GradientRequest


class _UnsharableDraws(Exception):
    """The detector drew at random for a whole batch, so a result would depend on the batch."""


class Batcher(Generic[Result]):
    """Serves up to `batch_size` searches at a time. A finished one gives its place to the next.

    Only images of one size share a pass, because padding would change their outputs. If the device
    runs out of memory, the batch size is halved. If a pass fails in half precision, it is redone
    in float32. The detector's weights must not change while the batcher lives.

    Args:
        batch_size: By default 1 on a CPU, and elsewhere as many as fit, up to 8.
        stopwatch: Times the passes that are scored, as `model`.
    """

    def __init__(
        self,
        detector: Detector,
        device: torch.device,
        batch_size: int | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        if batch_size is None:
            batch_size = 1 if device.type == "cpu" else _LARGEST_DEFAULT_BATCH
        self.batch_size = require_int("batch_size", batch_size, minimum=1)
        self._detector = detector
        self._device = device
        self._stopwatch = stopwatch or Stopwatch()
        self._waiting: deque[Search[Result]] = deque()
        self._active: dict[Search[Result], _Request] = {}  # each with its open request
        self._unsharable_kinds: set[Hashable] = set()
        self._weight_cache: dict[Hashable, object] = {}  # see `once_while_frozen`

    def run(self, searches: Iterable[Search[Result]]) -> list[Result]:
        """Finish the searches, and give their results in the same order."""
        searches = list(searches)
        finished = self.advance(searches, more_coming=False)
        return [finished[search] for search in searches]

    def advance(
        self, searches: Iterable[Search[Result]], *, more_coming: bool
    ) -> dict[Search[Result], Result]:
        """Take on these searches, and give the results of those that finish, earlier ones too.

        With `more_coming`, it returns as soon as a place is free, and leaves the others midway.
        """
        self._waiting.extend(searches)
        finished: dict[Search[Result], Result] = {}
        with self._isolated():
            while True:
                while self._waiting and len(self._active) < self.batch_size:
                    self._send(self._waiting.popleft(), None, finished)
                has_free_place = len(self._active) < self.batch_size
                if not self._active or (more_coming and has_free_place):
                    return finished
                for group in self._groups():
                    # Each answer is let go as soon as it is sent, since a gradient is large.
                    answers = deque(self._serve([self._active[search] for search in group]))
                    for search in group:
                        self._send(search, answers.popleft().content, finished)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                frozen(self._detector, self._weight_cache),
            ):
                yield
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The device ran out of memory on a single image. Lower model.min_size and "
                "model.max_size, set trainer.precision=16, or lower datamodule.eval_batch_size "
                "(in Python: precision=16, batch_size=1)."
            ) from error

    def _send(
        self, search: Search[Result], answer: object, finished: dict[Search[Result], Result]
    ) -> None:
        """Let a search go on to its next request, or to its end."""
        self._active.pop(search, None)
        try:
            self._active[search] = search.send(answer)
        except StopIteration as stop:
            finished[search] = stop.value

    def _groups(self) -> list[list[Search[Result]]]:
        """Sort the active searches into groups whose requests can share a pass."""
        if len(self._active) == 1:
            return [list(self._active)]
        groups: dict[Hashable, list[Search[Result]]] = defaultdict(list)
        for search, request in self._active.items():
            kind = self._kind(request)
            if kind is None or kind in self._unsharable_kinds:
                groups[id(search)].append(search)
            elif isinstance(request, DetectionRequest):
                groups[kind, tuple(request.image.shape)].append(search)
            else:
                groups[kind, tuple(request.shape)].append(search)
        return list(groups.values())

    def _kind(self, request: _Request) -> Hashable | None:
        """Requests of one kind can share a pass, and those of kind None with no other."""
        detector = self._detector_for(request)
        if isinstance(request, DetectionRequest):
            return "detections", id(detector)
        output_kind = shared_output_kind(request.objective, detector)
        if output_kind is None:
            return None
        return output_kind, request.with_gradients, id(detector)

    def _serve(self, requests: Sequence[_Request]) -> list[Answer]:
        """Answer one group's requests, in as few passes as the device and the detector allow."""
        size = self.batch_size
        if len(requests) > size:
            return self._serve(requests[:size]) + self._serve(requests[size:])
        # A pass that is repeated must get the same random draws.
        rewinds = [each.draws.bookmark() if each.draws else lambda: None for each in requests]
        answers, one_by_one = None, False
        try:
            answers = self._pass(requests)
        except _UnsharableDraws:
            one_by_one = True
            self._unsharable_kinds.add(self._kind(requests[0]))
        except torch.OutOfMemoryError:
            if len(requests) == 1:
                raise
            self.batch_size = len(requests) // 2
            say(f"{len(requests)} images don't fit the device, so a pass takes {self.batch_size}.")
        # Outside the handlers, whose traceback holds on to the failed pass's memory.
        if answers is None:
            for rewind in rewinds:
                rewind()
            if one_by_one:
                return [self._serve([request])[0] for request in requests]
            return self._serve(requests)

        for index, request in enumerate(requests):
            if answers[index].suspect and torch.is_autocast_enabled(self._device.type):
                rewinds[index]()
                with torch.autocast(self._device.type, enabled=False):
                    answers[index] = self._pass([request])[0]
                request.redone = True
        return answers

    def _pass(self, requests: Sequence[_Request]) -> list[Answer]:
        """Make one pass, in which each image draws from its own random stream."""
        first = requests[0]
        with ExitStack() as stack:
            if isinstance(first, DetectionRequest) and first.for_the_score:
                stack.enter_context(self._stopwatch.during("model"))
            if first.detector is not None:
                stack.enter_context(frozen(first.detector))
            if len(requests) == 1:
                if first.draws:
                    stack.enter_context(first.draws.resumed())
                return self._answer(requests)
            # A draw that belongs to no image comes from this stream, and so is noticed.
            shared = Draws(0, self._device)
            own_draws = [each.draws or shared for each in requests]
            with shared.resumed(), drawing_by_image(own_draws):
                answers = self._answer(requests)
            if shared.were_used():
                raise _UnsharableDraws
            return answers

    def _answer(self, requests: Sequence[_Request]) -> list[Answer]:
        detector = self._detector_for(requests[0])
        detections = [each for each in requests if isinstance(each, DetectionRequest)]
        gradients = [each for each in requests if isinstance(each, GradientRequest)]
        if detections:  # a group has only one of the two
            return detection_pass(detector, detections)
        return gradient_pass(detector, gradients)

    def _detector_for(self, request: _Request) -> Detector:
        return self._detector if request.detector is None else request.detector
