"""Count a detector's arithmetic, once for each input shape."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from mart.boxes import learnable_target
from mart.runtime.freezing import frozen
from mart.runtime.randomness import seeded
from mart.types import Target


class FlopCounts:
    """Counts convolutions, matrix products and attention. Measuring changes nothing."""

    def __init__(self, detector: nn.Module) -> None:
        self._detector = detector
        self._known: dict[tuple[object, ...], int] = {}

    def of(self, work: str, images: Sequence[Tensor], targets: Sequence[Target]) -> int:
        """The FLOPs of `work`: `detect`, `train`, `train_and_detect` or one `attack_step`."""
        key = (work, *(tuple(image.shape) for image in images))
        if key not in self._known:
            self._known[key] = self._measure(work, images, targets)
        return self._known[key]

    def _measure(self, work: str, images: Sequence[Tensor], targets: Sequence[Target]) -> int:
        learnable = [learnable_target(t, image) for image, t in zip(images, targets, strict=True)]
        images = [image.detach().requires_grad_(work == "attack_step") for image in images]
        # Stand-ins take the weights' gradients, so that no `.grad` and no DDP hook sees them.
        weights = {
            name: weight.detach().requires_grad_(weight.requires_grad and work.startswith("train"))
            for name, weight in self._detector.named_parameters()
        }
        counter = FlopCounterMode(display=False)
        with frozen(self._detector), seeded(0, images[0].device), torch.enable_grad(), counter:
            output = torch.func.functional_call(
                self._detector,
                weights,
                (images, None if work == "detect" else learnable),
                {"detect": work.endswith("detect")},
            )
            if output.losses:
                torch.stack(list(output.losses.values())).sum().backward()
        return counter.get_total_flops()
