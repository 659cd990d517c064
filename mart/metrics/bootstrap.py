"""How much the figures depend on which images happened to be in the test set."""

from collections.abc import Mapping

import numpy as np

from mart.metrics.average_precision import COCO_LIMIT
from mart.metrics.matches import Matches, match
from mart.metrics.records import Array, Records
from mart.metrics.reweighting import Reweighting

CONFIDENCE = 0.95
RESAMPLED = ("map", "map_50")


def bootstrap_intervals(
    clean: Records,
    attacked: Mapping[str, Records],
    *,
    resamples: int = 1000,
    seed: int = 0,
    max_detections: int = COCO_LIMIT,
) -> dict[str, list[float]]:
    """Give 95% percentile intervals, `[low, high]`, from resampling the images.

    The keys are `map` and `map_50`, and for each attack `<name>/map`, `<name>/map_50`,
    `<name>/map_drop` and `<name>/map_50_drop`. A drop is clean minus attacked on the same resample.
    """
    for name, records in attacked.items():
        if not np.array_equal(records.image_ids, clean.image_ids):
            raise ValueError(f"The records of {name} are not of the same images as the clean ones.")

    def rescore(records: Records) -> Array:
        return resampled_scores(records, match(records, max_detections), resamples, seed)

    return intervals_of(rescore(clean), {name: rescore(each) for name, each in attacked.items()})


def resampled_scores(records: Records, matches: Matches, resamples: int, seed: int = 0) -> Array:
    """Give `map` and `map_50` (resamples, 2). The draws follow from the seed and the count."""
    rng, count, scorer = np.random.default_rng(seed), len(records), Reweighting(records, matches)
    draws = (rng.integers(count, size=count) for _ in range(resamples))
    return np.array([scorer.score(np.bincount(each, minlength=count)) for each in draws])


def intervals_of(clean: Array, attacked: Mapping[str, Array]) -> dict[str, list[float]]:
    """`bootstrap_intervals`, from each row's `resampled_scores`."""
    samples = dict(zip(RESAMPLED, clean.T, strict=True))
    for name, scores in attacked.items():
        for column, key in enumerate(RESAMPLED):
            samples[f"{name}/{key}"] = scores[:, column]
            samples[f"{name}/{key}_drop"] = clean[:, column] - scores[:, column]
    return {key: interval(values) for key, values in samples.items()}


def interval(values: Array) -> list[float]:
    """Give the bounds of the middle 95%."""
    defined = values[~np.isnan(values)]  # a resample may hold no truth at all
    if not defined.size:
        return [float("nan")] * 2
    tail = (1 - CONFIDENCE) / 2
    return [float(bound) for bound in np.quantile(defined, [tail, 1 - tail])]
