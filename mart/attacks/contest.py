"""The best result so far on one image, which restarts and a cascade's members compete for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mart.attacks.damage import NEGLIGIBLE, measure_damage
from mart.attacks.requests import Detect, Search
from mart.attacks.scene import Scene
from mart.attacks.threats import ThreatModel
from mart.boxes import learnable_target
from mart.types import Detections, Target

CONFIDENT = 0.5


@dataclass
class Best:
    """The best iterate so far. A NaN never wins, unless there is nothing else.

    Attributes:
        image: The 8-bit image, if that is what was judged.
        variables: What a gradient attack made it from, under `threats`.
    """

    variables: Sequence[Tensor] = ()
    value: float = -math.inf
    defeated: bool = False
    image: Tensor | None = None
    threats: Sequence[ThreatModel] = ()

    def offer(
        self,
        variables: Sequence[Tensor],
        value: float,
        *,
        defeated: bool = False,
        image: Tensor | None = None,
        threats: Sequence[ThreatModel] = (),
    ) -> None:
        if value > self.value or (not self.variables and self.image is None):
            self.variables, self.defeated = variables, defeated
            self.image, self.threats = image, threats
            self.value = -math.inf if math.isnan(value) else value


def draw_seed() -> int:
    return int(torch.randint(2**62, ()))


@dataclass
class Contest:
    """Judges images by their damage to `target`.

    Attributes:
        sampling_seed: Detectors sample anchors at random, and iterates only compare under the
            same draws.
    """

    target: Target
    sampling_seed: int = field(default_factory=draw_seed)
    best: Best = field(default_factory=Best)

    def enter(
        self,
        image: Tensor,
        variables: Sequence[Tensor] = (),
        threats: Sequence[ThreatModel] = (),
        negligible: float = NEGLIGIBLE,
    ) -> Search[None]:
        # Kept on the host, where the detections arrive.
        self.target = {"boxes": self.target["boxes"].cpu(), "labels": self.target["labels"].cpu()}
        damage = measure_damage((yield Detect(image)), self.target, negligible)
        self.best.offer(
            variables, damage.total, defeated=damage.defeated, image=image, threats=threats
        )


def aim(labels: str, scene: Scene) -> Search[Target]:
    """Give the `truth`, or the confident clean `detections` in its place."""
    if labels == "truth":
        return scene.target
    if "detections" not in scene.known:
        found = yield Detect(scene.image)
        scene.known["detections"] = learnable_target(as_truth(found), scene.image)
    target: Target = scene.known["detections"]
    return target


def as_truth(detections: Detections) -> Target:
    confident = detections["scores"] >= CONFIDENT
    boxes = detections["boxes"].reshape(-1, 4)[confident].float()
    return {"boxes": boxes, "labels": detections["labels"][confident].long()}
