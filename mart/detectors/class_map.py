"""Count several of a detector's classes as one class of the data."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchvision.ops import box_iou

from mart.class_names import match_names
from mart.detectors.adapter import Settings
from mart.detectors.adapters.any_module import InFront
from mart.detectors.fast.prepared import constant
from mart.errors import UserError, first_few
from mart.types import (
    Candidates,
    Detections,
    Detector,
    DetectorOutput,
    Target,
    candidates_through_proposals,
)

# Above this IoU, a car and a truck are one object, which must not count as two vehicles.
_SAME_OBJECT = 0.7


class ClassMap(InFront):
    """A detector whose classes are merged or renamed. Those that aren't named stay as they are.

    Args:
        detector: It must know its `class_names`.
        classes: Each new class with the detector's classes that count as it, such as
            `{"Vehicle": ["car", "bus", "truck"]}`.
    """

    def __init__(self, detector: Detector, classes: Mapping[str, Sequence[str] | str]) -> None:
        super().__init__(detector)
        names = self.class_names or []
        groups = _groups(names, classes)
        self.class_names = [*groups]
        # For each new class, the inner detector's columns, repeated so that the rows form a table.
        width = max(map(len, groups.values()))
        self._members = tuple(tuple((row * width)[:width]) for row in groups.values())
        label_of = {column: n for n, row in enumerate(self._members, start=1) for column in row}
        # For each of the inner detector's labels, the new one, or 0 if it has none.
        self._labels = (0, *(label_of.get(column, 0) for column in range(len(names))))

    @property
    def class_count(self) -> int:
        return len(self._members)

    def settings(self) -> Settings:
        return {**super().settings(), "members": self._members}

    def forward(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        *,
        detect: bool = True,
    ) -> DetectorOutput:
        inner_targets = None if targets is None else self._inner_targets(images, targets)
        output: DetectorOutput = self.inner(images, inner_targets, detect=detect)
        output.detections = [self._merged(found) for found in output.detections]
        return output

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        images = self.after_pre_hooks(images)
        return [self._best_members(found) for found in self.inner.candidates(images)]

    def candidates_through_proposals(self, images: Sequence[Tensor]) -> list[Candidates]:
        images = self.after_pre_hooks(images)
        return [self._best_members(c) for c in candidates_through_proposals(self.inner, images)]

    def _merged(self, found: Detections) -> Detections:
        """Relabel, and drop a box where a better one of another member shows the same object."""
        own = found["labels"]
        labels = constant(self._labels, own.device, torch.int64)[own]
        are_merged = (labels[:, None] == labels) & (own[:, None] != own)
        repeats = are_merged & (box_iou(found["boxes"], found["boxes"]) > _SAME_OBJECT)
        kept = (labels > 0) & ~repeats.triu().any(dim=0)
        return {key: values[kept] for key, values in {**found, "labels": labels}.items()}

    def _best_members(self, found: Candidates) -> Candidates:
        """Give each new class the score and box of its best member, in each row."""
        members = constant(self._members, found.logits.device, torch.int64)
        logits, best = found.logits[:, members].max(dim=2)
        columns = members[torch.arange(len(members), device=members.device), best]
        boxes = found.boxes.gather(1, columns[..., None].expand(-1, -1, 4))
        return Candidates(boxes=boxes, logits=logits)

    @torch.no_grad()
    def _inner_targets(self, images: Sequence[Tensor], targets: Sequence[Target]) -> list[Target]:
        """Label each box as the member that the detector takes it for, so that a loss fits it."""
        relabelled: list[Target] = []
        for target, found in zip(targets, self.inner(images).detections, strict=True):
            members = constant(self._members, target["labels"].device, torch.int64)
            members = members[target["labels"] - 1] + 1
            votes = box_iou(target["boxes"], found["boxes"]) * found["scores"]
            support = (votes[:, None] * (members[..., None] == found["labels"])).sum(dim=2)
            labels = members.gather(1, support.argmax(dim=1, keepdim=True))[:, 0]
            relabelled.append({**target, "labels": labels})
        return relabelled


def _groups(names: Sequence[str | None], classes: object) -> dict[str, list[int]]:
    """Give each resulting class with the detector's columns."""
    if not isinstance(classes, Mapping) or not classes or not all(classes.values()):
        raise UserError(f"class_map={classes} must be like {{Vehicle:[car,bus,truck]}}.")
    exact = {name: column for column, name in enumerate(names) if name is not None}
    groups: dict[str, list[int]] = {}
    owners: dict[int, str] = {}
    for new, members in classes.items():
        for member in map(str, members if isinstance(members, list | tuple) else [members]):
            column = match_names([member], names)[0] - 1
            if column < 0:
                raise UserError(
                    f"class_map= names {member}, but the detector has: {first_few(exact, 100)}."
                )
            if owners.setdefault(column, new) != new:
                raise UserError(f"class_map= counts {member} as {owners[column]} and as {new}.")
            groups.setdefault(str(new), []).append(column)
    for name, column in exact.items():
        if column not in owners:
            groups.setdefault(name, []).append(column)
    return groups
