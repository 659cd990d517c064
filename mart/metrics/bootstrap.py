"""Confidence intervals: how much the figures depend on which images are in the test set.

They come from the percentile bootstrap over the images (Efron, 1979). Resampling shows only the
variety that the images hold: a class in one image scores the same in every resample, and a class in
none is in no resample. So the bounds of an AP get *margins* for what wasn't seen. These add in
squares, as in Newcombe's (1998) interval for a difference.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import numpy as np

from mart.errors import UserError, require_int
from mart.metrics.matches import Matches, match
from mart.metrics.records import Array, Records
from mart.metrics.reweighting import Reweighting

CONFIDENCE = 0.95
MOST_RESAMPLES = 100_000
FEWEST_IMAGES = 3  # of a class; with fewer, its AP could be anything
_MEANS = ("map", "map_50")  # the rows of `class_scores`, and the first columns of a resample
_ENOUGH_FOR_A_CLASS = 20  # images, from which resampling alone shows a class's variety
_ENOUGH_FOR_A_SET = 40  # images, from which a class that is in one image of 12 is seldom missed
_CORRELATION = 0.3  # which is assumed between a class's objects in one image
_COUNTED_ONCE = 4  # a class's first images, too few to show that its objects differ at all
_OPTIMISM = 0.25  # how much too high the AP of very few images runs, in standard deviations


@dataclass(frozen=True)
class Resampled:
    """A figure, and how far other images could move it.

    Attributes:
        figure: Its value on the test set itself.
        values: (resamples,), its value on each resample, or NaN where it is undefined.
        below, above: The margins for what the resamples can't show.
        is_difference: Whether it is one figure minus another, and so may be negative.
        highest: The most that the figure can be.
    """

    figure: float
    values: Array
    below: float = 0.0
    above: float = 0.0
    is_difference: bool = False
    highest: float = 1.0

    def minus(self, other: Self) -> Self:
        """Give the paired difference, on the resamples that both have.

        Every run draws the same sequence of resamples, so a shorter one is the start of a longer.
        """
        count = min(len(self.values), len(other.values))
        return type(self)(
            self.figure - other.figure,
            self.values[:count] - other.values[:count],
            below=math.hypot(self.below, other.above),
            above=math.hypot(self.above, other.below),
            is_difference=True,
            highest=self.highest,
        )

    def mean_with(self, others: Sequence[Self]) -> Self:
        """Give the mean of several runs on the same images, on the resamples that all have."""
        runs = [self, *others]
        count = min(len(run.values) for run in runs)
        return replace(
            self,
            figure=fmean(run.figure for run in runs),
            values=np.mean([run.values[:count] for run in runs], axis=0),
            below=fmean(run.below for run in runs),
            above=fmean(run.above for run in runs),
        )

    def drop_to(self, attacked: Self) -> Self:
        """Give this clean figure minus an attacked one.

        An attack may do no harm to unseen images, but it won't improve them. So the lower margin
        is the clean figure's alone.
        """
        return replace(self.minus(attacked), below=self.below)

    def interval(self) -> list[float]:
        """Give `[low, high]`, or NaN twice if no resample has a value."""
        defined = self.values[~np.isnan(self.values)]
        if not defined.size:
            return [math.nan, math.nan]
        tail = (1 - CONFIDENCE) / 2
        low, high = np.quantile(defined, [tail, 1 - tail]).tolist()
        if not (self.below or self.above):
            return [low, high]
        down, up = self.figure - low, high - self.figure
        if not self.is_difference:
            # Where resamples overshoot the figure, the figure overshoots the truth.
            down = max(down, up)
        low = self.figure - math.hypot(down, self.below)
        high = self.figure + math.hypot(up, self.above)
        lowest = -self.highest if self.is_difference else 0.0
        return [max(low, lowest), min(high, self.highest)]


@dataclass(frozen=True)
class Support:
    """How many images and objects each class's AP rests on, which decides the margins.

    Attributes:
        images: By label, in rising order, how many images hold an object of that class.
        objects: By label, how many objects there are.
        unseen: How many classes the set may lack only because it is small.
    """

    images: dict[int, int]
    objects: dict[int, int]
    unseen: int

    @classmethod
    def of(cls, clean: Records, labels: Iterable[int] | None) -> Self:
        """`labels` are all of the data's. Without them, a small set is taken to lack a class."""
        pairs = np.stack([clean.truth_labels, clean.truth_images()])[:, clean.is_object]
        seen, counts = np.unique(np.unique(pairs, axis=1)[0], return_counts=True)
        images = dict(zip(seen.tolist(), counts.tolist(), strict=True))
        unseen = 0
        if len(clean) < _ENOUGH_FOR_A_SET:
            unseen = 1 if labels is None else len(set(labels) - images.keys())
        return cls(images, Counter(pairs[0].tolist()), unseen)

    def why_no_interval(self) -> str:
        """Say why `map` and `map_50` have no interval. It is empty if they have one."""
        if not self.images:
            return "No image holds an object."
        if max(self.images.values()) < 2:
            return "No class is in more than one image."
        return ""

    def means(self, whole: Array, resampled: Array) -> dict[str, Resampled]:
        """Give `map` and `map_50`, from the results of `class_scores` and `resampled_scores`."""
        if self.why_no_interval():
            return dict.fromkeys(_MEANS, Resampled(math.nan, np.empty(0)))
        # The share is lowered to end at zero, so that an ordinary set keeps its percentiles.
        least = unseen_share(_ENOUGH_FOR_A_CLASS)
        shares = np.array([unseen_share(each) for each in self.images.values()])
        shares = (shares - least).clip(min=0) / (1 - least)
        return {
            key: _with_margins(whole[column], resampled[:, column], shares, self.unseen)
            for column, key in enumerate(_MEANS)
        }

    def class_intervals(self, whole: Array, resampled: Array) -> dict[int, list[float]]:
        """Give each class's interval by label. `resampled` must have the classes' columns."""
        intervals = {label: [math.nan, math.nan] for label in self.images}
        for place, (label, images) in enumerate(self.images.items()):
            if images >= FEWEST_IMAGES:
                values = resampled[:, len(_MEANS) + place]
                share = unseen_share(_effective_images(images, self.objects[label]))
                own = _with_margins(whole[0, [place]], values, np.array([share]), 0)
                intervals[label] = own.interval()
        return intervals


