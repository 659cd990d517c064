"""The settings with which a gradient attack gets past a defence, and how the probe fills them in.

EOT (expectation over transformation) and BPDA are the remedies of Athalye et al. (2018),
"Obfuscated Gradients Give a False Sense of Security".
"""

import copy
from dataclasses import dataclass, replace
from typing import Self

from mart.attacks.aim import Aim
from mart.attacks.base import Attack
from mart.attacks.declared import aimed_copy
from mart.attacks.objectives.base import Objective
from mart.attacks.objectives.classic import TrainingLoss
from mart.attacks.objectives.hide import Hide
from mart.attacks.objectives.smooth_ap import Erode
from mart.attacks.probe.bpda import GradientSource
from mart.attacks.probe.result import RANDOM_DRAWS, ProbeResult
from mart.errors import require_choice, require_int
from mart.types import Detector


@dataclass(kw_only=True)
class FollowsGradients(Attack):
    """An attack that maximises `objective` by its gradient. What is None follows the probe.

    Attributes:
        draws: The EOT samples: each step follows the mean of this many gradients. By default it is
            4 on a random detector, and else 1.
        gradient: The detector's `true` one, or `unmasked`, for which its roundings and detaches
            count as the identity (BPDA).
        logit_scale: Divides the log-odds of a detector whose scores saturate. The training loss
            can't be scaled back, so there `Erode` takes its place.
    """

    objective: Objective
    draws: int | None = None
    gradient: str | None = None
    logit_scale: float = 1.0

    def __post_init__(self) -> None:
        if self.draws is not None:
            require_int("draws", self.draws, minimum=1)
        if self.gradient is not None:
            # YAML reads `true` as a boolean.
            given = str(self.gradient).lower()
            self.gradient = require_choice("gradient", given, ("true", "unmasked"))

    def hiding(self) -> Hide | None:
        return self.objective if isinstance(self.objective, Hide) else None

    def aimed(self, aim: Aim) -> Self:
        if not isinstance(self.objective, Hide):
            return self
        objective = replace(self.objective.aimed(aim), logit_scale=self.logit_scale)
        return aimed_copy(self, aim, objective=objective)

    def adapted(self, probe_result: ProbeResult) -> Self:
        changes: dict[str, object] = {}
        if self.draws is None and probe_result.random:
            changes["draws"] = RANDOM_DRAWS
        if self.gradient is None and probe_result.needs_bpda:
            changes["gradient"] = "unmasked"
        if self.gradient != "true" and probe_result.logit_scale > self.logit_scale:
            changes["logit_scale"] = probe_result.logit_scale
            if isinstance(self.objective, TrainingLoss):
                # The loss is flat where scores saturate, and is made inside the detector.
                changes["objective"] = Erode()
            elif isinstance(self.objective, Hide):
                changes["objective"] = replace(self.objective, logit_scale=probe_result.logit_scale)
        if not changes or not self.needs.objectives:
            return self
        attack = copy.copy(self)
        vars(attack).update(changes)
        return attack

    def source(self, detector: Detector) -> GradientSource:
        """Give what one search asks for its gradients."""
        return GradientSource(detector, self.gradient, self.logit_scale)


def may_use_bpda(attack: Attack, probe_result: ProbeResult) -> bool:
    """Whether the attack follows a gradient of this detector that may have passed through BPDA."""
    needs = attack.needs
    if not needs.probe or not (needs.gradients or needs.objectives):
        return False
    if probe_result.needs_bpda or attack.describe().gradient == "unmasked":
        return True
    return any(defense["gradient"] == "unmasked" for defense in probe_result.defenses)
