"""Version 3 of `standard`: it aims at the set's `map`, and adapts to what the probe finds."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import msgspec
import torch
from torch import Tensor

from mart.attacks.base import Attack, AttackStats, Needs
from mart.attacks.fitting import FitContext, RoundStore
from mart.attacks.methods.gradient import GradientAttack
from mart.attacks.methods.square import Square
from mart.attacks.methods.standard.final_choice import choose_rounds, set_map
from mart.attacks.methods.standard.rounds import Round, schedule
from mart.attacks.objectives.classic import TrainingLoss
from mart.attacks.objectives.sensitivity import APSensitivity, Sample, joined
from mart.attacks.objectives.set_ap import SetAPLoss
from mart.attacks.objectives.smooth_ap import Outrank
from mart.attacks.probe.bpda import WithBPDA
from mart.attacks.probe.probing import probe
from mart.attacks.probe.result import ProbeResult
from mart.attacks.scene import Scene
from mart.attacks.search.best_iterate import Best, BestIterate, draw_seed
from mart.attacks.search.requests import Search, drawing_from, gradients_from
from mart.attacks.steppers import Annealed
from mart.attacks.threats.balls import LinfBall
from mart.pixels import from_levels, to_levels
from mart.runtime.isolation import Draws, derive_seed, image_number
from mart.storage.results import AttackDescription, Member
from mart.types import Detections, Detector, Target, capabilities

_QUERIES = 1000
# With few objects in each class the stakes are poorly known, and once little `map` is left they
# lead nowhere. The third round then follows `Outrank`, which needs none.
_FEW_OBJECTS, _LITTLE_MAP = 10, 0.1
_KEPT = {"levels", "seen", "values", "dead", "queries"}  # of a finished round
_ORDINARY = ProbeResult(random=False, gradient="sound")


@dataclass
class ImageState:
    """Where an image stands between two rounds."""

    rounds: int = 0
    levels: Tensor | None = None  # the best 8-bit colours so far
    eval_samples: list[Detections] = field(default_factory=list)  # what the detector saw in them
    defeated: bool = False
    results: list[Tensor] = field(default_factory=list)  # by round, if any may be chosen
    stats: AttackStats = field(default_factory=AttackStats)


class Standard(Attack):
    """Rounds of `SetAPLoss`, each from the best image so far, and with the stakes of that moment.

    `planned` gives it a set's stakes. Without them it probes each image, and weighs all alike.
    Its `members` are the rounds that an ordinary detector gets.
    """

    def __init__(self, threat: LinfBall, max_gradients: int | None = None) -> None:
        self.threat: LinfBall = threat
        self._max_gradients = max_gradients
        self._probe_result: ProbeResult | None = None
        self._sensitivities = [APSensitivity()]
        self._outranking_round: int | None = None
        self._seen_through: WithBPDA | None = None
        self._kept: RoundStore | None = None
        self._head_starts: dict[int, ImageState] = {}
        self._chosen_rounds: dict[int, int] | None = None  # both by the image's seed
        self._rounds = schedule(_ORDINARY, max_gradients)

    @property
    def needs(self) -> Needs:
        gradients = sum(each.steps * each.draws for each in self._rounds)
        return Needs(probe=True, gradients=gradients, image_copies=7.25)

    def describe(self) -> AttackDescription:
        names = {self._outranking_round: "Outrank"}
        members = [
            Member(names.get(place, "SetAPLoss"), each.steps * each.draws)
            for place, each in enumerate(self._rounds)
            if each.steps
        ]
        is_revised = self._max_gradients is not None or (
            self._probe_result and _was_probed_further(self._probe_result)
        )
        return msgspec.structs.replace(
            super().describe(),
            members=members,
            version=3,
            adaptive=True,
            max_gradients=self._max_gradients,
            revision=1 if is_revised else None,
        )

    def adapted(self, probe_result: ProbeResult) -> Self:
        shares_a_cap = probe_result.is_defended and self._max_gradients is not None
        if not shares_a_cap and not _was_probed_further(probe_result):
            return self
        attack = copy.copy(self)
        attack._rounds = schedule(probe_result, self._max_gradients)
        return attack

    def dry_run(self, detector: Detector, image: Tensor, target: Target) -> None:
        gives = capabilities(detector)
        if gives & {"candidates", "losses"}:
            objective = SetAPLoss() if "candidates" in gives else TrainingLoss()
            self._member(Round(1), objective).dry_run(detector, image, target)

    def planned(
        self,
        context: FitContext,
        plan: list[Any],
        detector: Any,
        seed: int,
        kept: RoundStore | None = None,
    ) -> Self:
        attack, probe_result, counts = copy.copy(self), context.probe_result, context.class_counts()
        attack._probe_result, attack._head_starts, attack._kept = probe_result, {}, kept
        attack._rounds = schedule(probe_result, self._max_gradients)
        attack._seen_through = _seen_through(detector, probe_result)
        attack._sensitivities = [APSensitivity.of(counts)]
        count = len(attack._rounds) if self.threat.radius else 0
        # Where the set's own `map` can be known, it has the last word.
        chooses = context.pilots_all and count > 1 and not probe_result.random
        attack._chosen_rounds = {} if chooses else None
        for rounds in range(1, count + chooses):
            if len(plan) < rounds:
                plan.append(context.pilot(partial(attack._pilot, detector, seed, rounds, context)))
            recent = [joined(samples) for samples in plan[max(rounds - 2, 0) : rounds]]
            attack._sensitivities.append(APSensitivity.of(counts, recent))
            if rounds == 2 + attack._rounds[0].undefended and _stakes_lead_nowhere(recent[-1]):
                attack._outranking_round = rounds
        if chooses:
            seeds = [sample["seed"] for sample in plan[0]]
            attack._chosen_rounds = dict(zip(seeds, choose_rounds(plan), strict=True))
        return attack

    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        seed = draw_seed()
        state = yield from self._advance(detector, scene, stats.on_step, seed, None)
        stats.add(state.stats)
        levels = scene.levels if state.levels is None else state.levels
        if self._chosen_rounds and seed in self._chosen_rounds:
            levels = state.results[: self._chosen_rounds[seed] + 1][-1]
        return torch.cat([from_levels(levels.to(scene.image.device)), scene.depth])

    def _member(self, each: Round, objective: Any) -> GradientAttack | Square:
        if not each.steps:
            return Square(threat=self.threat, queries=_QUERIES, loss=objective)
        return GradientAttack(
            threat=self.threat,
            objective=objective,
            stepper=Annealed,
            steps=each.steps,
            step_size=each.share * self.threat.radius,
            random_start=False,
            keep="damage",
            draws=each.draws,
            gradient="true",  # of the detector that `_advance` chooses
        )

    def _pilot(
        self,
        detector: Any,
        seed: int,
        rounds: int,
        context: FitContext,
        image: Tensor,
        target: Target,
    ) -> Search[dict[str, Any]]:
        """Run an image's first rounds ahead of time, keep them, and give its `Sample`."""
        scene = Scene(image, target)
        with Draws(derive_seed(seed, image_number(target)), image.device).resumed():
            own_seed = draw_seed()
        state = yield from self._advance(detector, scene, context.on_step, own_seed, rounds)
        self._head_starts[own_seed] = state
        truth: Any = {key: each.cpu() for key, each in dict[str, Any](scene.target).items()}
        assert self._probe_result is not None
        aim = SetAPLoss(APSensitivity(), scene.crowds, self._probe_result.logit_scale)
        detections, logits, passed = aim.read(state.eval_samples[0], truth)
        return {
            "seed": own_seed,
            "labels": detections["labels"].tolist(),
            "logits": logits.tolist(),
            "passed": passed.tolist(),
            "objects": truth["labels"].tolist(),
        }

    def _advance(
        self,
        detector: Any,
        scene: Scene,
        on_step: Callable[[], None] | None,
        seed: int,
        until: int | None,
    ) -> Search[ImageState]:
        state = self._head_starts.pop(seed, None) or ImageState()
        state.stats.on_step = on_step
        if not self.threat.radius:
            return state
        probe_result = (
            self._probe_result or scene.probe_result or (yield from probe(detector, scene))
        )
        scene.is_random = probe_result.random
        seen_through = self._seen_through or _seen_through(detector, probe_result)
        rounds = schedule(probe_result, self._max_gradients)
        # A single iterate wins without being looked at.
        has_rivals = len(rounds) > 1 or not 0 < rounds[0].steps <= GradientAttack.check_every
        rounds, eval_samples = rounds[:until], scene.eval_samples if has_rivals else 0
        while state.rounds < len(rounds) and not state.defeated:
            sensitivity = self._sensitivities[min(state.rounds, len(self._sensitivities) - 1)]
            aim, each = (
                SetAPLoss(sensitivity, scene.crowds, probe_result.logit_scale),
                rounds[state.rounds],
            )
            best_iterate = BestIterate(
                scene.target, seed, judge=aim.judge, eval_samples=eval_samples
            )
            if (yield from self._recalled(state, scene, replace(best_iterate, best=Best()))):
                continue
            if state.levels is not None:
                colours = from_levels(state.levels.to(scene.image.device))
                best_iterate.offer(torch.cat([colours, scene.depth]), state.eval_samples)
            reads_losses = each.steps and "candidates" not in capabilities(detector)
            outranks = each.steps and state.rounds == self._outranking_round
            objective = TrainingLoss() if reads_losses else Outrank() if outranks else aim
            member = self._member(each, objective)
            search = member.improve(detector, scene, state.stats, best_iterate)
            other = getattr(detector, "undefended", None) if each.undefended else seen_through
            draws = Draws(derive_seed(seed, state.rounds), scene.image.device)
            yield from drawing_from(draws, gradients_from(other, search), lambda: None)
            self._settle(state, best_iterate.best)
            if until is not None and self._kept is not None:
                self._kept.write(seed, state.rounds, _as_tensors(state))
        return state

    def _recalled(self, state: ImageState, scene: Scene, best_iterate: BestIterate) -> Search[bool]:
        """Take the next round from an interrupted test, if the detector sees in it what it saw."""
        if self._kept is None or not best_iterate.eval_samples:
            return False
        kept = self._kept.read(best_iterate.sampling_seed, state.rounds + 1)
        if kept is None or kept.keys() != _KEPT or kept["levels"].shape != scene.levels.shape:
            return False
        colours = from_levels(kept["levels"].to(scene.image.device))
        yield from best_iterate.evaluate(torch.cat([colours, scene.depth]))
        seen = _flat(best_iterate.best.eval_samples)
        if seen.shape != kept["seen"].shape or not seen.allclose(
            kept["seen"], rtol=1e-3, atol=1e-4
        ):
            return False
        self._settle(state, best_iterate.best)
        stats = state.stats
        stats.values = kept["values"].tolist()
        stats.dead_gradients, stats.queries = int(kept["dead"]), int(kept["queries"])
        return True

    def _settle(self, state: ImageState, best: Best) -> None:
        assert best.image is not None
        state.levels, state.eval_samples = to_levels(best.image[:3]).cpu(), best.eval_samples
        state.rounds, state.defeated = state.rounds + 1, best.defeated
        if self._chosen_rounds is not None:
            state.results.append(state.levels)


