"""Which images a training batch has, and which of them are mirrored.

Both follow from the batch's number alone. So a resumed training needs no state of a sampler, and
goes on with the very batches that it would have had. Universal attacks are fitted on them too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from mart.data import CocoDetection
from mart.evaluation.splits import Split
from mart.runtime.randomness import derive_seed
from mart.types import Batch, Target


class ImageUse(NamedTuple):
    """One use of a training image, which the sampler gives the data set in place of an index."""

    position: int  # among all uses of any image, from the run's start
    image: int  # its index in the data set
    flip: bool


@dataclass(kw_only=True)
class TrainingBatches:
    """The batches numbered `numbers`, cut from an endless sequence of shuffled epochs.

    A global batch holds the same images on any number of ranks, and after any resume.
    """

    images: int
    numbers: range
    batch_size: int
    flip: bool
    seed: int
    rank: int = 0
    ranks: int = 1

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[list[ImageUse]]:
        for number in self.numbers:
            first = number * self.batch_size
            positions = range(first + self.rank, first + self.batch_size, self.ranks)
            yield [self._use(position) for position in positions]

    def _use(self, position: int) -> ImageUse:
        epoch, place = divmod(position, self.images)
        flip = self.flip and derive_seed(self.seed, "flip", position) % 2 == 1
        return ImageUse(position, int(_shuffled(self.images, self.seed, epoch)[place]), flip)


@lru_cache(maxsize=2)
def _shuffled(images: int, seed: int, epoch: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(derive_seed(seed, "order", epoch))
    return torch.randperm(images, generator=generator)


class TrainingImages(Dataset[tuple[Tensor, Target]]):
    """A data set that is indexed by `ImageUse`, and mirrors an image where that says so."""

    def __init__(self, dataset: CocoDetection | Split) -> None:
        self.dataset = dataset

    def __getitem__(self, use: ImageUse) -> tuple[Tensor, Target]:
        image, target = self.dataset[use.image]
        # The metrics count an id once, and an image may come twice within one training mAP.
        target["image_id"] = use.position
        return mirrored(image, target) if use.flip else (image, target)


def collate(samples: Sequence[tuple[Tensor, Target]]) -> Batch:
    """Keep images of different sizes in a list."""
    return [image for image, _ in samples], [target for _, target in samples]


def mirrored(image: Tensor, target: Target) -> tuple[Tensor, Target]:
    """Flip an image from left to right, with everything in its target that has a place."""
    width = image.shape[-1]
    boxes = target["boxes"].clone()
    boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    target = {**target, "boxes": boxes}
    if "bbox" in target:
        bbox = target["bbox"].clone()
        bbox[:, 0] = width - bbox[:, 0] - bbox[:, 2]
        target["bbox"] = bbox
    if "perturbable_mask" in target:
        target["perturbable_mask"] = target["perturbable_mask"].flip(-1)
    if "patch_corners" in target:
        corners = target["patch_corners"][[1, 0, 3, 2]]  # still clockwise from the top left
        corners[:, 0] = width - corners[:, 0]
        target["patch_corners"] = corners
    return image.flip(-1), target
