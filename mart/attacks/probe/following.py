"""Which gradient an attack follows, and over how many draws: the user's choice, or the probe's."""

import copy
from dataclasses import dataclass
from typing import Any, Self

from mart.attacks.base import Attack
from mart.attacks.objectives.classic import Objective, TrainingLoss
from mart.attacks.objectives.smooth_ap import Erode
from mart.attacks.probe.bpda import GradientSource
from mart.attacks.probe.result import RANDOM_DRAWS, ProbeResult
from mart.errors import require_choice, require_int


@dataclass(kw_only=True)
class FollowsGradients(Attack):
    """A setting that is None follows what the probe finds.

    Attributes:
        draws: Each step follows the mean of this many gradients (EOT; Athalye et al., 2018). By
            default 4 on a random detector, and else 1.
        gradient: The detector's `true` one, or `unmasked`, for which its roundings and detaches
            count as the identity (BPDA; the same paper).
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

    def adapted(self, probe_result: ProbeResult) -> Self:
        changes: dict[str, Any] = {}
        if self.draws is None and probe_result.random:
            changes["draws"] = RANDOM_DRAWS
        if self.gradient is None and probe_result.needs_bpda:
            changes["gradient"] = "unmasked"
        if self.gradient != "true" and probe_result.logit_scale > self.logit_scale:
            changes["logit_scale"] = probe_result.logit_scale
            if isinstance(self.objective, TrainingLoss):
                # The loss is flat where scores saturate, and is made inside the detector.
                changes["objective"] = Erode()
        if not changes or not self.objectives:
            return self
        attack = copy.copy(self)
        vars(attack).update(changes)
        return attack

    def source(self, detector: Any) -> GradientSource:
        return GradientSource(detector, self.gradient, self.logit_scale)
