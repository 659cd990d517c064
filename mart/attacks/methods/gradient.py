"""The one loop that every gradient attack runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mart.attacks.base import Attack, AttackStats, SharedAttack
from mart.attacks.objectives.classic import Objective, TrainingLoss
from mart.attacks.probe.bpda import GradientSource
from mart.attacks.probe.following import FollowsGradients
from mart.attacks.scene import Scene
from mart.attacks.search.batching import Batcher
from mart.attacks.search.best_iterate import Best, BestIterate, aim, draw_seed
from mart.attacks.search.damage import NEGLIGIBLE
from mart.attacks.search.requests import GradientRequest, Search
from mart.attacks.steppers import SignStep, Stepper
from mart.attacks.threats.base import DepthBall, ThreatModel
from mart.errors import UserError, require_choice, require_int
from mart.pixels import DEPTH_RANGE_M
from mart.runtime.isolation import Draws
from mart.types import Detector, Target

__all__ = ["Best", "GradientAttack", "draw_seed"]


@dataclass(kw_only=True)
class GradientAttack(FollowsGradients, SharedAttack):
    """Maximise `objective` inside `threat`, moving by `stepper`.

    Attributes:
        step_size: On the images' scale; by default it follows the threat's radius and `steps`.
        random_start: For the first run. Restarts always start at random.
        labels: Aim at the `truth`, or at the confident clean `detections`.
        keep: Return the iterate with the highest `objective`; the `last`; or the one whose 8-bit
            image does the most `damage`, which is measured every `check_every` steps and stops the
            attack once the image is defeated.
            On a random detector, values are luck, so `objective` keeps each run's last iterate.
        negligible: The most that may survive in a defeated image; see `Damage`.
    """

    threat: ThreatModel
    depth_threat: ThreatModel | None = None
    objective: Objective = field(default_factory=TrainingLoss)
    stepper: type[Stepper] = SignStep
    steps: int = 10
    step_size: float | None = None
    restarts: int = 1
    random_start: bool = True
    labels: str = "truth"
    keep: str = "objective"
    check_every: int = 5
    negligible: float = NEGLIGIBLE

    def __post_init__(self) -> None:
        super().__post_init__()
        require_int("steps", self.steps, minimum=0)
        require_int("restarts", self.restarts, minimum=1)
        require_int("check_every", self.check_every, minimum=1)
        require_choice("labels", self.labels, ("truth", "detections"))
        require_choice("keep", self.keep, ("objective", "damage", "last"))

    @property
    def gradient_budget(self) -> int:
        return self.steps * self.restarts * (self.draws or 1)

    @property
    def threats(self) -> list[ThreatModel]:
        return [self.threat] if self.depth_threat is None else [self.threat, self.depth_threat]

    @property
    def objectives(self) -> list[Objective]:
        compares = self.restarts > 1 and self.keep != "damage"
        return [self.objective] if self.steps or compares else []

    @property
    def is_control(self) -> bool:
        return self.steps == 0

    def describe(self) -> dict[str, Any]:
        described = {**super().describe(), "draws": self.draws or 1}
        if self.gradient == "unmasked":
            described["gradient"] = self.gradient
        if self.logit_scale != 1:
            described["logit_scale"] = self.logit_scale
        return described

    def for_image(self, target: Target) -> Attack:
        if not (isinstance(self.depth_threat, DepthBall) and self.depth_threat.per_image):
            return self
        if "depth_eps_m" not in target:
            raise UserError(
                "depth_eps_m=data needs CARLA's dev or test split. Give metres instead."
            )
        radius = target["depth_eps_m"] / DEPTH_RANGE_M
        return replace(self, depth_threat=DepthBall(radius, self.threat))

    def requests(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        if not any(threat.radius for threat in self.threats):
            return self.render(self.start(scene, random=False), scene)
        if scene.probe_result is None and (self.draws or 1) > 1:
            scene.is_random = True  # nothing was probed, and equal draws would average nothing
        best_iterate = BestIterate(
            (yield from aim(self.labels, scene)), eval_samples=scene.eval_samples
        )
        yield from self._restarting(detector, scene, stats, best_iterate)
        best = best_iterate.best
        return self.render(best.variables, scene) if best.image is None else best.image

    def compete(
        self, detector: Detector, scene: Scene, stats: AttackStats, best_iterate: BestIterate
    ) -> Search[None]:
        if self.keep == "damage":
            return self._restarting(detector, scene, stats, best_iterate)
        return super().compete(detector, scene, stats, best_iterate)

    def start(self, scene: Scene, *, random: bool) -> list[Tensor]:
        return [threat.initialize(scene, random=random) for threat in self.threats]

    def climb(
        self,
        detector: Detector,
        scene: Scene,
        target: Target,
        variables: Sequence[Tensor],
        best: Best,
        stats: AttackStats,
        sampling_seed: int,
    ) -> None:
        """Take `steps` steps from `variables` at once, offering the iterates to `best`."""
        best_iterate = BestIterate(target, sampling_seed, best)
        search = self._climbing(
            self.source(detector), scene, target, variables, stats, best_iterate
        )
        Batcher[None](detector, scene.image.device).run([search])

    def _restarting(
        self, detector: Detector, scene: Scene, stats: AttackStats, best_iterate: BestIterate
    ) -> Search[None]:
        target = yield from aim(self.labels, scene)
        source = self.source(detector)
        for restart in range(self.restarts):
            random = self.random_start or restart > 0
            yield from self._climbing(
                source,
                scene,
                target,
                self._first_point(scene, best_iterate.best, random),
                stats,
                best_iterate,
            )
            if best_iterate.best.defeated:
                break

    def _first_point(self, scene: Scene, best: Best, random: bool) -> Sequence[Tensor]:
        if not random and best.image is not None:
            if best.threats == self.threats:  # unrounded, which keeps the part-steps made so far
                return best.variables
            pairs = zip(self.threats, (best.image[:3], best.image[3:]), strict=False)
            variables = [threat.variable_of(channels, scene) for threat, channels in pairs]
            if all(variable is not None for variable in variables):
                return [variable for variable in variables if variable is not None]
        return self.start(scene, random=random)

    def _climbing(
        self,
        source: GradientSource,
        scene: Scene,
        target: Target,
        variables: Sequence[Tensor],
        stats: AttackStats,
        best_iterate: BestIterate,
    ) -> Search[None]:
        def show(point: Sequence[Tensor]) -> Tensor:
            return _stack(
                [t.apply(v, scene) for t, v in zip(self.threats, point, strict=True)], scene
            )

        def measure(seed: int | None, *, with_gradients: bool) -> GradientRequest:
            draws = None if seed is None else Draws(seed, scene.image.device)
            shape = scene.image.shape
            return GradientRequest(
                self.objective, target, variables, show, shape, with_gradients, draws=draws
            )

        def slope() -> Search[tuple[float, list[Tensor]]]:
            # One draw of a random detector would be all that the attack fools.
            seed = None if scene.is_random else best_iterate.sampling_seed
            values, total = [], list[Tensor]()
            for _ in range(self.draws or 1):
                value, gradients, dead = yield from source.ask(measure(seed, with_gradients=True))
                stats.count(value, dead=dead)
                values.append(value)
                total = list(map(torch.add, total, gradients)) if total else gradients
            return sum(values) / len(values), total

        def enter() -> Search[None]:
            image = self.render(variables, scene)
            return best_iterate.enter(image, variables, self.threats, self.negligible)

        best, steppers = (
            best_iterate.best,
            [self._stepper(threat, scene) for threat in self.threats],
        )
        for index in range(self.steps):
            value, gradients = yield from slope()
            if self.keep == "objective" and not scene.is_random:
                best.offer(variables, value)
            variables = [
                stepper.step(variable, gradient, value, index)
                for stepper, variable, gradient in zip(steppers, variables, gradients, strict=True)
            ]
            del gradients
            if self.keep == "damage" and (index + 1) % self.check_every == 0:
                yield from enter()
                if best.defeated or index + 1 == self.steps:
                    return

        if self.keep == "damage":
            yield from enter()
        elif self.restarts > 1 or (self.keep == "objective" and self.steps and not scene.is_random):
            values = []
            for look in range(scene.eval_samples):
                last = measure(best_iterate.sampling_seed + look, with_gradients=False)
                values.append((yield from source.ask(last)).value)
            best.offer(variables, sum(values) / len(values))
        else:
            best.variables = variables

    def render(self, variables: Sequence[Tensor], scene: Scene) -> Tensor:
        """Give the image as a file would store it."""
        pairs = zip(self.threats, variables, strict=True)
        return _stack([threat.quantize(variable, scene) for threat, variable in pairs], scene)

    def _stepper(self, threat: ThreatModel, scene: Scene) -> Stepper:
        step_size = self.step_size
        if step_size is None or threat is self.depth_threat:
            step_size = self.stepper.default_step_size(threat.radius, self.steps)
        return self.stepper(
            step_size=step_size,
            steps=self.steps,
            direction=threat.direction,
            project=partial(threat.project, scene=scene),
        )


def _stack(parts: Sequence[Tensor], scene: Scene) -> Tensor:
    """Join the colours and the depth, which is the scene's own unless it is attacked."""
    if not len(scene.depth):
        return parts[0]
    return torch.cat([parts[0], parts[1] if len(parts) > 1 else scene.depth])
