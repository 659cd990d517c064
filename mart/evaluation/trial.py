"""Run a detector on a few labelled pictures, to test what had to be guessed of it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice

import torch
from torchvision.ops import MultiScaleRoIAlign, box_iou

from mart.boxes import learnable_target
from mart.data import CocoDetection
from mart.detectors import Adapter
from mart.detectors.temporary import with_attributes
from mart.isolation import frozen, seeded

# A guess that holds on the first pictures costs no more. A doubt is settled on the most.
FIRST_PICTURES, MOST_PICTURES = 4, 32
_MOST_CONSIDERED = 1000
_SAME_OBJECT = 0.5  # IoU


@dataclass(frozen=True)
class Match:
    """An object that the detector found, under whichever label."""

    category: int  # its position in the data's categories
    label: int
    score: float


@dataclass(frozen=True)
class Look:
    """One picture, on which the detector's best detections count: as many as it has objects."""

    objects: list[int]  # their categories
    matches: list[Match]
    labels: list[int]  # of the best detections, on an object or not
    size: tuple[int, int]  # height and width


class Trial:
    """The pictures with the most different classes come first, and each is detected once."""

    def __init__(
        self, detector: Adapter, dataset: CocoDetection, device: torch.device | None = None
    ) -> None:
        self.detector, self.dataset = detector, dataset
        has_weights = next(chain(detector.parameters(), detector.buffers()), None) is not None
        self._device = detector.device if has_weights or device is None else device
        self.pictures = list(islice(_most_varied(dataset), MOST_PICTURES))
        self.seen: list[Look] = []

    def looks(self, count: int) -> list[Look]:
        self.seen += [self.look_at(index) for index in self.pictures[len(self.seen) : count]]
        return self.seen[:count]

    def look_at(self, index: int) -> Look:
        annotations = self.dataset.annotations
        image, target = self.dataset[index]
        categories = torch.tensor(annotations.box_categories[annotations.rows(index)])
        if len(categories) != len(target["boxes"]):  # a subclass gives other boxes than its file
            return Look([], [], [], (image.shape[-2], image.shape[-1]))
        truth = learnable_target({**target, "labels": categories}, image)
        with _without_a_trace(self.detector, self._device):
            (found,) = self.detector([image.to(self._device)]).detections
        best = found["scores"].argsort(descending=True, stable=True)[: len(truth["boxes"])]
        labels, scores = found["labels"][best].tolist(), found["scores"][best].tolist()
        overlaps = box_iou(truth["boxes"], found["boxes"][best].float().cpu())
        matches = []
        for category, hits in zip(truth["labels"].tolist(), overlaps > _SAME_OBJECT, strict=True):
            if hits.any():
                first = int(hits.nonzero()[0])
                matches.append(Match(category, labels[first], scores[first]))
        return Look(truth["labels"].tolist(), matches, labels, (image.shape[-2], image.shape[-1]))


@contextmanager
def _without_a_trace(detector: Adapter, device: torch.device) -> Iterator[None]:
    with frozen(detector), torch.no_grad(), seeded(0, device), ExitStack() as undo:
        for layer in detector.modules():
            if isinstance(layer, MultiScaleRoIAlign):  # it keeps the scales of its first pass
                undo.enter_context(with_attributes(layer, scales=None, map_levels=None))
        yield


def _most_varied(dataset: CocoDetection) -> Iterator[int]:
    """Give the pictures with objects, each time the one with most of the classes seen least."""
    annotations = dataset.annotations
    labelled = (annotations.first_box[1:] > annotations.first_box[:-1]).nonzero()[0].tolist()
    spread = labelled[:: len(labelled) // _MOST_CONSIDERED + 1]
    kinds = {at: set(annotations.box_categories[annotations.rows(at)].tolist()) for at in spread}
    seen: Counter[int] = Counter()
    while kinds:
        chosen = max(kinds, key=lambda at: sum(0.25 ** seen[kind] for kind in kinds[at]))
        seen.update(kinds.pop(chosen))
        yield chosen
