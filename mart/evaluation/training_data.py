"""The training images that attacks are fitted on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mart.attacks.search.batching import Batcher
from mart.attacks.search.requests import DetectionRequest, Search
from mart.evaluation.batches import TrainingBatches, TrainingImages, collate
from mart.evaluation.splits import Split
from mart.evaluation.unlabelled import labelled
from mart.pixels import on_device, require_image
from mart.runtime.randomness import Draws, derive_seed, image_number
from mart.types import Batch, Detections, Detector, Target


@dataclass(kw_only=True)
class FittingData:
    """A split to fit on. The defaults are those of the command's `datamodule`.

    Attributes:
        loader: Gives the training batches with these numbers, as the command does in its workers.
    """

    split: Split
    ims_per_batch: int = 2
    flip: bool = True
    loader: Callable[[range], Iterator[Batch]] | None = None
    shows_progress: bool = True

    @cached_property
    def identity(self) -> list[object]:
        """Plain values that change when the images or their batches do, for the journal's key."""
        return [self.split.content_hash(), self.split.unlabelled, self.ims_per_batch, self.flip]

    def batches(self, count: int, seed: int) -> Iterator[Batch]:
        if self.loader is not None:
            return self.loader(range(count))
        images = TrainingImages(self.split)
        batches = TrainingBatches(
            images=len(self.split),
            numbers=range(count),
            batch_size=self.ims_per_batch,
            flip=self.flip,
            seed=seed,
        )
        return (collate([images[use] for use in batch]) for batch in batches)


class TrainingSamples:
    """Implements `mart.attacks.fitting.TrainingSet`, and gives the batches of the same images."""

    def __init__(
        self,
        data: FittingData,
        detector: Detector,
        device: torch.device,
        *,
        seed: int,
        threshold: float,
    ) -> None:
        self.data = data
        self._split, self._device, self._seed, self._threshold = data.split, device, seed, threshold
        self._batcher = Batcher[Any](detector, device)
        self._found: dict[int, Target] = {}  # the truth of unlabelled images, by index

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        stored, target = self._split[index]
        image = on_device(stored, self._device)
        require_image(image)
        if not self._split.unlabelled:
            return image, target
        if index not in self._found:
            self._found[index] = self._with_detections(image, target)
        return image, self._found[index].copy()

    def labels(self, index: int) -> Tensor:
        if not self._split.unlabelled:
            return self._labels[index]
        target = self._found[index] if index in self._found else self[index][1]
        return target["labels"]

    def batches(self, count: int) -> Iterator[Batch]:
        for images, targets in self.data.batches(count, self._seed):
            if self._split.unlabelled:
                targets = list(map(self._with_detections, images, targets))
            yield images, targets

    @cached_property
    def _labels(self) -> tuple[Tensor, ...]:
        objects = self._split.objects()
        return objects.labels.split(objects.counts)

    def _with_detections(self, image: Tensor, target: Target) -> Target:
        def search() -> Search[Detections]:
            draws = Draws(derive_seed(self._seed, "detect", image_number(target)), self._device)
            found: Any = yield DetectionRequest(on_device(image, self._device), draws=draws)
            return {key: found[key].cpu() for key in ("boxes", "scores", "labels")}

        (detections,) = self._batcher.run([search()])
        return labelled(target, detections, self._threshold)
