"""How much the figures depend on which images happened to be in the test set."""

from collections.abc import Mapping

import numpy as np

from mart.metrics.average_precision import COCO_LIMIT, map_and_map_50
from mart.metrics.records import Array, Records

CONFIDENCE = 0.95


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
    draws = np.random.default_rng(seed).integers(len(clean), size=(resamples, len(clean)))

    def rescore(records: Records) -> Array:
        # Sorted, so that score ties fall as they do in the figure itself.
        return np.array([map_and_map_50(records.select(np.sort(d)), max_detections) for d in draws])

    clean_scores = rescore(clean)
    samples = dict(zip(("map", "map_50"), clean_scores.T, strict=True))
    for name, records in attacked.items():
        if not np.array_equal(records.image_ids, clean.image_ids):
            raise ValueError(f"The records of {name} are not of the same images as the clean ones.")
        scores = rescore(records)
        for column, key in enumerate(("map", "map_50")):
            samples[f"{name}/{key}"] = scores[:, column]
            samples[f"{name}/{key}_drop"] = clean_scores[:, column] - scores[:, column]
    return {key: _interval(values) for key, values in samples.items()}


def _interval(values: Array) -> list[float]:
    defined = values[~np.isnan(values)]  # a resample may hold no truth at all
    if not defined.size:
        return [float("nan")] * 2
    tail = (1 - CONFIDENCE) / 2
    return [float(bound) for bound in np.quantile(defined, [tail, 1 - tail])]
