"""`standard`: an L-infinity attack on the whole test set's `map`, with nothing to tune.

1. The probe tells whether the detector is random, and whether its gradient is sound, hidden or
   absent. From that, `schedule.py` chooses the rounds. They use EOT and BPDA (Athalye et al., 2018,
   arXiv:1802.00420) or the Square attack (Andriushchenko et al., 2020, arXiv:1912.00049) as needed.
2. Each round (`rounds.py`) starts from an image's best result so far, and follows `SetAPLoss`.
   That loss weighs each detection by its AP sensitivity: what it adds to the set's `map`.
3. The sensitivity depends on the other images' detections, which the attack itself changes. So
   `fit_on` runs the calibration set ahead, one round at a time, and estimates each round's
   sensitivity from the two rounds before it.
4. Where the calibration set is the whole set, the set's own `map` chooses which round's result
   each image keeps (`calibration.py`).

With `objective="hide"`, the lost objects judge every round, and all but one follow `Hide`. A lost
object counts alike whatever the other images hold, so steps 3 and 4 fall away.
"""

from functools import partial
from typing import Self

import torch
from msgspec.structs import replace
from torch import Tensor

from mart.attacks.aim import Aim, Classes
from mart.attacks.base import AttackStats, Needs
from mart.attacks.declared import aimed_copy, declare
from mart.attacks.fitting import FitContext, FittedAttack, State
from mart.attacks.methods.standard.calibration import (
    CalibrationSample,
    choose_rounds,
    samples_from_state,
    samples_to_state,
    sensitivity_is_unreliable,
)
from mart.attacks.methods.standard.rounds import (
    BOX_ROUND,
    ImageState,
    Plan,
    as_image,
    gradient_round,
)
from mart.attacks.methods.standard.schedule import Round, schedule
from mart.attacks.objectives.classic import TrainingLoss
from mart.attacks.objectives.hide import Hide
from mart.attacks.objectives.sensitivity import APSensitivity, concatenated
from mart.attacks.objectives.set_ap import SetAPLoss
from mart.attacks.probe.probing import probe
from mart.attacks.probe.result import ProbeResult
from mart.attacks.scene import Scene
from mart.attacks.search.best_iterate import draw_seed, has_nothing_to_hide
from mart.attacks.search.requests import Search
from mart.attacks.settings import DEFAULT_EPS, as_hide, as_radius
from mart.attacks.threats.balls import LinfBall
from mart.errors import require_int
from mart.runtime.randomness import Draws, derive_seed, image_number
from mart.storage.results import AttackDescription, Member
from mart.types import Detector, Target, capabilities

# Results and the journal's key hold it. Raise it whenever the attack's pixels change.
STANDARD_VERSION = 3
_ORDINARY_DETECTOR = ProbeResult(random=False, gradient="sound")


def standard(
    *,
    eps: float = DEFAULT_EPS,
    max_gradients: int | None = None,
    objective: str | None = None,
    classes: Classes = None,
) -> "Standard":
    """The attack whose figures are meant to be quoted, within `eps` levels in the L-infinity norm.

    `max_gradients` caps the gradients of each image, to compare attacks at equal effort. It
    lowers the `map`, or with `objective="hide"` it loses the objects of `classes`.
    """
    threat = LinfBall(as_radius(eps))
    if max_gradients is not None:
        require_int("max_gradients", max_gradients, minimum=1)
    hide = as_hide(objective, classes)
    return declare(
        Standard(threat, max_gradients, hide),
        "standard",
        eps=eps,
        max_gradients=max_gradients,
        objective=objective,
        classes=classes,
        version=STANDARD_VERSION,
    )


