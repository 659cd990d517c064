"""Make the gradient for an image the true one, without touching the model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mart.unmasking import LEAVING_TORCH


def true_gradients(model: nn.Module, pixels: Tensor) -> AbstractContextManager[object]:
    """Wrap a pass of `model` in this. It acts only while an attack differentiates."""
    is_attacked = pixels.requires_grad and torch.is_grad_enabled() and not model.training
    return _TrueGradients() if is_attacked else nullcontext()


class _TrueGradients(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Decoders detach between their layers to steady training, and do so in eval mode too.
        if func is Tensor.detach and torch.is_grad_enabled():
            return args[0]
        if getattr(func, "__name__", "") in LEAVING_TORCH:  # which counts on such a detach
            args = args[0].detach(), *args[1:]
        output = func(*args, **(kwargs or {}))
        # On a CPU, BatchNorm in eval mode misreads some strides of a lone image's gradient.
        if func is F.batch_norm and output.requires_grad and output.is_cpu and len(output) == 1:
            layout = torch.contiguous_format if output.is_contiguous() else torch.channels_last
            output.register_hook(lambda gradient: _laid_out(gradient, layout))
        return output


def _laid_out(gradient: Tensor, layout: torch.memory_format) -> Tensor:
    # `contiguous` overlooks the stride of a dimension of size 1, which is the one misread.
    if gradient.is_contiguous(memory_format=layout) and gradient.stride(0) == gradient.numel():
        return gradient
    return gradient.clone(memory_format=layout)
