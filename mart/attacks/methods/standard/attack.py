"""Version 3 of `standard`: it aims at the set's `map`, and adapts to what the probe finds."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from mart.attacks.base import Attack, Effort
from mart.attacks.fitting import RoundStore, Survey
from mart.attacks.methods.cascade import Cascade
from mart.attacks.methods.gradient import GradientAttack
from mart.attacks.methods.square import Square
from mart.attacks.methods.standard.final_choice import choose_rounds, set_map
from mart.attacks.methods.standard.rounds import Round, schedule
from mart.attacks.objectives.classic import Objective, TrainingLoss
from mart.attacks.objectives.sensitivity import Sample, Stakes, joined
from mart.attacks.objectives.set_ap import Demote
from mart.attacks.objectives.smooth_ap import Outrank
from mart.attacks.probe.bpda import Unmasked
from mart.attacks.probe.probing import probe
from mart.attacks.probe.result import Findings
from mart.attacks.scene import Scene
from mart.attacks.search.best_iterate import Best, Contest, draw_seed
from mart.attacks.search.requests import Search, drawing_from, measuring_on
from mart.attacks.steppers import Annealed
from mart.attacks.threats.base import LinfBall
from mart.pixels import from_levels, to_levels
from mart.runtime.isolation import Draws, derive_seed, image_number
from mart.types import Detections, Detector, Target, abilities

_QUERIES = 1000
# With few objects in each class the stakes are poorly known, and once little `map` is left they
# lead nowhere. The third round then follows `Outrank`, which needs none.
_FEW_OBJECTS, _LITTLE_MAP = 10, 0.1
_KEPT = {"levels", "seen", "values", "dead", "queries"}  # of a finished round
_ORDINARY = Findings(random=False, gradient="sound")


@dataclass
class _Standing:
    """Where an image stands between two rounds."""

    rounds: int = 0
    levels: Tensor | None = None  # the best 8-bit colours so far
    looks: list[Detections] = field(default_factory=list)  # what the detector saw in them
    defeated: bool = False
    results: list[Tensor] = field(default_factory=list)  # by round, if any may be chosen
    effort: Effort = field(default_factory=Effort)


class Adaptive(Cascade):
    """Rounds of `Demote`, each from the best image so far, and with the stakes of that moment.

    `planned` gives it a set's stakes. Without them it probes each image, and weighs all alike.
    Its `members` are the rounds that an ordinary detector gets.
    """

    def __init__(self, threat: LinfBall, max_gradients: int | None = None) -> None:
        self.threat: LinfBall = threat
        self._max_gradients = max_gradients
        self._findings: Findings | None = None
        self._stakes = [Stakes()]
        self._outranking_round: int | None = None
        self._seen_through: Unmasked | None = None
        self._kept: RoundStore | None = None
        self._head_starts: dict[int, _Standing] = {}
        self._chosen_rounds: dict[int, int] | None = None  # both by the image's seed
        self._rounds = schedule(_ORDINARY, max_gradients)
        super().__init__([self._member(each, Demote()) for each in self._rounds], version=3)

    @property
    def objectives(self) -> list[Objective]:
        return []  # it asks of a detector only what that gives

    @property
    def heeds_findings(self) -> bool:
        return True

    @property
    def gradient_budget(self) -> int:
        return sum(each.steps * each.draws for each in self._rounds)

    def describe(self) -> dict[str, Any]:
        names = {self._outranking_round: "Outrank"}
        members = [
            {"objective": names.get(place, "Demote"), "gradients": each.steps * each.draws}
            for place, each in enumerate(self._rounds)
            if each.steps
        ]
        described = {**Attack.describe(self), "members": members, "version": self.version}
        described["max_gradients"] = self._max_gradients
        if self._max_gradients is not None or (
            self._findings and _was_probed_further(self._findings)
        ):
            described["revision"] = 1  # on some detectors, release 0.1.0 made other pixels
        return described

    def adapted(self, findings: Findings) -> Self:
        shares_a_cap = findings.is_defended and self._max_gradients is not None
        if not shares_a_cap and not _was_probed_further(findings):
            return self
        attack = copy.copy(self)
        attack._rounds = schedule(findings, self._max_gradients)
        return attack

    def rehearse(self, detector: Detector, image: Tensor, target: Target) -> None:
        gives = abilities(detector)
        if gives & {"candidates", "losses"}:
            objective = Demote() if "candidates" in gives else TrainingLoss()
            self._member(Round(1), objective).rehearse(detector, image, target)

    def planned(
        self,
        survey: Survey,
        plan: list[Any],
        detector: Any,
        seed: int,
        kept: RoundStore | None = None,
    ) -> Self:
        attack, findings, counts = copy.copy(self), survey.findings, survey.class_counts()
        attack._findings, attack._head_starts, attack._kept = findings, {}, kept
        attack._rounds = schedule(findings, self._max_gradients)
        attack._seen_through = _seen_through(detector, findings)
        attack._stakes = [Stakes.of(counts)]
        count = len(attack._rounds) if self.threat.radius else 0
        # Where the set's own `map` can be known, it has the last word.
        chooses = survey.pilots_all and count > 1 and not findings.random
        attack._chosen_rounds = {} if chooses else None
        for rounds in range(1, count + chooses):
            if len(plan) < rounds:
                plan.append(survey.pilot(partial(attack._pilot, detector, seed, rounds, survey)))
            recent = [joined(samples) for samples in plan[max(rounds - 2, 0) : rounds]]
            attack._stakes.append(Stakes.of(counts, recent))
            if rounds == 2 + attack._rounds[0].undefended and _stakes_lead_nowhere(recent[-1]):
                attack._outranking_round = rounds
        if chooses:
            seeds = [sample["seed"] for sample in plan[0]]
            attack._chosen_rounds = dict(zip(seeds, choose_rounds(plan), strict=True))
        return attack

    def requests(self, detector: Detector, scene: Scene, effort: Effort) -> Search[Tensor]:
        seed = draw_seed()
        standing = yield from self._advance(detector, scene, effort.on_step, seed, None)
        effort.add(standing.effort)
        levels = scene.levels if standing.levels is None else standing.levels
        if self._chosen_rounds and seed in self._chosen_rounds:
            levels = standing.results[: self._chosen_rounds[seed] + 1][-1]
        return torch.cat([from_levels(levels.to(scene.image.device)), scene.depth])

    def _member(self, each: Round, objective: Any) -> Attack:
        if not each.steps:
            return Square(threat=self.threat, queries=_QUERIES, aim=objective)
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
        survey: Survey,
        image: Tensor,
        target: Target,
    ) -> Search[dict[str, Any]]:
        """Run an image's first rounds ahead of time, keep them, and give its `Sample`."""
        scene = Scene(image, target)
        with Draws(derive_seed(seed, image_number(target)), image.device).resumed():
            own_seed = draw_seed()
        standing = yield from self._advance(detector, scene, survey.on_step, own_seed, rounds)
        self._head_starts[own_seed] = standing
        truth: Any = {key: each.cpu() for key, each in dict[str, Any](scene.target).items()}
        assert self._findings is not None
        aim = Demote(Stakes(), scene.crowds, self._findings.logit_scale)
        detections, logits, passed = aim.read(standing.looks[0], truth)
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
    ) -> Search[_Standing]:
        standing = self._head_starts.pop(seed, None) or _Standing()
        standing.effort.on_step = on_step
        if not self.threat.radius:
            return standing
        findings = self._findings or scene.findings or (yield from probe(detector, scene))
        scene.is_random = findings.random
        seen_through = self._seen_through or _seen_through(detector, findings)
        rounds = schedule(findings, self._max_gradients)
        # A single iterate wins without being looked at.
        has_rivals = len(rounds) > 1 or not 0 < rounds[0].steps <= GradientAttack.check_every
        rounds, looks = rounds[:until], scene.looks if has_rivals else 0
        while standing.rounds < len(rounds) and not standing.defeated:
            stakes = self._stakes[min(standing.rounds, len(self._stakes) - 1)]
            aim, each = Demote(stakes, scene.crowds, findings.logit_scale), rounds[standing.rounds]
            contest = Contest(scene.target, seed, judge=aim.judge, looks=looks)
            if (yield from self._recalled(standing, scene, replace(contest, best=Best()))):
                continue
            if standing.levels is not None:
                colours = from_levels(standing.levels.to(scene.image.device))
                contest.offer(torch.cat([colours, scene.depth]), standing.looks)
            reads_losses = each.steps and "candidates" not in abilities(detector)
            outranks = each.steps and standing.rounds == self._outranking_round
            objective = TrainingLoss() if reads_losses else Outrank() if outranks else aim
            member = self._member(each, objective)
            search = member.compete(detector, scene, standing.effort, contest)
            other = getattr(detector, "undefended", None) if each.undefended else seen_through
            draws = Draws(derive_seed(seed, standing.rounds), scene.image.device)
            yield from drawing_from(draws, measuring_on(other, search), lambda: None)
            self._settle(standing, contest.best)
            if until is not None and self._kept is not None:
                self._kept.write(seed, standing.rounds, _as_tensors(standing))
        return standing

    def _recalled(self, standing: _Standing, scene: Scene, contest: Contest) -> Search[bool]:
        """Take the next round from an interrupted test, if the detector sees in it what it saw."""
        if self._kept is None or not contest.looks:
            return False
        kept = self._kept.read(contest.sampling_seed, standing.rounds + 1)
        if kept is None or kept.keys() != _KEPT or kept["levels"].shape != scene.levels.shape:
            return False
        colours = from_levels(kept["levels"].to(scene.image.device))
        yield from contest.enter(torch.cat([colours, scene.depth]))
        seen = _flat(contest.best.looks)
        if seen.shape != kept["seen"].shape or not seen.allclose(
            kept["seen"], rtol=1e-3, atol=1e-4
        ):
            return False
        self._settle(standing, contest.best)
        effort = standing.effort
        effort.values = kept["values"].tolist()
        effort.dead_gradients, effort.queries = int(kept["dead"]), int(kept["queries"])
        return True

    def _settle(self, standing: _Standing, best: Best) -> None:
        assert best.image is not None
        standing.levels, standing.looks = to_levels(best.image[:3]).cpu(), best.looks
        standing.rounds, standing.defeated = standing.rounds + 1, best.defeated
        if self._chosen_rounds is not None:
            standing.results.append(standing.levels)


def _stakes_lead_nowhere(sample: Sample) -> bool:
    objects = sample["objects"]
    return len(objects) < _FEW_OBJECTS * len(set(objects)) and set_map(sample) < _LITTLE_MAP


def _flat(looks: list[Detections]) -> Tensor:
    parts = [
        each[key].flatten().double() for each in looks for key in ("boxes", "scores", "labels")
    ]
    return torch.cat(parts)


def _as_tensors(standing: _Standing) -> dict[str, Tensor]:
    assert standing.levels is not None
    return {
        "levels": standing.levels,
        "seen": _flat(standing.looks),
        "values": torch.tensor(standing.effort.values, dtype=torch.float64),
        "dead": torch.tensor(standing.effort.dead_gradients),
        "queries": torch.tensor(standing.effort.queries),
    }


def _was_probed_further(findings: Findings) -> bool:
    """Whether the probe found a gradient to follow where that of release 0.1.0 gave up."""
    return findings.step_levels > 1 or (findings.cut_off and findings.gradient != "hidden")


def _seen_through(detector: Any, findings: Findings) -> Unmasked | None:
    mends = findings.needs_unmasking
    if mends or findings.logit_scale != 1:
        return Unmasked(detector, mends, findings.logit_scale)
    return None
