"""The detector as gradient attacks see it: with BPDA, and with saturated scores scaled back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from mart.attacks.search.requests import DetectionRequest, GradientRequest, Search, ValueAndGradient
from mart.bpda import BPDA
from mart.runtime.freezing import frozen
from mart.runtime.randomness import losses_one_by_one, own_draws
from mart.types import (
    Candidates,
    Capability,
    Detector,
    DetectorOutput,
    Losses,
    Target,
    candidates_of,
    candidates_through_proposals,
    capabilities,
    follows_detections,
)

Output = TypeVar("Output")


@dataclass(eq=False)
class WithBPDA:
    """Stands in for `detector` in the passes that are differentiated.

    Attributes:
        bpda: Whether operations that hide the gradient count as the identity; see `BPDA`.
        logit_scale: Divides the candidates' log-odds.
        replaced: How many such operations the passes so far have met.
    """

    detector: Detector
    bpda: bool = True
    logit_scale: float = 1.0
    replaced: int = 0

    @property
    def gives(self) -> frozenset[Capability]:
        return capabilities(self.detector)

    def __getattr__(self, name: str) -> Any:
        """A user's objective may read whatever the detector has."""
        if name.startswith("_") or name == "detector":
            raise AttributeError(name)
        return getattr(self.detector, name)

    def __call__(self, images: Sequence[Tensor], *args: object, **kwargs: object) -> DetectorOutput:
        call = partial(self.detector, images, *args, **kwargs)
        return self._with_bpda(call, images[0]) if self.bpda else call()

    def losses_per_image(self, images: Sequence[Tensor], targets: Sequence[Target]) -> list[Losses]:
        return losses_one_by_one(self, images, targets)

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        return self._scaled(partial(candidates_of, self.detector), images)

    def candidates_through_proposals(self, images: Sequence[Tensor]) -> list[Candidates]:
        return self._scaled(partial(candidates_through_proposals, self.detector), images)

    def _scaled(
        self, read: Callable[[Sequence[Tensor]], list[Candidates]], images: Sequence[Tensor]
    ) -> list[Candidates]:
        if self.bpda:  # it follows one image through the detector, so each gets its own pass
            found = []
            for index, image in enumerate(images):
                with own_draws(index):
                    found += self._with_bpda(partial(read, [image]), image)
        else:
            found = read(images)
        return [Candidates(each.boxes, each.logits / self.logit_scale) for each in found]

    def _with_bpda(self, call: Callable[[], Output], image: Tensor) -> Output:
        # The `Batcher` freezes this wrapper, which doesn't reach a surrogate inside it.
        with frozen(self.detector), BPDA(image) as mode:
            output = call()
        self.replaced += mode.replaced
        return output


class GradientSource:
    """Gives one search the gradients of `detector`, as `FollowsGradients` has chosen them.

    If `gradient` is None, the first dead gradient is tried again with BPDA, which is then kept if
    it helps. That serves training and direct calls, which have no probe, and it costs an ordinary
    detector nothing.

    Attributes:
        seen: The detector as the objectives read it, or None for the detector as it is.
    """

    def __init__(self, detector: Detector, gradient: str | None, logit_scale: float = 1.0) -> None:
        self.seen: WithBPDA | None = None
        self._fallback: WithBPDA | None = None
        self._follows_detections = follows_detections(detector)
        if gradient == "unmasked" or logit_scale != 1:
            self.seen = WithBPDA(detector, gradient == "unmasked", logit_scale)
        if gradient is None:
            self._fallback = WithBPDA(detector, bpda=True, logit_scale=logit_scale)

    def ask(self, request: GradientRequest) -> Search[ValueAndGradient]:
        if self.seen is not None:
            request.detector = self.seen
        answer: ValueAndGradient = yield request
        if answer.dead and self._follows_detections:
            image = request.show(request.variables)
            found = yield DetectionRequest(image, draws=request.draws, detector=request.detector)
            if not len(found["scores"]):  # nothing is left to follow, so nothing is hidden
                return answer._replace(dead=False)
        if not answer.dead or self._fallback is None:
            return answer
        fallback, self._fallback = self._fallback, None
        second: ValueAndGradient = yield replace(request, detector=fallback, redone=False)
        if second.dead or not fallback.replaced:
            return answer
        self.seen = fallback
        return second
