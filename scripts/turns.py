"""A benchmark's sides run in processes of their own, and each works only on its turn."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Row = dict[str, Any]


@contextmanager
def side(name: str, settings: Row, python: str = sys.executable) -> Iterator[Callable[..., Row]]:
    """Start a side of `speed_sides` and let it warm up. Gives the function that runs a turn."""
    command = [python, "-m", "scripts.speed_sides", name, json.dumps(settings)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def report() -> Row:
            for line in process.stdout:
                if line.startswith("TURN "):
                    return json.loads(line.removeprefix("TURN "))
            raise RuntimeError(f"The side {name} ended early.")

        def turn(request: object = None) -> Row:
            print(json.dumps(request), file=process.stdin, flush=True)
            return report()

        report()
        yield turn


class Turns:
    """Each call ends a turn of this process: it reports the time, and waits for the next request.

    `check` is called off the clock, and gives what shows that the work was really done.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._since = device, time.perf_counter()

    def __call__(self, check: Callable[[], object] = lambda: None) -> Any:
        seconds = clock(self._device) - self._since
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if self._device.type == "cuda" else peak
        report = {"seconds": seconds, "peak_mib": peak / 2**20, "check": check()}
        print("TURN", json.dumps(report), flush=True)
        if not (request := sys.stdin.readline()):
            os._exit(0)
        self._since = time.perf_counter()
        return json.loads(request)


def clock(device: torch.device) -> float:
    """The time at which the device has finished what it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
