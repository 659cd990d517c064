"""A user's own detector class or function as an `Adapter`, and the checks of what it returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from mart.boxes import require_canvas
from mart.detectors.adapter import Adapter, Blueprint, Settings
from mart.detectors.adapters.candidates import not_finite
from mart.errors import UserError
from mart.storage.fingerprints import named_settings
from mart.types import (
    Candidates,
    Detections,
    Detector,
    DetectorOutput,
    Losses,
    SeparatesLosses,
    Target,
    candidates_of,
    candidates_through_proposals,
    capabilities,
)

_EXPECTED = (
    "A detector gives a list with a dict for each image: boxes (N, 4) as xyxy in pixels, "
    "scores (N,) from 0 to 1, and labels (N,) that count from 1."
)
_LEEWAY = 0.25  # by which rounding or a rough rescoring may carry a score out of its range


class Wrapped(Adapter):
    """Holds, as `.detector`, anything that gives a `DetectorOutput` or a list of detections.

    `fingerprint()` covers its weights. Its code and other state are the caller's to hash.
    """

    def __init__(self, detector: Callable[..., Any]) -> None:
        super().__init__()
        self.detector = detector
        self.training = getattr(detector, "training", False)
        self.class_names = getattr(detector, "class_names", None)
        self._takes_targets = _takes_targets(detector)
        self.gives = capabilities(detector)
        if not self._takes_targets:
            self.gives -= {"losses"}

    @property
    def network(self) -> nn.Module:
        return self.detector if isinstance(self.detector, nn.Module) else nn.Module()

    def settings(self) -> Settings:
        return dict(named_settings(self.detector))

    def forward(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        *,
        detect: bool = True,
    ) -> DetectorOutput:
        if self._takes_targets:
            output = self.detector(images, targets, detect=detect)
        else:  # copies, because a function may well normalise in place
            output = self.detector([image.clone() for image in images])
        if not isinstance(output, DetectorOutput):
            return as_output(output, images, self.class_names)
        if targets is not None:  # in training, reading the detections would only cost time
            return output
        detections = []
        for found, image in zip(output.detections, images, strict=False):
            _require_probabilities(found["scores"])
            detections.append({**found, "boxes": _as_corners(found["boxes"], image)})
        return replace(output, detections=detections)

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        if "candidates" not in self.gives:
            return super().candidates(images)
        return candidates_of(self.detector, images)

    def candidates_through_proposals(self, images: Sequence[Tensor]) -> list[Candidates]:
        return candidates_through_proposals(self.detector, images)

    def losses_per_image(self, images: Sequence[Tensor], targets: Sequence[Target]) -> list[Losses]:
        if isinstance(self.detector, SeparatesLosses):
            return self.detector.losses_per_image(images, targets)
        return super().losses_per_image(images, targets)


def _takes_targets(detector: Callable[..., object]) -> bool:
    """Whether it is called as a `TrainableDetector`. A mere `**kwargs` doesn't show that."""
    signature = inspect.signature(detector.forward if isinstance(detector, nn.Module) else detector)
    if "detect" in signature.parameters:
        return True
    if not (isinstance(detector, nn.Module) and hasattr(detector, "candidates")):
        return False
    try:
        signature.bind([], None, detect=True)
    except TypeError:
        return False
    return True


def as_output(found: object, images: Sequence[Tensor], names: Sized | None) -> DetectorOutput:
    """Turn what foreign code returned for `images` into detections, or say what is wrong with it.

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
    flags = [not_finite(each["boxes"][None], each["scores"][None]) for each in detections]
    return DetectorOutput(detections=detections, overflowed=torch.cat(flags))


def _checked(found: object, image: Tensor) -> Detections:
    """Give one image's detections as tensors on its device, by falling score."""
    keys = "boxes", "scores", "labels"
    if not isinstance(found, Mapping) or not found.keys() >= set(keys):
        what = f"keys {list(found)}" if isinstance(found, Mapping) else f"a {type(found).__name__}"
        raise UserError(f"For an image the detector gave {what}. {_EXPECTED}")
    given = _as_corners(found["boxes"], image), found["scores"], found["labels"]
    boxes, scores, labels = (torch.as_tensor(each, device=image.device).detach() for each in given)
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


class InFront(Adapter):
    """The base of defences and class maps, which hold another detector as `.detector`.

    It passes on what that one says of itself, and `inner` is that one as an `Adapter`.
    """

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector
        inner = self.inner
        self.training = inner.training
        self.gives = inner.gives
        self.class_names = inner.class_names
        self.uses_every_weight = inner.uses_every_weight

    @property
    def inner(self) -> Adapter:
        return self.detector if isinstance(self.detector, Adapter) else Wrapped(self.detector)

    @property
    def network(self) -> nn.Module:
        return self.inner.network

    @property
    def class_count(self) -> int | None:
        return self.inner.class_count

    @property
    def detection_limit(self) -> int | None:
        return self.inner.detection_limit

    @property
    def blueprint(self) -> Blueprint | None:
        return self.inner.blueprint

    def settings(self) -> Settings:
        return {"inner": self.inner.settings()}
