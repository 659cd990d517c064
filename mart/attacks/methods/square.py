"""A random search with squares, which needs nothing but detections.

It adapts to detectors the method of Andriushchenko et al. (2020), "Square Attack: a
Query-Efficient Black-Box Adversarial Attack via Random Search".
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from mart.attacks.aim import Aim
from mart.attacks.base import Attack, AttackStats, Needs
from mart.attacks.declared import aimed_copy
from mart.attacks.objectives.hide import Hide
from mart.attacks.objectives.sensitivity import THRESHOLDS
from mart.attacks.objectives.set_ap import SetAPLoss
from mart.attacks.scene import Scene
from mart.attacks.search.best_iterate import BestIterate, draw_seed, has_nothing_to_hide, judge_for
from mart.attacks.search.requests import DetectionRequest, Search
from mart.attacks.threats.balls import LinfBall
from mart.errors import require_int
from mart.runtime.randomness import Draws
from mart.types import Detections, Detector, Target

_IOU_SOFTNESS = 0.05
_MARGIN, _LEAST_MARGIN = 0.2, 4  # around an object: as a share of its sides, and in pixels
_FIRST_SIDE, _LAST_SIDE = 0.4, 0.08  # of a square, as a share of its object's surroundings
_ROUND = 25  # queries between two evaluations of the whole result


@dataclass(kw_only=True)
class Square(Attack):
    """Paints squares at the limits of the budget around the objects, and keeps those that help.

    A detection depends mostly on the pixels near it. So one query tries a square at each of
    several objects that lie apart, and each square is judged by its own object's detections.

    Attributes:
        queries: The most detection passes that one image gets.
        loss: Weighs the detections. By default every class and image weighs alike.
        hide: If given, it takes the place of `loss`, and only its objects get squares.
    """

    threat: LinfBall
    queries: int
    loss: SetAPLoss | None = None
    hide: Hide | None = None

    def __post_init__(self) -> None:
        require_int("queries", self.queries, minimum=1)

    @property
    def needs(self) -> Needs:
        return Needs(probe=True, queries=self.queries, threshold=self.hide is not None)

    def hiding(self) -> Hide | None:
        return self.hide

    def aimed(self, aim: Aim) -> Self:
        if self.hide is None:
            return self
        return aimed_copy(self, aim, hide=self.hide.aimed(aim))

    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        if has_nothing_to_hide(self.hide, scene.target):
            return scene.unchanged
        judge = self._loss(scene).judge if self.hide is None else judge_for(self.hide, scene)
        best_iterate = BestIterate(scene.target, judge=judge, eval_samples=scene.eval_samples)
        yield from self.improve(detector, scene, stats, best_iterate)
        assert best_iterate.best.image is not None
        return best_iterate.best.image

    def improve(
        self, detector: Detector, scene: Scene, stats: AttackStats, best_iterate: BestIterate
    ) -> Search[None]:
        """Search on from the most damaging image so far, if there is one."""
        target, eval_samples = best_iterate.on_the_host(), best_iterate.eval_samples
        if self.hide is not None:
            target = self.hide.objects_in(target)
        areas = _surroundings(target, *scene.image.shape[1:])
        touches = box_iou(areas, areas) > 0
        # A square that hides one object is no gain if it brings back a neighbour.
        judged_with = torch.eye(len(areas), dtype=torch.bool) if self.hide is None else touches
        loss = self._loss(scene)

        def image_of(change: Tensor) -> Tensor:
            return torch.cat([self.threat.quantize(change, scene), scene.depth])

        def query(change: Tensor, seed: int) -> Search[Tensor]:
            """Give what is left in each area: of its object, or of the average precision."""
            detections = yield DetectionRequest(image_of(change), draws=Draws(seed, change.device))
            stats.count_query()
            if self.hide is not None:
                return self.hide.left_of(detections, target)
            return _contribution_by_area(loss, detections, target, areas)

        change, spent = self._start(scene, best_iterate), 0
        while True:
            # The squares were judged area by area, so the image as a whole is still unknown.
            yield from best_iterate.evaluate(image_of(change))
            stats.count_query(eval_samples)
            spent += eval_samples
            tries = min(_ROUND, self.queries - spent - eval_samples - 1)
            if best_iterate.best.defeated or tries < 1:
                return
            seed = draw_seed()  # a random detector's answers only compare under the same draws
            left = yield from query(change, seed)
            for number in range(spent, spent + tries):
                trial, squares = change.clone(), {}
                for area in _apart(touches, self._worth_a_square(left)):
                    squares[area] = square = _square_in(areas[area], number / self.queries)
                    trial[square] = self._other_colour(change[square])
                left_by_trial = yield from query(trial, seed)
                for area, square in squares.items():
                    near = judged_with[area]
                    if left_by_trial[near].sum() <= left[near].sum():
                        change[square], left[near] = trial[square], left_by_trial[near]
            spent += 1 + tries

    def _loss(self, scene: Scene) -> SetAPLoss:
        return self.loss or SetAPLoss(annotation=scene.crowds)

    def _worth_a_square(self, left: Tensor) -> list[bool]:
        """Say which areas get squares. To hide, the objects that are still found come first."""
        is_found: list[bool] = (left >= 1).tolist()
        if self.hide is not None and any(is_found):
            return is_found
        return [True] * len(left)

    def _start(self, scene: Scene, best_iterate: BestIterate) -> Tensor:
        """Give the best change so far, or else the paper's random vertical stripes."""
        if best_iterate.best.image is not None:
            return best_iterate.best.image[:3] - scene.colours
        signs = torch.randint(2, (3, 1, scene.image.shape[2])) * 2.0 - 1
        stripes = (self.threat.radius * signs).to(scene.image.device)
        return stripes.expand_as(scene.colours).clone()

    def _other_colour(self, old: Tensor) -> Tensor:
        """Draw a change of the full budget in each channel.

        Half of the time all three have one sign, since a detector may see only the grey value.
        """
        signs = torch.randint(2, (4, 1, 1)) * 2.0 - 1
        colour = signs[:3] if signs[3] > 0 else signs[:1].expand(3, 1, 1)
        return (self.threat.radius * colour).to(old.device, non_blocking=old.is_cuda)


