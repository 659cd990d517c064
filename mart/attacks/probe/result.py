"""What the probe found out about a detector."""

from dataclasses import dataclass, field
from typing import Literal

from mart.types import DefenseBehaviour

Gradient = Literal["sound", "hidden", "useless", "absent"]
RANDOM_DRAWS = 4  # the EOT samples of each step on a random detector


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """How a detector behaves under an attack's first step.

    Attributes:
        random: Whether it draws random numbers, or its detections of one image vary.
        gradient: It is `sound` if a step along it has the effect that it predicts. It is `hidden`
            if that holds only with BPDA, `useless` if not even then, and `absent` if the detector
            gives no gradient.
        agreement: The effect of that step, as a share of the predicted one. None if there was no
            gradient to try, also where the detections are followed and the image had none.
        step_levels: The size of that step: one level, or more if one showed nothing.
        follows_detections: Whether that gradient is of its final detections, for lack of others.
        cut_off: Whether the gradient is all zero without BPDA, and not with it.
        logit_scale: 1, or the factor by which the log-odds are larger than is usual.
        defenses: What each transform in front of the detector was found to be.
    """

    random: bool
    gradient: Gradient
    agreement: float | None = None
    step_levels: int = 1
    follows_detections: bool = False
    cut_off: bool = False
    logit_scale: float = 1.0
    defenses: list[DefenseBehaviour] = field(default_factory=list)

    @property
    def is_defended(self) -> bool:
        return bool(self.defenses) or self.random

    @property
    def is_untried(self) -> bool:
        return self.follows_detections and self.agreement is None

    @property
    def needs_bpda(self) -> bool:
        # Behind a coarse rounding, the effect of one step is mostly luck, and may seem useless.
        return self.gradient == "hidden" or self.cut_off

    def essentials(self) -> list[object]:
        """Give all that an attack may act on, for the journal's key.

        The agreement is left out, because it varies with a device's rounding.
        """
        found: list[object] = [self.random, self.gradient, self.logit_scale, self.defenses]
        if self.cut_off and self.gradient != "hidden":
            found.append("cut off")
        if self.follows_detections:
            found.append("follows detections")
        return found
