"""Adversarial training, as in Madry et al. (2018): an attack on each training batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from mart.attacks.base import Attack, AttackedImage
from mart.attacks.search.batching import Batcher
from mart.errors import require_int, require_number
from mart.runtime.randomness import derive_seed, image_number
from mart.types import Detector, Target


@dataclass
class TrainingAttack:
    """Replaces the images of a training batch by attacked ones.

    Attributes:
        clean_share: The chance that an image stays clean.
        warmup_steps: The perturbation grows from nothing to its full size over this many steps.
        batch_size: The images that share a detector pass; by default all, as in the step itself.
    """

    attack: Attack
    clean_share: float = 0.0
    warmup_steps: int = 0
    batch_size: int | None = None

    def __post_init__(self) -> None:
        require_number("clean_share", self.clean_share, maximum=1)
        require_int("warmup_steps", self.warmup_steps, minimum=0)

    def __call__(
        self,
        detector: Detector,
        images: Sequence[Tensor],
        targets: Sequence[Target],
        *,
        seed: int,
        step: int,
        on_step: Callable[[], None] | None = None,
    ) -> list[Tensor]:
        """Give the images to train on. They depend only on the batch, `seed` and `step`."""
        strength = 1.0
        if step < self.warmup_steps:
            strength = step / self.warmup_steps
        searches = {}
        for index, (image, target) in enumerate(zip(images, targets, strict=True)):
            own_seed = derive_seed(seed, step, index, image_number(target))
            stays_clean = own_seed % 10_000 < self.clean_share * 10_000
            if strength and not stays_clean:
                searches[index] = self.attack.begin(
                    detector, image, target, seed=own_seed, on_step=on_step
                )
        mixed = list(images)
        if searches:
            self.attack.require_suitable(detector)
            batch_size = self.batch_size or len(images)
            batcher = Batcher[AttackedImage](detector, images[0].device, batch_size)
            for index, result in zip(searches, batcher.run(searches.values()), strict=True):
                mixed[index] = images[index].lerp(result.image, strength)
            self.batch_size = batcher.batch_size  # lower, if the device ran out of memory
        return mixed