class Standard(FittedAttack):
    """Unfitted, as in a direct call, it probes each image and weighs all classes alike."""

    fits_on = "calibration"

    def __init__(
        self, threat: LinfBall, max_gradients: int | None = None, hide: Hide | None = None
    ) -> None:
        self.threat: LinfBall = threat
        self.max_gradients = max_gradients
        self.hide = hide
        self._plan: Plan | None = None
        self._samples: list[list[CalibrationSample]] = []  # by round, and then by image
        # Both by the seed of a calibration image.
        self._started: dict[int, ImageState] = {}
        self._chosen_rounds: dict[int, int] = {}

    @property
    def needs(self) -> Needs:
        # It names no objective, because it makes do with whatever the detector gives.
        ordinary_rounds = schedule(_ORDINARY_DETECTOR, self.max_gradients)
        first_round = gradient_round(self.threat, ordinary_rounds[0], SetAPLoss())
        return Needs(
            probe=True,
            gradients=sum(each.gradients for each in self._rounds),
            image_copies=first_round.needs.image_copies,
            threshold=self.hide is not None,
        )

    def hiding(self) -> Hide | None:
        return self.hide

    def aimed(self, aim: Aim) -> Self:
        if self.hide is None:
            return self
        return aimed_copy(self, aim, hide=self.hide.aimed(aim))

    @property
    def is_fitted(self) -> bool:
        return self._plan is not None

    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        seed = draw_seed()
        if not self.threat.radius or has_nothing_to_hide(self.hide, scene.target):
            return as_image(scene.levels, scene)
        plan = self._plan
        if plan is None:
            probe_result = scene.probe_result or (yield from probe(detector, scene))
            plan = self._plan_for(detector, probe_result)

        state = self._started.pop(seed, None) or ImageState(seed)
        state.stats.on_step = stats.on_step
        yield from plan.advance(scene, state, until=len(plan.rounds))
        stats.add(state.stats)

        assert state.levels is not None
        if seed not in self._chosen_rounds:
            return as_image(state.levels, scene)
        # An image that was defeated early has no later rounds.
        chosen = min(self._chosen_rounds[seed], state.finished_rounds - 1)
        return as_image(state.levels_by_round[chosen], scene)

    def fit_on(self, context: FitContext) -> None:
        """Complete the plan. Only the rounds that the loaded state lacks are run for it."""
        calibration_set = context.calibration_set
        plan = self._plan_for(context.detector, context.probe_result)
        plan.sensitivities = [APSensitivity.estimate(calibration_set.class_counts)]
        plan.checkpoints = context.checkpoints
        self._plan, self._samples, self._started = plan, list(self._samples), {}
        if not self.threat.radius or len(plan.rounds) == 1 or self.hide is not None:
            return

        # A random detector's `map` is partly luck, which a choice would only exploit.
        chooses_rounds = calibration_set.is_whole_set and not context.probe_result.random
        plan.keeps_every_round = chooses_rounds
        # No sensitivity follows from the last round, so only the choice needs it.
        rounds_ahead = len(plan.rounds) if chooses_rounds else len(plan.rounds) - 1
        third_round = 3 if plan.rounds[0].undefended else 2
        for finished in range(1, rounds_ahead + 1):
            if len(self._samples) < finished:
                results = calibration_set.map(partial(self._run_ahead, context, plan, finished))
                self._samples.append([CalibrationSample(**each) for each in results])
            recent = [concatenated(samples) for samples in self._samples[:finished][-2:]]
            plan.sensitivities.append(APSensitivity.estimate(calibration_set.class_counts, recent))
            if finished == third_round and sensitivity_is_unreliable(recent[-1]):
                plan.outrank_round = third_round  # `Outrank` needs no sensitivity
        if chooses_rounds:
            seeds = [int(sample.seed) for sample in self._samples[0]]
            self._chosen_rounds = dict(zip(seeds, choose_rounds(self._samples), strict=True))

    def state_dict(self) -> State:
        return samples_to_state(self._samples)

    def load_state_dict(self, state: State) -> None:
        self._samples = samples_from_state(state)

    def describe(self) -> AttackDescription:
        members = []
        for number, each in enumerate(self._rounds):
            objective = "SetAPLoss" if self.hide is None or number == BOX_ROUND else "Hide"
            if self._plan is not None and number == self._plan.outrank_round:
                objective = "Outrank"
            if not each.by_queries:
                members.append(Member(objective, each.gradients))
        return replace(
            super().describe(),
            members=members,
            version=STANDARD_VERSION,
            revision=self._revision,
            adaptive=True,
            max_gradients=self.max_gradients,
        )

    def dry_run(self, detector: Detector, image: Tensor, target: Target) -> None:
        gives = capabilities(detector)
        if "candidates" in gives:
            gradient_round(self.threat, Round(1), SetAPLoss()).dry_run(detector, image, target)
        elif "losses" in gives:
            gradient_round(self.threat, Round(1), TrainingLoss()).dry_run(detector, image, target)

    @property
    def _rounds(self) -> list[Round]:
        if self._plan is None:
            return schedule(_ORDINARY_DETECTOR, self.max_gradients)
        return self._plan.rounds

    @property
    def _revision(self) -> int | None:
        """Marks the figures that rest on a rule which not every result of this version followed.

        Those rules are the sharing of a cap among the rounds, the probe's longer step, and BPDA
        for a gradient that is cut off. Comparisons keep marked and unmarked figures apart.
        """
        if self.max_gradients is not None:
            return 1
        if self._plan is None:
            return None
        found = self._plan.probe_result
        if found.step_levels > 1 or (found.cut_off and found.gradient != "hidden"):
            return 1
        return None

    def _plan_for(self, detector: Detector, probe_result: ProbeResult) -> Plan:
        rounds = schedule(probe_result, self.max_gradients)
        return Plan(
            detector=detector,
            threat=self.threat,
            probe_result=probe_result,
            rounds=rounds,
            hide=self.hide,
        )

    def _run_ahead(
        self, context: FitContext, plan: Plan, until: int, image: Tensor, target: Target
    ) -> Search[State]:
        """Take a calibration image through `until` rounds, and give its sample's fields.

        Its state is kept, so that `search` goes on from there and no gradient is taken twice.
        """
        scene = Scene(image, target)
        # This is the stream that `search` will run in, and so the seed that it will draw.
        with Draws(derive_seed(context.seed, image_number(target)), image.device).resumed():
            seed = draw_seed()
        state = self._started.setdefault(seed, ImageState(seed))
        state.stats.on_step = context.on_step
        yield from plan.advance(scene, state, until, save=True)

        truth: Target = {
            "boxes": scene.target["boxes"].cpu(),
            "labels": scene.target["labels"].cpu(),
        }
        detections, logits, hits = plan.loss(scene, 0).match(state.eval_samples[0], truth)
        sample = CalibrationSample(
            labels=detections["labels"].long(),
            logits=logits,
            hits=hits,
            objects=truth["labels"].long(),
            seed=torch.tensor(seed),
        )
        return vars(sample)
