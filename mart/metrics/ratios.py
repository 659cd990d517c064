"""Figures that are one count over another, such as the found objects over all objects.

The counts are kept by image, so that the images can be resampled for a confidence interval.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mart.metrics.records import Array


@dataclass(frozen=True)
class Ratio:
    """Any count over another. `Share` and `PerImage` know their range, and get safer intervals.

    Attributes:
        numerators, denominators: (K,), whole numbers.
        images: (K,), the position of the image to which each pair of counts belongs. An image may
            come several times or never, which keeps the counts of a rare class small. None means
            one pair for each image, in their order.
        parts: How often each image was scored, as under the views of a patch.
    """

    numerators: Array
    denominators: Array
    images: Array | None = None
    parts: int = 1

    def __float__(self) -> float:
        numerator, denominator = self.counts
        return numerator / denominator if denominator else math.nan

    @property
    def counts(self) -> tuple[float, float]:
        return self.numerators.sum().item(), self.denominators.sum().item()

    @property
    def positions(self) -> Array:
        return np.arange(len(self.numerators)) if self.images is None else self.images

    @classmethod
    def summed(cls, parts: Sequence[Self]) -> Self:
        """Add up the counts of the parts of one attack, image by image."""
        images, groups = _groups(parts)
        return cls(
            _sums([part.numerators for part in parts], groups),
            _sums([part.denominators for part in parts], groups),
            images,
            len(parts),
        )

    def resampled(self, copies: Array) -> Array:
        """Give (R,), its value where each image counts as often as `copies` (images, R) says."""
        own = copies[self.positions]
        totals = self.denominators @ own
        return np.asarray(self.numerators @ own / np.where(totals == 0, np.nan, totals))


class Share(Ratio):
    """A part of a whole, and so between 0 and 1."""

    @classmethod
    def of(cls, flags: Array, images: Array) -> Self:
        """Give the share of some things that are flagged, from the position of each one's image."""
        positions, groups = np.unique(images, return_inverse=True)
        flagged = np.bincount(groups[flags], minlength=len(positions))
        return cls(flagged, np.bincount(groups), positions)


class PerImage(Ratio):
    """A mean count in an image. Its one denominator is the number of images, in every resample."""

    @classmethod
    def of(cls, images: Array, image_count: int) -> Self:
        """Give the mean count of some things, from the position of each one's image."""
        positions, counts = np.unique(images, return_counts=True)
        return cls(counts, np.array([image_count]), positions)

    @classmethod
    def summed(cls, parts: Sequence[Self]) -> Self:
        images, groups = _groups(parts)
        numerators = _sums([part.numerators for part in parts], groups)
        return cls(numerators, np.sum([part.denominators for part in parts], 0), images, len(parts))

    def resampled(self, copies: Array) -> Array:
        return np.asarray(self.numerators @ copies[self.positions] / self.denominators.sum())


def _groups(parts: Sequence[Ratio]) -> tuple[Array, Array]:
    """Give the images that the parts have counts of, and each count's place among these."""
    images, groups = np.unique(np.concatenate([p.positions for p in parts]), return_inverse=True)
    return images, groups


def _sums(counts: Sequence[Array], groups: Array) -> Array:
    joined = np.concatenate(counts)
    sums = np.bincount(groups, weights=joined)
    return sums.astype(np.result_type(joined, int))
