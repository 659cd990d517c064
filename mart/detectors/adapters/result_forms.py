"""The forms in which libraries and users give a detector's results.

Each is known by its fields, so no library is imported.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mart.errors import UserError

EXPECTED = (
    "A detector gives a list with a dict for each image: boxes (N, 4) as xyxy in pixels, "
    "scores (N,) from 0 to 1, and labels (N,) that count from 1."
)
_BOX_KEYS = ("boxes", "xyxy", "bboxes", "pred_boxes", "bbox", "box")
_SCORE_KEYS = ("scores", "score", "confidences", "confidence", "confs", "conf", "pred_scores")
LABEL_KEYS = (
    *("labels", "label", "class_labels", "classes", "class_ids", "class_id", "cls", "class"),
    *("category_ids", "category_id", "categories", "category", "pred_labels", "pred_classes"),
)
_FIELD_KEYS = (*_BOX_KEYS, *_SCORE_KEYS, *LABEL_KEYS)
CORNERS = ("xmin", "ymin", "xmax", "ymax")
_IF_RAW = "If this is the raw output of a YOLO or a transformers model, give that model itself."
_ORIENTED = "Oriented boxes can't be scored: mart takes upright ones, as xyxy."


@dataclass(frozen=True)
class Found:
    """One image's results, not yet checked.

    Attributes:
        labels: Numbers that should count from 1. None if there are only names.
        names: Each box's class, where the results name it.
        all_names: The names of labels 1, 2, ..., where the results list them all.
        size: The height and width of the picture that the boxes lie in, where the results say it.
    """

    boxes: Any
    scores: Any
    labels: Tensor | None
    names: list[str] | None = None
    all_names: tuple[str | None, ...] | None = None
    size: tuple[int, ...] | None = None


def read_results(given: Any, count: int) -> list[Found]:
    """Read what a detector returned for `count` images."""
    if isinstance(given, Iterator):
        given = list(given)
    if _is_scripted_pair(given, count):
        given = given[1]
    if _is_nothing(given):
        return [_read(None)] * count
    if isinstance(given, Mapping) and _is_stacked(value_of(given, _BOX_KEYS), count):
        fields = {key: given[key] for key in _FIELD_KEYS if given.get(key) is not None}
        return [_read({key: each[at] for key, each in fields.items()}) for at in range(count)]
    is_list = isinstance(given, list | tuple) and not hasattr(given, "_fields")
    if count == 1 and (not is_list or len(given) > 1 or _is_one_object(given[0])):
        return [_read(given)]
    if not is_list or len(given) != count:
        length = f" of {len(given)}" if is_list else ""
        raise UserError(
            f"For {count} images the detector gave a {type(given).__name__}{length}. {EXPECTED} "
            + _IF_RAW
        )
    return [_read(each) for each in given]


def read_supervision(given: Any) -> Found:
    """Read supervision's `Detections`, whose classes count from 0."""
    data = getattr(given, "data", None) or {}
    if "xyxyxyxy" in data:
        raise UserError(_ORIENTED)
    if not len(given.xyxy):
        return _read(None)
    names = [str(name) for name in data["class_name"]] if "class_name" in data else None
    if given.class_id is None:
        if names is None:
            raise UserError("The Detections have no class_id. Set it, to 0 for a single class.")
        return Found(given.xyxy, given.confidence, None, names)
    ids = to_tensor(given.class_id)
    if names and all(map(_is_placeholder, ids.tolist(), names)):
        names = None
    return Found(given.xyxy, given.confidence, ids + 1, names)


def is_supervision(given: object) -> bool:
    return hasattr(given, "xyxy") and hasattr(given, "class_id")


def to_tensor(given: Any) -> Tensor:
    """Take a tensor, an array of any strides, or a list. A tensor keeps its gradient."""
    if isinstance(given, Tensor):
        return given if type(given) is Tensor else given.as_subclass(Tensor)
    try:
        if _holds_tensors(given):
            return torch.stack([to_tensor(each) for each in given])
        array = np.array(given, order="C")
        if array.dtype == object:  # as pandas gives them
            array = np.array(array.tolist())
        return torch.from_numpy(array)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"{given!r:.80} is no array of numbers.") from None


def to_names(labels: Any) -> list[str] | None:
    """Give the labels as a list if they are names, and None if they are numbers."""
    if isinstance(labels, Tensor) or _holds_tensors(labels):
        return None
    listed = np.array(labels, dtype=object).ravel().tolist()
    if listed and all(isinstance(each, str) for each in listed):
        return [str(each) for each in listed]
    return None


