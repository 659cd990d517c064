"""Run the rounds of `standard` on one image, each from the best result of those before it."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from mart.attacks.base import AttackStats
from mart.attacks.fitting import Checkpoints, State
from mart.attacks.methods.gradient import GradientAttack
from mart.attacks.methods.square import Square
from mart.attacks.methods.standard.schedule import Round
from mart.attacks.objectives.base import Objective
from mart.attacks.objectives.classic import TrainingLoss
from mart.attacks.objectives.hide import Hide
from mart.attacks.objectives.sensitivity import APSensitivity
from mart.attacks.objectives.set_ap import SetAPLoss, nms_iou_of
from mart.attacks.probe.bpda import WithBPDA
from mart.attacks.probe.result import ProbeResult
from mart.attacks.scene import Scene
from mart.attacks.search.best_iterate import Best, BestIterate, Judge, judge_for
from mart.attacks.search.damage import NEGLIGIBLE, measure_damage
from mart.attacks.search.requests import Search, drawing_from, gradients_from
from mart.attacks.steppers import Annealed
from mart.attacks.threats.balls import LinfBall
from mart.bpda import straight_through
from mart.pixels import from_levels, to_levels
from mart.runtime.randomness import Draws, derive_seed
from mart.types import Detections, Detector, capabilities

# `Hide` has next to no gradient in a box that fits well, so it misses the objects that are easier
# to lose by moving their box. This round, counted from 0, follows `SetAPLoss`, which moves boxes.
BOX_ROUND = 1
_NEGLIGIBLE_MAP = 0.002
_LOSS_CHECKS = 3  # the steps between two detection passes, where the training loss is followed
# The first steps change the scores so much that any of an object's candidates may come to win.
_FIRST_NMS_SOFTNESS = 2.5
_CHECKPOINT_KEYS = {"levels", "seen", "values", "dead", "queries"}


@dataclass
class ImageState:
    """Where one image stands between two rounds.

    Attributes:
        seed: The image's own. All draws of its rounds derive from it.
        levels: The best colours so far, uint8 (3, H, W) on the CPU.
        eval_samples: The detections in them: one set, or several of a random detector.
    """

    seed: int
    finished_rounds: int = 0
    levels: Tensor | None = None
    eval_samples: list[Detections] = field(default_factory=list)
    defeated: bool = False
    stats: AttackStats = field(default_factory=AttackStats)


@dataclass(kw_only=True, eq=False)
class Plan:
    """The rounds for one detector, and what each of them aims at.

    Attributes:
        sensitivities: The AP sensitivity of each round. The last also serves all later rounds.
        maps_left: The calibration set's `map` after each round, as far as it is known.
        checkpoints: The finished rounds of an interrupted test, which need not run again.
        hide: If given, it judges every round, and all but the `BOX_ROUND` follow it.
    """

    detector: Detector
    threat: LinfBall
    probe_result: ProbeResult
    rounds: list[Round]
    sensitivities: list[APSensitivity] = field(default_factory=lambda: [APSensitivity()])
    maps_left: list[float] = field(default_factory=list)
    checkpoints: Checkpoints | None = None
    hide: Hide | None = None

    def advance(
        self, scene: Scene, state: ImageState, until: int, *, save: bool = False
    ) -> Search[None]:
        """Go on until the image has finished `until` rounds, or has nothing more to give.

        With `save`, each round that runs is written to the checkpoints.
        """
        scene.is_random = self.probe_result.random
        while state.finished_rounds < until and not self._is_spent(scene, state):
            if (yield from self._restore_round(scene, state)):
                continue
            yield from self._run_round(scene, state)
            if save and self.checkpoints is not None:
                self.checkpoints.write(f"{state.seed}-{state.finished_rounds}", _checkpoint(state))

    def loss(self, scene: Scene, state: ImageState) -> SetAPLoss:
        """Give the loss of the image's next round."""
        sensitivity = self.sensitivities[min(state.finished_rounds, len(self.sensitivities) - 1)]
        loss = SetAPLoss(sensitivity, scene.crowds, self.probe_result.logit_scale)
        if state.eval_samples:
            loss.nms_iou = nms_iou_of(state.eval_samples[0])
        else:
            loss.nms_softness = _FIRST_NMS_SOFTNESS
        return loss

    def _is_spent(self, scene: Scene, state: ImageState) -> bool:
        """Once the set has no `map` left, an image is defeated without false detections."""
        if state.defeated:
            return True
        if min(self.maps_left[: state.finished_rounds], default=1) > _NEGLIGIBLE_MAP:
            return False
        damages = [measure_damage(each, scene.target) for each in state.eval_samples]
        return all(each.surviving <= NEGLIGIBLE for each in damages)

    def _run_round(self, scene: Scene, state: ImageState) -> Search[None]:
        number = state.finished_rounds
        this_round, loss = self.rounds[number], self.loss(scene, state)
        best_iterate = self._best_iterate(scene, state)
        if state.levels is not None:
            best_iterate.offer(as_image(state.levels, scene), state.eval_samples)

        attack: Square | GradientAttack
        if this_round.queries:
            attack = Square(
                threat=self.threat, queries=this_round.queries, loss=loss, hide=self.hide
            )
        elif "candidates" not in capabilities(self.detector):
            attack = gradient_round(self.threat, this_round, TrainingLoss())
            attack.check_every = _LOSS_CHECKS if self._compares_iterates else None
        elif self.hide is not None and number != BOX_ROUND:
            scaled = replace(self.hide, logit_scale=self.probe_result.logit_scale)
            attack = gradient_round(self.threat, this_round, scaled)
        else:
            attack = gradient_round(self.threat, this_round, loss)
            if self.hide is None:
                attack.check_every = None  # the loss's value tells which iterate to look at

        source: Detector | None = self._with_bpda
        if this_round.undefended:
            source = getattr(self.detector, "undefended", None)
        search = attack.improve(self.detector, scene, state.stats, best_iterate)
        draws = Draws(derive_seed(state.seed, number), scene.image.device)
        # The search around this one counts the passes that were done again in float32.
        yield from drawing_from(draws, gradients_from(source, search), lambda: None)
        self._finish_round(state, best_iterate.best)

    def _restore_round(self, scene: Scene, state: ImageState) -> Search[bool]:
        """Take the next round from its checkpoint, if the detector still sees the same in it."""
        if self.checkpoints is None or not self._compares_iterates:
            return False
        saved = self.checkpoints.read(f"{state.seed}-{state.finished_rounds + 1}")
        if saved is None or saved.keys() != _CHECKPOINT_KEYS:
            return False
        if saved["levels"].shape != scene.levels.shape:
            return False
        best_iterate = self._best_iterate(scene, state)
        yield from best_iterate.evaluate(as_image(saved["levels"], scene))
        seen = _flattened(best_iterate.best.eval_samples)
        if seen.shape != saved["seen"].shape:
            return False
        if not seen.allclose(saved["seen"], rtol=1e-3, atol=1e-4):
            return False
        self._finish_round(state, best_iterate.best)
        state.stats.values = saved["values"].tolist()
        state.stats.dead_gradients = int(saved["dead"])
        state.stats.queries = int(saved["queries"])
        return True

    def _finish_round(self, state: ImageState, best: Best) -> None:
        assert best.image is not None
        state.levels = to_levels(best.image[:3]).cpu()
        state.eval_samples = best.eval_samples
        state.defeated = best.defeated
        state.finished_rounds += 1

    def _best_iterate(self, scene: Scene, state: ImageState) -> BestIterate:
        """Whatever objective a round follows, its iterates are judged by the plan's aim."""
        judge: Judge = self.loss(scene, state).judge
        if self.hide is not None:
            judge = judge_for(self.hide, scene)
        eval_samples = scene.eval_samples if self._compares_iterates else 0
        return BestIterate(scene.target, state.seed, judge=judge, eval_samples=eval_samples)

    @property
    def _compares_iterates(self) -> bool:
        """A single round of gradients gives its last iterate, without a detection pass."""
        return len(self.rounds) > 1 or self.rounds[0].queries > 0 or self.hide is not None

    @cached_property
    def _with_bpda(self) -> WithBPDA | None:
        """The source of the gradients, where the detector's own are hidden or saturated."""
        found = self.probe_result
        if found.needs_bpda or found.logit_scale != 1:
            return WithBPDA(self.detector, found.needs_bpda, found.logit_scale)
        return None


