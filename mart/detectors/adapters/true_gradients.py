"""Make the gradient for an image the true one, without touching the model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mart.bpda import calling_package

Result = TypeVar("Result")


def true_gradients(
    model: nn.Module, pixels: Tensor, detaching_library: str | None = None
) -> AbstractContextManager[object]:
    """Wrap a pass of `model` in this. It acts only while an attack differentiates.

    Args:
        detaching_library: Whose detaches to undo. A user's own may be what makes a gradient work.
    """
    is_attacked = pixels.requires_grad and torch.is_grad_enabled() and not model.training
    return _TrueGradients(detaching_library) if is_attacked else nullcontext()


class _TrueGradients(TorchFunctionMode):
    def __init__(self, detaching_library: str | None) -> None:
        super().__init__()
        self._library = detaching_library

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Decoders detach between their layers to steady training, and do so in eval mode too.
        if func is Tensor.detach and torch.is_grad_enabled() and calling_package() == self._library:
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
        # It may do there what autograd forbids.
        with suppress(RuntimeError), _IgnoringNoGrad():
            return run()
    return result


class _IgnoringNoGrad(TorchFunctionMode):
    """Inside the block, `torch.no_grad()` and `torch.inference_mode()` do nothing."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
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