def require_resamples(key: str, resamples: object) -> None:
    if require_int(key, resamples, minimum=0) > MOST_RESAMPLES:
        raise UserError(
            f"{key}={resamples} is above the limit of {MOST_RESAMPLES:,}. The default of 1,000 "
            "is enough for 95% intervals."
        )


def bootstrap_intervals(
    clean: Records,
    attacked: Mapping[str, Records],
    *,
    resamples: int = 1000,
    seed: int = 0,
    max_detections: int | None = None,
    labels: Iterable[int] | None = None,
) -> dict[str, list[float]]:
    """Give 95% intervals, `[low, high]`, from resampling the images. NaN where none can be had.

    `clean` and each of `attacked` is what a metric's `gather()` gave, for the same images. The keys
    are `map` and `map_50`, and for each attack `<name>/map`, `<name>/map_50`, `<name>/map_drop` and
    `<name>/map_50_drop`. A drop is clean minus attacked on the same resample. `labels` are those of
    all the data's classes, whether or not these images hold them.
    """
    require_resamples("resamples", resamples)
    for name, records in attacked.items():
        if not np.array_equal(records.image_ids, clean.image_ids):
            raise ValueError(f"The records of {name} are not of the same images as the clean ones.")
    support = Support.of(clean, labels)

    def means(records: Records) -> dict[str, Resampled]:
        matches = match(records, max_detections)
        resampled = resampled_scores(records, matches, resamples, seed)
        return support.means(class_scores(records, matches), resampled)

    return intervals_of(means(clean), {name: means(each) for name, each in attacked.items()})


