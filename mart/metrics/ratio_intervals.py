"""Resample the figures that are a `Ratio`, with margins for what resampling can't show.

If 0 of 7 objects are lost, none is lost in any resample either. So a `Share` is never given less
room than Wilson's (1927) interval on its distinct objects, nor a `PerImage` less than the same
interval for a Poisson count. Both also get a margin for images unlike those that were seen.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from mart.metrics.bootstrap import CONFIDENCE, Resampled, draw_resamples, unseen_share
from mart.metrics.ratios import PerImage, Ratio, Share

_DRAWS_AT_ONCE = 4_000_000
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


def resampled_ratios(
    ratios: Mapping[str, Ratio], image_count: int, resamples: int
) -> dict[str, Resampled]:
    """Resample figures of one test set, with the draws of `resampled_scores`."""
    values = np.empty((len(ratios), resamples))
    done = 0
    for batch in draw_resamples(image_count, resamples, 0, max(_DRAWS_AT_ONCE // image_count, 1)):
        copies = np.ascontiguousarray(batch.T, dtype=float)
        for own, ratio in zip(values, ratios.values(), strict=True):
            own[done : done + len(batch)] = ratio.resampled(copies)
        done += len(batch)

    found = {}
    for (key, ratio), own in zip(ratios.items(), values, strict=True):
        found[key] = Resampled(float(ratio), own, highest=math.inf)
        if math.isnan(float(ratio)):
            continue
        if isinstance(ratio, Share):
            found[key] = _share_with_margins(found[key], ratio)
        elif isinstance(ratio, PerImage):
            found[key] = _mean_with_margins(found[key], ratio)
    return found


def wilson_interval(share: float, trials: float) -> tuple[float, float]:
    shrunk = 1 + _Z**2 / trials
    middle = (share + _Z**2 / (2 * trials)) / shrunk
    half = _Z * math.sqrt(share * (1 - share) / trials + (_Z / (2 * trials)) ** 2) / shrunk
    return middle - half, middle + half


def _share_with_margins(plain: Resampled, ratio: Share) -> Resampled:
    share = plain.figure
    unseen = unseen_share(_effective_images(ratio))
    # The views of one object are alike, so together they count as one trial.
    least = wilson_interval(share, ratio.counts[1] / ratio.parts)
    return replace(_widened(plain, least, share * unseen, (1 - share) * unseen), highest=1.0)


def _effective_images(ratio: Share) -> float:
    """Give Kish's effective size: a few crowded images, as of car parks, outweigh many others."""
    objects = np.bincount(ratio.positions, weights=ratio.denominators)
    return float(objects.sum() ** 2 / np.square(objects).sum())


def _mean_with_margins(plain: Resampled, ratio: PerImage) -> Resampled:
    count, images = (each / ratio.parts for each in ratio.counts)
    middle, half = count + _Z**2 / 2, _Z * math.sqrt(count + _Z**2 / 4)
    least = (middle - half) / images, (middle + half) / images
    unseen = unseen_share(images)
    # False boxes come in bursts. An image that wasn't seen may hold more than the worst one, and
    # the more so where few were seen. The factor is from a simulation with skewed counts.
    burst = (ratio.numerators.max(initial=0).item() / ratio.parts + 1) * (1 + 3 * unseen)
    return _widened(plain, least, plain.figure * unseen, burst * unseen)


def _widened(plain: Resampled, least: tuple[float, float], below: float, above: float) -> Resampled:
    """Give it these margins, or larger ones where its interval would not yet hold `least`."""
    low, high = plain.interval()
    return replace(
        plain,
        below=max(below, _missing(plain.figure - least[0], plain.figure - low)),
        above=max(above, _missing(least[1] - plain.figure, high - plain.figure)),
    )


def _missing(wanted: float, present: float) -> float:
    """Give the margin that, added in squares, makes a distance as long as is wanted."""
    return math.sqrt(max(0.0, wanted**2 - present**2))
