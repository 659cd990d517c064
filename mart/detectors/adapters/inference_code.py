"""Differentiate code that was written only to detect.

Such code runs under `no_grad`, detaches or copies its results, and shifts its boxes in place. None
of that changes a value, but each would cut the gradient or make autograd fail.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from mart.bpda import name_of, stop_gradient, straight_through
from mart.detectors.adapters.true_gradients import IgnoringNoGrad, TrueGradients, calling_package
from mart.types import Detections

# These detach on purpose, as a Faster R-CNN does with its proposals.
_MEANING_THEIR_DETACHES = {"mart", "torch", "torchvision"}
# Libraries whose networks detach feature maps for the sake of training, in eval mode too.
_DETACHING_FOR_TRAINING = ("transformers", "ultralytics")
_LEAVING_TORCH = {Tensor.numpy, Tensor.__array__}
_SPLITS = {Tensor.chunk, Tensor.split, Tensor.unbind, torch.chunk, torch.split, torch.unbind}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor}
_DETACHES = {"detach", "data"}
_ROUNDINGS = {"round", "floor", "ceil", "trunc"}
_SWITCHING_OFF = {"detach_", "requires_grad_"}
# The steps of a backward pass that can divide 0 by 0.
_DIVIDING = ("Div", "Reciprocal", "Sqrt", "Pow", "Log")


def with_gradients(
    detect: Callable[[Sequence[Tensor]], list[Detections]], images: Sequence[Tensor]
) -> list[Detections]:
    """Give `detect(images)`, with boxes and scores that have the gradient of `images`."""
    if not (torch.is_grad_enabled() and any(image.requires_grad for image in images)):
        return detect(images)
    watcher = _GraphWatcher()
    try:
        with (
            saved_tensors_hooks(_copied, lambda saved: saved),
            TrueGradients(_DETACHING_FOR_TRAINING),
            watcher,
            _KeepingGradients(images),
            IgnoringNoGrad(),
        ):
            found = detect(images)
        return [{key: values.clone() for key, values in each.items()} for each in found]
    finally:
        watcher.detach_leftovers(images)


def _copied(saved: Tensor) -> Tensor:
    """Keep a copy for the backward pass, since the code may go on to change the tensor in place."""
    if isinstance(saved, nn.Parameter):
        return saved
    with torch._C.DisableTorchFunction():
        return saved.detach().clone()


class _KeepingGradients(TorchFunctionMode):
    """Lets the gradient of boxes and scores pass detaches, copies and roundings.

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
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        args, kwargs = _usable_by_autograd(func, args), kwargs or {}
        if isinstance(kwargs.get("out"), Tensor) and _holds_computed(args):
            others = {key: value for key, value in kwargs.items() if key != "out"}
            return kwargs["out"].copy_(func(*args, **others))
        if func in _CONSTRUCTORS and len(args) == 1 and _holds_computed(args):
            data = args[0] if isinstance(args[0], Tensor) else _stacked(args[0])
            return data.to(kwargs.get("device"), kwargs.get("dtype"), copy=func is torch.tensor)
        if not (args and isinstance(args[0], Tensor) and args[0].requires_grad):
            return func(*args, **kwargs)

        source, name = args[0], name_of(func)
        if func in _LEAVING_TORCH:  # as when the code draws or logs what it has found
            return func(source.detach(), *args[1:], **kwargs)
        if func in _SPLITS and (source.ndim < 4 or source.shape[1] == 3):  # but no feature map
            return tuple(_own_view(part, source) for part in func(*args, **kwargs))
        if source.is_leaf:  # a weight
            return func(*args, **kwargs)
        if name == "__deepcopy__":
            return source.clone()
        if name in _SWITCHING_OFF:
            return source
        if name not in _DETACHES and name.removesuffix("_") not in _ROUNDINGS:
            return func(*args, **kwargs)
        if self._is_picture_or_map(source) or calling_package() in _MEANING_THEIR_DETACHES:
            return func(*args, **kwargs)
        if name in _DETACHES:
            return source
        rounded = straight_through(func(stop_gradient(source).clone(), *args[1:], **kwargs), source)
        return source.copy_(rounded) if name.endswith("_") else rounded

    def _is_picture_or_map(self, tensor: Tensor) -> bool:
        has_the_sides = any(sides <= Counter(tensor.shape) for sides in self._sides)
        return tensor.ndim > 3 or has_the_sides


class _GraphWatcher(TorchFunctionMode):
    """Notes each tensor that joins the graph, and keeps NaN out of the gradient of divisions."""

    def __init__(self) -> None:
        super().__init__()
        self._computed: list[weakref.ref[Tensor]] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        tensor = args[0] if func is Tensor.__setitem__ else result
        with torch._C.DisableTorchFunction():
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                self._computed.append(weakref.ref(tensor if tensor._base is None else tensor._base))
                if tensor.ndim < 4 and tensor.grad_fn.name().startswith(_DIVIDING):
                    tensor.grad_fn.register_hook(_without_nan)
        return result

    def detach_leftovers(self, images: Sequence[Tensor]) -> None:
        """Take the graph off what the code has kept, such as a buffer, a track or a log."""
        with torch._C.DisableTorchFunction():
            given = {id(each) for image in images for each in (image, image._base)}
            for reference in self._computed:
                tensor = reference()
                if tensor is not None and not tensor.is_leaf and id(tensor) not in given:
                    tensor.detach_()


def _holds_computed(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_computed, value))
    return isinstance(value, Tensor) and not value.is_leaf


def _stacked(rows: Any) -> Tensor:
    """Join nested lists of single numbers, as `torch.tensor` would, but with their gradient."""
    if isinstance(rows, list | tuple):
        return torch.stack([_stacked(row) for row in rows])
    return rows.reshape(()).cpu() if isinstance(rows, Tensor) else torch.tensor(rows)


def _without_nan(gradients: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
    """One dropped row whose weights sum to 0 would otherwise spoil the whole image's gradient."""
    return tuple(None if each is None else each.masked_fill(each.isnan(), 0) for each in gradients)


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
