"""Show that a user's module or function does nothing but call another module.

Comparing detections can't show that, since a wrapper may tile only large pictures or drop only weak
boxes. So we run a copy of its code in which every name means a stand-in, or nothing. Stand-ins can
be moved to a device and handed on. Code that reads a pixel, a setting or a clock fails on them, and
no code can reach the user's own objects. A wrapper passes if its module gets the very images that
it got itself, and it returns that module's answer.
"""

import dis
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule

from mart.detectors.adapters.alterations import runs_only_forward

_BATCH_SIZES = (1, 1000)  # the larger one shows a wrapper that takes only the first few images
_TORCH = SimpleNamespace(
    no_grad=nullcontext, inference_mode=nullcontext, set_grad_enabled=nullcontext, Tensor=Tensor
)


def module_called_by(wrapper: Callable[..., object]) -> nn.Module | None:
    """Give the module to which `wrapper` passes its calls in any mode, or None if in any doubt."""
    called: set[nn.Module] = set()
    try:
        for size in _BATCH_SIZES:
            called |= _Trial(training=False, with_targets=False).run(wrapper, size)
            called |= _Trial(training=False, with_targets=True).run(wrapper, size)
            called |= _Trial(training=True, with_targets=True).run(wrapper, size)
    except Exception:  # code that does more fails on stand-ins in all sorts of ways
        return None
    if len(called) != 1 or wrapper in called:
        return None
    (inner,) = called
    # We put a wrapper's parts in eval mode. Any other module would run in the mode that it has.
    is_a_part = isinstance(wrapper, nn.Module) and inner in wrapper.modules()
    return inner if is_a_part or not any(part.training for part in inner.modules()) else None


def compiled_from(function: object) -> Callable[..., object] | None:
    """Give the function that `torch.compile` made this one from, if it did."""
    if not _home_of(function).startswith("torch._dynamo."):  # a decorator copies the attribute
        return None
    return getattr(function, "_torchdynamo_orig_callable", None)


@dataclass(frozen=True, eq=False)
class _Opaque:
    """A value that can only be handed on. Python would answer `if` and `==` for any object."""

    def __bool__(self) -> NoReturn:
        raise TypeError("The wrapper looks at a value.")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("The wrapper looks at a value.")


class _Device(_Opaque):
    pass


class _Tensor(_Opaque):
    """It has only the methods that keep a tensor's values."""

    device = _Device()

    def to(self, device: object, non_blocking: bool = False) -> "_Tensor":
        _require(isinstance(device, _Device | str))  # and no dtype
        return self

    def _unchanged(self) -> "_Tensor":
        return self

    clone = contiguous = cpu = cuda = detach = float = _unchanged


@dataclass(frozen=True, eq=False)
class _Boxes(_Opaque):
    """One image's detections or target. It won't say which keys it lacks, such as `masks`."""

    _tensors: Mapping[str, _Tensor] = field(
        default_factory=lambda: {key: _Tensor() for key in ("boxes", "scores", "labels")}
    )

    def __getitem__(self, key: str) -> _Tensor:
        return self._tensors[key]

    def items(self) -> Iterable[tuple[str, _Tensor]]:
        return self._tensors.items()


@dataclass(frozen=True, eq=False)
class _Holder(_Opaque):
    """A module, or the wrapper's `self`. It shows its parts, its device and the trial's mode."""

    _real: Any
    _trial: "_Trial"

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._trial.answer(self._real, args, kwargs)

    def __getattr__(self, name: str) -> object:
        if name == "training" and isinstance(self._real, nn.Module):
            return self._trial.training
        if name == "forward":
            _require(runs_only_forward(self._real))  # or the call would skip a hook
            return self
        if name == "device":
            return self._trial.stand_in(self._real.device)
        # Not by `getattr`, since a property may give something else each time.
        attributes = {**vars(self._real), **vars(self._real).get("_modules", {})}
        return self._trial.stand_in(attributes[name])

    def eval(self) -> "_Holder":
        return self

    def train(self) -> "_Holder":
        _require(self._trial.with_targets)  # torchvision's models give losses only in that mode
        return self

    def parameters(self) -> Iterable[_Tensor]:
        return iter([_Tensor()])  # as in `next(self.parameters()).device`


