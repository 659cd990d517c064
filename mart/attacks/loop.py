"""The one loop that every gradient attack runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from mart.attacks.base import Attack, Effort
from mart.attacks.damage import NEGLIGIBLE, measure_damage
from mart.attacks.gradients import value_and_gradients
from mart.attacks.objectives import Objective, TrainingLoss
from mart.attacks.scene import Scene
from mart.attacks.steppers import Stepper
from mart.attacks.threats import ThreatModel
from mart.boxes import learnable_target
from mart.errors import require_choice, require_int
from mart.isolation import seeded
from mart.types import Detector, Target

_CONFIDENT = 0.5


@dataclass
class Best:
    """The best iterate so far. A NaN never wins, unless there is nothing else."""

    variables: Sequence[Tensor] = ()
    value: float = -math.inf
    defeated: bool = False

    def offer(self, variables: Sequence[Tensor], value: float, *, defeated: bool = False) -> None:
        if value > self.value or not self.variables:
            self.variables, self.defeated = variables, defeated
            self.value = -math.inf if math.isnan(value) else value


@dataclass(kw_only=True)
class GradientAttack(Attack):
    """Maximise `objective` inside `threat`, moving by `stepper`.

    Attributes:
        step_size: On the images' scale; by default it follows the threat's radius and `steps`.
        random_start: For the first run. Restarts always start at random.
        labels: Aim at the `truth`, or at the confident clean `detections`.
        keep: Return the iterate with the highest `objective`; the `last`; or the one whose 8-bit
            image does the most `damage`, which is measured every `check_every` steps and stops the
            attack once the image is defeated.
        negligible: The most that may survive in a defeated image; see `Damage`.
    """

    threat: ThreatModel
    depth_threat: ThreatModel | None = None
    objective: Objective = field(default_factory=TrainingLoss)
    stepper: type[Stepper] = Stepper
    steps: int = 10
    step_size: float | None = None
    restarts: int = 1
    random_start: bool = True
    labels: str = "truth"
    keep: str = "objective"
    check_every: int = 5
    negligible: float = NEGLIGIBLE

    def __post_init__(self) -> None:
        require_int("steps", self.steps, minimum=0)
        require_int("restarts", self.restarts, minimum=1)
        require_int("check_every", self.check_every, minimum=1)
        require_choice("labels", self.labels, ("truth", "detections"))
        require_choice("keep", self.keep, ("objective", "damage", "last"))

    @property
    def gradient_budget(self) -> int:
        return self.steps * self.restarts

    @property
    def threats(self) -> list[ThreatModel]:
        return [self.threat] if self.depth_threat is None else [self.threat, self.depth_threat]

    def search(self, detector: Detector, scene: Scene, effort: Effort) -> Tensor:
        if not any(threat.radius for threat in self.threats):
            return self.render(self.start(scene, random=False), scene)
        target, best, sampling_seed = self._aim(detector, scene), Best(), draw_seed()
        for restart in range(self.restarts):
            start = self.start(scene, random=self.random_start or restart > 0)
            self.climb(detector, scene, target, start, best, effort, sampling_seed)
            if best.defeated:
                break
        return self.render(best.variables, scene)

    def start(self, scene: Scene, *, random: bool) -> list[Tensor]:
        return [threat.initialize(scene, random=random) for threat in self.threats]

    def climb(
        self,
        detector: Detector,
        scene: Scene,
        target: Target,
        variables: Sequence[Tensor],
        best: Best,
        effort: Effort,
        sampling_seed: int,
    ) -> None:
        """Take `steps` steps from `variables`, offering the iterates to `best`."""

        def evaluate(point: Sequence[Tensor]) -> Tensor:
            parts = [t.apply(v, scene) for t, v in zip(self.threats, point, strict=True)]
            # Detectors sample anchors at random; iterates only compare under the same draws.
            with seeded(sampling_seed, scene.image.device):
                return self.objective(detector, _stack(parts, scene), target)

        steppers = [self._stepper(threat, scene) for threat in self.threats]
        for index in range(self.steps):
            value, gradients, dead = value_and_gradients(evaluate, variables)
            effort.count(value, dead=dead)
            if self.keep == "objective":
                best.offer(variables, value)
            variables = [
                stepper.step(variable, gradient, value, index)
                for stepper, variable, gradient in zip(steppers, variables, gradients, strict=True)
            ]
            if self.keep == "damage" and (index + 1) % self.check_every == 0:
                self._check_damage(detector, scene, target, variables, best)
                if best.defeated or index + 1 == self.steps:
                    return

        if self.keep == "damage":
            self._check_damage(detector, scene, target, variables, best)
        elif self.restarts > 1 or (self.keep == "objective" and self.steps):
            best.offer(variables, evaluate(variables).item())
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

    def _aim(self, detector: Detector, scene: Scene) -> Target:
        if self.labels == "truth":
            return scene.target
        found = detector([scene.image]).detections[0]
        confident = found["scores"] >= _CONFIDENT
        return learnable_target({key: found[key][confident] for key in found}, scene.image)

    def _check_damage(
        self,
        detector: Detector,
        scene: Scene,
        target: Target,
        variables: Sequence[Tensor],
        best: Best,
    ) -> None:
        found = detector([self.render(variables, scene)]).detections[0]
        damage = measure_damage(found, target, self.negligible)
        best.offer(variables, damage.total, defeated=damage.defeated)


def draw_seed() -> int:
    return int(torch.randint(2**62, ()))


def _stack(parts: Sequence[Tensor], scene: Scene) -> Tensor:
    """Join the colours and the depth, which is the scene's own unless it is attacked."""
    if not len(scene.depth):
        return parts[0]
    return torch.cat([parts[0], parts[1] if len(parts) > 1 else scene.depth])
