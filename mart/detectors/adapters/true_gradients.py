"""Make the gradient for an image the true one, and leave the model as it was.

Three things stand in its way: detaches that steady a library's training, a `forward` that runs
under `no_grad`, and a fault in the backward pass of torch's BatchNorm.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Result = TypeVar("Result")


def true_gradients(
    model: nn.Module, pixels: Tensor, detaching_library: str | None = None
) -> AbstractContextManager[object]:
    """Wrap a pass of `model` in this. It acts only while an attack differentiates.

    Args:
        detaching_library: The package whose detaches are undone. DETR's decoders and YOLO's heads
            detach for the sake of training, but do so in eval mode too. All other code keeps its
            detaches, since a straight-through estimator has no gradient without its own.
    """
    if pixels.requires_grad and torch.is_grad_enabled() and not model.training:
        return TrueGradients([detaching_library] if detaching_library else [])
    return nullcontext()


class TrueGradients(TorchFunctionMode):
    """Undoes these libraries' detaches, and works around the fault in BatchNorm."""

    def __init__(self, detaching_libraries: Sequence[str]) -> None:
        super().__init__()
        self._libraries = detaching_libraries

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        is_detach = func is Tensor.detach and torch.is_grad_enabled()
        if is_detach and calling_package() in self._libraries:
            return args[0]
        output = func(*args, **(kwargs or {}))
        # On a CPU, BatchNorm in eval mode misreads some strides of a lone image's gradient.
        if func is F.batch_norm and output.requires_grad and output.is_cpu and len(output) == 1:
            layout = torch.contiguous_format if output.is_contiguous() else torch.channels_last
            output.register_hook(lambda gradient: _laid_out(gradient, layout))
        return output


def calling_package() -> str:
    """Give the package whose code called the torch function that a mode is handling.

    The layer that is running can't tell: a user's `forward` may call the library's, and that one a
    function of the user's, with no hook in between.
    """
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__" and frame.f_back:  # this and other modes
        frame = frame.f_back
    module: str = frame.f_globals.get("__name__", "")
    return module.partition(".")[0]


def past_no_grad(
    run: Callable[[], Result], image: Tensor, value: Callable[[Result], Any]
) -> Result:
    """Give `run()`, done again if its `value` has lost the image's gradient.

    A `forward` that was written for deployment often runs under `no_grad` or `inference_mode`.
    """
    result = run()
    if image.requires_grad and torch.is_grad_enabled() and not value(result).requires_grad:
        # Code that counts on `no_grad` may do what autograd forbids. Then the first result stands.
        with suppress(RuntimeError), IgnoringNoGrad():
            return run()
    return result


class IgnoringNoGrad(TorchFunctionMode):
    """Inside the block, `torch.no_grad()` and `torch.inference_mode()` do nothing."""

    def __enter__(self) -> Self:
        self._switches = ExitStack()
        self._switches.enter_context(torch.inference_mode(False))  # it puts the modes back last
        super().__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._switches.close()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is torch._C._set_grad_enabled:
            return func(True)
        # Entering it is no call that we could intercept. It stays off after this call, for the
        # sake of TorchScript and custom autograd functions, whose calls we don't see either.
        if torch.is_inference_mode_enabled():
            self._switches.enter_context(torch.inference_mode(False))
        return func(*args, **(kwargs or {}))


def _laid_out(gradient: Tensor, layout: torch.memory_format) -> Tensor:
    # `contiguous` overlooks the stride of a dimension of size 1, which is the one misread.
    if gradient.is_contiguous(memory_format=layout) and gradient.stride(0) == gradient.numel():
        return gradient
    return gradient.clone(memory_format=layout)
