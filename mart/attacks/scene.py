"""One image under attack."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mart.attacks.probe.result import ProbeResult
from mart.boxes import ignores_some, learnable_target, outside_boxes
from mart.metrics.diagnosis import DEFAULT_THRESHOLD
from mart.pixels import from_levels, to_levels
from mart.types import Target

_EVAL_SAMPLES_IF_RANDOM = 3


@dataclass
class Scene:
    """A clean image and what is known of it.

    Attributes:
        image: Float (C, H, W). A channel after the third is depth.
        annotation: Its whole truth, as the data gives it.
        known: A cache for what threat models and searches work out once for this image.
        probe_result: None if the detector has not been probed.
        is_random: Whether the detector is.
        threshold: The score from which a detection counts, for an attack that was aimed at one.
    """

    image: Tensor
    annotation: Target
    known: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    probe_result: ProbeResult | None = None
    is_random: bool = False
    threshold: float = DEFAULT_THRESHOLD

    @cached_property
    def levels(self) -> Tensor:
        """The colours as stored: uint8 (3, H, W)."""
        return to_levels(self.image[:3].detach())

    @cached_property
    def colours(self) -> Tensor:
        """Those levels as float32 in [0, 1]."""
        colours, given = from_levels(self.levels), self.image[:3].detach()
        # Most images are exact already, and a second copy of a large one would take much memory.
        is_exact = given.is_cpu and given.dtype == colours.dtype and torch.equal(given, colours)
        if is_exact and not given.is_inference():
            return given
        return colours

    @cached_property
    def depth(self) -> Tensor:
        """(1, H, W) as a share of 1000 m, or (0, H, W) without depth."""
        return self.image[3:].detach().float()

    @property
    def unchanged(self) -> Tensor:
        """The image (C, H, W) as an attack gives it back if it has nothing to do."""
        return torch.cat([self.colours, self.depth])

    @cached_property
    def target(self) -> Target:
        """The boxes and labels that a loss can use."""
        return learnable_target(self.annotation, self.image)

    @cached_property
    def crowds(self) -> Target | None:
        """The annotation, if it has crowd regions or other rules that ignore detections."""
        return self.annotation if ignores_some(self.annotation) else None

    @property
    def eval_samples(self) -> int:
        """The detector passes over which an attacked image is judged."""
        return _EVAL_SAMPLES_IF_RANDOM if self.is_random else 1

    @cached_property
    def mask(self) -> Tensor:
        """The bool (H, W) area that may be attacked: the data's, else all outside the boxes."""
        height, width = self.image.shape[-2:]
        mask = self.annotation.get("perturbable_mask")
        if mask is None:
            mask = outside_boxes(self.annotation["boxes"].reshape(-1, 4), height, width)
        if mask.shape[-2:] != (height, width):
            raise ValueError(f"The mask is {tuple(mask.shape)}, its image {(height, width)}.")
        return torch.as_tensor(mask).reshape(height, width).to(self.image.device) != 0

    @property
    def everywhere(self) -> Tensor:
        """A bool (H, W) area that covers the whole image."""
        return self.image.new_ones(self.image.shape[-2:], dtype=torch.bool)