def intervals_of(
    clean: Mapping[str, Resampled], attacked: Mapping[str, Mapping[str, Resampled]]
) -> dict[str, list[float]]:
    """Give the intervals of `<key>`, and for each attack `<name>/<key>` and `<name>/<key>_drop`."""
    figures = dict(clean)
    for name, own in attacked.items():
        for key in clean:
            figures[f"{name}/{key}"] = own[key]
            figures[f"{name}/{key}_drop"] = clean[key].drop_to(own[key])
    return {key: each.interval() for key, each in figures.items()}


def class_scores(records: Records, matches: Matches) -> Array:
    """Give (2, classes): AP and AP at an IoU of 0.5, for the classes with objects, by label."""
    each_image_once = np.ones((1, len(records)), dtype=int)
    return np.asarray(Reweighting(records, matches).class_scores(each_image_once)[0])


def resampled_scores(
    records: Records, matches: Matches, resamples: int, seed: int = 0, *, per_class: bool = False
) -> Array:
    """Give a row for each resample: `map`, `map_50`, and with `per_class` each class's AP."""
    scorer = Reweighting(records, matches)
    columns = len(_MEANS) + (scorer.class_count if per_class else 0)
    rows = np.full((resamples, columns), np.nan)
    batches = draw_resamples(len(records), resamples, seed, scorer.batch_size)
    every_resample = (scores for copies in batches for scores in scorer.class_scores(copies))
    for row, scores in zip(rows, every_resample, strict=True):
        has_objects = ~np.isnan(scores[0])
        if has_objects.any():
            row[: len(_MEANS)] = scores[:, has_objects].mean(axis=1)
        if per_class:
            row[len(_MEANS) :] = scores[0]
    return rows


def draw_resamples(images: int, resamples: int, seed: int, batch_size: int) -> Iterator[Array]:
    """Give batches (R, images) of how often each resample holds each image.

    The resamples follow from the seed and the count of images, whatever the size of a batch.
    """
    rng = np.random.default_rng(seed)
    for first in range(0, resamples, batch_size):
        drawn = rng.integers(images, size=(min(batch_size, resamples - first), images))
        yield np.stack([np.bincount(each, minlength=images) for each in drawn])


def _with_margins(scores: Array, values: Array, shares: Array, unseen: int) -> Resampled:
    """Give the mean of some classes' APs, with margins for the images that weren't seen.

    Args:
        scores: (classes,), the APs.
        values: (resamples,), their mean on each resample.
        shares: (classes,), each one's `unseen_share`. On that share its AP could be 0 or 1.
        unseen: How many further classes may be missing from the set.
    """
    figure = float(scores.mean())
    # On few images, no false box has yet outranked a class's first finds.
    optimism = _OPTIMISM * np.mean(shares * np.sqrt(scores * (1 - scores)))
    # A class that wasn't seen starts at the mean, and could be anywhere.
    scores, shares = np.append(scores, [figure] * unseen), np.append(shares, [1.0] * unseen)
    below = np.linalg.norm(shares * scores) / len(scores) + optimism
    above = np.linalg.norm(shares * (1 - scores)) / len(scores)
    return Resampled(figure, values, float(below), float(above))


def unseen_share(images: float) -> float:
    """Give the share of a class's images that may be unlike all of those that were seen.

    It is the exact binomial bound for no event in so many trials (Clopper and Pearson, 1934).
    """
    if images < FEWEST_IMAGES:
        return 1.0
    return 1 - math.pow(1 - CONFIDENCE, 1 / images)


def _effective_images(images: int, objects: int) -> float:
    """Give the count of images with one object each that would tell as much as these.

    Objects in one image are alike, so they count for less, by the design effect of Kish (1965).
    """
    per_image = objects / images
    effective_per_image = per_image / (1 + _CORRELATION * (per_image - 1))
    return images + max(images - _COUNTED_ONCE, 0) * (effective_per_image - 1)
