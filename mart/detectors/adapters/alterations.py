"""Find what makes a model other than its library built it: hooks, subclasses, replaced code.

mart's quicker way through a model could skip such code. Comparing detections can't rule that out,
since the code may act on only some pictures, so the model itself is searched.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial, partialmethod
from types import FunctionType, MethodType

from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.module_tracker import ModuleTracker

from mart.detectors.registry import family_libraries
from mart.runtime.freezing import once_while_frozen

# The code of these is stock code, and so is that of each family's library.
_LIBRARIES = {"numpy", "torch", "typing_extensions"}
_LIBRARIES |= sys.stdlib_module_names - {"unittest"}  # a mock stands for the user's code
_HOOKS = {
    "_forward_pre_hooks": "a forward pre-hook",
    "_forward_hooks": "a forward hook",
    "_backward_pre_hooks": "a backward pre-hook",
    "_backward_hooks": "a backward hook",
}
# The parts of torchvision's detectors that are plain objects, not modules.
_HELPERS = ("box_coder", "proposal_matcher", "fg_bg_sampler", "map_levels")
_HOW_A_MODULE_RUNS = {"__call__", "__getattr__", "__getattribute__", "forward"}
_HOW_A_MODULE_RUNS |= {"_call_impl", "_wrapped_call_impl"}
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Alteration:
    path: str  # of the part, as `named_modules` gives it; empty for the whole model
    what: str  # such as "a forward hook"

    def __str__(self) -> str:
        part = f"The model's {self.path}" if self.path else "The model"
        return f"{part} has {self.what}"

    def is_inside(self, *paths: str) -> bool:
        """Whether it lies at or below one of these parts."""
        return any(f"{self.path}.".startswith(f"{path}.") for path in paths)


def alterations(model: nn.Module, sources: tuple[str, ...] = ()) -> list[Alteration]:
    """List the model's alterations. While it is `frozen`, it is searched only once.

    Args:
        sources: The names of the Python modules whose functions the model's `forward` calls.
    """
    return once_while_frozen(("alterations", model, sources), lambda: [*_search(model, sources)])


def is_overridden(owner: object, method: str) -> bool:
    """Whether the user's code stands in for this method of a library's object."""
    return method in vars(owner) or _is_users_code(getattr(type(owner), method, None))


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of this module runs a hook, apart from those of its parts."""
    return any(vars(module).get(name) for name in _HOOKS) or any(_global_hooks())


def runs_only_forward(module: nn.Module) -> bool:
    """Whether calling this module is the same as calling its `forward`."""
    return type(module).__call__ is nn.Module.__call__ and not has_hooks(module)


def _global_hooks() -> Iterator[str]:
    for name, hook_kind in _HOOKS.items():
        for hook in getattr(torch_module, f"_global{name}").values():
            # torch's FLOP counter only watches.
            if not isinstance(getattr(hook, "__self__", None), ModuleTracker):
                yield hook_kind


def _search(model: nn.Module, sources: tuple[str, ...]) -> Iterator[Alteration]:
    for hook_kind in _global_hooks():
        yield Alteration("", f"{hook_kind} that was registered for all modules")
    for source in sources:
        for name, value in vars(sys.modules[source]).items():
            if _is_users_code(value):
                yield Alteration("", f"a replaced {source}.{name}")
    # For this search only, since a class may yet change.
    users_methods: Callable[[type], list[str]] = cache(_users_methods)
    for path, part in _parts(model):
        for name, hook_kind in _HOOKS.items():
            if vars(part).get(name):
                yield Alteration(path, hook_kind)
        if isinstance(part, nn.Module) and is_parametrized(part):
            yield Alteration(path, "a parametrization")
        for name in _replaced_methods(part):
            yield Alteration(path, f"a replaced {name}")
        for name in users_methods(type(part)):
            yield Alteration(path, f"its own {name}")


def _parts(model: nn.Module) -> Iterator[tuple[str, object]]:
    # A layer that is used in two places counts in both.
    for path, module in model.named_modules(remove_duplicate=False):
        yield path, module
        for name in _HELPERS:
            helper = vars(module).get(name)
            if hasattr(helper, "__dict__"):
                yield f"{path}.{name}".lstrip("."), helper


def _replaced_methods(part: object) -> Iterator[str]:
    """Give the names of the methods that were set on this one object."""
    for name, value in vars(part).items():
        if name in _MODULE_INTERNALS or not callable(value) or isinstance(value, type):
            continue
        is_fused = name == "forward" and value == getattr(part, "forward_fuse", None)  # by a YOLO
        if _is_users_code(value) or (hasattr(type(part), name) and not is_fused):
            yield name


def _users_methods(kind: type) -> list[str]:
    """Name the user's methods that override a library's. New ones and `__init__` don't count."""
    libraries = [each for each in kind.__mro__ if _is_library(each.__module__)]
    names = {name for each in libraries if each not in (nn.Module, object) for name in vars(each)}
    if issubclass(kind, nn.Module):  # other packages add methods of their own to that class
        names |= _HOW_A_MODULE_RUNS
    return [
        f"{each.__name__}.{name}"
        for each in kind.__mro__
        for name, member in vars(each).items()
        if name in names and name != "__init__" and _is_users_code(member)
    ]


def _is_users_code(value: object) -> bool:
    if isinstance(value, MethodType | staticmethod | classmethod):
        return _is_users_code(value.__func__)
    if isinstance(value, partial | partialmethod):
        return _is_users_code(value.func)
    if isinstance(value, property):
        return _is_users_code(value.fget)
    if isinstance(value, FunctionType):
        # Not by `__module__`, which `functools.wraps` copies from the function that was replaced.
        home = value.__globals__.get("__name__", "")
        return not _is_library(home) or _is_users_code(getattr(value, "__wrapped__", None))
    if isinstance(value, type):
        return not _is_library(value.__module__)
    return callable(value) and not _is_library(type(value).__module__)


def _is_library(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in _LIBRARIES or package in family_libraries()
