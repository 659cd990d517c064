"""Put a model into the state that an attack needs, one thread at a time, and back afterwards."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import nn

from mart.errors import UserError
from mart.runtime.determinism import repeatable_kernels

Value = TypeVar("Value")

# The values of `once_while_frozen`, or None outside a `frozen` block.
_cache: ContextVar[dict[Hashable, Any] | None] = ContextVar("cache", default=None)


class _Turns:
    """Evaluations take turns: each changes its model's mode, and draws from global generators."""

    lock = threading.RLock()
    process: int | None = None  # the one that has started threads, which a fork doesn't copy


if hasattr(os, "register_at_fork"):  # the thread that holds the lock may not come along
    os.register_at_fork(after_in_child=lambda: setattr(_Turns, "lock", threading.RLock()))


def own_turn() -> AbstractContextManager[object]:
    """Keep other threads waiting while this one works on a detector."""
    return _Turns.lock


def require_own_process() -> None:
    """Refuse to go on in a fork of a process that has used mart.

    Call it before work that uses hotcoco's or torch's thread pools. A fork doesn't copy their
    threads, and would wait for them for ever.
    """
    if _Turns.process not in (None, os.getpid()):
        raise UserError(
            "This process was forked after its parent had used mart, and would wait for threads "
            'that a fork does not copy. Start it with multiprocessing.get_context("spawn").'
        )
    _Turns.process = os.getpid()


@contextmanager
def frozen(detector: object, kept: dict[Hashable, Any] | None = None) -> Iterator[None]:
    """Put a module in eval mode with no weight gradients, and restore both on any exit.

    Every attack works inside this block, so it also gives them `repeatable_kernels`.

    Args:
        kept: Where `once_while_frozen` stores its values, to keep them from block to block. By
            default that is the enclosing block's cache, or a new one.
    """
    with own_turn(), _frozen(detector, kept), repeatable_kernels():
        yield


@contextmanager
def _frozen(detector: object, kept: dict[Hashable, Any] | None) -> Iterator[None]:
    modules = list(detector.modules()) if isinstance(detector, nn.Module) else []
    training = [module for module in modules if module.training]
    trainable = [p for m in modules for p in m.parameters(recurse=False) if p.requires_grad]
    trainable = [p for p in trainable if not p.is_inference()]  # torch forbids changing those
    if kept is None:
        kept = _cache.get()
    token = _cache.set({} if kept is None else kept)
    try:
        for module in training:
            module.training = False
        # Autocast caches only casts of trainable weights, so none made here outlives the block.
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        _cache.reset(token)
        for module in training:
            module.training = True
        for parameter in trainable:
            parameter.requires_grad_(True)


def is_frozen() -> bool:
    return _cache.get() is not None


def once_while_frozen(key: Hashable, make: Callable[[], Value]) -> Value:
    """Give `make()`, which depends on the weights. While they are `frozen`, it is made once."""
    cache = _cache.get()
    if cache is None:
        return make()
    if key not in cache:
        cache[key] = make()
    value: Value = cache[key]
    return value
