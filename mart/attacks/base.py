"""What every attack does around its search: isolate, seed, verify and measure."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from mart.attacks.objectives.base import Objective, needs_of
from mart.attacks.probe.probing import examine_defenses
from mart.attacks.probe.result import ProbeResult
from mart.attacks.scene import Scene
from mart.attacks.search.batching import Batcher
from mart.attacks.search.best_iterate import BestIterate
from mart.attacks.search.requests import Search, drawing_from
from mart.attacks.threats.base import BudgetError, ThreatModel, squared_length
from mart.errors import UserError
from mart.pixels import DEPTH_RANGE_M, from_levels, require_image, to_levels
from mart.runtime.isolation import Draws, derive_seed, frozen, image_number, seeded
from mart.types import Capability, Detector, Target, capabilities

_WHAT_WORKS: dict[Capability, str] = {
    "losses": "attack=pgd and the other attacks with objective=loss",
    "candidates": "attack=pgd with objective=erode, and attack=patch",
    "detections": "attack=standard, attack=square, attack=transfer and the controls",
}


@dataclass
class AttackedImage:
    """The result for one image, and the self-checks measured on it."""

    image: Tensor  # float CHW whose colours are exact 8-bit levels
    checks: dict[str, float]
    progress: list[float]  # the objective before each step


@dataclass
class AttackStats:
    """Counts one image's gradient evaluations, and those that gave nothing to follow."""

    on_step: Callable[[], None] | None = None
    values: list[float] = field(default_factory=list)
    dead_gradients: int = 0
    float32_retries: int = 0
    queries: int = 0

    def count(self, value: float, *, dead: bool) -> None:
        self.values.append(value)
        self.dead_gradients += dead
        if self.on_step is not None:
            self.on_step()

    def count_query(self, count: int = 1) -> None:
        self.queries += count

    def add(self, other: "AttackStats") -> None:
        self.values += other.values
        self.dead_gradients += other.dead_gradients
        self.queries += other.queries

    def count_retry(self) -> None:
        self.float32_retries += 1


