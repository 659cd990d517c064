"""What every attack does around its search: isolate, seed, verify and measure."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mart.attacks.scene import Scene
from mart.attacks.threats import BudgetError, ThreatModel
from mart.isolation import derive_seed, frozen, seeded
from mart.pixels import DEPTH_RANGE_M, from_levels, to_levels
from mart.types import Detector, Target


@dataclass
class AttackedImage:
    """The result for one image, and the self-checks measured on it."""

    image: Tensor  # float CHW whose colours are exact 8-bit levels
    checks: dict[str, float]
    progress: list[float]  # the objective before each step


@dataclass
class Effort:
    """Counts one image's gradient evaluations, and those that gave nothing to follow."""

    on_step: Callable[[], None] | None = None
    values: list[float] = field(default_factory=list)
    dead_gradients: int = 0

    def count(self, value: float, *, dead: bool) -> None:
        self.values.append(value)
        self.dead_gradients += dead
        if self.on_step is not None:
            self.on_step()


class Attack(ABC):
    """Attacks each image on its own, so that batching and sharding can't change a result."""

    threat: ThreatModel
    depth_threat: ThreatModel | None = None

    @property
    @abstractmethod
    def gradient_budget(self) -> int:
        """The most gradient evaluations that one image gets."""

    @abstractmethod
    def search(self, detector: Detector, scene: Scene, effort: Effort) -> Tensor:
        """Give the attacked image. The detector is frozen, and the generators are seeded."""

    def __call__(
        self,
        detector: Detector,
        images: Sequence[Tensor],
        targets: Sequence[Target],
        *,
        seed: int = 0,
    ) -> list[Tensor]:
        """Give the attacked images: float CHW, with colours that are exact 8-bit levels."""
        pairs = zip(images, targets, strict=True)
        return [self.run(detector, image, target, seed=seed).image for image, target in pairs]

    def run(
        self,
        detector: Detector,
        image: Tensor,
        target: Target,
        *,
        seed: int = 0,
        on_step: Callable[[], None] | None = None,
    ) -> AttackedImage:
        """Attack one image, with random draws that follow from `seed` and its `image_id`.

        Raises:
            BudgetError: If the result is outside the threat model.
        """
        if not image.is_floating_point() or image.ndim != 3 or len(image) < 3:
            raise ValueError(f"Images are float CHW in [0, 1], not {image.dtype} {image.shape}.")
        scene, effort = Scene(image, target), Effort(on_step)
        image_seed = derive_seed(seed, int(target.get("image_id", 0)))
        with frozen(detector), seeded(image_seed, image.device), torch.no_grad():
            has_room = bool(self.threat.region(scene).any())
            if has_room:
                attacked = self.search(detector, scene, effort)
            else:
                attacked = torch.cat([scene.colours, scene.depth])
            self._verify(attacked, scene)
        change = to_levels(attacked[:3]).float() - scene.levels
        depth_change = (attacked[3:] - scene.depth).abs()
        checks = {
            "linf_levels": change.abs().max().item(),
            "l2_levels": change.long().square().sum().item() ** 0.5,
            "changed_share": change.any(dim=0).sum().item() / change[0].numel(),
            "depth_m": depth_change.max().item() * DEPTH_RANGE_M if len(depth_change) else 0.0,
            "gradients": len(effort.values),
            "dead_gradients": effort.dead_gradients,
            "empty_mask": int(not has_room),
        }
        return AttackedImage(attacked, checks, effort.values)

    def rehearse(self, detector: Detector, image: Tensor, target: Target) -> None:
        """Raise now, at the cost of one pass, what settings that don't suit the run would later."""
        scene = Scene(image, target)
        with frozen(detector), seeded(0, image.device), torch.no_grad():
            if self.threat.region(scene).any() and self.depth_threat is not None:
                self.depth_threat.initialize(scene, random=False)
            if (objective := getattr(self, "objective", None)) is not None:
                objective(detector, image, scene.target)

    def _verify(self, attacked: Tensor, scene: Scene) -> None:
        colours, depth = attacked[:3], attacked[3:]
        if not torch.equal(from_levels(to_levels(colours)), colours):
            raise BudgetError("The attacked image is not made of 8-bit levels.")
        self.threat.verify(colours, scene)
        if self.depth_threat is not None:
            self.depth_threat.verify(depth, scene)
        elif not torch.equal(depth, scene.depth):
            raise BudgetError("The depth changed, though the attack has no depth budget.")
