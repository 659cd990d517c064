"""Export a model as the `.pt` that `ultralytics.YOLO` opens: a pickle of the whole model."""

import pickle
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mart.detectors.adapter import Adapter
from mart.detectors.adapters.alterations import alterations
from mart.detectors.adapters.letterbox import MOST_DETECTIONS
from mart.detectors.adapters.state_dicts import plain_tensor
from mart.detectors.adapters.ultralytics.adapter import YoloDetector
from mart.detectors.adapters.ultralytics.base import UltralyticsDetector
from mart.detectors.adapters.ultralytics.boxes_only import PoseDetector, SegmentDetector
from mart.detectors.registry import Export
from mart.errors import UserError, first_few
from mart.storage.files import atomic_write

# What the trainer and the loader leave on a model. All but the loss may name the user's folders.
_LEFTOVERS = ("args", "criterion", "pt_path", "yaml_file")
# What a head remembers of its last pass or predictor. Its class has a default for each.
_HEAD_STATE = ("anchors", "shape", "shapes", "strides", "valid_mask", "max_det")
_TASKS: dict[type, str] = {SegmentDetector: "segment", PoseDetector: "pose"}
_HOOKS_AND_PARTS = frozenset({*vars(nn.Module()), "_compiled_call_impl"})


def export(detector: Adapter) -> Export | None:
    if not isinstance(detector, UltralyticsDetector):
        return None
    _require_picklable(detector.model)
    arguments = _arguments_for_predictor(detector)
    return Export(
        kind="a model for ultralytics.YOLO",
        suffixes=(".pt",),
        write=partial(_write, detector),
        usage=partial(_usage, arguments),
        left_out=_left_out(detector.model, arguments),
    )


def _require_picklable(model: nn.Module) -> None:
    for kind in {type(layer) for layer in model.modules()}:
        try:
            pickle.dumps(kind)
        except (pickle.PicklingError, AttributeError):
            cause = "can't be imported by its name"
        else:
            if not kind.__module__.startswith("mart."):
                continue
            cause = "belongs to mart"
        raise UserError(
            f"A .pt names the class of each layer, and this model's {kind.__name__} {cause}. Take "
            "that layer out, or define its class at the top level of a module of your own."
        )


def _arguments_for_predictor(detector: UltralyticsDetector[Any]) -> list[str]:
    """Give the settings that ultralytics takes from each call, and never from a file."""
    arguments = []
    if isinstance(detector, YoloDetector) and not detector.nms:
        has_both_heads = detector.model.model[-1].cv2 is not None
        if has_both_heads:
            arguments.append("nms=False")
    if detector.limit != MOST_DETECTIONS:
        arguments.append(f"max_det={detector.limit}")
    return arguments


def _left_out(model: nn.Module, arguments: list[str]) -> list[str]:
    sentences = []
    # A method of the user's own class comes with that class.
    lost = [each for each in alterations(model) if not each.what.startswith("its own")]
    if lost:
        sentences.append(f"{lost[0]}, and no such code is in the exported file.")
    kinds = {type(layer) for layer in model.modules()}
    own = [each for each in kinds if not each.__module__.startswith(("torch.", "ultralytics."))]
    if own:
        listed = first_few(sorted(f"{each.__module__}.{each.__name__}" for each in own))
        sentences.append(f"The exported file opens only where {listed} can be imported.")
    if arguments:
        sentences.append(
            f"ultralytics takes {' and '.join(arguments)} from no file. To get the detections that "
            "mart tested, add that to each call of the exported model."
        )
    return sentences


def _usage(arguments: list[str], path: Path) -> str:
    call = ", ".join(["'picture.jpg'", *arguments])
    return f"from ultralytics import YOLO\n\nmodel = YOLO({str(path)!r})\nresults = model({call})"


def _write(detector: UltralyticsDetector[Any], path: Path) -> None:
    with torch.inference_mode(False):
        model = _plain_copy(detector.model, {})
    head = model.model[-1]
    _forget(model, _LEFTOVERS)
    _forget(head, tuple(name for name in _HEAD_STATE if hasattr(type(head), name)))
    if detector.class_names:
        model.names = {index: name or str(index) for index, name in enumerate(detector.class_names)}
    model.nc = detector.class_count
    model.yaml = {**model.yaml, "nc": model.nc}
    if "yaml_file" in model.yaml:
        model.yaml["yaml_file"] = Path(model.yaml["yaml_file"]).name
    model.task = _TASKS.get(type(detector), "detect")
    model.args = {"task": model.task, "imgsz": detector.max_size}
    if isinstance(detector, YoloDetector):
        model.args |= detector.gains
    content = {"model": model, "train_args": model.args, "version": version("ultralytics")}
    try:
        with atomic_write(path) as file:
            torch.save(content, file)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"The model holds something that no .pt can ({error}). Remove that attribute."
        ) from error


def _forget(layer: nn.Module, names: tuple[str, ...]) -> None:
    for name in names:
        if name in vars(layer) or name in layer._modules:
            delattr(layer, name)


def _plain_copy(layer: nn.Module, copies: dict[nn.Module, nn.Module]) -> Any:
    """Copy a layer to the CPU in eval mode, without its gradients, hooks and replaced methods.

    A deep copy would take those along, with all that they refer to.
    """
    if layer in copies:  # it is used in several places
        return copies[layer]
    plain: Any = object.__new__(type(layer))
    nn.Module.__init__(plain)
    copies[layer] = plain.eval()
    for name, value in vars(layer).items():
        is_method = callable(value) and callable(getattr(type(layer), name, None))
        if is_method and value == getattr(layer, "forward_fuse", None):
            plain.forward = plain.forward_fuse
        elif not is_method and name not in _HOOKS_AND_PARTS:
            vars(plain)[name] = plain_tensor(value) if isinstance(value, Tensor) else value
    for name, weight in layer._parameters.items():
        plain._parameters[name] = (
            None if weight is None else nn.Parameter(plain_tensor(weight), False)
        )
    for name, buffer in layer._buffers.items():
        plain._buffers[name] = None if buffer is None else plain_tensor(buffer)
    plain._non_persistent_buffers_set |= layer._non_persistent_buffers_set
    for name, part in layer._modules.items():
        plain._modules[name] = None if part is None else _plain_copy(part, copies)
    return plain
