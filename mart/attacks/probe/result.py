"""What the probe found out about a detector."""

from dataclasses import dataclass, field
from typing import Literal

from mart.types import DefenseFindings

Gradient = Literal["sound", "hidden", "useless", "absent"]
RANDOM_DRAWS = 4  # the gradients behind each step on a random detector


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """Attributes:
    random: Whether the detections of one image vary from call to call, or draws were made.
    gradient: `sound` if a step along it has the effect that it promises; `hidden` if that holds
        only once it is let through detaches and roundings; `useless` if not even then; `absent`
        if the detector offers none.
    agreement: The effect of that step, as a share of the promised one.
    step_levels: The size of that step: one level, or more if that showed nothing.
    cut_off: Whether the gradient is all zero unless it is let through in that way.
    logit_scale: 1, or by how much the log-odds are larger than a detector's usually are.
    defenses: What each transform in front of the detector was found to be.
    """

    random: bool
    gradient: Gradient
    agreement: float | None = None
    step_levels: int = 1
    cut_off: bool = False
    logit_scale: float = 1.0
    defenses: list[DefenseFindings] = field(default_factory=list)

    @property
    def is_defended(self) -> bool:
        return bool(self.defenses) or self.random

    @property
    def needs_bpda(self) -> bool:
        # Behind a coarse rounding, the effect of one step is mostly luck, and may seem useless.
        return self.gradient == "hidden" or self.cut_off

    def essentials(self) -> list[object]:
        """All that an attack may act on. The agreement varies with a device's rounding."""
        found: list[object] = [self.random, self.gradient, self.logit_scale, self.defenses]
        if self.cut_off and self.gradient != "hidden":
            found.append("cut off")
        return found
