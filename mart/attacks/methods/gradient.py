"""Projected gradient ascent: the one loop behind `fgsm`, `pgd`, `apgd`, `mask` and `patch`.

PGD is from Madry et al. (2018), "Towards Deep Learning Models Resistant to Adversarial Attacks".
Its single step is the FGSM of Goodfellow et al. (2015), "Explaining and Harnessing Adversarial
Examples".
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import torch
from msgspec.structs import replace
from torch import Tensor

from mart.attacks.aim import Aim
from mart.attacks.base import AttackStats, Needs
from mart.attacks.declared import aimed_copy
from mart.attacks.objectives.base import Objective
from mart.attacks.objectives.classic import TrainingLoss
from mart.attacks.probe.bpda import GradientSource
from mart.attacks.probe.following import FollowsGradients
from mart.attacks.scene import Scene
from mart.attacks.search.best_iterate import (
    Best,
    BestIterate,
    has_nothing_to_hide,
    judge_for,
    target_of,
)
from mart.attacks.search.requests import GradientRequest, Point, Search
from mart.attacks.steppers import SignStep, Stepper
from mart.attacks.threats.base import ThreatModel
from mart.attacks.threats.patches import Patch
from mart.errors import require_choice, require_int
from mart.runtime.randomness import Draws
from mart.storage.results import AttackDescription
from mart.types import Detector, Target

# The image, the iterate, its gradient, the next iterate and its projection, and the 8-bit image.
_COPIES_IN_A_STEP = 5.25


@dataclass(kw_only=True)
class GradientAttack(FollowsGradients):
    """Maximises `objective` inside `threat`, in steps that `stepper` chooses.

    Attributes:
        step_size: On the images' scale of 0 to 1. By default it follows from the threat's radius
            and from `steps`.
        restarts: The number of runs, of which the best one counts.
        random_start: For the first run. The later ones always start at random.
        labels: Attack the `truth`, or the clean `detections` that reach the threshold.
        keep: Which iterate is the result. `objective` is the one with the highest value, and
            `last` the last one. `damage` is the one whose 8-bit image harms the detections most.
            It is measured every `check_every` steps, and ends the attack once the image is
            defeated. On a random detector a high value may be luck, so there `objective` only
            compares the last iterates of the runs. With `Hide`, both `objective` and `damage` keep
            the 8-bit image in which the fewest objects are found, and look after every step.
        check_every: None suits an objective whose value foretells the damage. Then only the last
            iterate is measured, and the one with the highest value.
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
    check_every: int | None = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_int("steps", self.steps, minimum=0)
        require_int("restarts", self.restarts, minimum=1)
        if self.check_every is not None:
            require_int("check_every", self.check_every, minimum=1)
        require_choice("labels", self.labels, ("truth", "detections"))
        require_choice("keep", self.keep, ("objective", "damage", "last"))

    @property
    def needs(self) -> Needs:
        threshold = self.labels == "detections" or self.hiding() is not None
        compares_runs = self.restarts > 1 and self.keep != "damage"
        if not self.steps and not compares_runs:
            return Needs(threshold=threshold and self.restarts > 1)
        gradients = self.steps * self.restarts * (self.draws or 1)
        return Needs(
            [self.objective],
            probe=True,
            gradients=gradients,
            image_copies=self._copies(),
            threshold=threshold,
        )

    def aimed(self, aim: Aim) -> Self:
        attack = super().aimed(aim)
        if attack is self and self.labels == "detections":
            return aimed_copy(self, aim)
        return attack

    def describe(self) -> AttackDescription:
        return replace(
            super().describe(),
            control=self.steps == 0,
            draws=self.draws or 1,
            gradient="unmasked" if self.gradient == "unmasked" else None,
            logit_scale=None if self.logit_scale == 1 else self.logit_scale,
        )

    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        space = self._space(scene)
        if not any(threat.radius for threat in space.threats):
            return space.quantize(space.initialize(random=False))
        if scene.probe_result is None and (self.draws or 1) > 1:
            scene.is_random = True  # nothing was probed, and equal EOT samples would be wasted
        target = yield from target_of(scene, self.labels)
        if self.steps and has_nothing_to_hide(self.hiding(), target):
            return scene.unchanged
        judge = judge_for(self.hiding(), scene)
        best_iterate = BestIterate(target, judge=judge, eval_samples=scene.eval_samples)
        yield from self._runs(detector, space, stats, best_iterate)
        best = best_iterate.best
        if best.image is None:
            return space.quantize(best.variables)
        return best.image

    def improve(
        self, detector: Detector, scene: Scene, stats: AttackStats, best_iterate: BestIterate
    ) -> Search[None]:
        """Try to beat the most damaging image that other attacks have found so far.

        With `keep="damage"` and no `random_start`, the first run starts from that image.
        """
        if self._keeps_by_detections:
            yield from self._runs(detector, self._space(scene), stats, best_iterate)
        else:
            image = yield from self.search(detector, scene, stats)
            yield from best_iterate.evaluate(image)

    @property
    def _keeps_by_detections(self) -> bool:
        return self.keep == "damage" or (self.keep == "objective" and self.hiding() is not None)

    def _runs(
        self, detector: Detector, space: "_Space", stats: AttackStats, best_iterate: BestIterate
    ) -> Search[None]:
        target = yield from target_of(space.scene, self.labels)
        source = self.source(detector)
        objective = _ObjectiveOnImage(self.objective, source, space, target, stats)
        for run in range(self.restarts):
            yield from self._ascend(objective, best_iterate, random=self.random_start or run > 0)
            if best_iterate.best.defeated:
                break

    def _ascend(
        self, objective: "_ObjectiveOnImage", best_iterate: BestIterate, *, random: bool
    ) -> Search[None]:
        """Take `steps` steps from one start, and offer the iterates that `keep` asks for."""
        space, best, seed = objective.space, best_iterate.best, best_iterate.sampling_seed
        hides, is_random = self.hiding() is not None, space.scene.is_random
        keeps_every_value = self.keep == "objective" and not hides and not is_random
        # Objects near the threshold come and go from one step to the next.
        check_every = 1 if hides and not is_random else self.check_every
        point = space.initialize(random=True) if random else space.resume(best)
        steppers = [self._stepper(space, threat) for threat in space.threats]

        highest = Best()
        for index in range(self.steps):
            value, gradients = yield from objective.gradient(point, seed, self.draws or 1)
            if keeps_every_value:
                best.offer(point, value)
            elif check_every is None and not is_random and index > 0:
                highest.offer(point, value)
            # A stepper normalises the gradient, steps along it and projects onto the threat model.
            point = [
                stepper.step(variable, gradient, value, index)
                for stepper, variable, gradient in zip(steppers, point, gradients, strict=True)
            ]
            del gradients  # they are as large as the image
            taken = index + 1
            is_due = check_every is not None and taken % check_every == 0 and taken < self.steps
            if self._keeps_by_detections and is_due:
                yield from best_iterate.evaluate(space.quantize(point), point, space.threats)
                if best.defeated:
                    return

        if self._keeps_by_detections or (hides and self.restarts > 1):
            yield from best_iterate.evaluate(space.quantize(point), point, space.threats)
            if highest.variables and not best.defeated:
                point = highest.variables
                yield from best_iterate.evaluate(space.quantize(point), point, space.threats)
        elif self.restarts > 1 or (keeps_every_value and self.steps):
            best.offer(point, (yield from objective.value(point, seed)))
        else:
            best.variables = point

    def _copies(self) -> float:
        if not self.steps or isinstance(self.threat, Patch):  # whose variable is small
            return Needs.image_copies
        keeps_the_best = self.steps > 1 and self.keep != "last"
        return _COPIES_IN_A_STEP + keeps_the_best + self.stepper.held_copies

    def _space(self, scene: Scene) -> "_Space":
        if self.depth_threat is None:
            return _Space(scene, [self.threat])
        return _Space(scene, [self.threat, self.depth_threat.for_image(scene.annotation)])

    def _stepper(self, space: "_Space", threat: ThreatModel) -> Stepper:
        step_size = self.step_size
        if step_size is None or threat is not self.threat:  # `step_size` is that of the colours
            step_size = self.stepper.default_step_size(threat.radius, self.steps)
        return self.stepper(
            step_size=step_size,
            steps=self.steps,
            direction=threat.direction,
            project=partial(threat.project, scene=space.scene),
        )


