"""The best result so far on one image, which restarts and a cascade's members try to beat."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TypeAlias

import torch
from torch import Tensor

from mart.attacks.objectives.hide import Hide
from mart.attacks.scene import Scene
from mart.attacks.search.damage import measure_damage
from mart.attacks.search.requests import DetectionRequest, Point, Search
from mart.attacks.threats.base import ThreatModel
from mart.boxes import learnable_target
from mart.metrics.diagnosis import DEFAULT_THRESHOLD, reaches
from mart.runtime.randomness import Draws, derive_seed
from mart.types import Detections, Target

# Gives the harm in one image's detections, and whether the image is defeated.
Judge: TypeAlias = Callable[[Detections, Target], tuple[float, bool]]


@dataclass
class Best:
    """The iterate with the highest value so far. A NaN never wins, unless there is nothing else.

    Attributes:
        variables: What a gradient attack made it from, under `threats`.
        defeated: Whether so little is left of the image's objects that the search may stop.
        image: The 8-bit image (C, H, W), if the iterate was judged by its detections.
        eval_samples: Those detections, once for each evaluation sample.
    """

    variables: Point = ()
    value: float = -math.inf
    defeated: bool = False
    image: Tensor | None = None
    threats: Sequence[ThreatModel] = ()
    eval_samples: list[Detections] = field(default_factory=list)

    def offer(
        self,
        variables: Point,
        value: float,
        *,
        defeated: bool = False,
        image: Tensor | None = None,
        threats: Sequence[ThreatModel] = (),
        eval_samples: Sequence[Detections] = (),
    ) -> None:
        """Keep this iterate if it is the first, or better than the one so far."""
        is_first = not self.variables and self.image is None
        if is_first or value > self.value:
            self.variables = variables
            self.value = -math.inf if math.isnan(value) else value
            self.defeated = defeated
            self.image = image
            self.threats = threats
            self.eval_samples = list(eval_samples)


def draw_seed() -> int:
    """Draw a seed from the current random stream."""
    return int(torch.randint(2**62, ()))


def _judge_by_damage(detections: Detections, target: Target) -> tuple[float, bool]:
    damage = measure_damage(detections, target)
    return damage.total, damage.defeated


def judge_for(hide: Hide | None, scene: Scene) -> Judge:
    """Judge by the lost objects where the aim is to hide them, and else by the damage."""
    if hide is None:
        return _judge_by_damage

    def by_lost_objects(detections: Detections, target: Target) -> tuple[float, bool]:
        harm, all_lost = hide.judge(detections, target)
        # What a random detector has just missed, it may find at its next draw.
        return harm, all_lost and not scene.is_random

    return by_lost_objects


def has_nothing_to_hide(hide: Hide | None, target: Target) -> bool:
    return hide is not None and not hide.is_aimed_at(target["labels"]).any()


@dataclass
class BestIterate:
    """Judges 8-bit images by the harm that their detections do to `target`, and keeps the `best`.

    Attributes:
        sampling_seed: Seeds the detector's own draws. Even an ordinary detector samples the
            anchors of its loss, and iterates only compare under the same draws.
        eval_samples: How often the detector is asked about each image: more than once if it is
            random, and not at all if there will be only one image to choose from.
    """

    target: Target
    sampling_seed: int = field(default_factory=draw_seed)
    best: Best = field(default_factory=Best)
    judge: Judge = _judge_by_damage
    eval_samples: int = 1

    def evaluate(
        self, image: Tensor, variables: Point = (), threats: Sequence[ThreatModel] = ()
    ) -> Search[None]:
        """Ask for the image's detections, and `offer` it."""
        eval_samples = []
        for sample in range(self.eval_samples):
            draws = Draws(derive_seed(self.sampling_seed, sample), image.device)
            eval_samples.append((yield DetectionRequest(image, draws=draws)))
        self.offer(image, eval_samples, variables, threats)

    def offer(
        self,
        image: Tensor,
        eval_samples: Sequence[Detections],
        variables: Point = (),
        threats: Sequence[ThreatModel] = (),
    ) -> None:
        """Keep the image if these detections of it do more harm, on average, than the best's."""
        harm, defeated = 0.0, False
        if eval_samples:
            verdicts = [self.judge(each, self.on_the_host()) for each in eval_samples]
            harm = fmean(own_harm for own_harm, _ in verdicts)
            defeated = all(is_defeated for _, is_defeated in verdicts)
        self.best.offer(
            variables,
            harm,
            defeated=defeated,
            image=image,
            threats=threats,
            eval_samples=eval_samples,
        )

    def on_the_host(self) -> Target:
        """Give the target on the CPU, where the detections arrive. It is copied only once."""
        self.target = {"boxes": self.target["boxes"].cpu(), "labels": self.target["labels"].cpu()}
        return self.target


def target_of(scene: Scene, labels: str) -> Search[Target]:
    """Give what an attack aims at: the `truth`, or the clean `detections` that count."""
    if labels == "truth":
        return scene.target
    if "detections" not in scene.known:
        found = yield DetectionRequest(scene.image)
        scene.known["detections"] = learnable_target(as_truth(found, scene.threshold), scene.image)
    target: Target = scene.known["detections"]
    return target


def as_truth(detections: Detections, threshold: float = DEFAULT_THRESHOLD) -> Target:
    """Give the detections that reach the threshold, in the form of a target."""
    confident = reaches(detections["scores"], threshold)
    boxes = detections["boxes"].reshape(-1, 4)[confident].float()
    return {"boxes": boxes, "labels": detections["labels"][confident].long()}
