"""`stickers`: a sticker made anew for each image in a step or a few, to train and validate with.

`standard_patch` needs a long fit, which a changing detector would outgrow at once.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mart.attacks.aim import Aim, Classes, as_class_list
from mart.attacks.base import AttackStats
from mart.attacks.declared import aimed_copy, declare
from mart.attacks.methods.gradient import GradientAttack
from mart.attacks.scene import Scene
from mart.attacks.search.requests import Search
from mart.attacks.settings import ObjectiveSetting, as_objective, as_step_size
from mart.attacks.threats.stickers import Stickers, checked_size
from mart.errors import require_number
from mart.pixels import resized
from mart.types import Detector

_SIDE = 32  # of the picture
_START_CELLS = (1, 2, 4, 8, 16)  # along a side: from one colour to fine noise
_GRADIENT_CELLS = (4, 8, 16, _SIDE)


def stickers(
    *,
    classes: Classes = None,
    size: float = 0.2,
    share: float = 1.0,
    decoys: bool = False,
    steps: int = 5,
    step_size: float | None = 64,
    objective: ObjectiveSetting = "loss",
) -> "StickerAttack":
    """A sticker made for each image, placed and seen as that of `standard_patch` is.

    Args:
        classes: Names or labels of the objects that bear it; by default all.
        size: Its side, as a share of the diagonal of the object's box.
        share: The chance that such an object bears it.
        decoys: Put as many copies in random places, so that a training detector can't learn to
            take a sticker for an object.
    """
    listed = as_class_list(classes) or None
    threat = ScatteredStickers(
        size=checked_size(size), share=require_number("share", share, maximum=1), decoys=decoys
    )
    attack = StickerAttack(
        threat=threat,
        classes=listed,
        objective=as_objective(objective, listed if objective == "hide" else None),
        steps=steps,
        step_size=as_step_size(step_size),
        keep="last",
    )
    place = {"classes": listed, "size": size, "share": share, "decoys": decoys}
    search = {"steps": steps, "step_size": step_size, "objective": objective}
    return declare(attack, "stickers", **place, **search)


@dataclass(kw_only=True)
class ScatteredStickers(Stickers):
    """Stickers on a share of the objects, and maybe beside them."""

    share: float = 1.0
    decoys: bool = False

    @property
    def kind(self) -> str:
        return f"stickers {self.size:g}"

    def covered_boxes(self, scene: Scene) -> Tensor:
        boxes = super().covered_boxes(scene)
        chosen = boxes[torch.rand(len(boxes)) < self.share]
        if not self.decoys:
            return chosen
        copied = boxes[torch.rand(len(boxes)) < self.share]
        sides = copied[:, 2:] - copied[:, :2]
        room = torch.tensor(scene.image.shape[:0:-1]) - sides
        corners = torch.rand_like(sides) * room
        return torch.cat([torch.cat([corners, corners + sides], dim=1), chosen])

    def initialize(self, scene: Scene, *, random: bool) -> Tensor:
        """Give a random picture, of any fineness and contrast."""
        cells = _START_CELLS[torch.randint(len(_START_CELLS), ())]
        pattern = resized(torch.rand(3, cells, cells) - 0.5, _SIDE, _SIDE)
        return (0.5 + 2 * torch.rand(()) * pattern).clamp(0, 1).to(scene.image.device)

    def direction(self, gradient: Tensor) -> Tensor:
        """Let coarse shapes count as much as fine ones, as they do in a fitted patch."""
        layers = [resized(resized(gradient, n, n), _SIDE, _SIDE) for n in _GRADIENT_CELLS]
        balanced = F.normalize(torch.stack(layers).flatten(1), dim=1, eps=1e-30)
        return balanced.sum(dim=0).view_as(gradient).sign()


@dataclass(kw_only=True)
class StickerAttack(GradientAttack):
    """A gradient attack whose threat model learns its objects' labels from the test."""

    threat: ScatteredStickers
    classes: Classes = None

    def aimed(self, aim: Aim) -> Self:
        threat = replace(self.threat, labels=aim.labels_of(self.classes))
        return aimed_copy(super().aimed(aim), aim, threat=threat)

    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        self.threat.draw_view(scene)
        return (yield from super().search(detector, scene, stats))

    def require_objects(self, boxes: Tensor, labels: Tensor, where: str) -> None:
        self.threat.require_objects(boxes, labels, where, self.classes)
