"""Read and check the detections that foreign code returns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from mart.boxes import require_canvas
from mart.detectors.adapters.candidates import not_finite
from mart.errors import UserError
from mart.types import Detections, DetectorOutput

Names: TypeAlias = Sequence[str | None] | None

_EXPECTED = (
    "A detector gives a list with a dict for each image: boxes (N, 4) as xyxy in pixels, "
    "scores (N,) from 0 to 1, and labels (N,) that count from 1."
)
_LEEWAY = 0.25  # by which rounding or a rough rescoring may carry a score out of its range


def as_output(found: object, images: Sequence[Tensor], names: Names) -> DetectorOutput:
    """Give what `as_detections` does, without a gradient."""
    detections = [
        {key: values.detach() for key, values in each.items()}
        for each in as_detections(found, images, names)
    ]
    flags = [not_finite(each["boxes"][None], each["scores"][None]) for each in detections]
    return DetectorOutput(detections=detections, overflowed=torch.cat(flags))


def checked_output(output: DetectorOutput, images: Sequence[Tensor]) -> DetectorOutput:
    """Check the detections of a user's class that follows the `Detector` protocol."""
    detections = []
    for found, image in zip(output.detections, images, strict=False):
        _require_probabilities(found["scores"])
        detections.append({**found, "boxes": _as_corners(found["boxes"], image)})
    return replace(output, detections=detections)


def as_detections(found: object, images: Sequence[Tensor], names: Names) -> list[Detections]:
    """Turn what foreign code returned for `images` into detections, or say what is wrong with it.

    Boxes and scores keep their gradient.

    Args:
        found: It should have a dict for each image, with tensors, arrays or lists in any order.
        names: The detector's class names, beyond which no label may go.
    """
    if not isinstance(found, list | tuple) or len(found) != len(images):
        count = f" of {len(found)}" if isinstance(found, list | tuple) else ""
        raise UserError(
            f"For {len(images)} images the detector gave a {type(found).__name__}{count}. "
            + _EXPECTED
        )
    detections = [_checked(each, image) for each, image in zip(found, images, strict=True)]
    highest = max((label for each in detections for label in each["labels"].tolist()), default=0)
    if names is not None and highest > len(names):
        raise UserError(
            f"The detector gave the label {highest}, but has only {len(names)} class names. Name "
            "its labels 1, 2, ... with model.class_names=[...] (in Python: class_names=)."
        )
    return detections


def _checked(found: object, image: Tensor) -> Detections:
    """Give one image's detections as tensors on its device, by falling score."""
    keys = "boxes", "scores", "labels"
    if not isinstance(found, Mapping) or not found.keys() >= set(keys):
        what = f"keys {list(found)}" if isinstance(found, Mapping) else f"a {type(found).__name__}"
        raise UserError(f"For an image the detector gave {what}. {_EXPECTED}")
    given = _as_corners(found["boxes"], image), found["scores"], found["labels"]
    boxes, scores, labels = (torch.as_tensor(each, device=image.device) for each in given)
    if not boxes.numel():
        boxes = boxes.reshape(0, 4)
    if scores.ndim != 1 or boxes.shape != (len(scores), 4) or labels.shape != scores.shape:
        raise UserError(
            f"The detector gave boxes {tuple(boxes.shape)}, scores {tuple(scores.shape)} and "
            f"labels {tuple(labels.shape)}. {_EXPECTED}"
        )
    if (labels < 1).any():
        raise UserError(f"The detector gave the label {labels.min().item():g}. {_EXPECTED}")
    _require_probabilities(scores)
    order = scores.argsort(descending=True, stable=True)
    return {
        "boxes": boxes[order].float(),
        "scores": scores[order].float(),
        "labels": labels[order].long(),
    }


def _as_corners(boxes: Any, image: Tensor) -> Any:
    """torchvision's boxes say themselves in which format they are, and on how large a picture."""
    if not isinstance(boxes, tv_tensors.BoundingBoxes):
        return boxes
    require_canvas(boxes, *image.shape[-2:])
    return convert_bounding_box_format(boxes, new_format="XYXY").as_subclass(Tensor)


def _require_probabilities(scores: Tensor) -> None:
    """Attacks read a score as a probability, and so does every threshold."""
    is_outside = (scores < -_LEEWAY) | (scores > 1 + _LEEWAY)
    outside = scores[is_outside & scores.isfinite()]
    if outside.numel():
        raise UserError(
            f"The detector gave the score {outside[0].item():g}, and scores must be from 0 to 1. "
            "Divide percentages by 100, and take the sigmoid of log-odds."
        )
