"""Hash an object by its state and by the user's code in it, to notice when either changes.

A journal reuses an attacked image only under the same hashes. So what is described here, and in
which order, is part of the stored format: any change makes stored runs start over.

A user's objects are followed to any depth, with their code. A library's network is described by
its adapter's `fingerprint()`, which reads its layers with `layer_settings`.

The names of an adapter's class and attributes are left out. Two exceptions are part of the stored
format. A callable object that an adapter holds, namely a defence's transform or the preprocessing
of a transformers model, is described with those names. So is an adapter inside a module that has
no `fingerprint()`, as when the detector is a function that calls a user's module around ours.
"""

import hashlib
import json
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit import ScriptFunction, ScriptModule

from mart.storage.checkpoints import tensors_sha256

# The code of these, and of the detector families' libraries, is known by its name alone. That of
# any other package counts as the user's.
LIBRARIES = {"mart", "numpy", "PIL", "timm", "torch", *sys.stdlib_module_names}
# Files, loggers, locks and progress bars have state that no result depends on.
_WITHOUT_SETTINGS = {"_io", "logging", "threading", "tqdm"}
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
# Where a LightningModule keeps its trainer, which holds all of the data.
_TRAINER = frozenset({"trainer", "_trainer"})
_FORWARD_HOOKS = frozenset({"_forward_hooks", "_forward_pre_hooks"})
_COMPILED_MARK = "_is_torch_compile"  # which `torch.compile` leaves on a module
_CODE = (type, FunctionType, ModuleType)
_SHOWN_BY_REPR = (type(None), bool, int, float, str, bytes, range, Enum, PurePath, torch.dtype)

# What JSON can hold.
Description: TypeAlias = object


def fingerprints(
    objects: Mapping[str, object], use: Callable[[], None], libraries: Collection[str] = ()
) -> tuple[dict[str, str], set[str]]:
    """Give each object's hash, and the names of the objects that hold code of the user's.

    Args:
        use: Puts the objects to work once. What that changes, such as counters, is left out.
        libraries: The top-level packages of the detector families.
    """
    known = LIBRARIES.union(libraries)

    def describe_all() -> tuple[dict[str, Description], set[str]]:
        walks = {name: Walk(known) for name in objects}
        described = {name: walk.describe(objects[name]) for name, walk in walks.items()}
        return described, {name for name, walk in walks.items() if walk.met_users_code}

    first, with_users_code = describe_all()
    second = first
    if with_users_code:
        use()  # fills caches
        first, _ = describe_all()
        use()
        second, _ = describe_all()
    hashes = {name: short_hash(_unchanged(first[name], second[name])) for name in objects}
    return hashes, with_users_code


def short_hash(value: Description) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def script_hash(script: Any) -> str:
    """Hash the code, the weights and the settings of TorchScript, which Python doesn't show."""
    try:
        saved: bytes = script.save_to_buffer()
    except RuntimeError:  # it calls a function in Python
        saved = script._c.dump_to_str(code=True, attrs=True, params=False).encode()
    return hashlib.sha256(saved).hexdigest()


def layer_settings(network: nn.Module) -> dict[str, dict[str, object]]:
    """Give each layer's plain attributes, under its path and its kind."""
    # RoI pooling works out its scales in its first pass.
    left_out = _MODULE_INTERNALS | {"scales", _COMPILED_MARK}
    return {
        f"{path}:{type(layer).__name__}": _plain_attributes(layer, left_out)
        for path, layer in network.named_modules()
    }


def named_settings(given: object) -> dict[str, dict[str, object]]:
    """Give a function's or an object's plain attributes, under its name."""
    name = getattr(given, "__qualname__", type(given).__qualname__)
    return {name: _plain_attributes(given, {"training", _COMPILED_MARK})}


def _attributes(owner: object, left_out: Collection[str]) -> dict[str, object]:
    own = getattr(owner, "__dict__", {})
    return {name: value for name, value in own.items() if name not in left_out}


def _plain_attributes(owner: object, left_out: Collection[str]) -> dict[str, object]:
    """Those made of numbers and text, whose `repr` is the same in any process, sorted by name."""
    attributes = _attributes(owner, {*left_out, *_TRAINER})
    return {name: attributes[name] for name in sorted(attributes) if is_plain(attributes[name])}


def is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, int | float | str)


def _unchanged(first: Description, second: Description) -> Description:
    """Give what two descriptions have in common, with None in place of the rest."""
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return {key: _unchanged(first[key], second[key]) for key in first}
    return first if first == second else None


def package_of(value: object) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return (name or "").partition(".")[0]


