"""Run a detector without leaving a trace on it or on the random generators."""

import hashlib
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mart.types import Target

Value = TypeVar("Value")

_kept: ContextVar[dict[Hashable, Any] | None] = ContextVar("kept", default=None)
_draws_by_image: ContextVar[Sequence["Draws"]] = ContextVar("draws_by_image", default=())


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


def generator_states(device: torch.device) -> list[Tensor]:
    """The states of the CPU's generator and of this device's."""
    if device.type == "cpu":
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]


def _set_generator_states(states: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[1], device)


class Draws:
    """One stream of random draws, which can be left and taken up again."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed, self._device = seed, device
        self._states: list[Tensor] | None = None

    def bookmark(self) -> Callable[[], None]:
        """Give a function that takes the stream back to where it is now."""
        return partial(setattr, self, "_states", self._states)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Draw from this stream inside the block; afterwards the generators go on as before."""
        outer = generator_states(self._device)
        if self._states is None:
            reseed(self._seed, self._device)
        else:
            _set_generator_states(self._states, self._device)
        try:
            yield
        finally:
            self._states = generator_states(self._device)
            _set_generator_states(outer, self._device)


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


@contextmanager
def frozen(detector: object, kept: dict[Hashable, Any] | None = None) -> Iterator[None]:
    """Put a module in eval mode with no weight gradients, and restore both on any exit.

    Args:
        kept: Where `once_while_frozen` stores its values, to keep them from block to block.
    """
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


def once_while_frozen(key: Hashable, make: Callable[[], Value]) -> Value:
    """Give `make()`, which depends on the weights. While they are `frozen`, it is made once."""
    if (kept := _kept.get()) is None:
        return make()
    if key not in kept:
        kept[key] = make()
    value: Value = kept[key]
    return value
