"""A sample's picture and target, and the forms that a target may have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from mart.boxes import look_normalized, require_canvas
from mart.data.formats.text import is_set, tidy_name, to_number
from mart.detectors.adapters.result_forms import (
    CORNERS,
    LABEL_KEYS,
    is_supervision,
    read_supervision,
    to_names,
    to_tensor,
    value_of,
)
from mart.errors import UserError
from mart.evaluation.forms.pictures import is_picture

# As the data gives it: a number, or the name of a class.
Label: TypeAlias = int | str

FORMAT = "A sample is (image, target), whose target has boxes (M, 4) as xyxy, and labels (M,)."
# The label of a region in which no detection counts.
DONT_CARE = "KITTI's DontCare"
_IMAGE_KEYS = ("image", "img", "images", "pixel_values")
_TARGET_KEYS = ("target", "targets", "objects", "annotations")
_PER_BOX_KEYS = ("iscrowd", "area", "difficult")


@dataclass
class Truth:
    """One picture's objects, under the data's own labels.

    Attributes:
        boxes: (M, 4) as xyxy, on the CPU.
        rest: The target's other keys.
        was_shifted: Its form counts classes from 0, so 1 was added to each label.
    """

    boxes: Tensor
    labels: list[Label]
    rest: dict[str, Any] = field(default_factory=dict)
    was_shifted: bool = False


def parts_of(sample: Any) -> tuple[Any, Any]:
    """Give a sample's picture and its target."""
    if isinstance(sample, Mapping):
        image = value_of(sample, _IMAGE_KEYS)
        rest = {key: value for key, value in sample.items() if key not in _IMAGE_KEYS}
        if image is None or not rest:
            raise UserError(f"It has the keys {list(sample)}, not an image and a target. {FORMAT}")
        return image, rest
    if not isinstance(sample, Sequence) or isinstance(sample, str) or len(sample) < 2:
        raise UserError(f"It is a {type(sample).__name__}. {FORMAT}")
    if isinstance(sample[0], list | tuple) and all(map(is_picture, sample[0])):
        raise UserError("It is a batch. Give the loader itself, or single samples.")
    if len(sample) == 3 and isinstance(sample[1], np.ndarray) and is_supervision(sample[2]):
        return sample[1][..., ::-1], sample[2]  # supervision's data sets give OpenCV's BGR
    if len(sample) > 2 and not is_picture(sample[0]):  # a name or an id comes first
        sample = sample[1:]
    return sample[0], sample[1]


def read_truth(given: Any, height: int, width: int) -> Truth:
    """Read a target in any form, for a picture of this size."""
    fields = as_fields(given)
    boxes, labels = value_of(fields, ("boxes", "xyxy")), value_of(fields, LABEL_KEYS)
    rest = {key: value for key, value in fields.items() if value is not None}
    rest.pop("bbox", None)  # the data's own meaning of it is unknown
    if "file_bbox" in rest:
        rest["bbox"] = rest.pop("file_bbox")
    if boxes is None:
        boxes = _unnamed_boxes(fields)
    if boxes is None and labels is None and (rest.keys() <= {"image_id"} or "boxes" in fields):
        return Truth(torch.zeros(0, 4), [], rest)
    if labels is None and boxes is not None and not to_tensor(boxes).numel():
        labels = []
    if boxes is None or labels is None:
        raise UserError(f"Its target has the keys {list(fields)}, not boxes and labels. {FORMAT}")
    listed = _as_labels(labels)
    for key in _PER_BOX_KEYS:
        if key in rest:
            rest[key] = _per_box(key, rest[key], len(listed))
    corners = _as_boxes(boxes, len(listed), height, width)
    return Truth(corners, listed, rest, was_shifted=is_supervision(given))


def as_fields(given: Any) -> dict[str, Any]:
    """Give a target as a dict, with a value for all its boxes under each key."""
    if is_supervision(given):
        return _from_supervision(given)
    if isinstance(given, Mapping):
        if "boxes" in given:
            return dict(given)
        if isinstance(given.get("annotation"), Mapping):
            return _from_voc(given["annotation"])
        for key in _TARGET_KEYS:
            if key in given:
                outer = {name: value for name, value in given.items() if name != key}
                return outer | as_fields(given[key])
        labels = given.get("labels")
        return dict(labels if isinstance(labels, Mapping) else given)  # as transformers nests it
    if given is None or (isinstance(given, Tensor | np.ndarray) and 0 in given.shape):
        return {"boxes": [], "labels": []}
    if isinstance(given, list | tuple) and all(isinstance(each, Mapping) for each in given):
        return _from_objects(given)
    raise UserError(
        f"Its target is a {type(given).__name__}, which doesn't say what its values are, or in "
        f"which format its boxes. {FORMAT}"
    )


