"""Split a run's wall time among its activities."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Counts each moment towards one activity, such as `data`, `model` or `attack`.

    It reads the host's clock, and never waits for a GPU.
    """

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._activity = "other"
        self._since = time.perf_counter()

    def switch(self, activity: str) -> None:
        now = time.perf_counter()
        self._seconds[self._activity] += now - self._since
        self._activity, self._since = activity, now

    @contextmanager
    def during(self, activity: str) -> Iterator[None]:
        outer = self._activity
        self.switch(activity)
        try:
            yield
        finally:
            self.switch(outer)

    def seconds(self) -> dict[str, float]:
        self.switch(self._activity)
        return dict(self._seconds)
