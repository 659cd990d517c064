"""A run's confidence intervals, and the resampled figures that pair it with other runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mart.console import say
from mart.evaluation.parts import mean_array, pooled
from mart.files import write_json
from mart.metrics.bootstrap import RESAMPLED, intervals_of, resampled_scores
from mart.metrics.matches import match
from mart.metrics.records import Array, Records
from mart.report.results import RESAMPLES_FILE, prefix_of
from mart.types import CLEAN


@dataclass
class Bootstrap:
    resamples: int = 1000
    max_images: int | None = None


def resample(records: Mapping[str, Records], bootstrap: Bootstrap, limit: int) -> dict[str, Array]:
    """Give each row's resampled figures. The draws ignore the run's seed, so that runs pair up."""
    images = len(records.get(CLEAN, ()))
    if images < 2 or not bootstrap.resamples:
        return {}
    if bootstrap.max_images is not None and images > bootstrap.max_images:
        say("For confidence intervals on this many images, add bootstrap.max_images=null.")
        return {}
    scores = {
        name: resampled_scores(each, match(each, limit), bootstrap.resamples)
        for name, each in records.items()
    }
    return pooled(scores, mean_array)


def intervals_by_key(scores: Mapping[str, Array]) -> dict[str, list[float]]:
    attacked = {name: each for name, each in scores.items() if name != CLEAN}
    intervals = intervals_of(scores[CLEAN], attacked) if scores else {}
    return {prefix_of(CLEAN) + key: bounds for key, bounds in intervals.items()}


def write_resamples(run_folder: Path, scores: Mapping[str, Array]) -> None:
    by_key = {
        prefix_of(name) + key: values.tolist()
        for name, each in scores.items()
        for key, values in zip(RESAMPLED, each.T, strict=True)
    }
    write_json(run_folder / RESAMPLES_FILE, by_key)
