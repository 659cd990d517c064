"""Run a detector without leaving a trace on it or on the random generators."""

import hashlib
import os
import random
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from mart.errors import UserError
from mart.types import Detector, Losses, Target, losses_of

Value = TypeVar("Value")

_kept: ContextVar[dict[Hashable, Any] | None] = ContextVar("kept", default=None)
_draws_by_image: ContextVar[Sequence["Draws"]] = ContextVar("draws_by_image", default=())


class _Turns:
    """Evaluations take turns: each changes its model's mode, and draws from global generators."""

    lock = threading.RLock()
    process: int | None = None  # that has started threads which a fork doesn't copy


if hasattr(os, "register_at_fork"):  # the thread that holds the lock may not come along
    os.register_at_fork(after_in_child=lambda: setattr(_Turns, "lock", threading.RLock()))


def own_turn() -> AbstractContextManager[object]:
    """Keep other threads waiting while this one works on a detector."""
    return _Turns.lock


def require_own_process() -> None:
    """Call before work in hotcoco's or torch's threads. A fork would wait for them for ever."""
    if _Turns.process not in (None, os.getpid()):
        raise UserError(
            "This process was forked after its parent had used mart, and would wait for threads "
            'that a fork does not copy. Start it with multiprocessing.get_context("spawn").'
        )
    _Turns.process = os.getpid()


def derive_seed(*parts: object) -> int:
    """Mix values such as the run's seed and an image id into one seed, the same in any process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def image_number(target: Target, position: int = 0) -> int:
    """The whole number that seeds an image and tells it from others: its id, or its position."""
    given = target.get("image_id", target.get("index", position))
    is_text = isinstance(given, str) and not re.fullmatch(r"-?[0-9]{1,18}", given)
    return derive_seed("image", given) if is_text else int(given)


def reseed(seed: int, device: torch.device) -> None:
    """Seed the CPU's generator and this device's, and no other."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def _states(device: torch.device) -> list[Any]:
    """The states of Python's and NumPy's global generators, the CPU's and this device's."""
    states = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def _set_states(states: list[Any], device: torch.device) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[3], device)


class Draws:
    """One stream of random draws, which can be left and taken up again.

    It covers the global generators of torch, NumPy and Python, since a defence may use any.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed, self._device = seed, device
        self._states: list[Any] | None = None

    def were_used(self) -> bool:
        """Whether anything has drawn from this stream."""
        with (fresh := Draws(self._seed, self._device)).resumed():
            pass
        now, first = self._states, fresh._states
        if now is None or first is None:
            return False
        same_numpy = all(map(np.array_equal, now[1], first[1]))
        return not (now[0] == first[0] and same_numpy and all(map(torch.equal, now[2:], first[2:])))

    def bookmark(self) -> Callable[[], None]:
        """Give a function that takes the stream back to where it is now."""
        return partial(setattr, self, "_states", self._states)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Draw from this stream inside the block; afterwards the generators go on as before."""
        outer = _states(self._device)
        if self._states is None:
            reseed(self._seed, self._device)
            random.seed(self._seed)
            np.random.seed(self._seed % 2**32)
        else:
            _set_states(self._states, self._device)
        try:
            yield
        finally:
            self._states = _states(self._device)
            _set_states(outer, self._device)


def seeded(seed: int, device: torch.device) -> AbstractContextManager[None]:
    """Draw from `seed` inside the block; afterwards the generators go on as before."""
    return Draws(seed, device).resumed()


@contextmanager
def drawing_by_image(draws: Sequence[Draws]) -> Iterator[None]:
    """Give each image of the pass in this block its own stream, which `own_draws` takes up."""
    token = _draws_by_image.set(draws)
    try:
        yield
    finally:
        _draws_by_image.reset(token)


@contextmanager
def own_draws(index: int) -> Iterator[None]:
    """Draw inside the block as image `index` of a shared pass would alone. Else do nothing."""
    draws = _draws_by_image.get()
    # What runs inside has only this image, so it must not choose a stream again.
    with draws[index].resumed() if draws else nullcontext(), drawing_by_image(()):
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


@contextmanager
def frozen(detector: object, kept: dict[Hashable, Any] | None = None) -> Iterator[None]:
    """Put a module in eval mode with no weight gradients, and restore both on any exit.

    Args:
        kept: Where `once_while_frozen` stores its values, to keep them from block to block.
    """
    with own_turn(), _frozen(detector, kept):
        yield


@contextmanager
def _frozen(detector: object, kept: dict[Hashable, Any] | None) -> Iterator[None]:
    modules = list(detector.modules()) if isinstance(detector, nn.Module) else []
    training = [module for module in modules if module.training]
    trainable = [p for m in modules for p in m.parameters(recurse=False) if p.requires_grad]
    token = _kept.set(next(each for each in (kept, _kept.get(), {}) if each is not None))
    try:
        for module in training:
            module.training = False
        # Autocast caches only casts of trainable weights, so none made here outlives the block.
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        _kept.reset(token)
        for module in training:
            module.training = True
        for parameter in trainable:
            parameter.requires_grad_(True)


def is_frozen() -> bool:
    return _kept.get() is not None


def once_while_frozen(key: Hashable, make: Callable[[], Value]) -> Value:
    """Give `make()`, which depends on the weights. While they are `frozen`, it is made once."""
    if (kept := _kept.get()) is None:
        return make()
    if key not in kept:
        kept[key] = make()
    value: Value = kept[key]
    return value
