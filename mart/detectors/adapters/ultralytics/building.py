"""Build a model from the list of layers that a file holds, once that is seen to be harmless."""

import copy
import re
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec
import torch
from torch import nn

from mart.detectors.adapters.dry_build import MOST_REPEATS, dry_build
from mart.detectors.adapters.letterbox import require_channels
from mart.detectors.adapters.ultralytics.importing import import_tasks
from mart.detectors.adapters.ultralytics.refusals import require_known_head
from mart.errors import UserError
from mart.storage.checkpoints import MOST_CLASSES, require_type
from mart.storage.unpickling import MOST_LAYERS, layers_of, require_plain

_SOURCE = "The YOLO's list of layers"
_MOST_QUERIES = 10_000
# The class of ultralytics.nn.tasks that goes with a head, where it is not DetectionModel.
_MODELS = {
    "Segment": "SegmentationModel",
    "Segment26": "SegmentationModel",
    "Pose": "PoseModel",
    "Pose26": "PoseModel",
    "RTDETRDecoder": "RTDETRDetectionModel",
}
# ultralytics hands a model's `activation` to `eval`, so it may only name a layer of torch.
_ACTIVATION = re.compile(r"(torch\.)?nn\.[A-Z]\w*\([\d., ]*(inplace=)?(True|False)?\)")
_MOST_ROWS = 1_000
_Word = Annotated[str, msgspec.Meta(max_length=200)]
# A layer: its inputs, its repeats, its kind and its arguments.
_Row = tuple[int | list[int], int, str, list[float | bool | _Word | list[Any] | None]]
# These layers multiply their arguments, so a list in place of a number could fill the memory.
_POSE = tuple[int | Literal["nc"], Literal["kpt_shape"] | tuple[int, int]]
_ARGUMENTS = {
    "Pose": _POSE,
    "Pose26": _POSE,
    "ResNetLayer": list[int | bool],
    "RTDETRDecoder": list[float | bool | Literal["nc", "None"] | None],
}


class _Layers(TypedDict):
    """What a model's YAML may hold."""

    backbone: Annotated[list[_Row], msgspec.Meta(max_length=_MOST_ROWS)]
    head: Annotated[list[_Row], msgspec.Meta(min_length=1, max_length=_MOST_ROWS)]
    nc: Annotated[int, msgspec.Meta(le=MOST_CLASSES)]
    channels: NotRequired[int]
    kpt_shape: NotRequired[tuple[int, int] | None]
    depth_multiple: NotRequired[float]
    scales: NotRequired[dict[str, tuple[float, float, float]] | None]
    activation: NotRequired[_Word | None]


class _Decoder(TypedDict, total=False):
    num_queries: int
    eval_idx: int  # the layer whose outputs count


class _Blueprint(TypedDict):
    layers: _Layers
    gains: NotRequired[dict[str, float]]  # of the loss terms
    activations: NotRequired[dict[str, str]]  # the kind of each, by its path in the pickled model
    eps_by_path: NotRequired[dict[str, float]]  # of the norms that have an unusual one
    decoder: NotRequired[_Decoder]  # of an RT-DETR


def build(blueprint: Any, classes: int | None) -> Any:
    """Give the model with random weights, and with this many classes in place of its own."""
    tasks = import_tasks()
    require_plain(blueprint, _SOURCE)
    require_type(blueprint, _Blueprint, _SOURCE)
    _require_known_layers(tasks, blueprint["layers"])
    model = _built(tasks, blueprint["layers"], classes)
    model.args = blueprint.get("gains", {})
    built = {path: type(layer).__name__ for path, layer in layers_of(model)}
    for path, kind in blueprint.get("activations", {}).items():
        if built.get(path, kind) != kind:
            raise UserError(
                f"The weights' {path} is a {kind}, but their list of layers gives a {built[path]}. "
                "Load this model yourself, and give it as model=python or to mart.evaluate."
            )
    for path, layer in layers_of(model):
        if isinstance(layer, nn.BatchNorm2d):
            layer.eps = blueprint.get("eps_by_path", {}).get(path, layer.eps)
    if isinstance(model.model[-1], tasks.RTDETRDecoder):
        _set_decoder(model.model[-1], blueprint.get("decoder", {}))
    return model