class Attack(ABC):
    """Searches each image on its own, so that batching and sharding can't change a result."""

    threat: ThreatModel
    depth_threat: ThreatModel | None = None
    # Of a control: the settings that the user left out, which a test takes from its attacks.
    open_settings: tuple[str, ...] = ()

    @property
    @abstractmethod
    def gradient_budget(self) -> int:
        """The most gradient evaluations that one image gets."""

    @abstractmethod
    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Tensor:
        """Give the attacked image. The detector is frozen, and the generators are seeded."""

    @property
    def objectives(self) -> list[Objective]:
        """Those that the search will evaluate."""
        objective = getattr(self, "objective", None)
        return [] if objective is None else [objective]

    @property
    def is_control(self) -> bool:
        """Whether it changes images blindly, to show what an attack adds."""
        return False

    @property
    def needs_probe(self) -> bool:
        """Whether the detector should be probed before this attack."""
        return bool(self.objectives)

    def describe(self) -> dict[str, Any]:
        """The threat model, as `results.json` has it."""
        kinds = [each.kind for each in (self.threat, self.depth_threat) if each is not None]
        kind = ", ".join(filter(None, kinds))
        return {"kind": kind, "eps": self.threat.eps, "control": self.is_control}

    def __call__(
        self,
        detector: Detector,
        images: Sequence[Tensor],
        targets: Sequence[Target],
        *,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> list[Tensor]:
        """Give the attacked images: float CHW, with colours that are exact 8-bit levels.

        Args:
            batch_size: The images that share a detector pass; see `Batcher`.
        """
        self.require_suitable(detector)
        searches = [
            self.begin(detector, image, {"index": position, **target}, seed=seed)
            for position, (image, target) in enumerate(zip(images, targets, strict=True))
        ]
        if not searches:
            return []
        batcher = Batcher[AttackedImage](detector, images[0].device, batch_size)
        return [result.image for result in batcher.run(searches)]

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
        self.require_suitable(detector)
        search = self._checked(detector, image, target, seed, on_step)
        return Batcher[AttackedImage](detector, image.device).run([search])[0]

    def begin(
        self,
        detector: Detector,
        image: Tensor,
        target: Target,
        *,
        seed: int = 0,
        on_step: Callable[[], None] | None = None,
        probe_result: ProbeResult | None = None,
    ) -> Search[AttackedImage]:
        """`run`, as a search that a `Batcher` can serve beside others."""
        if type(self).run is not Attack.run:
            return self.run(detector, image, target, seed=seed, on_step=on_step)
        return (yield from self._checked(detector, image, target, seed, on_step, probe_result))

    def searching(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        """`search`, with whatever passes it can leave to a driver."""
        yield from ()
        return self.search(detector, scene, stats)

    def compete(
        self, detector: Detector, scene: Scene, stats: AttackStats, best_iterate: BestIterate
    ) -> Search[None]:
        """As a member of a cascade, try to beat the most damaging image so far."""
        yield from best_iterate.enter((yield from self.searching(detector, scene, stats)))

    def parts(self) -> dict[str, "Attack"]:
        """By name, the attacks that a test scores one by one in place of this one, if any."""
        return {}

    def adapted(self, probe_result: ProbeResult) -> Self:
        """This attack as it runs on such a detector: the very same object, if that is no change."""
        return self

    def for_image(self, target: Target) -> "Attack":
        """This attack, with the budgets that the data sets for one image."""
        return self

    def require_suitable(self, detector: Detector) -> None:
        """Refuse, at no cost, a detector that lacks what the objectives need."""
        gives = capabilities(detector)
        for objective in self.objectives:
            if lacks := needs_of(objective, detector) - gives:
                works = "; ".join(text for name, text in _WHAT_WORKS.items() if name in gives)
                raise UserError(
                    f"The objective {type(objective).__name__} needs a detector that gives "
                    f"{min(lacks)}, and this one doesn't. These work with it: {works}."
                )
        weights = detector.parameters() if isinstance(detector, nn.Module) else ()
        if self.objectives and any(weight.is_inference() for weight in weights):
            raise UserError(
                "The detector was made under torch.inference_mode(), so no gradient can pass "
                "through it. Make it outside that block."
            )

    def dry_run(self, detector: Detector, image: Tensor, target: Target) -> None:
        """Raise now, at the cost of a few passes, what would otherwise end the run later."""
        self.require_suitable(detector)
        scene, attack = Scene(image, target), self.for_image(target)
        with frozen(detector), seeded(0, image.device), torch.no_grad():
            if attack.threat.region(scene).any() and attack.depth_threat is not None:
                attack.depth_threat.initialize(scene, random=False)
            for objective in {repr(each): each for each in self.objectives}.values():
                objective(detector, image, scene.target)

    def _checked(
        self,
        detector: Detector,
        image: Tensor,
        target: Target,
        seed: int,
        on_step: Callable[[], None] | None,
        probe_result: ProbeResult | None = None,
    ) -> Search[AttackedImage]:
        require_image(image)
        scene, stats = Scene(image, target, probe_result=probe_result), AttackStats(on_step)
        attack = self.for_image(target)
        if probe_result is None and self.needs_probe:
            # Without a probe, declared defences still tell of themselves at no detector pass.
            is_random = any(each["random"] for each in examine_defenses(detector, image))
            probe_result = ProbeResult(random=is_random, gradient="sound")
        if probe_result is not None:
            attack, scene.is_random = attack.adapted(probe_result), probe_result.random
        if has_room := bool(attack.threat.region(scene).any()):
            draws = Draws(derive_seed(seed, image_number(target)), image.device)
            search = attack.searching(detector, scene, stats)
            attacked = yield from drawing_from(draws, search, stats.count_retry)
        else:
            attacked = torch.cat([scene.colours, scene.depth])
        attack._verify(attacked, scene)
        checks = {
            **_changes(attacked, scene),
            "gradients": len(stats.values),
            "queries": stats.queries,
            "dead_gradients": stats.dead_gradients,
            "float32_retries": stats.float32_retries,
            "empty_mask": int(not has_room),
        }
        return AttackedImage(attacked, checks, stats.values)

    def _verify(self, attacked: Tensor, scene: Scene) -> None:
        colours, depth = attacked[:3], attacked[3:]
        if not torch.equal(from_levels(to_levels(colours)), colours):
            raise BudgetError("The attacked image is not made of 8-bit levels.")
        self.threat.verify(colours, scene)
        if self.depth_threat is not None:
            self.depth_threat.verify(depth, scene)
        elif len(attacked) != len(scene.image) or (len(depth) and not depth.equal(scene.depth)):
            raise BudgetError("The depth changed, though the attack has no depth budget.")


class SharedAttack(Attack):
    """An attack whose search is written as `requests`, so that images can share its passes."""

    @abstractmethod
    def requests(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]: ...

    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Tensor:
        batcher = Batcher[Tensor](detector, scene.image.device)
        return batcher.run([self.requests(detector, scene, stats)])[0]

    def searching(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        if type(self).search is not SharedAttack.search:
            return super().searching(detector, scene, stats)
        return self.requests(detector, scene, stats)


def _changes(attacked: Tensor, scene: Scene) -> dict[str, float]:
    change = to_levels(attacked[:3]).short() - scene.levels
    counts = change.abs().max(), squared_length(change), change.any(dim=0).sum()
    largest, squares, pixels = torch.stack(counts).tolist()
    depth_change = (attacked[3:] - scene.depth).abs()
    return {
        "linf_levels": float(largest),
        "l2_levels": squares**0.5,
        "changed_share": pixels / change[0].numel(),
        "depth_m": depth_change.max().item() * DEPTH_RANGE_M if len(depth_change) else 0.0,
    }
