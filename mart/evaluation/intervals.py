"""A run's confidence intervals, and the resampled figures that pair it with other runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mart.errors import require_int
from mart.evaluation.parts import by_whole
from mart.metrics.bootstrap import (
    FEWEST_IMAGES,
    Resampled,
    Support,
    class_scores,
    intervals_of,
    require_resamples,
    resampled_scores,
)
from mart.metrics.matches import match
from mart.metrics.records import Array, Records
from mart.report.results import MARGINS_SUFFIX, RESAMPLES_FILE, prefix_of
from mart.runtime.console import say
from mart.storage.files import write_json
from mart.types import CLEAN


@dataclass
class Bootstrap:
    resamples: int = 1000
    max_images: int | None = None

    def __post_init__(self) -> None:
        require_resamples("bootstrap.resamples", self.resamples)
        if self.max_images is not None:
            require_int("bootstrap.max_images", self.max_images, minimum=0)


@dataclass
class Intervals:
    """All by the figures' keys.

    Attributes:
        bounds: `[low, high]`, or NaN twice.
        why_none: The reason for each that is NaN or left out.
        means: What the bounds of `map` and `map_50` came from.
    """

    bounds: dict[str, list[float]] = field(default_factory=dict)
    why_none: dict[str, str] = field(default_factory=dict)
    means: dict[str, Resampled] = field(default_factory=dict)

    def write_resamples(self, run_folder: Path) -> None:
        content = {}
        for key, each in self.means.items():
            content[key] = each.values.tolist()
            content[key + MARGINS_SUFFIX] = [each.figure, each.below, each.above]
        write_json(run_folder / RESAMPLES_FILE, content)


def find_intervals(
    records: Mapping[str, Records],
    bootstrap: Bootstrap,
    limit: int,
    class_names: Mapping[int, str] | None,
) -> Intervals:
    """The draws ignore the run's seed, so that runs pair up. `class_names` are the data's."""
    images = len(records.get(CLEAN, ()))
    if not images or not bootstrap.resamples:
        return Intervals()
    if images == 1:
        return Intervals(why_none={f"{prefix_of(CLEAN)}map": "One image can't be resampled."})
    if bootstrap.max_images is not None and images > bootstrap.max_images:
        say("For confidence intervals on this many images, add bootstrap.max_images=null.")
        return Intervals()

    support, found, means = Support.of(records[CLEAN], class_names), Intervals(), {}
    no_draws = "No resample holds an object. Raise bootstrap.resamples."
    for name, parts in by_whole(records).items():
        scores = _mean_scores([records[part] for part in parts], bootstrap.resamples, limit)
        means[name] = support.means(*scores)
        found.means |= {prefix_of(name) + key: each for key, each in means[name].items()}
        for label, bounds in support.class_intervals(*scores).items():
            key = f"{prefix_of(name)}map_per_class/{(class_names or {}).get(label, label)}"
            found.bounds[key] = bounds
            if support.images[label] < FEWEST_IMAGES:
                found.why_none[key] = f"The class is in fewer than {FEWEST_IMAGES} images."
    of_means = intervals_of(means.pop(CLEAN), means)
    found.bounds = {prefix_of(CLEAN) + key: each for key, each in of_means.items()} | found.bounds
    for key, (low, _) in found.bounds.items():
        if math.isnan(low):
            found.why_none.setdefault(key, support.why_no_interval() or no_draws)
    return found


def _mean_scores(parts: list[Records], resamples: int, limit: int) -> tuple[Array, Array]:
    """Give `class_scores` and `resampled_scores` as means over the parts, holding one at a time."""
    sums: list[Array] = []
    for part in parts:
        matches = match(part, limit)
        resampled = resampled_scores(part, matches, resamples, per_class=True)
        own = [class_scores(part, matches), resampled]
        sums = [total + each for total, each in zip(sums, own, strict=True)] if sums else own
    return sums[0] / len(parts), sums[1] / len(parts)
