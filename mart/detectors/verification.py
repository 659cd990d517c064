"""Check, before any long work, that a detector's adapters give its models' own detections."""

from typing import Any, Protocol

from torch import Tensor, nn

from mart.detectors.adapters.by_parts import ByParts
from mart.types import Detector, Target

_PICTURES_LOOKED_AT = 16
_WIDEST_ORDINARY = 2.5  # width over height


class _Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[Tensor, Target]: ...


def verify(detector: Detector, image: Tensor) -> None:
    """Check each library's model in `detector` on one picture, at the cost of two passes.

    Give every rank the same one, from `ordinary_picture`.
    """
    for part in _adapters_in(detector):
        part.verify(image)


def ordinary_picture(data: _Samples) -> Tensor:
    """Give the first picture of a data set that is no thin strip, if one comes early.

    A Faster R-CNN keeps the RoI scales of the first picture that it sees. It works them out from
    the height, and a strip is mostly padding, so its scales would spoil all other pictures.
    """
    for index in range(min(len(data), _PICTURES_LOOKED_AT)):
        image = data[index][0]
        if image.shape[-1] <= _WIDEST_ORDINARY * image.shape[-2]:
            return image
    return data[0][0]


def runs_as_it_is(detector: Detector) -> bool:
    """Whether a library's model in `detector` holds a hook or other code of the user's."""
    return any(part.alterations() for part in _adapters_in(detector))


def precision_used(detector: Detector, asked: str) -> str:
    """Give the precision of a finished test. A model's own `forward` runs in float32."""
    return "32" if any(part.ran_own_forward for part in _adapters_in(detector)) else asked


def _adapters_in(detector: Detector) -> list[ByParts[Any]]:
    parts = detector.modules() if isinstance(detector, nn.Module) else ()
    return [part for part in parts if isinstance(part, ByParts)]
