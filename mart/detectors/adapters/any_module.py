"""A user's own detector class or function as an `Adapter`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mart.bpda import BPDA
from mart.detectors.adapter import Adapter, Blueprint, Settings
from mart.detectors.adapters.calling import Caller
from mart.detectors.adapters.candidates import as_candidates, mean_candidate_losses
from mart.detectors.adapters.inference_code import with_gradients
from mart.detectors.adapters.outputs import as_detections, as_output, checked_output
from mart.errors import warn
from mart.runtime.freezing import frozen
from mart.runtime.randomness import seeded
from mart.storage.fingerprints import named_settings
from mart.types import (
    EVERY_CAPABILITY,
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


class Wrapped(Adapter):
    """Holds, as `.detector`, anything that gives a `DetectorOutput` or a list of detections.

    If that has no `candidates`, its detections serve as candidates, and a loss on them stands in
    for any training losses that it lacks. Both need the detections to carry a gradient. That is
    assumed until `look_for_gradient` has seen a picture with a detection.

    `fingerprint()` covers its weights. Its code and other state are the caller's to hash.
    """

    def __init__(self, detector: Callable[..., Any]) -> None:
        super().__init__()
        self.detector = detector
        self.training = getattr(detector, "training", False)
        self.class_names = getattr(detector, "class_names", None)
        self._takes_targets = _takes_targets(detector)
        self._caller = Caller(detector, self.network)
        self._own_outputs = capabilities(detector)
        if not self._takes_targets:
            self._own_outputs -= {"losses"}
        self.follows_detections = "candidates" not in self._own_outputs
        self.gives = EVERY_CAPABILITY if self.follows_detections else self._own_outputs
        self._has_looked = not self.follows_detections
        if "losses" not in self._own_outputs:
            self.training_refusal = "It has no training losses of its own."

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
        if targets is not None and self.follows_detections and "losses" not in self._own_outputs:
            stand_in = mean_candidate_losses(self._detections_as_candidates(images), targets)
            output = self.forward(images) if detect else DetectorOutput()
            output.losses = stand_in
            return output
        returned = self.returned_for(images, targets, detect=detect)
        if not isinstance(returned, DetectorOutput):
            return as_output(returned, images, self.class_names)
        if targets is not None:  # in training, reading the detections would only cost time
            return returned
        return checked_output(returned, images)

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        if "candidates" in self._own_outputs:
            return candidates_of(self.detector, images)
        return self._detections_as_candidates(self.after_pre_hooks(images))

    def candidates_through_proposals(self, images: Sequence[Tensor]) -> list[Candidates]:
        if "candidates" in self._own_outputs:
            return candidates_through_proposals(self.detector, images)
        return self.candidates(images)

    def losses_per_image(self, images: Sequence[Tensor], targets: Sequence[Target]) -> list[Losses]:
        if isinstance(self.detector, SeparatesLosses):
            return self.detector.losses_per_image(images, targets)
        return super().losses_per_image(images, targets)

    def look_for_gradient(self, image: Tensor) -> bool:
        if self._has_looked:
            return True
        with frozen(self), torch.inference_mode(False):
            with torch.no_grad(), seeded(0, image.device):
                (found,) = self.forward([image]).detections
            if not len(found["scores"]):  # code that finds nothing often returns fresh tensors
                return False
            with seeded(0, image.device):
                self.follows_detections = self._carries_gradient(image)
        self._has_looked = True
        if not self.follows_detections:
            self.gives = self._own_outputs
        return True

    def returned_for(
        self, images: Sequence[Tensor], targets: Sequence[Target] | None, *, detect: bool
    ) -> object:
        """Call the detector, and give whatever it returns."""
        if self._takes_targets:
            return self.detector(images, targets, detect=detect)
        return self._caller.detect(images)

    def _detections(self, images: Sequence[Tensor]) -> list[Detections]:
        """Give the detections with whatever gradient they have."""
        found = self.returned_for(images, None, detect=True)
        if isinstance(found, DetectorOutput):
            found = list(found.detections)
        return as_detections(found, images, self.class_names)

    def _detections_as_candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        for image in images:
            self.look_for_gradient(image)
        if not self.follows_detections:
            return super().candidates(images)
        found = with_gradients(self._detections, images)
        return [as_candidates(each, len(self.class_names or ())) for each in found]

    def _carries_gradient(self, image: Tensor) -> bool:
        """Whether the detections depend on the image in a way that autograd or BPDA can follow."""
        pixels = image.detach().clone().requires_grad_()
        try:
            with torch.enable_grad():
                with BPDA(pixels):
                    (found,) = with_gradients(self._detections, [pixels])
                scores, boxes = (_reaches(found[key], pixels) for key in ("scores", "boxes"))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the user's code has its own kinds
            warn(f"Taking the detector's gradient failed with {type(error).__name__}: {error}")
            return False
        if scores and not boxes:
            warn(
                "The detector's scores carry a gradient, but its boxes don't. If the network "
                "predicts them, return them as float tensors, so that attacks can move them too."
            )
        if boxes and not scores:
            warn(
                "The detector's boxes carry a gradient, but its scores don't. Return them as "
                "tensors, without .item() or NumPy, so that attacks can lower them too."
            )
        return scores or boxes


def _reaches(values: Tensor, pixels: Tensor) -> bool:
    if not values.requires_grad:
        return False
    (gradient,) = torch.autograd.grad(values.sum(), pixels, retain_graph=True, allow_unused=True)
    return gradient is not None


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
        inner = detector if isinstance(detector, Adapter) else Wrapped(detector)
        self._inner = (inner,)  # in a tuple, or the state dict would have its weights twice
        self.training = inner.training
        self.gives = inner.gives
        self.follows_detections = inner.follows_detections
        self.training_refusal = inner.training_refusal
        self.class_names = inner.class_names
        self.uses_every_weight = inner.uses_every_weight

    @property
    def inner(self) -> Adapter:
        return self._inner[0]

    @property
    def preprocessing_note(self) -> str | None:
        return self.inner.preprocessing_note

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

    def look_for_gradient(self, image: Tensor) -> bool:
        is_certain = self.inner.look_for_gradient(image)
        self.gives, self.follows_detections = self.inner.gives, self.inner.follows_detections
        return is_certain
