"""A run's confidence intervals, and the resampled figures that pair it with other runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mart.errors import require_int
from mart.evaluation.parts import Parts
from mart.evaluation.scoreboard import Scoreboard
from mart.metrics.bootstrap import (
    FEWEST_IMAGES,
    Resampled,
    Support,
    class_scores,
    intervals_of,
    require_resamples,
    resampled_scores,
)
from mart.metrics.figures import FIGURES
from mart.metrics.matches import match
from mart.metrics.ratio_intervals import resampled_ratios
from mart.metrics.records import Array, Records
from mart.report.results import MARGINS_SUFFIX, RESAMPLES_FILE, prefix_of
from mart.runtime.console import say
from mart.storage.files import write_json
from mart.types import CLEAN

_MOST_CLASSES_PAIRED = 20  # each class adds four lists of resamples to the file, for each row


@dataclass
class Bootstrap:
    """The settings under `bootstrap`. A test set of more than `max_images` gets no intervals."""

    resamples: int = 1000
    max_images: int | None = None

    def __post_init__(self) -> None:
        require_resamples("bootstrap.resamples", self.resamples)
        if self.max_images is not None:
            require_int("bootstrap.max_images", self.max_images, minimum=0)


@dataclass
class Intervals:
    """A run's intervals, by the figures' flat keys.

    Attributes:
        bounds: `[low, high]`, or NaN twice.
        why_none: The reason for each that is NaN or left out.
        resampled: What the bounds came from, for the figures that comparisons can pair.
    """

    bounds: dict[str, list[float]] = field(default_factory=dict)
    why_none: dict[str, str] = field(default_factory=dict)
    resampled: dict[str, Resampled] = field(default_factory=dict)

    def explain_undefined(self, reason: str) -> None:
        """Give this reason to each interval that is NaN and has none yet."""
        for key, (low, _) in self.bounds.items():
            if math.isnan(low):
                self.why_none.setdefault(key, reason)

    def write_resamples(self, run_folder: Path) -> None:
        """Store what a comparison needs to pair this run with another."""
        content = {}
        for key, each in self.resampled.items():
            content[key] = each.values.tolist()
            content[key + MARGINS_SUFFIX] = [each.figure, each.below, each.above]
            if each.highest != 1:  # it is stored as null if there is no bound
                content[key + MARGINS_SUFFIX].append(each.highest)
        write_json(run_folder / RESAMPLES_FILE, content)


def board_intervals(board: Scoreboard, bootstrap: Bootstrap) -> Intervals:
    """Give the intervals of every figure that can be resampled, from a closed test on rank 0."""
    class_names = board.metrics[CLEAN].class_names
    found = find_intervals(
        board.records, bootstrap, board.detection_limit, class_names, board.parts
    )
    if found.resampled:
        _add_ratios(found, board, bootstrap.resamples)
    return found


def find_intervals(
    records: Mapping[str, Records],
    bootstrap: Bootstrap,
    limit: int,
    class_names: Mapping[int, str] | None,
    parts: Parts | None = None,
) -> Intervals:
    """Give the intervals of `map`, `map_50`, their drops and each class's AP.

    The resamples don't depend on the run's seed, so that two runs can be paired.

    Args:
        records: Under `CLEAN` and each attack's name.
        bootstrap: How often to resample.
        limit: The detections of a class that count in an image.
        class_names: All of the data's classes by label, if they are known.
        parts: The names that are parts of one attack, whose figures are the means of theirs.
    """
    images = len(records.get(CLEAN, ()))
    if not images or not bootstrap.resamples:
        return Intervals()
    if images == 1:
        return Intervals(why_none={f"{prefix_of(CLEAN)}map": "One image can't be resampled."})
    if bootstrap.max_images is not None and images > bootstrap.max_images:
        say("For confidence intervals on this many images, add bootstrap.max_images=null.")
        return Intervals()

    support = Support.of(records[CLEAN], class_names)
    found, means, class_bounds = Intervals(), {}, {}
    for name, members in (parts or Parts()).by_row(records).items():
        scores = _mean_scores([records[each] for each in members], bootstrap.resamples, limit)
        means[name] = support.means(*scores)
        found.resampled |= {prefix_of(name) + key: each for key, each in means[name].items()}
        for label, bounds in support.class_intervals(*scores).items():
            key = f"{prefix_of(name)}map_per_class/{(class_names or {}).get(label, label)}"
            class_bounds[key] = bounds
            if support.images[label] < FEWEST_IMAGES:
                found.why_none[key] = f"The class is in fewer than {FEWEST_IMAGES} images."

    clean = means.pop(CLEAN)
    for key, bounds in intervals_of(clean, means).items():
        found.bounds[prefix_of(CLEAN) + key] = bounds
    found.bounds |= class_bounds
    no_objects = "No resample holds an object. Raise bootstrap.resamples."
    found.explain_undefined(support.why_no_interval() or no_objects)
    return found


def _mean_scores(parts: list[Records], resamples: int, limit: int) -> tuple[Array, Array]:
    """Give `class_scores` and `resampled_scores` as means over the parts, holding one at a time."""
    whole_sum, resampled_sum = np.zeros(()), np.zeros(())
    for part in parts:
        matches = match(part, limit)
        whole_sum = whole_sum + class_scores(part, matches)
        resampled_sum = resampled_sum + resampled_scores(part, matches, resamples, per_class=True)
    return whole_sum / len(parts), resampled_sum / len(parts)


def _add_ratios(found: Intervals, board: Scoreboard, resamples: int) -> None:
    """Add the intervals of the figures that are a `Ratio`, and those of their differences."""
    clean, groups = board.records[CLEAN], {figure.key: figure.group for figure in FIGURES}
    class_count = len(board.metrics[CLEAN].class_names or clean.labels())
    for row, ratios in board.ratios.items():  # the clean images come first
        # As with its AP, a class has no interval where it has no figure.
        wanted = {key: each for key, each in ratios.items() if key in groups or each.counts[1]}
        if row == CLEAN:  # the clean images lose nothing, whichever they are
            wanted = {key: each for key, each in wanted.items() if groups.get(key) != "attack"}
        for key, each in resampled_ratios(wanted, len(clean), resamples).items():
            flat_key = prefix_of(row) + key
            found.bounds[flat_key] = each.interval()
            if key in groups or class_count <= _MOST_CLASSES_PAIRED:
                found.resampled[flat_key] = each
            if row != CLEAN and groups.get(key, "attack") != "attack":
                drop = found.resampled[prefix_of(CLEAN) + key].minus(each)
                found.bounds[f"{flat_key}_drop"] = drop.interval()
    _add_leads_over_controls(found, board)
    found.explain_undefined("The figure is undefined on every resample.")


def _add_leads_over_controls(found: Intervals, board: Scoreboard) -> None:
    """Pair an attack's `lost_rate` with that of each of its own controls, as `sticker/grey`."""
    for row in board.ratios:
        attack, _, control = row.rpartition("/")
        if attack in board.ratios:
            own, other = (found.resampled[f"{prefix_of(name)}lost_rate"] for name in (attack, row))
            key = f"{prefix_of(attack)}lost_rate_minus_{control}"
            found.bounds[key] = own.minus(other).interval()
