"""BPDA: let gradients through the operations with which a defence hides them.

The backward pass differentiable approximation is from Athalye et al. (2018), "Obfuscated Gradients
Give a False Sense of Security". The forward pass stays as it is, and the backward pass takes each
such operation for the identity. Here nobody has to point those operations out, since `BPDA` sees
every call of torch.

It sees mart's own calls too. So where mart cuts the gradient of a picture or a feature map on
purpose, it says so with `stop_gradient` or `no_bpda`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Rises when BPDA gives other gradients. It is in the journal's key of each attack that uses BPDA.
BPDA_REVISION = 1

# Operations whose gradient is zero, or missing.
_FLAT = {"detach", "data", "round", "floor", "ceil", "trunc", "sign", "floor_divide"}
_FLAT |= {"round_", "floor_", "ceil_", "trunc_", "sign_", "__floordiv__"}
_LEAVING_TORCH = {"numpy", "__array__", "tolist"}

_active: ContextVar[tuple["BPDA", ...]] = ContextVar("active_bpda", default=())


@contextmanager
def no_bpda() -> Iterator[None]:
    """Give the operations in this block their true gradient, even inside a `BPDA` block."""
    token = _active.set(())
    try:
        yield
    finally:
        _active.reset(token)


def stop_gradient(tensor: Tensor) -> Tensor:
    """Detach `tensor`, in a way that `BPDA` doesn't undo."""
    with no_bpda():
        return tensor.detach()


def straight_through(value: Tensor, source: Tensor) -> Tensor:
    """Give `value`, with the gradient that `source` would have (Bengio et al., 2013)."""
    return stop_gradient(value) + (source - stop_gradient(source))


class BPDA(TorchFunctionMode):
    """Inside the block, what hides the gradient of `image` (C, H, W) counts as the identity.

    No value changes. There are two cases:

    - A picture or a feature map is detached or rounded. The result gets its gradient at once.
    - A picture is taken through integers, NumPy or `no_grad`, where autograd can't follow. The
      first float picture that comes back gets its gradient.

    Attributes:
        replaced: How many such places the block has met.
    """

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.replaced = 0
        self._image = image
        self._sides = Counter(image.shape[1:])
        self._size = 3 * image.shape[1] * image.shape[2]  # of its colours
        self._lost: Tensor | None = None  # in the second case, the picture that has not come back

    def __enter__(self) -> Self:
        self._token = _active.set((*_active.get(), self))
        super().__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        _active.reset(self._token)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if self not in _active.get():
            return func(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and args[0].requires_grad:
            return self._call_with_gradient(func, args[0], args[1:], kwargs)
        if self._lost is not None:
            return self._call_while_lost(func, args, kwargs)
        return func(*args, **kwargs)

    def _call_with_gradient(
        self,
        func: Callable[..., Any],
        source: Tensor,
        others: Sequence[object],
        kwargs: dict[str, object],
    ) -> object:
        """Make a call whose first argument, `source`, has a gradient that the call may cut."""
        name = name_of(func)
        if name in _LEAVING_TORCH:
            if self._is_picture(source):
                self._lost = source
            return func(stop_gradient(source), *others, **kwargs)

        if name in _FLAT and torch.is_grad_enabled() and self._is_picture_or_map(source):
            self.replaced += 1
            value = func(stop_gradient(source).clone(), *others, **kwargs)
            result = straight_through(value, source)
            is_in_place = name.endswith("_") and not name.startswith("_")
            return source.copy_(result) if is_in_place else result

        result = func(source, *others, **kwargs)
        only_takes_the_shape = name.endswith("_like") or name.startswith("new_")
        if self._is_picture(source) and self._is_picture(result) and not only_takes_the_shape:
            is_cut = not result.requires_grad and result.dtype != torch.bool
            self._lost = source if is_cut else None
        return result

    def _call_while_lost(
        self, func: Callable[..., Any], args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        """Look for the lost picture in the result, and in the argument: it may be from NumPy."""
        if not args or name_of(func) in _LEAVING_TORCH:
            return self._reattached(func(*args, **kwargs))
        before = self.replaced, self._lost
        result = func(self._reattached(args[0]), *args[1:], **kwargs)
        if not _has_gradient(result):  # it only asked for the shape, say, so the search goes on
            self.replaced, self._lost = before
        return self._reattached(result)

    def _reattached(self, value: object) -> object:
        """If `value` is the lost picture coming back, give it that one's gradient."""
        if self._lost is None or not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        if value.requires_grad or not torch.is_grad_enabled():
            return value
        alike = [each for each in (self._lost, self._image) if each.shape[-3:] == value.shape[-3:]]
        if not alike:
            return value
        self.replaced += 1
        self._lost = None
        with no_bpda():
            source = alike[0].to(value)
            # It may have left as 8-bit levels, and come back on a scale of 0 to 1.
            gain = (value.std() / source.detach().std()).nan_to_num(1, 1, 1)
            return straight_through(value, gain * source)

    def _is_picture_or_map(self, tensor: Tensor) -> bool:
        return tensor.ndim == 4 or self._is_picture(tensor)

    def _is_picture(self, value: object) -> bool:
        """Whether it has the image's sides, on any axes, or is a batch of resized pictures."""
        if not isinstance(value, Tensor):
            return False
        is_colour_batch = value.ndim == 4 and value.shape[1] == 3
        if is_colour_batch or self._sides <= Counter(value.shape):
            return True
        # A square picture that was reshaped or widened has one such axis left. So has a table of
        # 300 boxes beside a picture of 300 by 300, which is why that alone is not enough.
        has_the_sides = all(side in value.shape for side in self._sides)
        has_colours = value.ndim == 3 and len(value) == 3
        return has_the_sides and (has_colours or value.numel() == self._size)


def _has_gradient(result: object) -> bool:
    parts = result if isinstance(result, tuple | list) else [result]
    return any(isinstance(each, Tensor) and each.requires_grad for each in parts)


def name_of(func: Any) -> str:
    """Give the name of a function, or of a property such as `Tensor.data`."""
    name: str = getattr(func, "__name__", "")
    if name == "__get__":
        name = func.__self__.__name__
    return name