@dataclass
class _Space:
    """The allowed changes to one image. A point in it has one variable for each threat model.

    Attributes:
        threats: That of the colours, and then that of the depth if it is attacked.
    """

    scene: Scene
    threats: Sequence[ThreatModel]

    def initialize(self, *, random: bool) -> Point:
        return [threat.initialize(self.scene, random=random) for threat in self.threats]

    def resume(self, best: Best) -> Point:
        """Give the point of the best image so far, or the plain start if there is none."""
        if best.image is None:
            return self.initialize(random=False)
        if best.threats == self.threats:  # not rounded, so steps of less than a level are kept
            return best.variables
        point = []
        for threat, channels in zip(self.threats, (best.image[:3], best.image[3:]), strict=False):
            variable = threat.variable_of(channels, self.scene)
            if variable is None:
                return self.initialize(random=False)
            point.append(variable)
        return point

    def apply(self, point: Point) -> Tensor:
        """Give the image (C, H, W), differentiably."""
        pairs = zip(self.threats, point, strict=True)
        return self._joined([threat.apply(variable, self.scene) for threat, variable in pairs])

    def quantize(self, point: Point) -> Tensor:
        """Give the image as a file would store it."""
        pairs = zip(self.threats, point, strict=True)
        return self._joined([threat.quantize(variable, self.scene) for threat, variable in pairs])

    def _joined(self, channels: list[Tensor]) -> Tensor:
        if not len(self.scene.depth):
            return channels[0]
        if len(channels) == 1:
            return torch.cat([channels[0], self.scene.depth])
        return torch.cat(channels)


