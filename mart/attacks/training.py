"""An attack on training batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from mart.attacks.base import Attack
from mart.errors import require_int, require_number
from mart.isolation import derive_seed
from mart.types import Detector, Target


@dataclass
class TrainingAttack:
    """Adversarial training.

    Attributes:
        clean_share: The chance that an image stays clean.
        warmup_steps: The perturbation grows from nothing to its full size over this many steps.
    """

    attack: Attack
    clean_share: float = 0.0
    warmup_steps: int = 0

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
        strength = min(step / self.warmup_steps, 1.0) if self.warmup_steps else 1.0
        mixed = []
        for index, (image, target) in enumerate(zip(images, targets, strict=True)):
            image_seed = derive_seed(seed, step, index, int(target.get("image_id", 0)))
            if strength == 0 or image_seed % 10_000 < self.clean_share * 10_000:
                mixed.append(image)
            else:
                attacked = self.attack.run(
                    detector, image, target, seed=image_seed, on_step=on_step
                )
                mixed.append(image.lerp(attacked.image, strength))
        return mixed
