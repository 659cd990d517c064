"""Which images each rank gets, as a function of the batch's number alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from mart.runtime.isolation import derive_seed


class Draw(NamedTuple):
    """One use of a training image. `position` counts all draws from the run's start."""

    position: int
    image: int
    flip: bool


@dataclass(kw_only=True)
class TrainingBatches:
    """The batches numbered `numbers`, cut from an endless row of shuffled epochs.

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

    def __iter__(self) -> Iterator[list[Draw]]:
        for number in self.numbers:
            first = number * self.batch_size
            positions = range(first + self.rank, first + self.batch_size, self.ranks)
            yield [self._draw(position) for position in positions]

    def _draw(self, position: int) -> Draw:
        epoch, place = divmod(position, self.images)
        flip = self.flip and derive_seed(self.seed, "flip", position) % 2 == 1
        return Draw(position, int(_shuffled(self.images, self.seed, epoch)[place]), flip)


@lru_cache(maxsize=2)
def _shuffled(images: int, seed: int, epoch: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(derive_seed(seed, "order", epoch))
    return torch.randperm(images, generator=generator)


def evaluation_batches(images: int, rank: int, ranks: int) -> list[list[int]]:
    """One image a batch, each on one rank. Empty batches give all ranks the same number."""
    indices = range(rank, math.ceil(images / ranks) * ranks, ranks)
    return [[index] if index < images else [] for index in indices]
