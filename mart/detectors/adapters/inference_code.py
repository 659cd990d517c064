"""Differentiate code that was written only to detect.

Such code runs under `no_grad`, detaches its results, and shifts its boxes in place. None of that
changes a value, but each would cut the gradient or make autograd fail.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from mart.bpda import name_of, stop_gradient, straight_through
from mart.detectors.adapters.true_gradients import IgnoringNoGrad, TrueGradients, calling_package

# These detach on purpose, as a Faster R-CNN does with its proposals.
_MEANING_THEIR_DETACHES = {"mart", "torch", "torchvision"}
# Libraries whose networks detach feature maps for the sake of training, in eval mode too.
_DETACHING_FOR_TRAINING = ("transformers", "ultralytics")
_LEAVING_TORCH = {Tensor.numpy, Tensor.__array__}
_SPLITS = {Tensor.chunk, Tensor.split, Tensor.unbind, torch.chunk, torch.split, torch.unbind}
_ROUNDINGS = {Tensor.round, torch.round}


@contextmanager
def differentiable(images: Sequence[Tensor]) -> Iterator[None]:
    """Inside the block, boxes and scores that are computed from `images` keep their gradient."""
    if not (torch.is_grad_enabled() and any(image.requires_grad for image in images)):
        yield
        return
    with (
        saved_tensors_hooks(_copied, lambda saved: saved),
        TrueGradients(_DETACHING_FOR_TRAINING),
        _KeepingGradients(images),
        IgnoringNoGrad(),
    ):
        yield


def _copied(saved: Tensor) -> Tensor:
    """Keep a copy for the backward pass, since the code may go on to change the tensor in place."""
    if isinstance(saved, nn.Parameter):
        return saved
    with torch._C.DisableTorchFunction():
        return saved.detach().clone()


class _KeepingGradients(TorchFunctionMode):
    """Lets the gradient of boxes and scores pass detaches and roundings.

    Pictures and feature maps are left to `BPDA`, which the probe turns on only where it helps.
    """

    def __init__(self, images: Sequence[Tensor]) -> None:
        super().__init__()
        self._sides = [Counter(image.shape[1:]) for image in images]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        args = _usable_by_autograd(func, args)
        if not (args and isinstance(args[0], Tensor) and args[0].requires_grad):
            return func(*args, **kwargs)

        source = args[0]
        if func in _LEAVING_TORCH:  # as when the code draws or logs what it has found
            return func(source.detach(), *args[1:], **kwargs)
        if func in _SPLITS and source.ndim < 4:
            return tuple(_own_view(part, source) for part in func(*args, **kwargs))
        is_detach = func is Tensor.detach or name_of(func) == "data"
        if not (is_detach or func in _ROUNDINGS) or self._is_picture_or_map(source):
            return func(*args, **kwargs)
        if calling_package() in _MEANING_THEIR_DETACHES:
            return func(*args, **kwargs)
        if is_detach:
            return source
        return straight_through(func(stop_gradient(source), *args[1:], **kwargs), source)

    def _is_picture_or_map(self, tensor: Tensor) -> bool:
        has_the_sides = any(sides <= Counter(tensor.shape) for sides in self._sides)
        return tensor.ndim > 3 or has_the_sides


def _usable_by_autograd(func: Callable[..., object], args: Sequence[Any]) -> Sequence[Any]:
    """Copy what was made under `inference_mode`, such as the anchors that a YOLO keeps."""
    if not any(isinstance(each, Tensor) and each.requires_grad for each in args):
        return args
    name = name_of(func)
    writes_to_first = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return [
        each.clone()
        if isinstance(each, Tensor) and each.is_inference() and (place or not writes_to_first)
        else each
        for place, each in enumerate(args)
    ]


def _own_view(part: Tensor, whole: Tensor) -> Tensor:
    """Autograd forbids changing one part of a split in place, but allows it for a single view."""
    return whole.as_strided(part.shape, part.stride(), part.storage_offset())