def _stakes_lead_nowhere(sample: Sample) -> bool:
    objects = sample["objects"]
    return len(objects) < _FEW_OBJECTS * len(set(objects)) and set_map(sample) < _LITTLE_MAP


def _flat(eval_samples: list[Detections]) -> Tensor:
    parts = [
        each[key].flatten().double()
        for each in eval_samples
        for key in ("boxes", "scores", "labels")
    ]
    return torch.cat(parts)


def _as_tensors(state: ImageState) -> dict[str, Tensor]:
    assert state.levels is not None
    return {
        "levels": state.levels,
        "seen": _flat(state.eval_samples),
        "values": torch.tensor(state.stats.values, dtype=torch.float64),
        "dead": torch.tensor(state.stats.dead_gradients),
        "queries": torch.tensor(state.stats.queries),
    }


def _was_probed_further(probe_result: ProbeResult) -> bool:
    """Whether the probe found a gradient to follow where that of release 0.1.0 gave up."""
    return probe_result.step_levels > 1 or (
        probe_result.cut_off and probe_result.gradient != "hidden"
    )


def _seen_through(detector: Any, probe_result: ProbeResult) -> WithBPDA | None:
    mends = probe_result.needs_bpda
    if mends or probe_result.logit_scale != 1:
        return WithBPDA(detector, mends, probe_result.logit_scale)
    return None