class _RoundedBall(LinfBall):
    """Shows the detector each iterate as a file would store it, so that its value is exact."""

    def apply(self, variable: Tensor, scene: Scene) -> Tensor:
        exact = super().apply(variable, scene)
        return straight_through(from_levels(to_levels(exact.detach())), exact)


class _Stepper(Annealed):
    """The steps shrink evenly, since a cosine would leave the last of a few next to nothing."""

    def size_at(self, index: int) -> float:
        return self.step_size * (1 - index / (self.steps + 1))


class _BlurringStepper(_Stepper):
    """Half blurs each gradient, since many defences wipe out the finest changes.

    Dong et al. (2019, arXiv:1904.02884) blur it likewise, against defended classifiers.
    """

    def heading(self, gradient: Tensor) -> Tensor:
        blurred = F.avg_pool2d(gradient, kernel_size=3, stride=1, padding=1)
        return super().heading(gradient + blurred)


def gradient_round(threat: LinfBall, settings: Round, objective: Objective) -> GradientAttack:
    return GradientAttack(
        threat=_RoundedBall(threat.whole_levels / 255, threat.masked),
        objective=objective,
        stepper=_BlurringStepper if settings.blurred else _Stepper,
        steps=settings.steps,
        step_size=settings.first_step * threat.radius,
        random_start=False,
        keep="damage",
        draws=settings.eot_samples,
        gradient="true",  # of whichever source the plan chooses
    )


def as_image(levels: Tensor, scene: Scene) -> Tensor:
    """Give the scene's float image (C, H, W), with these 8-bit colours in place of its own."""
    return torch.cat([from_levels(levels.to(scene.image.device)), scene.depth])


def _checkpoint(state: ImageState) -> State:
    assert state.levels is not None
    return {
        "levels": state.levels,
        "seen": _flattened(state.eval_samples),
        "values": torch.tensor(state.stats.values, dtype=torch.float64),
        "dead": torch.tensor(state.stats.dead_gradients),
        "queries": torch.tensor(state.stats.queries),
    }


def _flattened(eval_samples: list[Detections]) -> Tensor:
    keys = ("boxes", "scores", "labels")
    return torch.cat([each[key].flatten().double() for each in eval_samples for key in keys])
