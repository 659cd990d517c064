"""Let gradients through the operations with which a defence hides them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FLAT = {"detach", "data", "round", "floor", "ceil", "trunc", "sign", "floor_divide"}
_FLAT |= {"round_", "floor_", "ceil_", "trunc_", "sign_", "__floordiv__"}
_LEAVING_TORCH = {"numpy", "__array__", "tolist"}
_QUESTIONS = {"shape", "size", "dim", "ndim", "dtype", "device", "is_floating_point", "__len__"}


def straight_through(value: Tensor, source: Tensor) -> Tensor:
    """Give `value`, with the gradient that `source` would have."""
    return value.detach() + (source - source.detach())


class BPDA(TorchFunctionMode):
    """Inside the block, what hides the gradient of `image` counts as the identity.

    No value changes. A detach or a rounding of a picture or a feature map passes the gradient on.
    Where the picture is taken through integers, NumPy or `no_grad`, the first picture that comes
    back gets the image's gradient. mart's own code is left alone: it detaches with good cause.

    Attributes:
        mended: How many such places the block has met.
    """

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.mended = 0
        self._image = image
        self._cut: Tensor | None = None  # the last picture with a gradient, while that is lost

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        source, kwargs = args[0] if args else None, kwargs or {}
        carries = isinstance(source, Tensor) and source.requires_grad
        if (not carries and self._cut is None) or calling_package() == "mart":
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        name = getattr(func, "__self__").__name__ if name == "__get__" else name  # noqa: B009
        if not carries:
            # What comes from NumPy shows first as an argument.
            before = self.mended, self._cut
            result = func(*map(self._rejoined, args[:1]), *args[1:], **kwargs)
            if name in _QUESTIONS:  # the picture itself is yet to be used
                self.mended, self._cut = before
            return self._rejoined(result)
        assert source is not None
        if name in _LEAVING_TORCH:
            self._cut = source if self._is_picture(source) else self._cut
            return func(source.detach(), *args[1:], **kwargs)
        is_map = source.ndim == 4 or self._is_picture(source)
        if name in _FLAT and is_map and torch.is_grad_enabled():
            self.mended += 1
            result = straight_through(func(source.detach().clone(), *args[1:], **kwargs), source)
            return source.copy_(result) if name.endswith("_") and name[0] != "_" else result
        result = func(*args, **kwargs)
        makes_another = name.endswith("_like") or name.startswith("new_")
        if self._is_picture(source) and self._is_picture(result) and not makes_another:
            is_cut = not result.requires_grad and result.dtype != torch.bool
            self._cut = source if is_cut else None
        return result

    def _is_picture(self, value: object) -> bool:
        """In any order of the axes, as NumPy's have their colours last; or a resized batch."""
        if not isinstance(value, Tensor):
            return False
        return {*self._image.shape[1:]} <= {*value.shape} or (value.ndim, *value.shape[1:2]) == (
            4,
            3,
        )

    def _rejoined(self, value: Any) -> Any:
        if self._cut is None or not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        alike = [each for each in (self._cut, self._image) if each.shape[-3:] == value.shape[-3:]]
        if not alike or value.requires_grad or not torch.is_grad_enabled():
            return value
        self.mended, self._cut = self.mended + 1, None
        source = alike[0].to(value)
        # It may have left as levels and come back as shares of 1.
        gain = (value.std() / source.detach().std()).nan_to_num(1, 1, 1)
        return straight_through(value, gain * source)


def calling_package() -> str:
    """For a torch function mode: whose code called the function."""
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__" and frame.f_back:  # this and other modes
        frame = frame.f_back
    caller: str = frame.f_globals.get("__name__", "")
    return caller.partition(".")[0]
