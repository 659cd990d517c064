"""A random search with squares, which needs nothing but detections."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from mart.attacks.base import AttackStats, SharedAttack
from mart.attacks.objectives.sensitivity import THRESHOLDS
from mart.attacks.objectives.set_ap import SetAPLoss
from mart.attacks.scene import Scene
from mart.attacks.search.best_iterate import BestIterate, draw_seed
from mart.attacks.search.requests import DetectionRequest, Search
from mart.attacks.threats.base import LinfBall
from mart.errors import require_int
from mart.runtime.isolation import Draws
from mart.types import Detections, Detector, Target

_IOU_SOFTNESS = 0.05
_MARGIN, _LEAST_MARGIN = 0.2, 4  # around an object: as a share of its sides, and in pixels
_FIRST_SIDE, _LAST_SIDE = 0.4, 0.08  # of a square, as a share of its object's surroundings
_ROUND = 25  # queries from one look at the whole result to the next


@dataclass(kw_only=True)
class Square(SharedAttack):
    """After the Square attack (Andriushchenko et al., 2020), with a search around each object.

    A detector's view is local, so one query tries a square at every object that has room, and
    keeps each square that lowers the score or the overlap of its own object's detections.

    Attributes:
        queries: The most detection passes that one image gets.
        aim: Values the detections; by default every class and image weighs alike.
    """

    threat: LinfBall
    queries: int
    aim: SetAPLoss | None = None

    def __post_init__(self) -> None:
        require_int("queries", self.queries, minimum=1)

    @property
    def gradient_budget(self) -> int:
        return 0

    @property
    def needs_probe(self) -> bool:
        return True

    def requests(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        best_iterate = BestIterate(
            scene.target, judge=self._aim(scene).judge, eval_samples=scene.eval_samples
        )
        yield from self.compete(detector, scene, stats, best_iterate)
        assert best_iterate.best.image is not None
        return best_iterate.best.image

    def compete(
        self, detector: Detector, scene: Scene, stats: AttackStats, best_iterate: BestIterate
    ) -> Search[None]:
        target = best_iterate.on_the_host()
        areas, aim = _surroundings(target, *scene.image.shape[1:]), self._aim(scene)
        change = self._start(scene, best_iterate)
        touches, spent = box_iou(areas, areas) > 0, 0

        def look(change: Tensor, seed: int) -> Search[Tensor]:
            image = torch.cat([self.threat.quantize(change, scene), scene.depth])
            detections = yield DetectionRequest(image, draws=Draws(seed, image.device))
            stats.count_query()
            return _worth_by_area(aim, detections, target, areas)

        while True:
            # What was kept side by side has never been seen together.
            image = torch.cat([self.threat.quantize(change, scene), scene.depth])
            yield from best_iterate.enter(image)
            stats.count_query(best_iterate.eval_samples)
            spent += best_iterate.eval_samples
            tries = min(_ROUND, self.queries - spent - best_iterate.eval_samples - 1)
            if best_iterate.best.defeated or tries < 1:
                return
            seed = draw_seed()  # a random detector's answers only compare under the same draws
            worth = yield from look(change, seed)
            for number in range(spent, spent + tries):
                trial, squares = change.clone(), {}
                for area in _apart(touches):
                    squares[area] = square = _square_in(areas[area], number / self.queries)
                    trial[square] = self._other_colour(change[square])
                new_worth = yield from look(trial, seed)
                for area, square in squares.items():
                    if new_worth[area] <= worth[area]:
                        change[square], worth[area] = trial[square], new_worth[area]
            spent += 1 + tries

    def _aim(self, scene: Scene) -> SetAPLoss:
        return self.aim or SetAPLoss(annotation=scene.crowds)

    def _start(self, scene: Scene, best_iterate: BestIterate) -> Tensor:
        if best_iterate.best.image is not None:
            return best_iterate.best.image[:3] - scene.colours
        stripes = torch.randint(2, (3, 1, scene.image.shape[2])) * 2.0 - 1
        return (
            (self.threat.radius * stripes).to(scene.image.device).expand_as(scene.colours).clone()
        )

    def _other_colour(self, old: Tensor) -> Tensor:
        """A corner of the budget; half of the time the same in all colours, which grey can see."""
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


def _apart(touches: Tensor) -> list[int]:
    """Choose at random among the areas, so that no two touch."""
    chosen: list[int] = []
    neighbours = touches.tolist()
    for area in torch.randperm(len(touches)).tolist():
        if not any(neighbours[area][other] for other in chosen):
            chosen.append(area)
    return chosen


def _square_in(area: Tensor, progress: float) -> tuple[slice, slice, slice]:
    left, top, right, bottom = area.tolist()
    share = _FIRST_SIDE * (_LAST_SIDE / _FIRST_SIDE) ** math.sqrt(progress)
    side = max(round(share * math.sqrt((right - left) * (bottom - top))), 1)
    across, down = torch.rand(2).tolist()
    x = left + int(across * max(right - left - side + 1, 1))
    y = top + int(down * max(bottom - top - side + 1, 1))
    return slice(None), slice(y, min(y + side, bottom)), slice(x, min(x + side, right))


def _worth_by_area(aim: SetAPLoss, detections: Detections, target: Target, areas: Tensor) -> Tensor:
    """Count each detection for the area that it overlaps best, if any."""
    detections, logits, passed = aim.read(detections, target)
    iou = box_iou(detections["boxes"].float().reshape(-1, 4), target["boxes"])
    iou = F.pad(iou * (detections["labels"][:, None] == target["labels"]), (0, 1))
    fits = iou.amax(dim=1) * passed.any(dim=1)
    passed = torch.sigmoid((fits[:, None] - THRESHOLDS) / _IOU_SOFTNESS)
    worth = aim.sensitivity.worth(detections["labels"], logits, passed)
    overlap, nearest = box_iou(detections["boxes"].float().reshape(-1, 4), areas.float()).max(dim=1)
    return torch.zeros(len(areas)).index_add_(0, nearest, worth * (overlap > 0))
