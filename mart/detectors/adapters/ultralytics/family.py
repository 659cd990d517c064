"""Adapt an ultralytics model, read the files of its trainer, and build the models in them.

Such a file pickles the whole model. It is read as plain values, and the model is built anew from
its list of layers, so nothing in the file runs.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from mart.detectors.adapter import Adapter, require_colours
from mart.detectors.adapters.letterbox import MOST_DETECTIONS
from mart.detectors.adapters.ultralytics.adapter import LOSS_GAINS, YoloDetector
from mart.detectors.adapters.ultralytics.base import arguments_of, changed_norms
from mart.detectors.adapters.ultralytics.boxes_only import PoseDetector, SegmentDetector
from mart.detectors.adapters.ultralytics.building import build, layers_of_arch
from mart.detectors.adapters.ultralytics.refusals import require_known_head
from mart.detectors.adapters.ultralytics.rt_detr import RtDetrDetector
from mart.detectors.adapters.ultralytics.saving import export
from mart.detectors.registry import Family
from mart.errors import UserError
from mart.storage.checkpoints import Checkpoint, checked_checkpoint
from mart.storage.unpickling import layers_of, require_plain, weights_of

# The attributes of RT-DETR's layers that users lower for speed, by the kind of layer.
_DECODER_SETTINGS = {"RTDETRDecoder": "num_queries", "DeformableTransformerDecoder": "eval_idx"}


def _adapt(model: Any) -> Adapter | None:
    if not any(kind.__module__.startswith("ultralytics.") for kind in type(model).__mro__):
        return None
    # A `YOLO` holds the `DetectionModel`, and so does the trainer's `ModelEMA`.
    model = vars(model).get("ema", model)
    network = model if hasattr(type(model), "init_criterion") else getattr(model, "model", model)
    if not isinstance(network, nn.Module):
        raise UserError("This YOLO holds an exported model. Give its .pt or .onnx file instead.")
    needs_no_nms = getattr(network, "end2end", False)
    return _detector(network, _longer_side(arguments_of(network)), nms=not needs_no_nms)


def _detector(model: Any, size: int, *, nms: bool, limit: int = MOST_DETECTIONS) -> Adapter:
    """Choose the adapter by the model's head. A user's own counts as the one that it extends."""
    layers = getattr(model, "model", None)
    kinds = type(layers[-1] if isinstance(layers, nn.Sequential) else model).__mro__
    head = next((kind for kind in kinds if kind.__module__.startswith("ultralytics.")), kinds[0])
    require_known_head(head.__name__)
    if head.__name__ == "RTDETRDecoder":
        return RtDetrDetector(model, max_size=size, detections_per_image=limit)
    by_task = {"Segment": SegmentDetector, "Pose": PoseDetector}
    adapter = by_task.get(head.__name__.removesuffix("26"), YoloDetector)
    return adapter(model, max_size=size, detections_per_image=limit, nms=nms)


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
        **changed_norms(model),
    }
    decoder = {
        name: vars(layer)[name]
        for _, layer in layers_of(model)
        if (name := _DECODER_SETTINGS.get(type(layer).__name__)) in vars(layer)
    }
    if decoder:
        blueprint["decoder"] = decoder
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
) -> Adapter:
    """Build the YOLO or RT-DETR that `saved` describes, or else `arch`, with random weights.

    Args:
        arch: One of ultralytics' YAML names, such as `yolo11n.yaml`, or a file like those.
        num_classes: With the background.
    """
    require_colours("yolo", channels)
    blueprint = (saved and saved.blueprint) or {"layers": layers_of_arch(arch)}
    model = build(blueprint, num_classes and num_classes - 1)
    if saved is not None and not any(".bn." in key for key in saved.state_dict):
        model.end2end = not any(".cv2.0.2." in key for key in saved.state_dict)
        nms = nms and not model.end2end
        model.fuse(verbose=False)  # as it was when it was saved, with one head
    return _detector(model, max_size, nms=nms, limit=detections_per_image)


def _longer_side(arguments: Mapping[str, Any]) -> int:
    size = arguments.get("imgsz") or 640
    return int(max(size) if isinstance(size, list | tuple) else size)


ULTRALYTICS = Family(library="ultralytics", adapt=_adapt, read_pickle=_read_pickle, export=export)
