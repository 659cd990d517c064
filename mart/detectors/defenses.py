"""Input transforms in front of a detector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import jpeg

from mart.detectors.adapter import named_settings
from mart.detectors.wrapped import InFront
from mart.errors import require_int, require_number
from mart.isolation import own_draws
from mart.pixels import from_levels, to_levels
from mart.types import Candidates, Detector, DetectorOutput, Target, candidates_through_proposals


class Defended(InFront):
    """A detector that sees the colours only through `transform`.

    Gradients pass straight through, so a transform can't look robust by hiding them.
    """

    def __init__(self, detector: Detector, transform: Callable[[Tensor], Tensor]) -> None:
        super().__init__(detector)
        self.transform = transform

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "transform": named_settings(self.transform)}

    def forward(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        *,
        detect: bool = True,
    ) -> DetectorOutput:
        output: DetectorOutput = self.inner(self._transformed(images), targets, detect=detect)
        return output

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        return self.inner.candidates(self._transformed(images))

    def candidates_through_proposals(self, images: Sequence[Tensor]) -> list[Candidates]:
        return candidates_through_proposals(self.detector, self._transformed(images))

    def losses_per_image(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> list[dict[str, Tensor]]:
        return self.inner.losses_per_image(self._transformed(images), targets)

    def _transformed(self, images: Sequence[Tensor]) -> list[Tensor]:
        transformed = []
        for index, image in enumerate(images):
            colours = image[:3]
            with own_draws(index):
                seen = self.transform(colours.detach()) + (colours - colours.detach())
            transformed.append(torch.cat([seen, image[3:]]))
        return transformed


@dataclass
class Jpeg:
    """Compress and decode again, at a `quality` from 1 to 100."""

    quality: int = 75

    def __post_init__(self) -> None:
        require_number("quality", require_int("quality", self.quality, minimum=1), maximum=100)

    def __call__(self, colours: Tensor) -> Tensor:
        return from_levels(jpeg(to_levels(colours).cpu(), self.quality)).to(colours.device)


@dataclass
class BitDepth:
    """Round each colour to `bits` bits."""

    bits: int = 4

    def __post_init__(self) -> None:
        require_number("bits", require_int("bits", self.bits, minimum=1), maximum=8)

    def __call__(self, colours: Tensor) -> Tensor:
        top: int = 2**self.bits - 1
        return (colours * top).round() / top
