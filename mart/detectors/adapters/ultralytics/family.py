"""Adapt an ultralytics model, read the files of its trainer, and build the models in them.

Such a file pickles the whole model. It is read as plain values, and the model is built anew from
its list of layers, so nothing in the file runs.
"""

import copy
import json
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec
import numpy as np
import torch
from PIL import Image
from torch import nn

from mart.detectors.adapter import Adapter, require_colours
from mart.detectors.adapters.dry_build import MOST_REPEATS, dry_build
from mart.detectors.adapters.letterbox import MOST_DETECTIONS
from mart.detectors.adapters.temporary import with_attributes
from mart.detectors.adapters.ultralytics.adapter import LOSS_GAINS, YoloDetector, arguments_of
from mart.detectors.registry import Family
from mart.errors import UserError
from mart.storage.checkpoints import MOST_CLASSES, Checkpoint, checked_checkpoint, require_type
from mart.storage.unpickling import MOST_LAYERS, layers_of, require_plain, weights_of

_HEADS = ("Detect", "v10Detect")
# ultralytics hands a model's `activation` to `eval`, so it may only name a layer of torch.
_ACTIVATION = re.compile(r"(torch\.)?nn\.[A-Z]\w*\([\d., ]*(inplace=)?(True|False)?\)")
_MOST_ROWS = 1_000
_Word = Annotated[str, msgspec.Meta(max_length=200)]
# A layer: its inputs, its repeats, its kind and its arguments.
_Row = tuple[int | list[int], int, str, list[float | bool | _Word | list[Any] | None]]


class _Layers(TypedDict):
    """What a model's YAML may hold."""

    backbone: Annotated[list[_Row], msgspec.Meta(max_length=_MOST_ROWS)]
    head: Annotated[list[_Row], msgspec.Meta(min_length=1, max_length=_MOST_ROWS)]
    nc: Annotated[int, msgspec.Meta(le=MOST_CLASSES)]
    channels: NotRequired[int]
    depth_multiple: NotRequired[float]
    scales: NotRequired[dict[str, tuple[float, float, float]] | None]
    activation: NotRequired[_Word | None]


class _Blueprint(TypedDict):
    layers: _Layers
    gains: NotRequired[dict[str, float]]  # of the loss terms
    activations: NotRequired[dict[str, str]]  # the kind of each, by its path in the pickled model


def _adapt(model: Any) -> Adapter | None:
    if not any(kind.__module__.startswith("ultralytics.") for kind in type(model).__mro__):
        return None
    # A `YOLO` holds the `DetectionModel`.
    network = model if hasattr(type(model), "init_criterion") else model.model
    if not isinstance(network, nn.Module):
        raise UserError("This YOLO holds an exported model. Give its .pt or .onnx file instead.")
    layers: Any = network.model
    kinds = type(layers[-1]).__mro__  # a user's own head counts as the one that it extends
    head = next((kind for kind in kinds if kind.__module__.startswith("ultralytics.")), kinds[0])
    _require_detection_head(head.__name__)
    size = _longer_side(arguments_of(network))
    return YoloDetector(network, max_size=size, nms=not layers[-1].end2end)


def _read_pickle(content: object, path: Path) -> Checkpoint | None:
    """Give the model in what `read_inertly` found, if ultralytics saved it."""
    if not isinstance(content, Mapping):
        return None
    model = content.get("ema") or content.get("model")
    if not type(model).__module__.startswith("ultralytics."):
        return None
    try:
        stored = _stored_by_trainer(model, content.get("train_args"), path)
        return checked_checkpoint(stored, path)
    except UserError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{path} holds no YOLO as ultralytics saves it ({error}).") from error


def _stored_by_trainer(model: Any, train_args: Any, path: Path) -> dict[str, object]:
    """Give the fields of a `Checkpoint`, yet unchecked, from the placeholder of a model."""
    own = vars(model)
    arguments = {**arguments_of(model), **(train_args or {})}
    names, layers = own.get("names") or {}, own.get("yaml") or {}
    blueprint = {
        # A `yaml_file` names a folder of whoever trained the model.
        "layers": {key: value for key, value in dict(layers).items() if key != "yaml_file"},
        "gains": {name: arguments.get(name, gain) for name, gain in LOSS_GAINS.items()},
        "activations": {
            place: type(layer).__name__
            for place, layer in layers_of(model)
            if type(layer).__module__ == nn.ReLU.__module__
        },
    }
    require_plain([names, blueprint, arguments.get("imgsz")], str(path), objects=True)
    names = [names[key] for key in sorted(names)] if isinstance(names, Mapping) else names
    return {
        "state_dict": weights_of(model),
        "class_names": [str(name) for name in names] or None,
        "architecture": "yolo",
        "model_settings": {"max_size": _longer_side(arguments)},
        "blueprint": json.loads(json.dumps(blueprint, default=lambda _placeholder: None)),
    }


