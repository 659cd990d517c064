"""What the packages hand to one another.

Images are float CHW in [0, 1], boxes are xyxy in pixels, and label 0 is the background.
"""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Required, TypeAlias, TypedDict, runtime_checkable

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
LVIS_KEYS = ("neg_category_ids", "not_exhaustive_category_ids")
RULE_KEYS = ("difficult", *LVIS_KEYS)
# `boxes` (N, 4), `scores` (N,) and `labels` (N,), by falling score.
Detections: TypeAlias = dict[str, Tensor]
Batch: TypeAlias = tuple[list[Tensor], list[Target]]
# Flat metric keys to numbers; NaN is an undefined figure.
Figures: TypeAlias = dict[str, float]
# A few training and validation keys, each with its `[step, value]` pairs.
History: TypeAlias = dict[str, list[list[float]]]
# What a detector may give, and an attack may need.
Capability: TypeAlias = Literal["detections", "candidates", "losses"]
EVERY_CAPABILITY: frozenset[Capability] = frozenset({"detections", "candidates", "losses"})
# Stands where an attack's name would, for the images as they are.
CLEAN = "clean"


@dataclass
class DetectorOutput:
    """Scalar loss terms for the batch and detections per image; empty unless asked for.

    Attributes:
        detections: Beside the losses of training, they may be worked out only when first read.
        overflowed: (B,) bool on the detector's device: where the scores or boxes behind the
            detections were not finite. None if the detector doesn't say.
    """

    losses: dict[str, Tensor] = field(default_factory=dict)
    detections: Sequence[Detections] = field(default_factory=list)
    overflowed: Tensor | None = None


@dataclass
class Candidates:
    """One image's N predictions for K classes before NMS, differentiable in the image.

    Column k is label k + 1. Scores are kept as log-odds, whose gradient does not saturate.
    """

    boxes: Tensor  # (N, K, 4)
    logits: Tensor  # (N, K)

    @property
    def scores(self) -> Tensor:
        return self.logits.sigmoid()


class Detector(Protocol):
    """Gives detections, in training and eval mode alike. Enough for attacks without gradients."""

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
    """A detector whose images can share the pass that gives their losses."""

    def losses_per_image(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> list[dict[str, Tensor]]:
        """Give each image the loss terms that it would get alone. The images have one size."""


class DefenseFindings(TypedDict):
    name: str
    gradient: str  # the one that attacks get through it
    random: bool


@runtime_checkable
class Examinable(Protocol):
    """A part of a detector that is a defence, and can say how it behaves on such an image."""

    def examine(self, image: Tensor) -> DefenseFindings: ...


def capabilities(detector: Any) -> frozenset[Capability]:
    """What the detector says that it `gives`, or else what its methods promise."""
    if (said := getattr(detector, "gives", None)) is not None:
        return frozenset(said)
    found: set[Capability] = {"detections"}
    if isinstance(detector, DifferentiableDetector):
        found.add("candidates")
    with suppress(TypeError):
        inspect.signature(getattr(detector, "forward", detector)).bind([], [], detect=False)
        found.add("losses")
    return frozenset(found)


def candidates_through_proposals(
    detector: DifferentiableDetector, images: Sequence[Tensor]
) -> list[Candidates]:
    """Give the candidates, with a gradient through the proposals if the detector offers one."""
    return list(getattr(detector, "candidates_through_proposals", detector.candidates)(images))
