"""Note all that an object refers to, to notice changes in it and to undo them."""

import pickle
import queue
import random
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.jit import ScriptFunction, ScriptModule
from torch.utils.data import DataLoader, Dataset

from mart.detectors.registry import family_libraries
from mart.storage.fingerprints import (
    LIBRARIES,
    TRAINER,
    WITHOUT_SETTINGS,
    Description,
    Walk,
    package_of,
)

_LIGHTNING = {"lightning", "lightning_fabric", "pytorch_lightning"}
_CONTAINERS = (list, dict, set, deque)
# What these will do next can't be read from their attributes.
_WITH_HIDDEN_STATE = (
    Iterator,
    queue.Queue,
    queue.SimpleQueue,
    Executor,
    ScriptFunction,
    ScriptModule,
)


class HiddenStateError(Exception):
    """The object refers to something whose changes can't be seen, such as an iterator."""


class LiveState(Walk):
    """The state of an object at one moment, in one process: tensors count by their identity.

    Attributes:
        description: Equal to that of another moment, unless something has changed.
        modules: All those that the object refers to, also through its code.
    """

    def __init__(self, value: object) -> None:
        super().__init__(LIBRARIES.union(family_libraries(), _LIGHTNING, ["torchmetrics"]))
        self.modules: list[nn.Module] = []
        self._containers: list[Any] = []  # among them each object's table of attributes
        self.description = self.describe(value)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Undo what the block does to the attributes, lists and dicts that were met."""
        saved = [_items_of(container) for container in self._containers]
        try:
            yield
        finally:
            for container, items in zip(self._containers, saved, strict=True):
                if list(map(id, _items_of(container))) != list(map(id, items)):
                    _refill(container, items)

    def describe(self, value: object) -> Description:
        if isinstance(value, Tensor):
            return id(value)
        if isinstance(value, _CONTAINERS):
            self._containers.append(value)
            if not value:  # as most of a module's tables are
                return None
        if isinstance(value, set | frozenset | deque):
            value = tuple(value)
        return super().describe(value)

    def _contents(self, value: object) -> Description:
        if _is_left_out(value):
            return id(value)
        if isinstance(value, _WITH_HIDDEN_STATE):
            raise HiddenStateError(type(value).__name__)
        if isinstance(value, nn.Module):
            self.modules.append(value)
            self._containers.append(vars(value))
            names = [name for name in vars(value) if name not in TRAINER]
            attributes = {name: self.describe(vars(value)[name]) for name in names}
            return attributes, self.describe(type(value))
        if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            return pickle.dumps(value)
        return super()._contents(value)


def _is_left_out(value: object) -> bool:
    """Data would take long to describe, and Lightning's objects lead to it."""
    if isinstance(value, nn.Module):
        return False
    is_data = isinstance(value, Dataset | DataLoader)
    return is_data or package_of(type(value)) in WITHOUT_SETTINGS | _LIGHTNING


def _items_of(container: Any) -> list[Any]:
    """For a dict, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(items) // 2
        container.update(dict(zip(items[:half], items[half:], strict=True)))
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
