"""The best result so far on one image, which restarts and a cascade's members compete for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from mart.attacks.scene import Scene
from mart.attacks.search.damage import NEGLIGIBLE, measure_damage
from mart.attacks.search.requests import DetectionRequest, Search
from mart.attacks.threats.base import ThreatModel
from mart.boxes import learnable_target
from mart.runtime.isolation import Draws, derive_seed
from mart.types import Detections, Target

CONFIDENT = 0.5


@dataclass
class Best:
    """The best iterate so far. A NaN never wins, unless there is nothing else.

    Attributes:
        image: The 8-bit image, if that is what was judged.
        variables: What a gradient attack made it from, under `threats`.
        looks: The detections that it was judged by.
    """

    variables: Sequence[Tensor] = ()
    value: float = -math.inf
    defeated: bool = False
    image: Tensor | None = None
    threats: Sequence[ThreatModel] = ()
    eval_samples: list[Detections] = field(default_factory=list)

    def offer(
        self,
        variables: Sequence[Tensor],
        value: float,
        *,
        defeated: bool = False,
        image: Tensor | None = None,
        threats: Sequence[ThreatModel] = (),
        eval_samples: Sequence[Detections] = (),
    ) -> None:
        if value > self.value or (not self.variables and self.image is None):
            self.variables, self.defeated = variables, defeated
            self.image, self.threats, self.eval_samples = image, threats, list(eval_samples)
            self.value = -math.inf if math.isnan(value) else value


def draw_seed() -> int:
    return int(torch.randint(2**62, ()))


@dataclass
class BestIterate:
    """Judges images by their damage to `target`.

    Attributes:
        sampling_seed: Detectors sample anchors at random, and iterates only compare under the
            same draws.
        judge: Gives the harm in some detections, and whether the image is defeated.
        looks: A random detector is asked this often, with the same draws for every image.
    """

    target: Target
    sampling_seed: int = field(default_factory=draw_seed)
    best: Best = field(default_factory=Best)
    judge: Callable[[Detections, Target], tuple[float, bool]] | None = None
    eval_samples: int = 1

    def enter(
        self,
        image: Tensor,
        variables: Sequence[Tensor] = (),
        threats: Sequence[ThreatModel] = (),
        negligible: float = NEGLIGIBLE,
    ) -> Search[None]:
        eval_samples = []
        for look in range(self.eval_samples):
            draws = Draws(derive_seed(self.sampling_seed, look), image.device)
            eval_samples.append((yield DetectionRequest(image, draws=draws)))
        self.offer(image, eval_samples, variables, threats, negligible)

    def offer(
        self,
        image: Tensor,
        eval_samples: Sequence[Detections],
        variables: Sequence[Tensor] = (),
        threats: Sequence[ThreatModel] = (),
        negligible: float = NEGLIGIBLE,
    ) -> None:
        """`enter`, for an image whose detections are known."""

        def by_damage(detections: Detections, target: Target) -> tuple[float, bool]:
            damage = measure_damage(detections, target, negligible)
            return damage.total, damage.defeated

        verdicts = [(self.judge or by_damage)(each, self.on_the_host()) for each in eval_samples]
        verdicts = verdicts or [(0.0, False)]
        harm, defeated = fmean(each[0] for each in verdicts), all(each[1] for each in verdicts)
        self.best.offer(
            variables,
            harm,
            defeated=defeated,
            image=image,
            threats=threats,
            eval_samples=eval_samples,
        )

    def on_the_host(self) -> Target:
        """The target where the detections arrive, which takes a transfer only once."""
        self.target = {"boxes": self.target["boxes"].cpu(), "labels": self.target["labels"].cpu()}
        return self.target


def aim(labels: str, scene: Scene) -> Search[Target]:
    """Give the `truth`, or the confident clean `detections` in its place."""
    if labels == "truth":
        return scene.target
    if "detections" not in scene.known:
        found = yield DetectionRequest(scene.image)
        scene.known["detections"] = learnable_target(as_truth(found), scene.image)
    target: Target = scene.known["detections"]
    return target


def as_truth(detections: Detections) -> Target:
    confident = detections["scores"] >= CONFIDENT
    boxes = detections["boxes"].reshape(-1, 4)[confident].float()
    return {"boxes": boxes, "labels": detections["labels"][confident].long()}