def yolo(
    *,
    arch: str | None = None,
    num_classes: int | None = None,
    channels: int = 3,
    max_size: int = 640,
    detections_per_image: int = MOST_DETECTIONS,
    nms: bool = True,
    saved: Checkpoint | None = None,
) -> YoloDetector:
    """Build the YOLO that `saved` describes, or else `arch`, with random weights.

    Args:
        arch: One of ultralytics' YAML names, such as `yolo11n.yaml`, or a file like those.
        num_classes: With the background.
    """
    require_colours("yolo", channels)
    tasks = _import_quietly()
    blueprint = (saved and saved.blueprint) or {"layers": _layers_of_arch(tasks, arch)}
    require_plain(blueprint, "The YOLO's list of layers")
    require_type(blueprint, _Blueprint, "The YOLO's list of layers")
    _require_known_layers(tasks, blueprint["layers"])
    model = _built(tasks, blueprint["layers"], num_classes and num_classes - 1)
    model.args = blueprint.get("gains", {})
    built = {path: type(layer).__name__ for path, layer in layers_of(model)}
    for path, kind in blueprint.get("activations", {}).items():
        if built.get(path, kind) != kind:
            raise UserError(
                f"The weights' {path} is a {kind}, but their list of layers gives a {built[path]}. "
                "Load this model yourself, and give it as model=python or to mart.evaluate."
            )
    if saved is not None and not any(".bn." in key for key in saved.state_dict):
        model.end2end = not any(".cv2.0.2." in key for key in saved.state_dict)
        nms = nms and not model.end2end
        model.fuse(verbose=False)  # as it was when it was saved, with one head
    return YoloDetector(
        model, max_size=max_size, detections_per_image=detections_per_image, nms=nms
    )


def _built(tasks: Any, layers: _Layers, classes: int | None) -> Any:
    """Build the `DetectionModel`, after a dry build has shown that it fits in memory."""
    layers = {**layers, "nc": classes or layers["nc"]}
    channels, activation = layers.get("channels", 3), tasks.Conv.default_act
    try:
        with dry_build("The YOLO's list of layers"):
            outline = tasks.BaseModel()
            outline.model, outline.save = tasks.parse_model(copy.deepcopy(layers), channels, False)
            outline.predict(torch.zeros(2, channels, 256, 256))  # ultralytics measures its strides
        return tasks.DetectionModel(layers, channels, verbose=False)
    except UserError:
        raise
    except Exception as error:  # each layer has its own kinds
        raise UserError(f"ultralytics can't build the YOLO's list of layers ({error}).") from error
    finally:
        tasks.Conv.default_act = activation  # a build that fails leaves its own for all models


def _import_quietly() -> Any:
    """Give the module `ultralytics.nn.tasks`, without the side effects of importing it.

    The import would look for the network, write a settings file and patch other libraries.
    """
    if "ultralytics.nn.tasks" not in sys.modules:
        quiet = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
        with (
            tempfile.TemporaryDirectory() as folder,
            _environment(quiet | {"YOLO_CONFIG_DIR": folder}),
            with_attributes(torch, save=torch.save),
            with_attributes(Image, open=Image.open),  # its own installs a package on a bad picture
            np.printoptions(),
            warnings.catch_warnings(),
        ):
            try:
                import ultralytics.nn.tasks  # noqa: F401
            except ImportError as error:
                raise UserError(
                    f'model=yolo needs an extra: pip install ".[yolo]" ({error}).'
                ) from error
    return sys.modules["ultralytics.nn.tasks"]


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these inside the block, and afterwards undo all changes, also those of the block."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _layers_of_arch(tasks: Any, arch: str | None) -> Any:
    if arch is None:
        raise UserError("model=yolo needs weights=best.pt, or model.arch= such as yolo11n.yaml.")
    name = f"{str(arch).removesuffix('.yaml')}.yaml"
    try:
        if Path(name).is_file() or Path(name).name == name:  # it would fetch an address
            return tasks.yaml_model_load(name)
    except FileNotFoundError:
        pass
    raise UserError(f"arch={arch} is no file and no model of ultralytics, such as yolo11n.yaml.")


def _require_known_layers(tasks: Any, layers: _Layers) -> None:
    """Let a list of layers name only layers, and none that downloads."""
    rows = layers["backbone"] + layers["head"]
    _require_detection_head(rows[-1][2])
    scales = (layers.get("scales") or {}).values()
    depth = max([1, layers.get("depth_multiple", 1), *(scale[0] for scale in scales)])
    repeats = sum(max(row[1], 1) for row in rows) * depth
    if not repeats <= MOST_LAYERS or any(row[1] * depth > MOST_REPEATS for row in rows):
        _, most, name, _ = max(rows, key=lambda row: row[1])
        raise UserError(
            f"The YOLO's list of layers repeats a {name} {most} times, at a depth_multiple of "
            f"{depth}. The limits are {MOST_REPEATS:,} repeats, and {MOST_LAYERS:,} layers in all."
        )
    for _, _, name, _ in rows:
        kind = getattr(nn, name[3:], None) if name.startswith("nn.") else vars(tasks).get(name)
        home = getattr(kind, "__module__", "")
        is_class = isinstance(kind, type) and issubclass(kind, nn.Module)
        is_layer = is_class and home.startswith(("torch.nn.modules.", "ultralytics.nn.modules."))
        if not (is_layer or name == "Silence") or name == "TorchVision":
            raise UserError(f"The YOLO has a layer {name}, which mart doesn't build from a file.")
    activation = layers.get("activation")
    if activation and not _ACTIVATION.fullmatch(str(activation)):
        raise UserError(f"The YOLO's activation is {activation!r}, and weights never run code.")


def _require_detection_head(name: str) -> None:
    if name not in _HEADS:
        raise UserError(
            f"This ultralytics model ends in {name}, and mart takes those that end in Detect. "
            "Wrap its predictor in a function for the attacks that need no gradient."
        )


def _longer_side(arguments: Mapping[str, Any]) -> int:
    size = arguments.get("imgsz") or 640
    return int(max(size) if isinstance(size, list | tuple) else size)


ULTRALYTICS = Family(library="ultralytics", adapt=_adapt, read_pickle=_read_pickle)