def _surroundings(target: Target, height: int, width: int) -> Tensor:
    """Give xyxy areas: each object with a margin, or the whole of an image without objects."""
    whole, boxes = torch.tensor([width, height] * 2), target["boxes"]
    if not len(boxes):
        return torch.tensor([[0, 0, width, height]])
    margin = (_MARGIN * (boxes[:, 2:] - boxes[:, :2])).clamp(min=_LEAST_MARGIN)
    return (boxes + torch.cat([-margin, margin], dim=1)).round().long().clamp(min=0).minimum(whole)


def _apart(touches: Tensor, wanted: list[bool]) -> list[int]:
    """Choose at random among the wanted areas, so that no two touch."""
    chosen: list[int] = []
    neighbours = touches.tolist()
    for area in torch.randperm(len(touches)).tolist():
        if wanted[area] and not any(neighbours[area][other] for other in chosen):
            chosen.append(area)
    return chosen


def _square_in(area: Tensor, progress: float) -> tuple[slice, slice, slice]:
    """Draw a square inside `area`. It shrinks as `progress` goes from 0 to 1."""
    left, top, right, bottom = area.tolist()
    share = _FIRST_SIDE * (_LAST_SIDE / _FIRST_SIDE) ** math.sqrt(progress)
    side = max(round(share * math.sqrt((right - left) * (bottom - top))), 1)
    across, down = torch.rand(2).tolist()
    x = left + int(across * max(right - left - side + 1, 1))
    y = top + int(down * max(bottom - top - side + 1, 1))
    return slice(None), slice(y, min(y + side, bottom)), slice(x, min(x + side, right))


def _contribution_by_area(
    loss: SetAPLoss, detections: Detections, target: Target, areas: Tensor
) -> Tensor:
    """Count each detection for the area that it overlaps best, if any."""
    detections, logits, passed = loss.match(detections, target)
    iou = box_iou(detections["boxes"].float().reshape(-1, 4), target["boxes"])
    iou = F.pad(iou * (detections["labels"][:, None] == target["labels"]), (0, 1))
    fits = iou.amax(dim=1) * passed.any(dim=1)
    passed = torch.sigmoid((fits[:, None] - THRESHOLDS) / _IOU_SOFTNESS)
    contribution = loss.sensitivity.contribution(detections["labels"], logits, passed)
    overlap, nearest = box_iou(detections["boxes"].float().reshape(-1, 4), areas.float()).max(dim=1)
    return torch.zeros(len(areas)).index_add_(0, nearest, contribution * (overlap > 0))
