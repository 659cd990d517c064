"""Check, before any long work, that a detector's adapters give its models' own detections."""

from typing import Any

from torch import Tensor, nn

from mart.detectors.adapters.by_parts import ByParts

_PICTURES_LOOKED_AT, _WIDEST_ORDINARY = 16, 2.5


def verify(detector: object, image: Tensor) -> None:
    """Check each library's model in `detector` on one picture, at the cost of two passes.

    Give every rank the same one, from `ordinary_picture`.
    """
    for part in _adapters_in(detector):
        part.verify(image)


def ordinary_picture(data: Any) -> Tensor:
    """Give the first picture of a data set that is no thin strip, if one comes early.

    A Faster R-CNN keeps the RoI scales of the first picture that it sees. It works them out from
    the height, and a strip is mostly padding, so its scales would spoil all other pictures.
    """
    for index in range(min(len(data), _PICTURES_LOOKED_AT)):
        image: Tensor = data[index][0]
        if image.shape[-1] <= _WIDEST_ORDINARY * image.shape[-2]:
            return image
    first: Tensor = data[0][0]
    return first


def runs_as_it_is(detector: object) -> bool:
    """Whether a library's model in `detector`, or a part of one, is altered."""
    return any(part.alterations() for part in _adapters_in(detector))


def precision_used(detector: object, asked: str) -> str:
    """Give the precision of a finished test. A model's own `forward` runs in float32."""
    return "32" if any(part.ran_own_forward for part in _adapters_in(detector)) else asked


def _adapters_in(detector: object) -> list[ByParts[Any]]:
    parts = detector.modules() if isinstance(detector, nn.Module) else ()
    return [part for part in parts if isinstance(part, ByParts)]
