"""Seeded streams of random numbers, which leave no trace on the global generators.

A user's model or defence draws from the global generators, and we can't hand it one of our own. So
`Draws` swaps their states in and out. Each image has such a stream, seeded from the run's seed and
the image's id, which makes its result independent of the batch and the rank.
"""

import hashlib
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mart.types import Detector, Losses, Target, losses_of

_draws_by_image: ContextVar[Sequence["Draws"]] = ContextVar("draws_by_image", default=())


def derive_seed(*parts: object) -> int:
    """Mix values such as the run's seed and an image id into one seed, the same in any process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def image_number(target: Target, position: int = 0) -> int:
    """Give the whole number that identifies and seeds an image: its id, or else its position."""
    given = target.get("image_id", target.get("index", position))
    if isinstance(given, str) and not re.fullmatch(r"-?[0-9]{1,18}", given):
        return derive_seed("image", given)
    return int(given)


def reseed(seed: int, device: torch.device) -> None:
    """Seed the CPU's generator and this device's, and no other."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@dataclass(frozen=True)
class _GeneratorStates:
    """The states of the global generators of Python, NumPy and torch."""

    of_python: tuple[Any, ...]
    of_numpy: Any
    of_torch: list[Tensor]  # the CPU's, and then any other device's

    @classmethod
    def now(cls, device: torch.device) -> "_GeneratorStates":
        of_torch = [torch.get_rng_state()]
        if device.type != "cpu":
            of_torch.append(torch.get_device_module(device).get_rng_state(device))
        return cls(random.getstate(), np.random.get_state(), of_torch)

    def restore(self, device: torch.device) -> None:
        random.setstate(self.of_python)
        np.random.set_state(self.of_numpy)
        torch.set_rng_state(self.of_torch[0])
        if device.type != "cpu":
            torch.get_device_module(device).set_rng_state(self.of_torch[1], device)

    def equals(self, other: "_GeneratorStates") -> bool:
        return (
            self.of_python == other.of_python
            and all(map(np.array_equal, self.of_numpy, other.of_numpy))
            and all(map(torch.equal, self.of_torch, other.of_torch))
        )


class Draws:
    """One seeded stream of random numbers, which can be left and taken up again.

    It covers the global generators of torch, NumPy and Python, since a defence may use any.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed, self._device = seed, device
        self._states: _GeneratorStates | None = None  # None until the stream is first used

    def were_used(self) -> bool:
        """Whether anything has drawn from this stream."""
        if self._states is None:
            return False
        with seeded(self._seed, self._device):
            return not self._states.equals(_GeneratorStates.now(self._device))

    def bookmark(self) -> Callable[[], None]:
        """Give a function that takes the stream back to where it is now."""
        states = self._states

        def rewind() -> None:
            self._states = states

        return rewind

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Draw from this stream inside the block; afterwards the generators go on as before."""
        outer = _GeneratorStates.now(self._device)
        if self._states is None:
            reseed(self._seed, self._device)
            random.seed(self._seed)
            np.random.seed(self._seed % 2**32)
        else:
            self._states.restore(self._device)
        try:
            yield
        finally:
            self._states = _GeneratorStates.now(self._device)
            outer.restore(self._device)


def seeded(seed: int, device: torch.device) -> AbstractContextManager[None]:
    """Draw from `seed` inside the block; afterwards the generators go on as before."""
    return Draws(seed, device).resumed()


@contextmanager
def drawing_by_image(draws: Sequence[Draws]) -> Iterator[None]:
    """Give each image of a batch its own stream, which `own_draws` takes up inside this block."""
    token = _draws_by_image.set(draws)
    try:
        yield
    finally:
        _draws_by_image.reset(token)


@contextmanager
def own_draws(index: int) -> Iterator[None]:
    """Draw inside the block from the stream of the batch's image `index`.

    So the image gets the random numbers that it would get alone. Outside `drawing_by_image`, this
    does nothing.
    """
    draws = _draws_by_image.get()
    stream = draws[index].resumed() if draws else nullcontext()
    # What runs inside has only this image, so it must not choose a stream again.
    with stream, drawing_by_image(()):
        yield


def losses_one_by_one(
    detector: Detector, images: Sequence[Tensor], targets: Sequence[Target]
) -> list[Losses]:
    """Give each image's training losses from a pass of its own, with its own random draws."""
    losses = []
    for index, (image, target) in enumerate(zip(images, targets, strict=True)):
        with own_draws(index):
            losses.append(losses_of(detector, [image], [target]))
    return losses
