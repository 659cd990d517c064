"""Noise, blur, weather and digital faults.

These are the common corruptions of Hendrycks and Dietterich (2019), as Michaelis et al. (2019)
apply them to detectors in "Benchmarking Robustness in Object Detection".
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from mart.attacks.base import Attack, AttackStats
from mart.attacks.declared import declare
from mart.attacks.scene import Scene
from mart.attacks.search.best_iterate import draw_seed
from mart.attacks.search.requests import Search
from mart.attacks.threats.mask import FreeInMask
from mart.errors import UserError, require_choice
from mart.pixels import from_levels, to_array
from mart.runtime.randomness import derive_seed, image_number
from mart.storage.results import AttackDescription
from mart.types import Detector, Target

KINDS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
SEVERITIES = (1, 2, 3, 4, 5)
_TAKE_A_SEED = ("impulse_noise", "glass_blur")  # the others draw from NumPy's global generator
_SHORTEST_SIDE = 32

Item = TypeVar("Item", str, int)


def corrupt(levels: Tensor, kind: str, severity: int, seed: int) -> Tensor:
    """Corrupt a uint8 picture (3, H, W), and leave NumPy's generator as it was."""
    library, outer = _library(), np.random.get_state()
    try:
        np.random.seed(seed)
        own_seed = {"seed": seed} if kind in _TAKE_A_SEED else {}
        corrupted = library.corrupt(to_array(levels), severity, kind, **own_seed)
    finally:
        np.random.set_state(outer)
    return torch.tensor(corrupted).permute(2, 0, 1).contiguous().to(levels.device)


class _Anywhere(FreeInMask):
    def region(self, scene: Scene) -> Tensor:
        return scene.everywhere

    def verify(self, attacked: Tensor, scene: Scene) -> None:
        """A corruption has no budget to break."""


@dataclass
class Corruptions(Attack):
    """A test scores each of its `parts`. Called on an image, it applies one of them at random."""

    kinds: Sequence[str]
    severities: Sequence[int]

    def __post_init__(self) -> None:
        self.threat = _Anywhere()

    def parts(self) -> dict[str, Attack]:
        return {
            f"{kind}/{severity}": corruptions(kinds=kind, severities=severity)
            for kind in self.kinds
            for severity in self.severities
        }

    def describe(self) -> AttackDescription:
        kinds = "15 kinds" if len(self.kinds) == len(KINDS) else ", ".join(self.kinds)
        severities = "severity " + ", ".join(map(str, self.severities))
        if len(self.severities) == len(SEVERITIES):
            severities = "5 severities"
        return replace(
            super().describe(),
            kind=f"{kinds} at {severities}",
            control=True,
            kinds=list(self.kinds),
            severities=list(self.severities),
        )

    def require_suitable(self, detector: Detector) -> None:
        _library()

    def dry_run(self, detector: Detector, image: Tensor, target: Target) -> None:
        _require_size(Scene(image, target))

    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        yield from ()  # it asks nothing of the detector
        _require_size(scene)
        draw = draw_seed()
        kind = self.kinds[derive_seed(draw, "kind") % len(self.kinds)]
        severity = self.severities[derive_seed(draw, "severity") % len(self.severities)]
        corrupted = corrupt(scene.levels, kind, severity, derive_seed(draw, kind, severity) % 2**32)
        return torch.cat([from_levels(corrupted), scene.depth])


def corruptions(
    *, kinds: str | Sequence[str] = KINDS, severities: int | Sequence[int] = SEVERITIES
) -> Corruptions:
    """Each of `kinds` at each of `severities`, from 1 to 5. Needs the extra `corruptions`."""
    kinds, severities = _listed("kinds", kinds), _listed("severities", severities)
    for kind in kinds:
        require_choice("kinds", kind, KINDS)
    if not all(type(each) is int and each in SEVERITIES for each in severities):
        raise UserError(f"severities={severities} must list whole numbers from 1 to 5.")
    kinds, severities = [kind for kind in KINDS if kind in kinds], sorted(set(severities))
    attack = Corruptions(kinds, severities)
    return declare(attack, "corruptions", kinds=kinds, severities=severities)


def _listed(key: str, given: Item | Sequence[Item]) -> list[Item]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given]
    if not given:
        raise UserError(f"{key}=[] names nothing to test. Leave it out to get them all.")
    return list(given)


def _require_size(scene: Scene) -> None:
    height, width = scene.levels.shape[1:]
    if min(height, width) < _SHORTEST_SIDE:
        name = scene.annotation.get("image_id", image_number(scene.annotation))
        raise UserError(
            f"attack=corruptions needs {_SHORTEST_SIDE} pixels on each side, and image "
            f"{name} has {width}x{height}. Enlarge it, or leave it out."
        )


def _library() -> ModuleType:
    try:
        import imagecorruptions
    except ImportError as error:
        raise UserError(
            f'attack=corruptions needs an extra: pip install ".[corruptions]" ({error})'
        ) from error
    library: ModuleType = imagecorruptions
    return library
