"""A detector as an attack's gradients should see it, whatever it does to hide them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from mart.isolation import own_draws
from mart.types import (
    Ability,
    Candidates,
    DetectorOutput,
    Target,
    abilities,
    candidates_through_proposals,
)
from mart.unmasking import Unmasking


@dataclass(eq=False)
class Unmasked:
    """Lets gradients through `detector` if `mends`, and divides its log-odds by `logit_scale`.

    Attributes:
        mended: How many hiding places the passes so far have met.
    """

    detector: Any
    mends: bool = True
    logit_scale: float = 1.0
    mended: int = 0

    @property
    def gives(self) -> frozenset[Ability]:
        return abilities(self.detector)

    def __call__(
        self, images: Sequence[Tensor], targets: Sequence[Target], *, detect: bool = False
    ) -> DetectorOutput:
        (image,) = images  # this class doesn't separate losses, so they come one by one
        output: DetectorOutput = self._alone(
            lambda own: self.detector(own, targets, detect=detect), image
        )
        return output

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        return self._read(self.detector.candidates, images)

    def candidates_through_proposals(self, images: Sequence[Tensor]) -> list[Candidates]:
        return self._read(partial(candidates_through_proposals, self.detector), images)

    def _read(self, method: Callable[..., Any], images: Sequence[Tensor]) -> list[Candidates]:
        found = [] if self.mends else method(images)
        for index, image in enumerate(images if self.mends else ()):
            with own_draws(index):
                found += self._alone(method, image)
        return [Candidates(each.boxes, each.logits / self.logit_scale) for each in found]

    def _alone(self, method: Callable[..., Any], image: Tensor) -> Any:
        if not self.mends:
            return method([image])
        with Unmasking(image) as mode:
            output = method([image])
        self.mended += mode.mended
        return output
