"""Show that a user's module or function does nothing but call another module.

Comparing detections can't show that, since a wrapper may tile only large pictures or drop only weak
boxes. So the wrapper is called on stand-ins, while the modules that it can reach only record their
calls. It passes if it hands on the very same objects, and neither looks at them, nor changes any
state, nor asks for a random number. Then it has no way to treat another picture differently.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mart.detectors.adapter import Adapter
from mart.detectors.adapters.alterations import runs_only_forward
from mart.detectors.adapters.live_state import LiveState
from mart.runtime.freezing import frozen, own_turn
from mart.runtime.randomness import Draws
from mart.types import DetectorOutput

_BATCH_SIZES = (1, 2, 17)
_KEYS = ("boxes", "scores", "labels")
# These give a tensor's values back, unless they change its dtype.
_COPIES = ("to", "cpu", "cuda", "float", "contiguous", "clone", "detach")
# These tell nothing about a picture.
_HARMLESS = ("device", "dtype", "requires_grad", "_set_grad_enabled")
# The built-in modules that give clocks, fresh random numbers, and threads that we can't watch.
_SYSTEM = ("time", "posix", "nt", "_thread")


class _DoesMore(BaseException):
    """Ends a trial. It is no `Exception`, which a wrapper might catch."""


def module_called_by(wrapper: Callable[..., object]) -> nn.Module | None:
    """Give the module to which `wrapper` passes its calls in eval mode, or None if in any doubt."""
    draws = Draws(0, torch.device("cpu"))
    try:
        state = LiveState(wrapper)
        others = [module for module in state.modules if module is not wrapper]
        if not others:
            return None
        with (
            own_turn(),
            state.restored(),
            frozen(wrapper),
            draws.resumed(),
            torch.compiler.set_stance("force_eager"),
        ):
            inner = _Trial(wrapper, others).run()
    except (_DoesMore, Exception):  # a wrapper may fail on stand-ins in any way
        return None
    return None if draws.were_used() else inner


class _Trial(TorchFunctionMode):
    """Calls a wrapper on stand-ins. As a mode, it sees all that the wrapper does with a tensor."""

    def __init__(self, wrapper: Callable[..., object], modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self._wrapper = wrapper
        self._failed = False
        self._watching = False
        self._may_profile = sys.getprofile() is None  # a profiler at work can't be put back
        self._called: set[nn.Module] = set()
        # Of one call of the wrapper: what it must hand on, what it has, and what it got back.
        self._options: list[object] = []
        self._received: list[object] = []
        self._answers: list[object] = []
        self._tensors: list[Tensor] = []  # those of the answers' detections
        self._stock_torchvision = set(filter(_has_torchvision_s_forward, modules))
        for module in modules:
            self._record_calls_of(module)
        self._state = self._state_now()

    def run(self) -> nn.Module:
        """Give the module that the wrapper calls, or raise `_DoesMore`."""
        parameters = _parameters(self._wrapper)
        # Such as `targets` or `pixel_mask`, where the author gave them no default.
        unset = [None for each in list(parameters.values())[1:] if _is_required(each)]
        for size in _BATCH_SIZES:
            self._pass(size, *unset)
        if "detect" in parameters:  # it must not have training losses of its own
            self._pass(1, [{}], detect=False)
        self._require(len(self._called) == 1 and not self._failed)
        return self._called.pop()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        name = func.__name__
        if name == "__get__":  # of an attribute, such as `shape`
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if not self._watching or name in _HARMLESS:
            return func(*args, **(kwargs or {}))
        self._require(name in _COPIES and func(*args, **(kwargs or {})).dtype == args[0].dtype)
        return args[0]

    def _pass(self, size: int, *args: object, **kwargs: object) -> None:
        images = [torch.zeros(3, 32, 32) for _ in range(size)]
        self._options = _options(args, kwargs)
        self._received, self._answers, self._tensors = [], [], []
        with self, self._watched(True):
            output = self._wrapper(list(images), *args, **kwargs)
        self._require(_are_same(self._received, images) and self._is_answer(output))
        self._require(self._state_now() == self._state)

    def _record_calls_of(self, module: nn.Module) -> None:
        def record(*args: object, **kwargs: object) -> object:
            with self._watched(False):
                return self._answer(module, args, kwargs)

        def refuse(*_args: object, **_kwargs: object) -> NoReturn:
            self._stop()

        # Calling `forward` itself skips the hooks, and `predict` is how a YOLO is called.
        forward = record if runs_only_forward(module) else refuse
        vars(module).update(_compiled_call_impl=record, forward=forward, predict=refuse)

    def _answer(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        """Check one call that the wrapper makes, and give a stand-in for its result."""
        images, *options = _options(args, kwargs)
        self._require(isinstance(images, list | tuple) and _are_same(options, self._options))
        self._require(not any(part.training for part in module.modules()))
        self._require(self._state_now() == self._state)
        self._called.add(module)
        self._received += images
        if isinstance(module, Adapter):
            answer: object = DetectorOutput(detections=self._detections(len(images)))
        elif module in self._stock_torchvision:
            answer = self._detections(len(images))
        else:
            answer = self._opaque()
        self._answers.append(answer)
        return answer

    def _detections(self, count: int) -> list[dict[str, Tensor]]:
        """Give torchvision's kind of output. Asking for another key, such as `masks`, fails."""
        require = self._require

        class Found(dict[str, Tensor]):
            def __contains__(self, key: object) -> bool:
                require(key in _KEYS)
                return True

            def __missing__(self, key: str) -> None:
                require(False)

            def get(self, key: str, _default: object = None) -> Tensor:
                return self[key]

        found: list[dict[str, Tensor]] = [
            Found(boxes=torch.ones(1, 4), scores=torch.ones(1), labels=torch.ones(1).long())
            for _ in range(count)
        ]
        self._tensors += [each[key] for each in found for key in _KEYS]
        return found

    def _opaque(self) -> object:
        """Give an output of unknown form. Even asking for its type with `isinstance` fails."""

        def refuse(*_args: object) -> NoReturn:
            self._stop()

        looks = ("__getattribute__", "__bool__", "__len__", "__iter__", "__getitem__")
        return type("Opaque", (), dict.fromkeys(looks, refuse))()

    def _is_answer(self, output: Any) -> bool:
        """Whether the wrapper gave back what it got, or those detections in other containers."""
        if not self._tensors:
            return _are_same([output], self._answers)
        if isinstance(output, DetectorOutput):
            if output.losses:
                return False
            output = output.detections
        return _are_same([each[key] for each in output for key in _KEYS], self._tensors)

    def _state_now(self) -> object:
        autocast = [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")]
        return autocast, LiveState(self._wrapper).description

    @contextmanager
    def _watched(self, is_wrapper_s_code: bool) -> Iterator[None]:
        before = self._watching
        self._watch(is_wrapper_s_code)
        try:
            yield
        finally:
            self._watch(before)

    def _watch(self, watching: bool) -> None:
        self._watching = watching
        if self._may_profile:
            sys.setprofile(self._on_event if watching else None)

    def _on_event(self, _frame: object, event: str, function: Any) -> None:
        if event == "c_call" and _asks_system(function):
            self._failed = True

    def _require(self, condition: bool) -> None:
        if not condition:
            self._stop()

    def _stop(self) -> NoReturn:
        self._failed = True  # in case the wrapper catches even this
        raise _DoesMore


def _has_torchvision_s_forward(module: nn.Module) -> bool:
    home = getattr(getattr(module, "forward", None), "__module__", None) or ""
    return home.startswith("torchvision.models.detection.") and runs_only_forward(module)


def _asks_system(function: Any) -> bool:
    return function.__module__ in _SYSTEM or function.__qualname__.endswith((".seed", ".now"))


def _parameters(wrapper: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    function = wrapper.forward if isinstance(wrapper, nn.Module) else wrapper
    return inspect.signature(function).parameters


def _is_required(parameter: inspect.Parameter) -> bool:
    is_plain = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    return is_plain and parameter.default is parameter.empty


def _options(args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
    """Give a call's arguments, without those that ask for nothing but detections."""
    named = [value for name, value in kwargs.items() if not (name == "detect" and value is True)]
    return [value for value in (*args, *named) if value is not None]


def _are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    return list(map(id, first)) == list(map(id, second))