@dataclass
class _ObjectiveOnImage:
    """The objective as a function of a point. `seed` fixes the detector's own random draws."""

    objective: Objective
    source: GradientSource
    space: _Space
    target: Target
    stats: AttackStats

    def gradient(
        self, point: Point, seed: int, eot_samples: int
    ) -> Search[tuple[float, list[Tensor]]]:
        """Give the mean value, and each variable's gradient summed over the EOT samples."""
        # A random detector draws afresh each time, or the attack would fool only one of its draws.
        fixed_seed = None if self.space.scene.is_random else seed
        values: list[float] = []
        total: list[Tensor] = []
        for _ in range(eot_samples):
            request = self._request(point, fixed_seed, with_gradients=True)
            value, gradients, dead = yield from self.source.ask(request)
            self.stats.count(value, dead=dead)
            values.append(value)
            total = list(map(torch.add, total, gradients)) if total else gradients
        return sum(values) / len(values), total

    def value(self, point: Point, seed: int) -> Search[float]:
        """Give the mean over the evaluation samples, which are the same for every point."""
        values = []
        for sample in range(self.space.scene.eval_samples):
            request = self._request(point, seed + sample, with_gradients=False)
            answer = yield from self.source.ask(request)
            values.append(answer.value)
        return sum(values) / len(values)

    def _request(self, point: Point, seed: int | None, *, with_gradients: bool) -> GradientRequest:
        image = self.space.scene.image
        draws = None if seed is None else Draws(seed, image.device)
        return GradientRequest(
            self.objective,
            self.target,
            point,
            self.space.apply,
            image.shape,
            with_gradients,
            draws=draws,
        )
