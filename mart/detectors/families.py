"""The one door for detectors of every library. Each family's own module does the work."""

import copy
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

from mart.detectors.adapter import Adapter, checked_names
from mart.detectors.adapters import onnx as onnx_adapter
from mart.detectors.adapters.alterations import is_overridden
from mart.detectors.adapters.any_module import Wrapped
from mart.detectors.adapters.torchvision import models as torchvision_models
from mart.detectors.adapters.torchvision import pickled_models
from mart.detectors.adapters.transformers import adapter as transformers_adapter
from mart.detectors.adapters.ultralytics import models as ultralytics_models
from mart.errors import UserError
from mart.storage.checkpoints import Checkpoint, as_checkpoint
from mart.storage.unpickling import read_inertly

_FAMILIES = (torchvision_models, transformers_adapter, ultralytics_models, onnx_adapter)
# How a `YOLO` and a pipeline of transformers run the network that they hold.
_WRAPPERS_METHODS = ("__call__", "predict", "preprocess", "_forward", "postprocess")


def as_detector(model: object, *, class_names: Sequence[str | None] | None = None) -> Adapter:
    """Put a model behind the `Detector` protocol. It is shared, and left as it was.

    Args:
        model: A detector of mart, torchvision, transformers or ultralytics, the path of an ONNX
            file, or a function from a list of images to a list of detections.
        class_names: The names of labels 1, 2, ..., in place of the model's own.
    """
    detector = model if isinstance(model, Adapter) else _adapt(model)
    if class_names is not None:
        detector = copy.copy(detector)  # the caller's adapter keeps its names
        detector.name_classes(checked_names(class_names))
    return detector


def from_factory(*, factory: str | None) -> Adapter:
    """Give what the function with this dotted name returns."""
    if factory is None:
        raise UserError("factory= must be set, to a function such as my_package.build.")
    try:
        build = resolve_name(str(factory))
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"factory={factory} can't be imported ({error}). Name a function as "
            "my_package.build, with its package installed or on PYTHONPATH."
        ) from error
    if not callable(build):
        raise UserError(f"factory={factory} must be a function that returns the detector.")
    return as_detector(build())


def open_weights(path: Path) -> Checkpoint:
    """Open the weights of any family, with what the file says of their model. Runs no code."""
    if (checkpoint := onnx_adapter.read(path)) is not None:
        return checkpoint
    content = read_inertly(path)
    checkpoint = ultralytics_models.read(content, path) or as_checkpoint(content, path)
    checkpoint = pickled_models.read_settings(content, checkpoint, path)
    if checkpoint.architecture is None:
        checkpoint.model_settings |= torchvision_models.settings_of_file(path)
    return checkpoint


def _adapt(model: object) -> Adapter:
    for family in _FAMILIES:
        if (detector := family.adapt(model)) is not None:
            if callable(model) and detector.network is not model:
                _require_stock_wrapper(model)
            return detector
    if isinstance(model, str | Path):
        raise UserError(f"{model} is no ONNX file. Open it with mart.load_detector.")
    if not callable(model):
        raise UserError(
            f"A {type(model).__name__} is no detector. Give a model, or a function from a list of "
            "images to a list of detections."
        )
    return Wrapped(model)


def _require_stock_wrapper(wrapper: object) -> None:
    for method in _WRAPPERS_METHODS:
        if is_overridden(wrapper, method):
            raise UserError(
                f"This {type(wrapper).__name__} has its own {method}, and mart would run only the "
                "network inside it. Give a function that calls it, or give its .model, with your "
                "change as defense= or as a hook on that."
            )
