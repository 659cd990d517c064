"""Read and check the detections that foreign code returns."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from mart.boxes import require_canvas
from mart.class_names import match_names
from mart.detectors.adapters.candidates import not_finite
from mart.detectors.adapters.result_forms import EXPECTED, Found, read_results, to_tensor
from mart.errors import UserError, first_few, warn
from mart.types import Detections, DetectorOutput

Names: TypeAlias = Sequence[str | None] | None

# As a class name, it stands for every name that the results carry and the list lacks.
OTHER_CLASSES = "other classes"
_NAMES_KEY = "model.class_names=[...] (in Python: class_names=)"
_LEEWAY = 0.25  # by which rounding or a rough rescoring may carry a score out of its range


def as_output(found: object, images: Sequence[Tensor], names: Names) -> DetectorOutput:
    """Give what `as_detections` does, without a gradient."""
    with torch.no_grad():
        detections = _converted(found, images, names)
    flags = [not_finite(each["boxes"][None], each["scores"][None]) for each in detections]
    return DetectorOutput(
        detections=list(map(_with_finite_scores, detections)), overflowed=torch.cat(flags)
    )


def checked_output(output: DetectorOutput, images: Sequence[Tensor]) -> DetectorOutput:
    """Check the detections of a user's class that follows the `Detector` protocol."""
    detections = []
    for found, image in zip(output.detections, images, strict=False):
        _require_probabilities(found["scores"])
        checked = {**found, "boxes": _as_corners(found["boxes"], image)}
        detections.append(_with_finite_scores(checked))
    return replace(output, detections=detections)


def as_detections(found: object, images: Sequence[Tensor], names: Names) -> list[Detections]:
    """Turn what foreign code returned for `images` into detections, or say what is wrong with it.

    Boxes and scores keep their gradient.

    Args:
        found: In any form of `result_forms.py`, with the detections in any order.
        names: The detector's class names. Results that name their classes are matched to them.
    """
    return list(map(_with_finite_scores, _converted(found, images, names)))


def _converted(found: object, images: Sequence[Tensor], names: Names) -> list[Detections]:
    results = read_results(found, len(images))
    return [_checked(each, image, names) for each, image in zip(results, images, strict=True)]


def _checked(found: Found, image: Tensor, names: Names) -> Detections:
    """Give one image's detections as tensors on its device, by falling score."""
    if found.size not in (None, tuple(image.shape[-2:])):
        raise UserError(
            f"The detector's results are for a picture of height and width {found.size}, but it "
            f"was given {tuple(image.shape[-2:])}. Scale the boxes back. {EXPECTED}"
        )
    if found.scores is None:
        raise UserError(f"The detector's results have no confidence. {EXPECTED}")
    given = _as_corners(found.boxes, image), found.scores, _labels(found, names)
    boxes, scores, labels = (to_tensor(each).to(image.device) for each in given)
    count = scores.numel()
    is_a_row = max(scores.shape, default=1) == count or not count
    fits = boxes.numel() == 4 * count and (boxes.shape[-1:] == (4,) or not count)
    if not (is_a_row and fits and labels.numel() == count):
        raise UserError(
            f"The detector gave boxes {tuple(boxes.shape)}, scores {tuple(scores.shape)} and "
            f"labels {tuple(labels.shape)}. {EXPECTED}"
        )
    boxes, scores, labels = boxes.reshape(count, 4), scores.reshape(count), labels.reshape(count)
    _require_probabilities(scores)
    order = scores.argsort(descending=True, stable=True)
    return {
        "boxes": boxes[order].float(),
        "scores": scores[order].float(),
        "labels": labels[order].long(),
    }


