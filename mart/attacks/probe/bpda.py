"""A detector as an attack's gradients should see it, whatever it does to hide them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from mart.attacks.search.gradients import ValueAndGradient
from mart.attacks.search.requests import GradientRequest, Search
from mart.bpda import BPDA
from mart.runtime.isolation import frozen, own_draws
from mart.types import (
    Candidates,
    Capability,
    DetectorOutput,
    Target,
    candidates_through_proposals,
    capabilities,
)


@dataclass(eq=False)
class WithBPDA:
    """Lets gradients through `detector` if `mends`, and divides its log-odds by `logit_scale`.

    Attributes:
        mended: How many hiding places the passes so far have met.
    """

    detector: Any
    mends: bool = True
    logit_scale: float = 1.0
    mended: int = 0

    @property
    def gives(self) -> frozenset[Capability]:
        return capabilities(self.detector)

    def __getattr__(self, name: str) -> Any:
        """A user's objective may read whatever the detector has."""
        if name.startswith("_") or name == "detector":
            raise AttributeError(name)
        return getattr(self.detector, name)

    def __call__(self, images: Sequence[Tensor], *args: Any, **kwargs: Any) -> DetectorOutput:
        output: DetectorOutput = self._through(self.detector, images, *args, **kwargs)
        return output

    def losses_per_image(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> list[dict[str, Tensor]]:
        losses = []
        for index, (image, target) in enumerate(zip(images, targets, strict=True)):
            with own_draws(index):
                losses.append(self([image], [target], detect=False).losses)
        return losses

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        return self._read(self.detector.candidates, images)

    def candidates_through_proposals(self, images: Sequence[Tensor]) -> list[Candidates]:
        return self._read(partial(candidates_through_proposals, self.detector), images)

    def _read(self, method: Callable[..., Any], images: Sequence[Tensor]) -> list[Candidates]:
        found = [] if self.mends else method(images)
        for index, image in enumerate(images if self.mends else ()):
            with own_draws(index):
                found += self._through(method, [image])
        return [Candidates(each.boxes, each.logits / self.logit_scale) for each in found]

    def _through(
        self, method: Callable[..., Any], images: Sequence[Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        if not self.mends:
            return method(images, *args, **kwargs)
        # A surrogate is frozen by nobody else.
        with frozen(self.detector), BPDA(images[0]) as mode:
            output = method(images, *args, **kwargs)
        self.mended += mode.mended
        return output


class GradientSource:
    """Gives one search the gradients of `detector`, as `FollowsGradients` has chosen them.

    Where nothing is chosen, a dead gradient is tried once more, unmasked. That serves training and
    direct calls, which have no probe, and costs an ordinary detector nothing.

    Attributes:
        seen: The detector as objectives read it; None for the detector as it is.
    """

    def __init__(self, detector: Any, gradient: str | None, logit_scale: float = 1.0) -> None:
        mends = gradient == "unmasked"
        self.seen = WithBPDA(detector, mends, logit_scale) if mends or logit_scale != 1 else None
        self._untried = WithBPDA(detector, True, logit_scale) if gradient is None else None

    def ask(self, request: GradientRequest) -> Search[ValueAndGradient]:
        if self.seen is not None:
            request.detector = self.seen
        slope: ValueAndGradient = yield request
        if not slope.dead or self._untried is None:
            return slope
        unmasked, self._untried = self._untried, None
        second: ValueAndGradient = yield replace(request, detector=unmasked, redone=False)
        if second.dead or not unmasked.mended:
            return slope
        self.seen = unmasked
        return second
