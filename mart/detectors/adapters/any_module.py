"""A user's own detector class or function as an `Adapter`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from mart.detectors.adapter import Adapter, Blueprint, Settings
from mart.detectors.adapters.outputs import as_output, checked_output
from mart.storage.fingerprints import named_settings
from mart.types import (
    Candidates,
    Detector,
    DetectorOutput,
    Losses,
    SeparatesLosses,
    Target,
    candidates_of,
    candidates_through_proposals,
    capabilities,
)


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
        return checked_output(output, images)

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
