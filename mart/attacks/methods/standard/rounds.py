"""Run the rounds of `standard` on one image, each from the best result of those before it."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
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
from mart.attacks.objectives.set_ap import SetAPLoss
from mart.attacks.objectives.smooth_ap import Outrank
from mart.attacks.probe.bpda import WithBPDA
from mart.attacks.probe.result import ProbeResult
from mart.attacks.scene import Scene
from mart.attacks.search.best_iterate import Best, BestIterate, Judge, judge_for
from mart.attacks.search.requests import Search, drawing_from, gradients_from
from mart.attacks.steppers import Annealed
from mart.attacks.threats.balls import LinfBall
from mart.pixels import from_levels, to_levels
from mart.runtime.randomness import Draws, derive_seed
from mart.types import Detections, Detector, capabilities

# `Hide` has next to no gradient in a box that fits well, so it misses the objects that are easier
# to lose by moving their box. This round, counted from 0, follows `SetAPLoss`, which moves boxes.
BOX_ROUND = 1
_QUERIES = 1000
_CHECKPOINT_KEYS = {"levels", "seen", "values", "dead", "queries"}


@dataclass
class ImageState:
    """Where one image stands between two rounds.

    Attributes:
        seed: The image's own. All draws of its rounds derive from it.
        levels: The best colours so far, uint8 (3, H, W) on the CPU.
        eval_samples: The detections in them: one set, or several of a random detector.
        levels_by_round: The `levels` after each round, if the plan `keeps_every_round`.
    """

    seed: int
    finished_rounds: int = 0
    levels: Tensor | None = None
    eval_samples: list[Detections] = field(default_factory=list)
    defeated: bool = False
    levels_by_round: list[Tensor] = field(default_factory=list)
    stats: AttackStats = field(default_factory=AttackStats)


@dataclass(kw_only=True, eq=False)
class Plan:
    """The rounds for one detector, and what each of them aims at.

    Attributes:
        sensitivities: The AP sensitivity of each round. The last also serves all later rounds.
        outrank_round: The round, counted from 0, that follows `Outrank` in place of `SetAPLoss`.
        checkpoints: The finished rounds of an interrupted test, which need not run again.
        hide: If given, it judges every round, and all but the `BOX_ROUND` follow it.
    """

    detector: Detector
    threat: LinfBall
    probe_result: ProbeResult
    rounds: list[Round]
    sensitivities: list[APSensitivity] = field(default_factory=lambda: [APSensitivity()])
    outrank_round: int | None = None
    keeps_every_round: bool = False
    checkpoints: Checkpoints | None = None
    hide: Hide | None = None

    def advance(
        self, scene: Scene, state: ImageState, until: int, *, save: bool = False
    ) -> Search[None]:
        """Go on until the image has finished `until` rounds, or is defeated.

        With `save`, each round that runs is written to the checkpoints.
        """
        scene.is_random = self.probe_result.random
        while state.finished_rounds < until and not state.defeated:
            if (yield from self._restore_round(scene, state)):
                continue
            yield from self._run_round(scene, state)
            if save and self.checkpoints is not None:
                self.checkpoints.write(f"{state.seed}-{state.finished_rounds}", _checkpoint(state))

    def loss(self, scene: Scene, number: int) -> SetAPLoss:
        """The loss of the round with this number, counted from 0."""
        sensitivity = self.sensitivities[min(number, len(self.sensitivities) - 1)]
        return SetAPLoss(sensitivity, scene.crowds, self.probe_result.logit_scale)

    def _run_round(self, scene: Scene, state: ImageState) -> Search[None]:
        number = state.finished_rounds
        this_round, loss = self.rounds[number], self.loss(scene, number)
        best_iterate = self._best_iterate(scene, state)
        if state.levels is not None:
            best_iterate.offer(as_image(state.levels, scene), state.eval_samples)

        attack: Square | GradientAttack
        if this_round.by_queries:
            attack = Square(threat=self.threat, queries=_QUERIES, loss=loss, hide=self.hide)
        elif "candidates" not in capabilities(self.detector):
            attack = gradient_round(self.threat, this_round, TrainingLoss())
        elif self.hide is not None and number != BOX_ROUND:
            scaled = replace(self.hide, logit_scale=self.probe_result.logit_scale)
            attack = gradient_round(self.threat, this_round, scaled)
        elif number == self.outrank_round:
            attack = gradient_round(self.threat, this_round, Outrank())
        else:
            attack = gradient_round(self.threat, this_round, loss)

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
        if self.keeps_every_round:
            state.levels_by_round.append(state.levels)

    def _best_iterate(self, scene: Scene, state: ImageState) -> BestIterate:
        """Whatever objective a round follows, its iterates are judged by the plan's aim."""
        judge: Judge = self.loss(scene, state.finished_rounds).judge
        if self.hide is not None:
            judge = judge_for(self.hide, scene)
        eval_samples = scene.eval_samples if self._compares_iterates else 0
        return BestIterate(scene.target, state.seed, judge=judge, eval_samples=eval_samples)

    @property
    def _compares_iterates(self) -> bool:
        """One short round gives one iterate, which wins without a detection pass."""
        if len(self.rounds) > 1 or self.rounds[0].by_queries or self.hide is not None:
            return True
        return self.rounds[0].steps > GradientAttack.check_every

    @cached_property
    def _with_bpda(self) -> WithBPDA | None:
        """The source of the gradients, where the detector's own are hidden or saturated."""
        found = self.probe_result
        if found.needs_bpda or found.logit_scale != 1:
            return WithBPDA(self.detector, found.needs_bpda, found.logit_scale)
        return None


def gradient_round(threat: LinfBall, settings: Round, objective: Objective) -> GradientAttack:
    return GradientAttack(
        threat=threat,
        objective=objective,
        stepper=Annealed,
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