def _labels(found: Found, names: Names) -> Tensor:
    """Give the labels under the detector's names, if it has any."""
    if found.names is not None and names is not None:
        return torch.tensor([_label_of(name, tuple(names)) for name in found.names])
    if found.labels is None:
        raise UserError(
            f"The detector's labels are names ({first_few(dict.fromkeys(found.names or []))}), "
            f"and the data's classes have none. Name the data's labels 1, 2, ... with {_NAMES_KEY}."
        )
    numbers = found.labels.reshape(-1).tolist()
    wrong = [number for number in numbers if number < 1 or number % 1]
    if wrong:
        advice = " Add 1 to labels that count from 0, as YOLO's and transformers' do."
        raise UserError(
            f"The detector gave the label {wrong[0]:g}. {EXPECTED}{advice * (wrong[0] == 0)}"
        )
    if names is None:
        return found.labels
    own_names = found.all_names or names
    if max(numbers, default=0) > len(own_names):
        raise UserError(
            f"The detector gave the label {max(numbers):g}, but has only {len(own_names)} class "
            f"names. Name its labels 1, 2, ... with {_NAMES_KEY}."
        )
    if found.all_names is None:
        return found.labels
    new_labels = _matched(found.all_names, tuple(names))
    return torch.tensor([new_labels[int(number) - 1] for number in numbers])


@lru_cache(maxsize=4096)
def _label_of(name: str, names: tuple[str | None, ...]) -> int:
    (label,) = match_names([name], names)
    if label:
        return label
    if OTHER_CLASSES not in names:
        raise UserError(
            f"The detector gave the class {name}, which is not among its class names "
            f"({first_few(names, 6)}). List all of its classes in {_NAMES_KEY}, or leave that out."
        )
    return names.index(OTHER_CLASSES) + 1


@lru_cache(maxsize=16)
def _matched(carried: tuple[str | None, ...], names: tuple[str | None, ...]) -> list[int]:
    """Give the label in `names` of each class that the results list."""
    labels = match_names(carried, names)
    if all(label or name is None for label, name in zip(labels, carried, strict=True)):
        return labels
    in_order = list(range(1, len(names) + 1))
    if len(carried) == len(names) and all(label in (0, n) for n, label in enumerate(labels, 1)):
        return in_order  # the user renames them
    raise UserError(
        f"The detector's results have {len(carried)} classes ({first_few(carried, 6)}), and it was "
        f"given {len(names)} class names ({first_few(names, 6)}). Leave out {_NAMES_KEY}, or give "
        "one name for each class, in their order."
    )


def _as_corners(boxes: Any, image: Tensor) -> Any:
    """torchvision's boxes say themselves in which format they are, and on how large a picture."""
    if not isinstance(boxes, tv_tensors.BoundingBoxes):
        return boxes
    require_canvas(boxes, *image.shape[-2:])
    return convert_bounding_box_format(boxes, new_format="XYXY").as_subclass(Tensor)


def _with_finite_scores(found: Detections) -> Detections:
    """Leave out detections with a score such as NaN, which no threshold lets pass."""
    kept, kind = found["scores"].isfinite(), found["scores"].device.type
    if kept.all():
        return found
    if torch.is_autocast_enabled(kind):
        if torch.get_autocast_dtype(kind) == torch.float16:
            return found  # they show an overflow, and the pass is redone in float32
        # Left out, they would count as objects that an attack has hidden.
        raise UserError("At precision=bf16 the detector's scores are not finite. Use precision=32.")
    if found["scores"].isposinf().any():
        raise UserError("The detector gave the score inf, and scores must be from 0 to 1.")
    warn("The detector gave scores that are not finite. Those detections are left out.")
    return {key: found[key][kept] for key in ("boxes", "scores", "labels")}


def _require_probabilities(scores: Tensor) -> None:
    """Attacks read a score as a probability, and so does every threshold."""
    is_outside = (scores < -_LEEWAY) | (scores > 1 + _LEEWAY)
    outside = scores[is_outside & scores.isfinite()]
    if outside.numel():
        raise UserError(
            f"The detector gave the score {outside[0].item():g}, and scores must be from 0 to 1. "
            "Divide percentages by 100, and take the sigmoid of log-odds."
        )
