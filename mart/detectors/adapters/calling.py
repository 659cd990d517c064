"""Give a user's module or function the images in the form that it takes."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mart.detectors.adapters.float32 import in_own_precision
from mart.errors import UserError
from mart.runtime.randomness import seeded

_LONGEST_CAUSE = 200  # letters: some errors print a whole model
_HOW_IT_IS_CALLED = (
    "It must take a list of images (3, H, W), or a batch (B, 3, H, W), and give a list with a dict "
    "of boxes, scores and labels for each. If it only holds a YOLO or a transformers model, give "
    "that model itself."
)


class Caller:
    """Calls `detector` with a list of images, or with a batch if its first call shows that need.

    The images are copies, because a function may well normalise in place.
    """

    def __init__(self, detector: Callable[..., Any], network: nn.Module) -> None:
        self._detector, self._network = detector, network
        self._form: Callable[[Sequence[Tensor]], object] | None = None

    def detect(self, images: Sequence[Tensor]) -> object:
        # A compiled part would hide its calls from us, and compile anew for each kind of pass.
        with torch.compiler.set_stance("force_eager"):
            if self._form is None:
                return self._first_call(images)
            return in_own_precision(self._form, images, self._network)

    def _first_call(self, images: Sequence[Tensor]) -> object:
        try:
            found = in_own_precision(self._as_a_list, images, self._network)
        except (AssertionError, AttributeError, TypeError, ValueError) as error:
            if self._answers_a_batch(images[0]):
                self._form = self._as_batches
                return self.detect(images)
            if isinstance(error, AssertionError | ValueError):  # it has said what it wants
                raise
            cause = textwrap.shorten(f"{type(error).__name__}: {error}", _LONGEST_CAUSE)
            raise UserError(
                f"The detector failed on a list of images ({cause}). {_HOW_IT_IS_CALLED}"
            ) from error
        self._form = self._as_a_list
        return found

    def _answers_a_batch(self, image: Tensor) -> bool:
        """A function for a single image would not give a list of one result."""
        try:
            with seeded(0, image.device):
                found = in_own_precision(self._as_one_batch, [image], self._network)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the user's code has its own kinds
            return False
        return isinstance(found, list | tuple) and len(found) == 1

    def _as_a_list(self, images: Sequence[Tensor]) -> object:
        return self._detector([image.clone() for image in images])

    def _as_one_batch(self, images: Sequence[Tensor]) -> Any:
        found = self._detector(torch.stack(list(images)))
        # One dict for the whole batch has boxes (B, N, 4).
        is_stacked = isinstance(found, Mapping) and any(
            getattr(each, "ndim", 0) == 3 and each.shape[::2] == (1, 4) for each in found.values()
        )
        return [{key: each[0] for key, each in found.items()}] if is_stacked else found

    def _as_batches(self, images: Sequence[Tensor]) -> object:
        """One by one, since the images may differ in size."""
        return [each for image in images for each in self._as_one_batch([image])]
