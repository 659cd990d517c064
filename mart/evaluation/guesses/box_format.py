"""Refuse a user's own detector whose boxes are not corners in pixels, or whose labels start at 0.

Only clean detections are judged, since an attack may make any odd box.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert, box_iou

from mart.attacks.search.batching import Batcher
from mart.attacks.search.requests import detections_of
from mart.boxes import look_normalized
from mart.detectors.adapters.any_module import InFront, Wrapped
from mart.errors import UserError
from mart.evaluation.splits import Split
from mart.pixels import on_device, require_image
from mart.runtime.randomness import seeded
from mart.types import Detections, Detector, Target

_MOST_PASSES = 8  # of the detector
_MOST_READ_FOR_A_PASS = 8  # pictures, in search of one with objects
_FITS = 0.7  # the IoU from which a box fits an object
_FEWEST_OFFSETS = 5  # found objects, to show that the labels count from 0
_OTHER_FORMATS = {
    "xywh": "xywh (left, top, width, height)",
    "cxcywh": "cxcywh (centre, width, height)",
    "yxyx": "yxyx (top, left, bottom, right)",
}
_EXPECTED = "Give them as xyxy in pixels: left, top, right, bottom."
# An image's detected boxes by falling score, and its true boxes.
_Pair = tuple[Tensor, Tensor]


def require_pixel_boxes(
    detector: Detector, split: Split, batcher: Batcher[Any], device: torch.device
) -> None:
    """Look at a few pictures, until they show that the boxes are right."""
    while isinstance(detector, InFront):
        detector = detector.inner
    if not isinstance(detector, Wrapped):
        return
    pairs: list[_Pair] = []
    offsets: list[int] = []
    for stored, target in _spread_samples(split):
        image = on_device(stored, device)
        require_image(image)
        with seeded(0, device):
            (found,) = batcher.run([detections_of(image)])
        boxes = _finite(found["boxes"])
        if len(boxes):
            pairs.append((boxes, _finite(target["boxes"])))
        offsets += _label_offsets(found, target)
        fitting = _fitting_boxes(pairs)
        are_corners = fitting["xyxy"] > 1 + max(fitting[name] for name in _OTHER_FORMATS)
        if are_corners and set(offsets) != {-1}:
            return
    # Label 0 is refused by itself, but these pictures may show nothing of that class.
    if set(offsets) == {-1} and len(offsets) >= _FEWEST_OFFSETS:
        raise UserError(
            f"The detector gave each of {len(offsets)} objects the label before its own. Labels "
            "count from 1: add 1 to those that count from 0, as YOLO's and transformers' do, and "
            "leave the background out of class_names."
        )
    if pairs:
        _judge(pairs, *image.shape[1:])


def _spread_samples(split: Split) -> Iterator[tuple[Tensor, Target]]:
    """Give a sample from each stretch of the split, if possible one with objects."""
    length = max(math.ceil(len(split) / _MOST_PASSES), 1)
    for start in range(0, len(split), length):
        for index in range(len(split))[start : start + min(length, _MOST_READ_FOR_A_PASS)]:
            stored, target = split[index]
            if len(target["boxes"]):
                break
        yield stored, target


def _judge(pairs: list[_Pair], height: int, width: int) -> None:
    """Raise an error if the boxes are clearly shares of the picture, or in another format."""
    boxes = torch.cat([found for found, _ in pairs])
    example = f"such as {[round(each, 3) for each in boxes[0].tolist()]}"
    if look_normalized(boxes, height, width):
        raise UserError(
            f"The detector's boxes run from 0 to 1, {example}. Multiply them by the picture's "
            f"width and height. {_EXPECTED}"
        )
    fitting = _fitting_boxes(pairs)
    best = max(_OTHER_FORMATS, key=fitting.__getitem__)
    possible = sum(min(len(found), len(true)) for found, true in pairs)
    if fitting[best] > 2 * fitting["xyxy"] and fitting[best] >= possible / 3:
        raise UserError(
            f"The detector's boxes, {example}, are {_OTHER_FORMATS[best]}: read so, "
            f"{fitting[best]} of them fit an object, and read as xyxy {fitting['xyxy']}. "
            + _EXPECTED
        )
    if fitting["xyxy"] or (possible and not fitting["xywh"]):  # an untrained one's fit nothing
        return
    # With little truth to fit, widths in the place of right edges still show.
    inverted = int((boxes[:, 2:] < boxes[:, :2]).any(dim=1).sum())
    if inverted >= len(boxes) / 2 and (boxes[:, 2:] >= 0).all():
        raise UserError(
            f"{inverted} of the detector's {len(boxes)} boxes end before they start, as xywh ones "
            f"do. {_EXPECTED}"
        )


def _fitting_boxes(pairs: Iterable[_Pair]) -> Counter[str]:
    """Count the objects that the leading boxes fit, in each format that they may have."""
    counts = Counter[str]()
    for found, true in pairs:
        leading = found[: 2 * len(true)]
        formats = {
            "xyxy": leading,
            "xywh": box_convert(leading, "xywh", "xyxy"),
            "cxcywh": box_convert(leading, "cxcywh", "xyxy"),
            "yxyx": leading[:, [1, 0, 3, 2]],
        }
        for name, boxes in formats.items():
            counts[name] += int((box_iou(boxes, true) >= _FITS).any(dim=0).sum())
    return counts


def _label_offsets(found: Detections, target: Target) -> list[int]:
    """Give, for each object that is found, its best detection's label less its own."""
    boxes = torch.as_tensor(found["boxes"]).detach().float().cpu().reshape(-1, 4)
    if not len(boxes):
        return []
    fits = box_iou(target["boxes"], boxes) >= _FITS
    labels = torch.as_tensor(found["labels"]).cpu()[fits.int().argmax(dim=1)]
    offsets: list[int] = (labels - target["labels"])[fits.any(dim=1)].tolist()
    return offsets


def _finite(given: object) -> Tensor:
    boxes = torch.as_tensor(given).as_subclass(Tensor).detach().float().cpu().reshape(-1, 4)
    return boxes[boxes.isfinite().all(dim=1)]