def layers_of_arch(arch: str | None) -> Any:
    if arch is None:
        raise UserError("model=yolo needs weights=best.pt, or model.arch= such as yolo11n.yaml.")
    name = f"{str(arch).removesuffix('.yaml')}.yaml"
    try:
        if Path(name).is_file() or Path(name).name == name:  # it would fetch an address
            return import_tasks().yaml_model_load(name)
    except FileNotFoundError:
        pass
    raise UserError(f"arch={arch} is no file and no model of ultralytics, such as yolo11n.yaml.")


def _built(tasks: Any, layers: _Layers, classes: int | None) -> Any:
    """Build the model, after a dry build has shown that it fits in memory."""
    layers = {**layers, "nc": classes or layers["nc"]}
    channels, activation = require_channels(layers.get("channels", 3)), tasks.Conv.default_act
    head = layers["head"][-1][2]
    if head == "RTDETRDecoder":  # its first pass would import this, inside the dry build
        import_module("ultralytics.models.utils.ops")
    try:
        with dry_build(_SOURCE):
            outline = tasks.BaseModel()
            outline.model, outline.save = tasks.parse_model(copy.deepcopy(layers), channels, False)
            outline.predict(torch.zeros(2, channels, 256, 256))  # ultralytics measures its strides
        return getattr(tasks, _MODELS.get(head, "DetectionModel"))(layers, channels, verbose=False)
    except UserError:
        raise
    except Exception as error:  # each layer has its own kinds
        raise UserError(f"ultralytics can't build the YOLO's list of layers ({error}).") from error
    finally:
        tasks.Conv.default_act = activation  # a build that fails leaves its own for all models


def _set_decoder(head: Any, settings: _Decoder) -> None:
    head.num_queries = settings.get("num_queries", head.num_queries)
    head.decoder.eval_idx = settings.get("eval_idx", head.decoder.eval_idx)
    if not 0 < head.num_queries <= _MOST_QUERIES or head.num_denoising > _MOST_QUERIES:
        raise UserError(
            f"The RT-DETR asks for {head.num_queries} queries and {head.num_denoising} for "
            f"denoising, and the limit for each is {_MOST_QUERIES:,}."
        )
    if head.decoder.eval_idx not in range(head.decoder.num_layers):
        raise UserError(
            f"The RT-DETR's eval_idx is {head.decoder.eval_idx}, and its decoder has "
            f"{head.decoder.num_layers} layers."
        )


def _require_known_layers(tasks: Any, layers: _Layers) -> None:
    """Let a list of layers name only layers, and none that downloads."""
    rows = layers["backbone"] + layers["head"]
    require_known_head(rows[-1][2])
    scales = (layers.get("scales") or {}).values()
    depth = max([1, layers.get("depth_multiple", 1), *(scale[0] for scale in scales)])
    repeats = sum(max(row[1], 1) for row in rows) * depth
    if not repeats <= MOST_LAYERS or any(row[1] * depth > MOST_REPEATS for row in rows):
        _, most, name, _ = max(rows, key=lambda row: row[1])
        raise UserError(
            f"The YOLO's list of layers repeats a {name} {most} times, at a depth_multiple of "
            f"{depth}. The limits are {MOST_REPEATS:,} repeats, and {MOST_LAYERS:,} layers in all."
        )
    for _, _, name, arguments in rows:
        require_type(arguments, _ARGUMENTS.get(name, Any), f"The YOLO's layer {name}")
        kind = getattr(nn, name[3:], None) if name.startswith("nn.") else vars(tasks).get(name)
        home = getattr(kind, "__module__", "")
        is_class = isinstance(kind, type) and issubclass(kind, nn.Module)
        is_layer = is_class and home.startswith(("torch.nn.modules.", "ultralytics.nn.modules."))
        if not (is_layer or name == "Silence") or name == "TorchVision":
            raise UserError(f"The YOLO has a layer {name}, which mart doesn't build from a file.")
    activation = layers.get("activation")
    if activation and not _ACTIVATION.fullmatch(str(activation)):
        raise UserError(f"The YOLO's activation is {activation!r}, and weights never run code.")
