"""Describe an object by its state and by the user's code in it, to notice when either changes."""

import hashlib
import json
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mart.storage.checkpoints import tensors_sha256

# Known by name alone. The code of any other package counts as the user's.
_LIBRARIES = {"mart", "numpy", "onnxruntime", "PIL", "timm", "torch", "torchvision"}
_LIBRARIES |= {"transformers", "ultralytics", *sys.stdlib_module_names}
_WITHOUT_SETTINGS = {"_io", "logging", "threading", "tqdm"}
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"_forward_hooks", "_forward_pre_hooks"}
_PLAIN = (type(None), bool, int, float, str, bytes, range, Enum, PurePath, torch.dtype)


def fingerprints(
    objects: Mapping[str, Any], use: Callable[[], None]
) -> tuple[dict[str, str], set[str]]:
    """Give each object's hash, and the names of those that hold code of the user's.

    Args:
        use: Puts the objects to work once. What that changes, such as counters, is left out.
    """

    def describe_all() -> dict[str, tuple[Any, bool]]:
        walks = {name: _Walk() for name in objects}
        return {n: (walk.describe(objects[n]), walk.met_users_code) for n, walk in walks.items()}

    first = second = describe_all()
    users = {name for name, (_, met_users_code) in first.items() if met_users_code}
    if users:
        use()  # fills caches
        first = describe_all()
        use()
        second = describe_all()
    return {name: short_hash(_steady(first[name][0], second[name][0])) for name in objects}, users


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _steady(first: Any, second: Any) -> Any:
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return {key: _steady(first[key], second[key]) for key in first}
    return first if first == second else None


def _package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return (name or "").partition(".")[0]


class _Walk:
    def __init__(self) -> None:
        self.met_users_code = False
        self._seen: dict[int, Any] = {}  # the values too, or their ids could be used again

    def describe(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, Tensor):
            return tensors_sha256({"": value})
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, set | frozenset):
            return sorted(short_hash(self.describe(item)) for item in value)
        if isinstance(value, tuple):
            return {str(place): self.describe(item) for place, item in enumerate(value)}
        if isinstance(value, type | FunctionType | ModuleType) and _package(value) in _LIBRARIES:
            return f"{_package(value)} {getattr(value, '__qualname__', '')}"
        if id(value) in self._seen:
            return "as before"
        self._seen[id(value)] = value
        return self._contents(value)

    def _contents(self, value: Any) -> Any:
        if isinstance(value, list):
            return self.describe(tuple(value))
        if isinstance(value, Mapping):
            return self.describe(tuple(value.items()))
        if isinstance(value, CodeType):
            return self.describe((value.co_code, value.co_names, value.co_consts))
        if isinstance(value, partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, nn.Module):
            return self._network(value)
        if isinstance(value, ModuleType) or _package(type(value)) in _WITHOUT_SETTINGS:
            return type(value).__name__
        if callable(getattr(value, "fingerprint", None)):
            return self.describe((type(value), value.fingerprint()))
        state = getattr(value, "__dict__", None)
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        return self.describe((type(value), getattr(value, "__name__", None), state, slots))

    def _network(self, network: nn.Module) -> Any:
        """A `fingerprint()` stands for the weights, and for the settings of libraries' layers."""
        own_hash = getattr(network, "fingerprint", None)
        layers = []
        for layer in network.modules():
            self._seen[id(layer)] = layer
            unsaved = layer._non_persistent_buffers_set  # which no state dict has
            state = {
                name: list(item.values()) if name.endswith("_hooks") else item
                for name, item in vars(layer).items()
                if name not in _MODULE_INTERNALS
            }
            state |= {name: item for name, item in layer._buffers.items() if name in unsaved}
            if _package(type(layer)) not in _LIBRARIES:
                if callable(layers_hash := getattr(layer, "fingerprint", None)):
                    state = {"fingerprint": layers_hash()}
            elif own_hash is not None:
                state = {k: v for k, v in state.items() if _is_beyond_settings(k, v, layer)}
            if _package(type(layer)) == "mart" and own_hash is not None:
                # Without the names of our classes and attributes, which may change.
                layers.append(self.describe(tuple(filter(_holds_something, state.values()))))
            else:
                layers.append(self.describe((type(layer), state)))
        weights = own_hash() if callable(own_hash) else tensors_sha256(network.state_dict())
        return {"weights": weights, "layers": dict(enumerate(filter(None, layers)))}

    def _class(self, kind: type) -> Any:
        self.met_users_code = True
        members = {}
        for name, member in vars(kind).items():
            if isinstance(member, property | cached_property | staticmethod | classmethod):
                inside = (getattr(member, each, None) for each in ("fget", "func", "__func__"))
                member = next(filter(None, inside), None)
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
                members[name] = member
        return self.describe((kind.__qualname__, kind.__bases__, members))

    def _function(self, function: FunctionType) -> Any:
        """Its code as loaded, and the globals that it names, in the user's other modules too."""
        self.met_users_code = True
        names, scopes = _names_in(function.__code__), [function.__globals__]
        used = {}
        for place, scope in enumerate(scopes):
            for name in sorted(names & scope.keys()):
                item = scope[name]
                if _package(item) != _package(function) and _is_installed(item):
                    continue
                if not isinstance(item, ModuleType):
                    used[f"{place} {name}"] = item
                elif not any(vars(item) is each for each in scopes):
                    scopes.append(vars(item))
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not filled yet
                cells.append(cell.cell_contents)
        defaults = function.__defaults__, function.__kwdefaults__
        return self.describe((function.__code__, defaults, cells, used))


def _is_beyond_settings(name: str, value: Any, layer: nn.Module) -> bool:
    return callable(value) or name.endswith("_hooks") or name in layer._non_persistent_buffers_set


def _holds_something(value: Any) -> bool:
    return not isinstance(value, list) or bool(value)


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner)


def _is_installed(value: Any) -> bool:
    if not isinstance(value, type | FunctionType | ModuleType):
        return False
    file = getattr(sys.modules.get(_package(value)), "__file__", None) or ""
    return _package(value) in _LIBRARIES or "-packages" in file
