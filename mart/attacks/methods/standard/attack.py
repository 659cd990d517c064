"""`standard`: an L-infinity attack on the whole test set's `map`, with nothing to tune.

1. The probe tells whether the detector is random, and whether its gradient is sound, hidden or
   absent. From that, `schedule.py` chooses the rounds. They use EOT and BPDA (Athalye et al., 2018,
   arXiv:1802.00420) or the Square attack (Andriushchenko et al., 2020, arXiv:1912.00049) as needed.
2. Each round (`rounds.py`) starts from an image's best result so far, and follows `SetAPLoss`.
   That loss weighs each detection by its AP sensitivity: what it adds to the set's `map`.
3. The sensitivity depends on the other images' detections, which the attack itself changes. So
   `fit_on` runs the calibration set ahead, one round at a time, and estimates each round's
   sensitivity from the two rounds before it.

With `objective="hide"`, the lost objects judge every round, and all but one follow `Hide`. A lost
object counts alike whatever the other images hold, so step 3 falls away.
"""

import copy
from dataclasses import fields
from functools import partial
from typing import Self

from msgspec.structs import replace
from torch import Tensor

from mart.attacks.aim import Aim, Classes
from mart.attacks.base import AttackStats, Needs
from mart.attacks.declared import aimed_copy, declare
from mart.attacks.fitting import FitContext, FittedAttack, State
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
from mart.attacks.objectives.sensitivity import APSensitivity, MatchedDetections, concatenated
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
STANDARD_VERSION = 4
_IMAGE_COPIES = 11.5  # at the measured peak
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
        self.version = STANDARD_VERSION  # for the journal's key, where no builder declares it
        self._rounds = schedule(_ORDINARY_DETECTOR, max_gradients, hides=hide is not None)
        self._plan: Plan | None = None
        self._samples: list[MatchedDetections] = []  # the calibration set's, after each round
        self._started: dict[int, ImageState] = {}  # by the seed of a calibration image

    @property
    def needs(self) -> Needs:
        # It names no objective, because it makes do with whatever the detector gives.
        return Needs(
            probe=True,
            gradients=sum(each.gradients for each in self._rounds),
            queries=sum(each.queries for each in self._rounds),
            image_copies=_IMAGE_COPIES,
            threshold=self.hide is not None,
        )

    def hiding(self) -> Hide | None:
        return self.hide

    def aimed(self, aim: Aim) -> Self:
        if self.hide is None:
            return self
        return aimed_copy(self, aim, hide=self.hide.aimed(aim))

    def adapted(self, probe_result: ProbeResult) -> Self:
        rounds = schedule(probe_result, self.max_gradients, hides=self.hide is not None)
        if self.is_fitted or rounds == self._rounds:
            return self
        attack = copy.copy(self)
        attack._rounds = rounds
        return attack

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
        state.stats.on_step, state.stats.on_query = stats.on_step, stats.on_query
        yield from plan.advance(scene, state, until=len(plan.rounds))
        stats.add(state.stats)
        assert state.levels is not None
        return as_image(state.levels, scene)

    def fit_on(self, context: FitContext) -> None:
        """Complete the plan. Only the rounds that the loaded state lacks are run for it."""
        calibration_set = context.calibration_set
        plan = self._plan_for(context.detector, context.probe_result)
        plan.sensitivities = [APSensitivity.estimate(calibration_set.class_counts)]
        plan.checkpoints = context.checkpoints
        self._plan, self._rounds = plan, plan.rounds
        self._samples, self._started = list(self._samples), {}
        if not self.threat.radius or self.hide is not None:
            return

        for finished in range(1, len(plan.rounds)):  # nothing follows from the last round
            if len(self._samples) < finished:
                images = calibration_set.map(partial(self._run_ahead, context, plan, finished))
                self._samples.append(concatenated([MatchedDetections(**each) for each in images]))
            recent = self._samples[:finished][-2:]
            plan.sensitivities.append(APSensitivity.estimate(calibration_set.class_counts, recent))
            # Without objects its `map` is 0 too, but that says nothing of the other images.
            plan.maps_left.append(recent[-1].map() if len(recent[-1].objects) else 1)

    def state_dict(self) -> State:
        """Each tensor is named `<round>/<field>`."""
        state: State = {}
        for number, sample in enumerate(self._samples):
            state |= {f"{number}/{key}": tensor for key, tensor in vars(sample).items()}
        return state

    def load_state_dict(self, state: State) -> None:
        keys = [each.name for each in fields(MatchedDetections)]
        self._samples = [
            MatchedDetections(**{key: state[f"{number}/{key}"] for key in keys})
            for number in range(len(state) // len(keys))
        ]

    def describe(self) -> AttackDescription:
        members = []
        for number, each in enumerate(self._rounds):
            objective = "SetAPLoss" if self.hide is None or number == BOX_ROUND else "Hide"
            if not each.queries:
                members.append(Member(objective, each.gradients))
        return replace(
            super().describe(),
            members=members,
            version=STANDARD_VERSION,
            adaptive=True,
            max_gradients=self.max_gradients,
        )

    def dry_run(self, detector: Detector, image: Tensor, target: Target) -> None:
        gives = capabilities(detector)
        if "candidates" in gives:
            gradient_round(self.threat, Round(1), SetAPLoss()).dry_run(detector, image, target)
        elif "losses" in gives:
            gradient_round(self.threat, Round(1), TrainingLoss()).dry_run(detector, image, target)

    def _plan_for(self, detector: Detector, probe_result: ProbeResult) -> Plan:
        return Plan(
            detector=detector,
            threat=self.threat,
            probe_result=probe_result,
            rounds=schedule(probe_result, self.max_gradients, hides=self.hide is not None),
            hide=self.hide,
        )

    def _run_ahead(
        self, context: FitContext, plan: Plan, until: int, image: Tensor, target: Target
    ) -> Search[State]:
        """Take a calibration image through `until` rounds, and give its `MatchedDetections`.

        Its state is kept, so that `search` goes on from there and no gradient is taken twice.
        """
        scene = Scene(image, target)
        # This is the stream that `search` will run in, and so the seed that it will draw.
        with Draws(derive_seed(context.seed, image_number(target)), image.device).resumed():
            seed = draw_seed()
        state = self._started.setdefault(seed, ImageState(seed))
        state.stats.on_step, state.stats.on_query = context.on_step, context.on_query
        yield from plan.advance(scene, state, until, save=True)

        truth: Target = {
            "boxes": scene.target["boxes"].cpu(),
            "labels": scene.target["labels"].cpu(),
        }
        detections, logits, hits = plan.loss(scene, state).match(state.eval_samples[0], truth)
        return vars(
            MatchedDetections(detections["labels"].long(), logits, hits, truth["labels"].long())
        )
