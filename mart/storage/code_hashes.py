"""Hash the user's code in an object, apart from its state, so that a run can say what made it."""

import hashlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType

import numpy as np
from torch import Tensor, nn
from torch.jit import ScriptFunction, ScriptModule

from mart.storage.fingerprints import (
    LIBRARIES,
    Description,
    Walk,
    is_plain,
    package_of,
    short_hash,
)


@dataclass(frozen=True)
class UsersCode:
    """The hash of some code of the user's.

    Attributes:
        names: Those of its classes and functions. An installed package has only its own.
        modules: The names of the modules that hold it, other than installed ones.
    """

    sha256: str
    names: list[str]
    modules: list[str]


def users_code(value: object, libraries: Collection[str] = ()) -> UsersCode | None:
    """Find the user's code in an object, and hash it as it is loaded, without any state."""
    walk = _CodeWalk(LIBRARIES.union(libraries))
    walk.describe(value)
    if not walk.pieces:
        return None
    sha256 = hashlib.sha256("".join(sorted(walk.pieces)).encode()).hexdigest()
    return UsersCode(sha256, sorted(walk.names), sorted(walk.modules))


class _CodeWalk(Walk):
    """Follows the same references, and keeps a hash of each piece of the user's code that it meets.

    Plain values count as code where they are written into it: as a default, as an attribute of a
    class, or as a module's constant. A script's constants are its settings, and don't count.
    """

    def __init__(self, libraries: Collection[str]) -> None:
        super().__init__(libraries)
        self.pieces: set[str] = set()
        self.names: set[str] = set()
        self.modules: set[str] = set()

    def describe(self, value: object) -> Description:
        return None if isinstance(value, Tensor | np.ndarray) else super().describe(value)

    def _weights(self, network: nn.Module) -> Description:
        return None

    def _script(self, script: ScriptModule | ScriptFunction) -> Description:
        parts = script.modules() if isinstance(script, ScriptModule) else [script]
        for part in parts:
            with suppress(AttributeError, RuntimeError):  # a container has no `forward`
                self.pieces.add(short_hash(part.code))
        self.names.add("TorchScript")
        return None

    def _class(self, kind: type) -> Description:
        public = {name: value for name, value in vars(kind).items() if not name.startswith("__")}
        self._keep(kind, [base.__name__ for base in kind.__bases__], public)
        return super()._class(kind)

    def _function(self, function: FunctionType) -> Description:
        values: dict[str, object] = {}
        if "<" not in function.__qualname__:  # the defaults of an inner function may be settings
            defaults = enumerate(function.__defaults__ or ())
            values |= {str(place): value for place, value in defaults}
            values |= function.__kwdefaults__ or {}
        if function.__module__ != "__main__":
            values |= {key: each for key, each in self._globals(function).items() if key.isupper()}
        self._keep(function, function.__code__, values)
        return super()._function(function)

    def _keep(self, piece: type | FunctionType, code: object, values: Mapping[str, object]) -> None:
        plain = {name: value for name, value in values.items() if is_plain(value)}
        # A walk of its own, since this one describes nothing twice.
        described = Walk(self._libraries).describe((piece.__qualname__, code, plain))
        self.pieces.add(short_hash(described))
        module = piece.__module__ or ""
        if self._is_installed(piece):
            self.names.add(package_of(piece))  # its classes may be hundreds
            return
        self.modules.add(module)
        owner = piece.__qualname__.rpartition(".")[0]
        is_method = bool(owner) and not owner.endswith("<locals>")
        self.names.add(f"{module}.{owner if is_method else piece.__qualname__}")
