"""The one door for detectors of every library. Each family's own module does the work."""

import copy
from collections.abc import Sequence

from mart.detectors import torchvision_models
from mart.detectors.adapter import Adapter, checked_names
from mart.detectors.wrapped import Wrapped
from mart.errors import UserError

_FAMILIES = (torchvision_models,)


def as_detector(model: object, *, class_names: Sequence[str | None] | None = None) -> Adapter:
    """Put a model behind the `Detector` protocol. It is shared, and left as it was.

    Args:
        model: A detector of mart or torchvision, or a function from a list of images to a list of
            detections.
        class_names: The names of labels 1, 2, ..., in place of the model's own.
    """
    detector = model if isinstance(model, Adapter) else _adapt(model)
    if class_names is not None:
        detector = copy.copy(detector)  # the caller's adapter keeps its names
        detector.name_classes(checked_names(class_names))
    return detector


def _adapt(model: object) -> Adapter:
    for family in _FAMILIES:
        if (detector := family.adapt(model)) is not None:
            return detector
    if not callable(model):
        raise UserError(
            f"A {type(model).__name__} is no detector. Give a model, or a function from a list of "
            "images to a list of detections."
        )
    return Wrapped(model)
