"""A benchmark's sides run in processes of their own, and each works only on its turn."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from scripts.measures.output import Figures


@contextmanager
def side(
    name: str, settings: Figures, python: str | Path = sys.executable
) -> Iterator[Callable[[], Figures]]:
    """Start a side of `speed_sides` and let it warm up. Gives the function that runs a turn."""
    command = [python, "-m", "scripts.measures.speed_sides", name, json.dumps(settings)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def report() -> Figures:
            for line in process.stdout:
                if line.startswith("TURN "):
                    return json.loads(line.removeprefix("TURN "))
            raise RuntimeError(f"The side {name} ended early.")

        def turn() -> Figures:
            print(file=process.stdin, flush=True)
            return report()

        report()
        yield turn


class Turns:
    """Each call ends a turn of this process: it reports the time, and waits for the next turn.

    `check` is called off the clock, and gives what shows that the work was really done.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._since = device, time.perf_counter()

    def __call__(self, check: Callable[[], object] = lambda: None) -> None:
        seconds = clock(self._device) - self._since
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if self._device.type == "cuda" else peak
        report = {"seconds": seconds, "peak_mib": peak / 2**20, "check": check()}
        print("TURN", json.dumps(report), flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        self._since = time.perf_counter()


def clock(device: torch.device) -> float:
    """The time at which the device has finished what it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