def value_of(fields: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """Give the value of the first of these spellings that is there, or None."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _read(given: Any) -> Found:
    """Read one image's results."""
    if _is_nothing(given):
        return Found(torch.zeros(0, 4), torch.zeros(0), torch.zeros(0))
    if isinstance(given, Mapping):
        is_detectron2 = hasattr(given.get("instances"), "pred_classes")
        return _read(given["instances"]) if is_detectron2 else _read_fields(given)
    if is_supervision(given):
        return read_supervision(given)
    if hasattr(given, "orig_shape"):
        return _read_ultralytics(given)
    if hasattr(given, "pred_classes"):  # detectron2's `Instances`
        labels = to_tensor(given.pred_classes) + 1
        return Found(given.pred_boxes.tensor, given.scores, labels, size=tuple(given.image_size))
    if hasattr(given, "pred_instances"):  # MMDetection's `DetDataSample`
        found = given.pred_instances
        return Found(found.bboxes, found.scores, to_tensor(found.labels) + 1)
    if any(hasattr(given, key) for key in _BOX_KEYS):  # a named tuple or a data class
        return _read_fields(
            {key: getattr(given, key) for key in _FIELD_KEYS if hasattr(given, key)}
        )
    if isinstance(given, list | tuple) and all(map(_is_one_object, given)):
        return _read_objects(given)
    if isinstance(given, list) and len(given) == 1:  # a predictor was called for each image
        return _read(given[0])
    raise UserError(f"For an image the detector gave {_describe(given)}. {EXPECTED} {_IF_RAW}")


def _read_fields(given: Mapping[str, Any]) -> Found:
    boxes, scores = value_of(given, _BOX_KEYS), value_of(given, _SCORE_KEYS)
    labels = value_of(given, LABEL_KEYS)
    if boxes is None and scores is None and not given.keys().isdisjoint(_SCORE_KEYS):
        return _read(None)
    if boxes is None or scores is None or labels is None:
        raise UserError(f"For an image the detector gave keys {list(given)}. {EXPECTED} {_IF_RAW}")
    names = to_names(labels)
    return Found(boxes, scores, None if names else to_tensor(labels), names)


def _read_objects(objects: Sequence[Mapping[str, Any]]) -> Found:
    """Read a dict for each object, as transformers' pipeline gives them."""
    boxes = [value_of(each, _BOX_KEYS) for each in objects]
    if all(isinstance(box, Mapping) and box.keys() >= set(CORNERS) for box in boxes):
        boxes = [[box[corner] for corner in CORNERS] for box in boxes]
    scores = [value_of(each, _SCORE_KEYS) for each in objects]
    labels = [value_of(each, LABEL_KEYS) for each in objects]
    return _read_fields({"boxes": boxes, "scores": scores, "labels": labels})


def _read_ultralytics(given: Any) -> Found:
    """Read `Results`, or the `Boxes` inside them. Their classes count from 0."""
    if getattr(given, "obb", None) is not None or hasattr(given, "xywhr"):
        raise UserError(_ORIENTED)
    boxes = getattr(given, "boxes", given)
    if boxes is None:
        raise UserError("The detector's Results have no boxes, as a classifier's don't.")
    found = Found(boxes.xyxy, boxes.conf, to_tensor(boxes.cls) + 1, size=tuple(given.orig_shape))
    names = getattr(given, "names", None) or {}
    by_id = names if isinstance(names, Mapping) else dict(enumerate(names))
    if all(_is_placeholder(number, name) for number, name in by_id.items()):
        return found
    return replace(found, all_names=tuple(by_id.get(number) for number in range(max(by_id) + 1)))


def _describe(given: object) -> str:
    if isinstance(given, Tensor | np.ndarray):
        return (
            f"a {type(given).__name__} {tuple(given.shape)}, which doesn't say what its columns "
            "are, or whether its labels count from 0"
        )
    if isinstance(given, list | tuple):
        return (
            f"a {type(given).__name__} of {len(given)}, which doesn't say where the boxes, the "
            "scores and the labels are"
        )
    return f"a {type(given).__name__}"


def _is_nothing(given: object) -> bool:
    if isinstance(given, Tensor | np.ndarray):
        return 0 in given.shape
    return given is None or (isinstance(given, list | tuple | Mapping) and not len(given))


def _is_one_object(given: object) -> bool:
    if not isinstance(given, Mapping) or any(key in given for key in ("boxes", "scores")):
        return False
    score = value_of(given, _SCORE_KEYS)
    return isinstance(score, int | float) or getattr(score, "ndim", None) == 0


def _is_placeholder(number: int, name: str) -> bool:
    """Whether a library made the name up, for a model that has none."""
    return re.fullmatch(rf"(class|label)?_?{number}", str(name), re.IGNORECASE) is not None


def _is_scripted_pair(given: object, count: int) -> bool:
    """Under TorchScript, torchvision's detectors give `(losses, detections)`."""
    if not isinstance(given, tuple) or len(given) != 2:
        return False
    losses, detections = given
    is_losses = isinstance(losses, Mapping) and losses.keys().isdisjoint(_BOX_KEYS)
    return is_losses and isinstance(detections, list) and len(detections) == count


def _is_stacked(boxes: object, count: int) -> bool:
    return isinstance(boxes, Tensor | np.ndarray) and boxes.ndim == 3 and len(boxes) == count


def _holds_tensors(given: object) -> bool:
    if not isinstance(given, list | tuple):
        return False
    return any(isinstance(each, Tensor) or _holds_tensors(each) for each in given)
