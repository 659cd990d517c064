"""Run a detector on a few labelled pictures, to test what had to be guessed of it."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from torchvision.ops import MultiScaleRoIAlign, box_iou

from mart.boxes import learnable_target
from mart.data import CocoDetection
from mart.detectors.adapter import Adapter
from mart.detectors.adapters.any_module import Wrapped
from mart.detectors.adapters.temporary import with_attributes
from mart.evaluation.samples import Samples
from mart.pixels import on_device
from mart.runtime.freezing import frozen
from mart.runtime.randomness import seeded
from mart.types import Target

FIRST_PICTURES = 4  # a guess that holds on these is not tried further
MOST_PICTURES = 32  # to settle a doubt
_MOST_CONSIDERED = 1000  # pictures, from which those are chosen
_SAME_OBJECT = 0.5  # IoU


@dataclass(frozen=True)
class Match:
    """An object that the detector found, under whichever label."""

    category: int  # its position in the data's categories, or else its label less 1
    label: int
    score: float


@dataclass(frozen=True)
class Observation:
    """What the detector found in one picture. Of its detections, the best count, one per object."""

    objects: list[int]  # their categories
    matches: list[Match]
    labels: list[int]  # of the best detections, on an object or not
    size: tuple[int, int]  # height and width


class Trial:
    """A detector and the pictures that it is tried on, those with the most varied classes first.

    Attributes:
        pictures: Their indices in the data set.
        seen: The observations so far, of the first of them.
    """

    def __init__(
        self,
        detector: Adapter,
        dataset: CocoDetection | Samples,
        device: torch.device | None = None,
    ) -> None:
        self.detector = detector
        self.dataset = dataset
        self.device = detector.device_for_pictures(device or detector.device)
        self.pictures = list(islice(_most_varied(_categories_by_picture(dataset)), MOST_PICTURES))
        self.seen: list[Observation] = []

    def observe_first(self, count: int) -> list[Observation]:
        """Give the observations of the first `count` pictures. Each is detected only once."""
        self.seen += [self.observe(index) for index in self.pictures[len(self.seen) : count]]
        return self.seen[:count]

    def observe(self, index: int) -> Observation:
        """Detect in the data set's picture `index` anew."""
        image, truth = self._sample(index)
        with _without_a_trace(self.detector, self.device):
            (found,) = self.detector([on_device(image, self.device)]).detections
        best = found["scores"].argsort(descending=True, stable=True)[: len(truth["boxes"])]
        labels, scores = found["labels"][best].tolist(), found["scores"][best].tolist()
        overlaps = box_iou(truth["boxes"], found["boxes"][best].float().cpu())
        matches = []
        for category, hits in zip(truth["labels"].tolist(), overlaps > _SAME_OBJECT, strict=True):
            if hits.any():
                first = int(hits.nonzero()[0])
                matches.append(Match(category, labels[first], scores[first]))
        return Observation(
            truth["labels"].tolist(), matches, labels, (image.shape[-2], image.shape[-1])
        )

    def _sample(self, index: int) -> tuple[Tensor, Target]:
        """Give a picture and its objects, whose labels are their categories."""
        image, target = self.dataset[index]
        if isinstance(self.dataset, Samples):
            categories = self.dataset.category_positions(target["labels"])
        else:
            annotations = self.dataset.annotations
            categories = torch.tensor(annotations.box_categories[annotations.rows(index)])
        if len(categories) != len(target["boxes"]):  # a subclass gives other boxes than its file
            return image, {"boxes": torch.zeros(0, 4), "labels": categories[:0]}
        return image, learnable_target({**target, "labels": categories}, image.cpu())


def own_results(detector: Adapter, image: Tensor, device: torch.device | None) -> object:
    """Give the results for one picture, as the user's function or module returns them."""
    device = detector.device_for_pictures(device or detector.device)
    images = [on_device(image, device)]
    with _without_a_trace(detector, device):
        if not isinstance(detector, Wrapped):
            return detector(images)
        found = detector.returned_for(images, None, detect=True)
        return list(found) if isinstance(found, Iterator) else found


@contextmanager
def _without_a_trace(detector: Adapter, device: torch.device) -> Iterator[None]:
    with frozen(detector), torch.no_grad(), seeded(0, device), ExitStack() as undo:
        for layer in detector.modules():
            if isinstance(layer, MultiScaleRoIAlign):  # it keeps the scales of its first pass
                undo.enter_context(with_attributes(layer, scales=None, map_levels=None))
        yield


def _categories_by_picture(dataset: CocoDetection | Samples) -> dict[int, set[int]]:
    """Give the categories in each of some pictures that have objects, from all over the set."""
    if not isinstance(dataset, CocoDetection):  # few, because each must be read
        every = math.ceil(len(dataset) / MOST_PICTURES)
        labels = {at: dataset[at][1]["labels"] for at in range(0, len(dataset), every)}
        return {at: set((each - 1).tolist()) for at, each in labels.items() if len(each)}
    annotations = dataset.annotations
    labelled = (annotations.first_box[1:] > annotations.first_box[:-1]).nonzero()[0].tolist()
    spread = labelled[:: len(labelled) // _MOST_CONSIDERED + 1]
    return {at: set(annotations.box_categories[annotations.rows(at)].tolist()) for at in spread}


def _most_varied(kinds: dict[int, set[int]]) -> Iterator[int]:
    """Take the pictures out of `kinds`, each time the one with most classes seen least so far."""
    seen: Counter[int] = Counter()
    while kinds:
        chosen = max(kinds, key=lambda at: sum(0.25 ** seen[kind] for kind in kinds[at]))
        seen.update(kinds.pop(chosen))
        yield chosen
