"""The `defense` that `mart.evaluate` is given, in front of its detector."""

from collections.abc import Callable, Sequence

from torch import Tensor

from mart.detectors import Defended
from mart.detectors.adapter import Adapter
from mart.errors import UserError
from mart.storage.fingerprints import named_settings
from mart.storage.results import Settings

Transform = Callable[[Tensor], Tensor]


def defended(
    detector: Adapter, defense: Transform | Sequence[Transform] | None
) -> tuple[Adapter, Settings]:
    """Give the detector behind the transforms, and all of its defences by name."""
    transforms: Sequence[Transform] = []
    if isinstance(defense, Sequence):
        transforms = defense
    elif defense is not None:
        transforms = [defense]
    for transform in reversed(transforms):
        if not callable(transform) or isinstance(transform, type):
            raise UserError(f"defense={transform!r} is no transform, such as detectors.Jpeg(75).")
        detector = Defended(detector, transform)
    settings: Settings = {}
    for layer in detector.modules():  # the model may have come with defences of its own
        if isinstance(layer, Defended):
            settings |= named_settings(layer.transform)
    return detector, settings
