"""Take a model or a file of weights of any family, by asking each registered family in turn."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch import nn

from mart.detectors.adapter import Adapter, Blueprint, checked_names
from mart.detectors.adapters.alterations import is_overridden
from mart.detectors.adapters.any_module import Wrapped
from mart.detectors.adapters.float32 import in_float32
from mart.detectors.adapters.graphs import GraphDetector, is_graph
from mart.detectors.adapters.torchvision.scripted import ScriptedDetector, is_scripted_detector
from mart.detectors.adapters.wrappers import (
    declares,
    model_inside,
    weights_prefix,
    with_plain_parts,
)
from mart.detectors.registry import StateDict, families, family_libraries
from mart.errors import UserError
from mart.storage.checkpoints import Checkpoint, as_checkpoint
from mart.storage.unpickling import read_inertly

# The methods by which libraries' predictors and pipelines run the network that they hold.
_PREDICTOR_METHODS = ("__call__", "predict", "preprocess", "_forward", "postprocess")
_ALL_LAYERS = 5


def as_detector(model: object, *, class_names: Sequence[str | None] | None = None) -> Adapter:
    """Put a model behind the `Detector` protocol. It is shared, and left as it was.

    A library's model in half precision is copied to float32.

    Args:
        model: A detector of mart, torchvision, transformers or ultralytics, the path of an ONNX
            file, or a module or function from a list of images to a list of detections. A wrapper
            that only passes calls on, such as `DataParallel`, stands for the model inside it.
        class_names: The names of labels 1, 2, ..., in place of the model's own.
    """
    detector = in_float32(_adapt(model, class_names), keep_float64=True)
    if class_names is not None:
        detector = copy.copy(detector)  # the caller's adapter keeps its names
        detector.name_classes(checked_names(class_names))
    return detector


def from_factory(*, factory: str | None, trainable_backbone_layers: int | None = None) -> Adapter:
    """Call the function with this dotted name, and adapt the model that it returns.

    Args:
        trainable_backbone_layers: 5 lets all layers learn, and None those that it leaves unfrozen.
    """
    if trainable_backbone_layers not in (None, _ALL_LAYERS):
        raise UserError(
            f"trainable_backbone_layers={trainable_backbone_layers} must be 5 for all layers, or "
            "null for those that your function leaves unfrozen."
        )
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
    detector = in_float32(as_detector(build()))
    if trainable_backbone_layers is not None:
        _unfreeze(detector.network)
    return detector


def open_weights(path: Path) -> Checkpoint:
    """Open the weights of any family, with what the file says of their model. Runs no code."""
    for family in families():
        checkpoint = family.read_file(path) if family.read_file else None
        if checkpoint is not None:
            return checkpoint
    content = read_inertly(path, [family.library for family in families() if family.read_pickle])
    for family in families():
        checkpoint = family.read_pickle(content, path) if family.read_pickle else None
        if checkpoint is not None:
            return checkpoint
    checkpoint = as_checkpoint(content, path)
    for family in families():
        if family.describe_weights and checkpoint.architecture is None:
            checkpoint = family.describe_weights(checkpoint, content, path)
    return checkpoint


def count_outputs(weights: StateDict) -> int | None:
    """Give the number of classes with the background, if a family can read it from the weights."""
    counts = (family.count_outputs(weights) for family in families() if family.count_outputs)
    return next((count for count in counts if count is not None), None)


def count_channels(weights: StateDict) -> int | None:
    """Give the number of input channels, if a family can read it from the weights."""
    counts = (family.count_channels(weights) for family in families() if family.count_channels)
    return next((count for count in counts if count is not None), None)


def restore(
    network: nn.Module, checkpoint: Checkpoint, path: Path, config: Mapping[str, object]
) -> Blueprint:
    """Set on the network what the checkpoint holds beside its weights. See `Family.restore`."""
    restored: Blueprint = {}
    for family in families():
        if family.restore:
            restored |= family.restore(network, checkpoint, path, config)
    return restored


def _unfreeze(network: nn.Module) -> None:
    """Let torch's layers learn. Another frozen parameter is a constant, such as a mean colour."""
    for layer in network.modules():
        kinds = [kind for kind in type(layer).__mro__ if kind is not nn.Module]
        if not any(kind.__module__.startswith("torch.nn.modules.") for kind in kinds):
            continue
        for weight in layer.parameters(recurse=False):
            if weight.is_floating_point() and not weight.is_inference():
                weight.requires_grad_(True)


def _adapt(model: Any, class_names: Sequence[str | None] | None) -> Adapter:
    detector = _of_a_family(model)
    if detector is not None:
        return detector
    if isinstance(model, str | Path):
        raise UserError(f"{model} is no ONNX file. Open it with mart.load_detector.")
    if is_graph(model):
        return ScriptedDetector(model) if is_scripted_detector(model) else GraphDetector(model)
    if not callable(model):
        raise UserError(
            f"A {type(model).__name__} is no detector. Give a model, or a function from a list of "
            "images to a list of detections."
        )
    inner = model_inside(model)
    if inner is None:
        return Wrapped(model)
    if class_names is None and declares(model, "class_names"):
        class_names = model.class_names
    detector = copy.copy(as_detector(inner, class_names=class_names))
    detector.weights_prefix = weights_prefix(model, inner) + detector.weights_prefix
    return detector


def _of_a_family(model: object) -> Adapter | None:
    if isinstance(model, nn.Module) and _is_known(model):
        model = with_plain_parts(model)
    if isinstance(model, Adapter):
        return model
    for family in families():
        detector = family.adapt(model)
        if detector is None:
            continue
        if callable(model) and detector.network is not model:
            _require_stock_predictor(model)
        return detector
    return None


def _is_known(model: nn.Module) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    return isinstance(model, Adapter) or bool(packages & family_libraries())


def _require_stock_predictor(predictor: object) -> None:
    for method in _PREDICTOR_METHODS:
        if is_overridden(predictor, method):
            raise UserError(
                f"This {type(predictor).__name__} has its own {method}, and mart would run only "
                "the network inside it. Give a function that calls it, or give its .model, with "
                "your change as defense= or as a hook on that."
            )