@dataclass
class _Trial:
    """One call of a wrapper, and what its modules got and gave in it."""

    training: bool
    with_targets: bool
    _called: set[nn.Module] = field(default_factory=set)
    _images: list[object] = field(default_factory=list)
    _options: list[object] = field(default_factory=list)
    _detections: list[_Boxes] = field(default_factory=list)  # where we know the answer's form
    _answers: list[_Opaque] = field(default_factory=list)  # where we don't

    def run(self, wrapper: Any, size: int) -> set[nn.Module]:
        """Give the modules that the wrapper calls, or raise if it does more than that."""
        function = self._copy_of(wrapper)
        images = [_Tensor() for _ in range(size)]
        targets = [_Boxes() for _ in range(size)] if self.with_targets else None
        options = _options_for(function, targets)
        self._options = [_contents(value) for value in options.values()]
        output = function(list(images), **options)
        _require(_contents(self._images) == _contents(images))
        if self._detections:  # they may come from several calls, and go into new dicts
            _require(_contents(output) == _contents(self._detections))
        else:
            _require(len(self._answers) == 1 and output is self._answers[0])
        return self._called

    def answer(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        """Note a call that the wrapper makes, and give a stand-in for its result."""
        # An object such as ultralytics' `YOLO` does more in its `__call__` than its network does.
        _require(type(module).__call__ in (nn.Module.__call__, OptimizedModule.__call__))
        images, *options = *args, *kwargs.values()
        _require(all(each is None or _contents(each) in self._options for each in options))
        self._called.add(module)
        self._images += images
        if not _gives_torchvision_s_dicts(module):
            self._answers.append(_Opaque())
            return self._answers[-1]
        found = [_Boxes() for _ in images]
        self._detections += found
        return found

    def stand_in(self, value: object) -> object:
        """Give what the wrapper's code sees in place of this value. Most values have none."""
        if isinstance(value, nn.Module):
            return _Holder(value, self)
        if isinstance(value, torch.device | str):
            return _Device()
        _require(value is torch)
        return _TORCH

    def _copy_of(self, wrapper: Any) -> Callable[..., object]:
        """Give the code that a call of `wrapper` runs, with stand-ins for all that it names."""
        wrapper = compiled_from(wrapper) or wrapper
        if isinstance(wrapper, nn.Module):
            _require(runs_only_forward(wrapper))
            return self._copy_of(wrapper.forward)
        if isinstance(wrapper, MethodType):
            return MethodType(self._copy_of(wrapper.__func__), _Holder(wrapper.__self__, self))
        if not isinstance(wrapper, FunctionType):
            return self._copy_of(MethodType(type(wrapper).__call__, wrapper))
        if _only_switches_gradients_off(wrapper):
            return self._copy_of(vars(wrapper)["__wrapped__"])

        codes = _with_inner_code(wrapper.__code__)
        _require(not any(map(_may_miss_a_failure, codes)))
        names = {step.argval for code in codes for step in _steps(code, "LOAD_GLOBAL")}
        builtins = {"list": list, "tuple": tuple, "next": next, "isinstance": _list_is_instance}
        scope: dict[str, object] = {"__builtins__": builtins}
        for name in names & wrapper.__globals__.keys():
            scope[name] = self.stand_in(wrapper.__globals__[name])
        cells = [CellType(self.stand_in(cell.cell_contents)) for cell in wrapper.__closure__ or ()]
        copy = FunctionType(wrapper.__code__, scope, None, wrapper.__defaults__, tuple(cells))
        copy.__kwdefaults__ = wrapper.__kwdefaults__
        return copy


def _options_for(function: Callable[..., object], targets: object) -> dict[str, object]:
    """Give the arguments of a call, apart from the images."""
    options: dict[str, object] = {}
    for name, parameter in list(inspect.signature(function).parameters.items())[1:]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name == "detect":  # of a `TrainableDetector`
            options[name] = _Opaque()
        elif name == "targets" or parameter.default is parameter.empty:
            options[name] = targets
        else:
            _require(parameter.default is None)
    return options


def _list_is_instance(value: object, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` for the list of images. Of a stand-in, the answer would be wrong."""
    _require(type(value) is list)
    return isinstance(value, kinds)


def _contents(value: object) -> object:
    """Describe nested lists and dicts by the identities of the stand-ins in them."""
    if isinstance(value, list | tuple):
        return [_contents(item) for item in value]
    if isinstance(value, dict | _Boxes):
        return {key: id(item) for key, item in value.items()}
    return id(value)


def _gives_torchvision_s_dicts(module: nn.Module) -> bool:
    is_stock = _home_of(module.forward).startswith("torchvision.models.detection.")
    return is_stock and runs_only_forward(module)


def _only_switches_gradients_off(function: FunctionType) -> bool:
    """Whether it is what `@torch.no_grad()` or `@torch.inference_mode()` puts around a function."""
    if _home_of(function) != "torch.utils._contextlib":
        return False
    make_context = inspect.getclosurevars(function).nonlocals["ctx_factory"]
    return isinstance(make_context(), torch.no_grad | torch.inference_mode)


def _home_of(function: object) -> str:
    """Give the name of its Python module. A decorator would copy `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def _may_miss_a_failure(code: CodeType) -> bool:
    """`try` can catch a stand-in's error, and `match` or `__class__` can look without one."""
    # A `with` has a handler of exceptions too.
    has_try = len(_steps(code, "PUSH_EXC_INFO")) > len(_steps(code, "WITH_EXCEPT_START"))
    has_match = bool(_steps(code, "MATCH_"))
    return has_try or has_match or any(name.startswith("__") for name in code.co_names)


def _steps(code: CodeType, kind: str) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname.startswith(kind)]


def _with_inner_code(code: CodeType) -> list[CodeType]:
    """Give it, and the code of the comprehensions and functions inside it."""
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [code, *(deeper for each in inner for deeper in _with_inner_code(each))]


def _require(condition: bool) -> None:
    if not condition:
        raise TypeError("The wrapper does more than pass calls on.")
