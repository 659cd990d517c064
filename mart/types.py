"""What the packages hand to one another.

Images are float CHW in [0, 1], boxes are xyxy in pixels, and label 0 is the background.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final, Literal, Protocol, Required, TypeAlias, TypedDict, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor


class Target(TypedDict, total=False):
    """One image's truth, in torchvision's format. Only `boxes` and `labels` are needed."""

    boxes: Required[Tensor]  # (M, 4) xyxy
    labels: Required[Tensor]  # (M,) int64
    iscrowd: Tensor  # (M,)
    area: Tensor  # (M,)
    difficult: Tensor  # (M,): VOC's objects that count neither found nor missed
    neg_category_ids: Tensor  # LVIS: labels known to be absent. No other absent one was checked
    not_exhaustive_category_ids: Tensor  # LVIS: labels of which some objects have no box
    bbox: Tensor  # (M, 4): the same boxes as the annotation file's xywh, in float64
    image_id: int | str | Tensor  # seeds the image's random draws
    index: int  # the image's position in its data set
    perturbable_mask: Tensor  # (H, W) bool
    patch_corners: Tensor  # (4, 2) as (x, y), clockwise from the top left
    depth_eps_m: float  # how far this image's depth may move, in metres, where the data says


# The keys of a target that bring VOC's and LVIS's rules. Other data has none of them.
LVIS_KEYS: Final = ("neg_category_ids", "not_exhaustive_category_ids")
RULE_KEYS = ("difficult", *LVIS_KEYS)
# `boxes` (N, 4), `scores` (N,) and `labels` (N,), by falling score.
Detections: TypeAlias = dict[str, Tensor]
Batch: TypeAlias = tuple[list[Tensor], list[Target]]
# The terms of a training loss by name, each a scalar.
Losses: TypeAlias = dict[str, Tensor]
# Flat metric keys to numbers; NaN is an undefined figure.
Figures: TypeAlias = dict[str, float]
# A few training and validation keys, each with its `[step, value]` pairs.
History: TypeAlias = dict[str, list[list[float]]]
# The outputs that a detector may give, and that an attack may need.
Capability: TypeAlias = Literal["detections", "candidates", "losses"]
EVERY_CAPABILITY: frozenset[Capability] = frozenset({"detections", "candidates", "losses"})
# Stands where an attack's name would, for the images as they are.
CLEAN = "clean"
# Where detections serve as candidates, the log-odds of the classes that a detection doesn't have.
ABSENT_LOGIT = -30.0


@dataclass
class DetectorOutput:
    """What a call of a detector gives for B images. Each part is empty unless it was asked for.

    Attributes:
        losses: The terms of the training loss, for the whole batch.
        detections: One entry for each image. During training they may be computed only when they
            are first read, since most steps never read them.
        overflowed: (B,) bool on the detector's device, true for each image whose raw scores or
            boxes were not finite, as happens in half precision. None if the detector doesn't say.
    """

    losses: Losses = field(default_factory=dict)
    detections: Sequence[Detections] = field(default_factory=list)
    overflowed: Tensor | None = None


@dataclass
class Candidates:
    """One image's N predictions for K classes before NMS, differentiable in the image.

    Column k is label k + 1. Scores are kept as log-odds, whose gradient does not saturate.
    """

    boxes: Tensor  # (N, K, 4) xyxy, in the pixels of the image as it was given
    logits: Tensor  # (N, K)

    @property
    def scores(self) -> Tensor:
        return self.logits.sigmoid()


def with_classes_of(target: Target, candidates: Candidates) -> Candidates:
    """Add a column for each class of `target` that the candidates lack.

    A function without class names shows only those of its classes that it has just detected.
    """
    missing = max(target["labels"].tolist(), default=0) - candidates.logits.shape[1]
    if missing <= 0:
        return candidates
    return Candidates(
        boxes=torch.cat([candidates.boxes, candidates.boxes[:, :1].expand(-1, missing, -1)], dim=1),
        logits=F.pad(candidates.logits, (0, missing), value=ABSENT_LOGIT),
    )


class Detector(Protocol):
    """Gives detections, in training and eval mode alike. That suffices for attacks by queries.

    This is the type of every detector that mart passes around. Which further outputs one has is
    only known at run time: ask `capabilities`, and read them with `candidates_of` and `losses_of`.
    """

    def __call__(self, images: Sequence[Tensor]) -> DetectorOutput: ...


@runtime_checkable
class DifferentiableDetector(Detector, Protocol):
    """Also gives candidates, which every objective but `loss` reads."""

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]: ...


class TrainableDetector(DifferentiableDetector, Protocol):
    """Also gives its training losses."""

    def __call__(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        *,
        detect: bool = True,
    ) -> DetectorOutput:
        """Give the losses if there are targets, and the detections if `detect` is true."""


@runtime_checkable
class SeparatesLosses(Protocol):
    """A detector that can give each image its own losses from one pass over several images."""

    def losses_per_image(self, images: Sequence[Tensor], targets: Sequence[Target]) -> list[Losses]:
        """Give each image the loss terms that it would get alone. The images have one size."""


class DefenseBehaviour(TypedDict):
    """How one defence behaved on a test picture."""

    name: str
    gradient: str  # what attacks get through it: "true", "straight_through" or "unmasked"
    random: bool


@runtime_checkable
class Examinable(Protocol):
    """A defence among the modules of a detector."""

    def examine(self, image: Tensor) -> DefenseBehaviour:
        """Say how the defence behaves on pictures with the size and device of `image`."""


def capabilities(detector: Detector) -> frozenset[Capability]:
    """Give the outputs that the detector lists in `gives`, or else those that its methods show."""
    declared = getattr(detector, "gives", None)
    if declared is not None:
        return frozenset(declared)
    found: set[Capability] = {"detections"}
    if isinstance(detector, DifferentiableDetector):
        found.add("candidates")
    with suppress(TypeError):
        inspect.signature(getattr(detector, "forward", detector)).bind([], [], detect=False)
        found.add("losses")
    return frozenset(found)


def look_for_gradient(detector: Detector, image: Tensor) -> bool:
    """Let a detector that shows only its detections find out whether they carry a gradient.

    Until then its `capabilities` assume that they do. Gives whether they are certain from now on.
    """
    method = getattr(detector, "look_for_gradient", None)
    return method is None or bool(method(image))


def follows_detections(detector: Detector) -> bool:
    """Whether its candidates are its final detections, so that it may have none at all."""
    return bool(getattr(detector, "follows_detections", False))


def candidates_of(detector: Detector, images: Sequence[Tensor]) -> list[Candidates]:
    """Give each image's candidates, from a detector that has this capability."""
    # Attacks call this in every step, and `isinstance` with a protocol is slow.
    method = getattr(detector, "candidates", None)
    if method is None:
        raise TypeError(f"A {type(detector).__name__} has no method `candidates`.")
    return list(method(images))


def candidates_through_proposals(detector: Detector, images: Sequence[Tensor]) -> list[Candidates]:
    """Give the same values as `candidates_of`, with a fuller gradient where there is one.

    A two-stage detector usually treats its proposals as constants. If it has a method of this
    name, that method's gradient also covers how the image moves the proposals.
    """
    method = getattr(detector, "candidates_through_proposals", None)
    if method is None:
        return candidates_of(detector, images)
    return list(method(images))


def candidates_near_objects(
    detector: Detector, images: Sequence[Tensor], targets: Sequence[Target]
) -> list[Candidates]:
    """Give `candidates_through_proposals`, or only those that can matter to the objects."""
    # Looked up on the class, since a wrapper that hands on every name would be skipped.
    method = getattr(type(detector), "candidates_near_objects", None)
    if method is None:
        return candidates_through_proposals(detector, images)
    return list(method(detector, images, targets))


def losses_of(detector: Detector, images: Sequence[Tensor], targets: Sequence[Target]) -> Losses:
    """Give the batch's training losses, from a detector that has this capability."""
    call: Callable[..., DetectorOutput] = detector
    return call(images, targets, detect=False).losses
