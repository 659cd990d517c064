"""Divide the time that a test spends on attacks among those attacks."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from mart.attacks.search.requests import Result, Search
from mart.runtime.stopwatch import Stopwatch


class AttackClock:
    """An attack gets the time of its own code, and an equal share of the passes it waits for.

    Only the stopwatch's `attack` time counts, so reading, scoring and saving images are left out.
    """

    def __init__(self, stopwatch: Stopwatch) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._stopwatch = stopwatch
        self._waiting: list[str] = []  # an attack's name for each image that waits for a pass
        self._reading = 0.0

    @contextmanager
    def during(self, name: str) -> Iterator[None]:
        """Count a block towards this attack alone."""
        self._share_among(self._waiting)
        try:
            yield
        finally:
            self._share_among([name])

    def timed(self, name: str, search: Search[Result]) -> Search[Result]:
        """Pass a search's requests and their answers on, and count its time."""
        answer = None
        while True:
            try:
                with self.during(name):
                    request = search.send(answer)
            except StopIteration as stop:
                result: Result = stop.value
                return result
            del answer  # a gradient is large
            self._waiting.append(name)
            answer = yield request
            del request
            self._share_among(self._waiting)
            self._waiting.remove(name)

    def _share_among(self, names: list[str]) -> None:
        """Give out the time since the last reading."""
        reading = self._stopwatch.seconds().get("attack", 0.0)
        for name in names:
            self.seconds[name] += (reading - self._reading) / len(names)
        self._reading = reading