class Walk:
    """Describes one object and all that it refers to, each thing once."""

    def __init__(self, libraries: Collection[str]) -> None:
        self.met_users_code = False
        self._libraries = libraries
        self._seen: dict[int, object] = {}  # the values too, or their ids could be used again

    def describe(self, value: object) -> Description:
        if isinstance(value, _SHOWN_BY_REPR):
            return repr(value)
        if isinstance(value, Tensor):
            return tensors_sha256({"": value})
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, set | frozenset):
            return sorted(short_hash(self.describe(item)) for item in value)
        if isinstance(value, tuple):
            return {str(place): self.describe(item) for place, item in enumerate(value)}
        if isinstance(value, _CODE) and package_of(value) in self._libraries:
            return f"{package_of(value)} {getattr(value, '__qualname__', '')}"
        if id(value) in self._seen:
            return "as before"
        self._seen[id(value)] = value
        return self._contents(value)

    def _contents(self, value: object) -> Description:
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
        if isinstance(value, ScriptModule | ScriptFunction):
            return self._script(value)
        if isinstance(value, nn.Module):
            return self._network(value)
        if isinstance(value, ModuleType) or package_of(type(value)) in _WITHOUT_SETTINGS:
            return type(value).__name__
        own_hash = getattr(value, "fingerprint", None)
        if callable(own_hash):
            return self.describe((type(value), own_hash()))
        state = getattr(value, "__dict__", None)
        names = getattr(value, "__slots__", None) or ()
        slots = {name: getattr(value, name, None) for name in names}
        return self.describe((type(value), getattr(value, "__name__", None), state, slots))

    def _network(self, network: nn.Module) -> Description:
        """A `fingerprint()` stands for the weights, and for the settings of libraries' layers."""
        has_own_hash = getattr(network, "fingerprint", None) is not None
        layers = []
        inside_scripts: set[nn.Module] = set()
        for layer in network.modules():
            self._seen[id(layer)] = layer
            if layer in inside_scripts:
                continue
            if isinstance(layer, ScriptModule):
                inside_scripts.update(layer.modules())
                layers.append(self._script(layer))
                continue
            layers.append(self._layer(layer, settings_are_hashed=has_own_hash))
        return {"weights": self._weights(network), "layers": dict(enumerate(filter(None, layers)))}

    def _weights(self, network: nn.Module) -> Description:
        own_hash = getattr(network, "fingerprint", None)
        return own_hash() if callable(own_hash) else tensors_sha256(network.state_dict())

    def _script(self, script: ScriptModule | ScriptFunction) -> Description:
        self.met_users_code = True
        return script_hash(script)

    def _layer(self, layer: nn.Module, *, settings_are_hashed: bool) -> Description:
        state = _attributes(layer, (_MODULE_INTERNALS | _TRAINER) - _FORWARD_HOOKS)
        for name, value in state.items():
            if name.endswith("_hooks") and isinstance(value, Mapping):
                state[name] = list(value.values())  # their keys count the hooks of the process
        unsaved = layer._non_persistent_buffers_set  # which no state dict has
        state |= {name: buffer for name, buffer in layer._buffers.items() if name in unsaved}

        package = package_of(type(layer))
        if package not in self._libraries:
            own_hash = getattr(layer, "fingerprint", None)
            if callable(own_hash):
                state = {"fingerprint": own_hash()}
        elif settings_are_hashed:
            state = {
                name: value
                for name, value in state.items()
                if callable(value) or name.endswith("_hooks") or name in unsaved
            }
            if package == "mart":  # without the names of our classes and attributes
                return self.describe(tuple(filter(_holds_something, state.values())))
        return self.describe((type(layer), state))

    def _class(self, kind: type) -> Description:
        self.met_users_code = True
        members = {}
        for name, member in vars(kind).items():
            if isinstance(member, property | cached_property | staticmethod | classmethod):
                inside = (getattr(member, each, None) for each in ("fget", "func", "__func__"))
                member = next(filter(None, inside), None)
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
                members[name] = member
        return self.describe((kind.__qualname__, kind.__bases__, members))

    def _function(self, function: FunctionType) -> Description:
        """Its code as loaded, and the globals that it names, in the user's other modules too."""
        self.met_users_code = True
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not filled yet
                cells.append(cell.cell_contents)
        defaults = function.__defaults__, function.__kwdefaults__
        return self.describe((function.__code__, defaults, cells, self._globals(function)))

    def _globals(self, function: FunctionType) -> dict[str, object]:
        """Give the values that it names, each under its scope's number and its name."""
        names = _names_in(function.__code__)
        scopes = [function.__globals__]  # grows by the modules that are found in them
        used = {}
        for place, scope in enumerate(scopes):
            for name in sorted(names & scope.keys()):
                item = scope[name]
                if package_of(item) != package_of(function) and self._is_installed(item):
                    continue
                if not isinstance(item, ModuleType):
                    used[f"{place} {name}"] = item
                elif not any(vars(item) is each for each in scopes):
                    scopes.append(vars(item))
        return used

    def _is_installed(self, value: object) -> bool:
        if not isinstance(value, _CODE):
            return False
        file = getattr(sys.modules.get(package_of(value)), "__file__", None) or ""
        return package_of(value) in self._libraries or "-packages" in file


def _holds_something(value: object) -> bool:
    return not isinstance(value, list) or bool(value)


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner)