def _from_objects(objects: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Read a dict for each object, as torchvision's `CocoDetection` and `Kitti` give them."""

    def all_have(*keys: str) -> bool:
        return all(key in each for each in objects for key in keys)

    if not objects:
        return {"boxes": [], "labels": []}
    if all_have("bbox", "type", "rotation_y"):
        names = [DONT_CARE if each["type"] == "DontCare" else each["type"] for each in objects]
        return {"boxes": [each["bbox"] for each in objects], "labels": names}
    if not all_have("bbox", "category_id") or all_have("bbox_mode"):
        shared = [key for key in objects[0] if all_have(key)]
        return {key: [each[key] for each in objects] for key in shared}
    xywh = to_tensor([each["bbox"] for each in objects]).double()
    if xywh.shape[1:] != (4,):
        raise UserError(f"It has the bbox {objects[0]['bbox']}, not [x, y, width, height].")
    fields = {
        "boxes": torch.cat([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], dim=1),
        "file_bbox": xywh,
        "labels": [each["category_id"] for each in objects],
        "iscrowd": [int(is_set(each.get("iscrowd"))) for each in objects],
        "area": np.array([each.get("area") or np.nan for each in objects], dtype=np.float64),
        "difficult": [each.get("difficult") for each in objects],
    }
    return fields | {"image_id": objects[0].get("image_id")}


def _from_voc(annotation: Mapping[str, Any]) -> dict[str, Any]:
    """Read the XML tree that torchvision's `VOCDetection` gives. Corners are taken as they are."""
    objects = annotation.get("object") or []
    objects = [objects] if isinstance(objects, Mapping) else objects
    try:
        return {
            "boxes": [[to_number(each["bndbox"][side]) for side in CORNERS] for each in objects],
            "labels": [each["name"] for each in objects],
            "difficult": [each.get("difficult") for each in objects],
        }
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(f"An <object> of its annotation can't be read: {cause}.") from None


def _from_supervision(given: Any) -> dict[str, Any]:
    found = read_supervision(given)
    labels = found.names or found.labels
    data = getattr(given, "data", None) or {}
    return {"boxes": found.boxes, "labels": labels} | {key: data.get(key) for key in _PER_BOX_KEYS}


def _unnamed_boxes(fields: Mapping[str, Any]) -> Any:
    """Give boxes whose key doesn't say their format, if they say it themselves or are empty."""
    for key in ("bbox", "bboxes", "box"):
        boxes = fields.get(key)
        if boxes is None:
            continue
        if isinstance(boxes, tv_tensors.BoundingBoxes) or not len(boxes):
            return boxes
        raise UserError(
            f"Its target has {key}, which is xywh in some data sets and xyxy in others. Give the "
            "boxes as xyxy, under the key boxes."
        )
    return None


def _as_labels(given: Any) -> list[Label]:
    names = to_names(given)
    if names:
        return [tidy_name(name) for name in names]
    numbers = to_tensor(given).reshape(-1).tolist()
    for number in numbers:
        if number % 1:
            raise UserError(f"It has the label {number:g}. A label is a whole number or a name.")
    return [int(number) for number in numbers]


def _as_boxes(given: Any, count: int, height: int, width: int) -> Tensor:
    require_canvas(given, height, width)
    if isinstance(given, tv_tensors.BoundingBoxes) and given.shape[-1] == 4:
        given = convert_bounding_box_format(given, new_format="XYXY")
    boxes = to_tensor(given).detach().cpu().float()
    if boxes.numel() != 4 * count or (count and boxes.shape[-1] != 4):
        raise UserError(f"It has boxes {tuple(boxes.shape)} for {count} labels. {FORMAT}")
    boxes = boxes.reshape(-1, 4)
    if not boxes.isfinite().all():
        raise UserError("It has a box that is not finite.")
    if look_normalized(boxes, height, width):
        raise UserError(
            "Its boxes look normalized, on a scale of 0 to 1. They must be in pixels: multiply "
            f"them by the picture's width and height, {width} and {height}."
        )
    if not (boxes[:, 2:] >= boxes[:, :2]).all():
        raise UserError(f"A box ends before it starts, as xywh ones do. {FORMAT}")
    return boxes


def _per_box(key: str, given: Any, count: int) -> Tensor:
    if key == "difficult":  # VOC has them as text
        flags = np.ravel(given.cpu() if isinstance(given, Tensor) else given)
        values = torch.tensor([is_set(flag) for flag in flags], dtype=torch.bool)
    else:
        values = to_tensor(given).cpu().reshape(-1)
        if isinstance(given, list | tuple) and values.is_floating_point():
            values = values.float()  # as torch reads a list
    if len(values) == count:
        return values
    if not count or (key != "area" and not values.any()):
        return values.new_zeros(count)
    raise UserError(
        f"It has {len(values)} values of {key} for {count} boxes. Where a box is dropped, drop "
        f"its {key} too."
    )
