"""Make the gradient for an image the true one, and leave the model as it was.

Three things stand in its way: detaches that steady a library's training, a `forward` that runs
under `no_grad`, and a fault in the backward pass of torch's BatchNorm.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mart.detectors.adapters.alterations import is_overridden
from mart.runtime.isolation import once_while_frozen

Result = TypeVar("Result")


@contextmanager
def true_gradients(
    model: nn.Module, pixels: Tensor, detaching_library: str | None = None
) -> Iterator[None]:
    """Wrap a pass of `model` in this. It acts only while an attack differentiates.

    Args:
        detaching_library: The package whose layers in `model` have their detaches undone. DETR's
            decoders and YOLO's heads detach for the sake of training, but do so in eval mode too.
            Hooks and all other layers keep theirs, which may be a straight-through estimator's.
    """
    is_attacked = pixels.requires_grad and torch.is_grad_enabled() and not model.training
    with ExitStack() as stack:
        if is_attacked:
            mode = stack.enter_context(_TrueGradients(undoes=detaching_library is not None))
            if detaching_library is not None:
                borders = once_while_frozen(
                    ("borders", model), lambda: list(_borders(model, detaching_library))
                )
                for module, is_inside in borders:
                    mode.switch_at(module, is_inside, stack)
        yield


def _borders(
    module: nn.Module, library: str, is_parent_inside: bool = True
) -> Iterator[tuple[nn.Module, bool]]:
    """Give the modules at which a pass enters or leaves the library's code.

    Each comes with whether its own `forward` is the library's. In a stock model there are none,
    unless its backbone is from another package.
    """
    home = type(module).__module__
    if is_overridden(module, "forward"):
        is_inside = False
    elif home.startswith("torch.nn.modules."):  # plain layers and containers never detach
        is_inside = is_parent_inside
    else:
        is_inside = home.partition(".")[0] == library
    if is_inside != is_parent_inside or module._forward_pre_hooks or module._forward_hooks:
        yield module, is_inside
    for child in module.children():
        yield from _borders(child, library, is_inside)


class _TrueGradients(TorchFunctionMode):
    """Undoes detaches where it is told to, and works around the fault in BatchNorm."""

    def __init__(self, *, undoes: bool) -> None:
        super().__init__()
        self._undoes = [undoes]  # a stack, whose top is for the code that is running

    def switch_at(self, module: nn.Module, undoes: bool, until: ExitStack) -> None:
        """Undo detaches in the module's `forward` if `undoes`, and never in its own hooks."""

        def enter(state: bool) -> Callable[..., None]:
            return lambda *_: self._undoes.append(state)

        def leave(*_: object) -> None:
            self._undoes.pop()

        # In the order in which they run, with the module's own hooks inside each pair.
        until.enter_context(module.register_forward_pre_hook(enter(False), prepend=True))
        until.enter_context(module.register_forward_pre_hook(enter(undoes)))
        until.enter_context(module.register_forward_hook(leave, prepend=True))
        until.enter_context(module.register_forward_hook(leave))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is Tensor.detach and self._undoes[-1] and torch.is_grad_enabled():
            return args[0]
        output = func(*args, **(kwargs or {}))
        # On a CPU, BatchNorm in eval mode misreads some strides of a lone image's gradient.
        if func is F.batch_norm and output.requires_grad and output.is_cpu and len(output) == 1:
            layout = torch.contiguous_format if output.is_contiguous() else torch.channels_last
            output.register_hook(lambda gradient: _laid_out(gradient, layout))
        return output


def past_no_grad(
    run: Callable[[], Result], image: Tensor, value: Callable[[Result], Any]
) -> Result:
    """Give `run()`, done again if its `value` has lost the image's gradient.

    A `forward` that was written for deployment often runs under `no_grad` or `inference_mode`.
    """
    result = run()
    if image.requires_grad and torch.is_grad_enabled() and not value(result).requires_grad:
        # Code that counts on `no_grad` may do what autograd forbids. Then the first result stands.
        with suppress(RuntimeError), _IgnoringNoGrad():
            return run()
    return result


class _IgnoringNoGrad(TorchFunctionMode):
    """Inside the block, `torch.no_grad()` and `torch.inference_mode()` do nothing."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is torch._C._set_grad_enabled:
            return func(True)
        if torch.is_inference_mode_enabled():  # entering it is no call that we could intercept
            with torch.inference_mode(False):
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _laid_out(gradient: Tensor, layout: torch.memory_format) -> Tensor:
    # `contiguous` overlooks the stride of a dimension of size 1, which is the one misread.
    if gradient.is_contiguous(memory_format=layout) and gradient.stride(0) == gradient.numel():
        return gradient
    return gradient.clone(memory_format=layout)
