"""AP sensitivity: what one detection adds to a whole test set's `map`.

Average precision ranks the detections of all images together, so the effect of one depends on the
others. Those are summed up here as tables over class, IoU threshold and score.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from mart.metrics.precision_recall import map_of_hits

THRESHOLDS = torch.linspace(0.5, 0.95, 10)  # COCO's IoU thresholds
# The tables' grid of scores, in log-odds.
_LOWEST, _SPACING, _POINTS = -6.0, 0.5, 37
# The gap in log-odds over which one detection comes to outrank another.
_RANK_SOFTNESS = 0.35
# The prior values detections as `Erode` does. A small share of it is added to the tables, so that
# there is still a gradient where they are flat.
_PRIOR_SHARE = 0.03
_PRIOR_FALSE_WEIGHT, _HARMFUL_LOGIT, _LOGIT_SOFTNESS = 0.02, 2.0, 2.0
# A class with this many objects in the sample is judged half by them, and half by all classes.
_TRUSTED_OBJECTS = 5


@dataclass(frozen=True)
class MatchedDetections:
    """The N detections and M objects of one or more images, on the CPU.

    Attributes:
        labels, logits: (N,), each detection's class and the log-odds of its score.
        hits: (N, thresholds) bool, whether it is true at each IoU threshold.
        objects: (M,), the objects' labels.
    """

    labels: Tensor
    logits: Tensor
    hits: Tensor
    objects: Tensor

    def map(self) -> float:
        """Give COCO's `map` of these images together."""
        return map_of_hits(
            self.labels.numpy(), self.logits.numpy(), self.hits.numpy(), self.objects.numpy()
        )


def concatenated(images: Sequence[MatchedDetections]) -> MatchedDetections:
    return MatchedDetections(
        labels=torch.cat([each.labels for each in images]),
        logits=torch.cat([each.logits for each in images]),
        hits=torch.cat([each.hits for each in images]),
        objects=torch.cat([each.objects for each in images]),
    )


@dataclass
class APSensitivity:
    """The first-order change in `map` that a detection makes, by its class, score and IoU.

    A true detection adds the precision at its rank, and lifts the true ones below it. A false one
    lowers the precision of every true one below it. Both are divided by the class's count of
    objects, so a rare class's object counts for more. With no tables, the prior alone is used.

    Attributes:
        weights: (labels,), the last entry for all higher labels. None weighs all classes alike.
        gains, costs: (labels, thresholds, grid points), for a true and for a false detection.
    """

    weights: Tensor | None = None
    gains: Tensor | None = None
    costs: Tensor | None = None
    _on_device: dict[torch.device, "APSensitivity"] = field(default_factory=dict, repr=False)

    @classmethod
    def estimate(cls, counts: Sequence[int], samples: Sequence[MatchedDetections] = ()) -> Self:
        """Estimate it for a set.

        Args:
            counts: The set's number of objects, by label.
            samples: The detections in some of its images. The samples' tables are averaged.
        """
        totals = torch.tensor([*counts, 0], dtype=torch.float32)
        mean_count = totals.sum() / totals.count_nonzero().clamp(min=1)
        weights = torch.where(totals > 0, mean_count / totals, 0)
        if not samples:
            return cls(weights)
        gains, costs = zip(*(_gains_and_costs(totals, sample) for sample in samples), strict=True)
        return cls(weights, torch.stack(gains).mean(dim=0), torch.stack(costs).mean(dim=0))

    def weight_of(self, labels: Tensor) -> Tensor:
        weights = self._on(labels.device).weights
        if weights is None:
            return torch.ones_like(labels, dtype=torch.float32)
        return weights[labels.clamp(max=len(weights) - 1)]

    def contribution(self, labels: Tensor, logits: Tensor, hits: Tensor) -> Tensor:
        """Give (N,): what each detection adds to `map`, up to a factor. It is differentiable.

        Args:
            labels, logits: (N,), each detection's class and the log-odds of its score.
            hits: (N, thresholds) from 0 to 1, how far it is true at each IoU threshold.
        """
        gain = torch.sigmoid(logits / _LOGIT_SOFTNESS)[:, None]
        cost = torch.sigmoid((logits - _HARMFUL_LOGIT) / _LOGIT_SOFTNESS)[:, None]
        cost = _PRIOR_FALSE_WEIGHT * cost
        tables = self._on(logits.device)
        if tables.gains is not None and tables.costs is not None:
            rows = labels.clamp(max=len(tables.gains) - 1)
            gain = _PRIOR_SHARE * gain + _interpolate(tables.gains, rows, logits)
            cost = _PRIOR_SHARE * cost + _interpolate(tables.costs, rows, logits)
        return self.weight_of(labels) * (hits * gain - (1 - hits) * cost).mean(dim=1)

    def _on(self, device: torch.device) -> "APSensitivity":
        """The tables go to each device once, because a transfer waits for it."""
        if device not in self._on_device:
            tables = self.weights, self.gains, self.costs
            weights, gains, costs = (each if each is None else each.to(device) for each in tables)
            self._on_device[device] = APSensitivity(weights, gains, costs)
        return self._on_device[device]


def _grid_position(logits: Tensor) -> Tensor:
    """It stays below the last point, so that each position has a point on either side."""
    return ((logits - _LOWEST) / _SPACING).clamp(0, _POINTS - 1.001)


def _interpolate(table: Tensor, rows: Tensor, logits: Tensor) -> Tensor:
    """Read (N, thresholds) from a table, linearly between its grid points."""
    position = _grid_position(logits)
    below = position.detach().nan_to_num(0).long()  # it is NaN after an overflow
    left, right = table[rows, :, below], table[rows, :, below + 1]
    return left + (right - left) * (position - below)[:, None]


def _gains_and_costs(totals: Tensor, sample: MatchedDetections) -> tuple[Tensor, Tensor]:
    """Give both tables from one sample, for a set with `totals` objects by label."""
    is_true = sample.hits.float()
    true = _histogram_of_set(is_true, totals, sample)
    false = _histogram_of_set(1 - is_true, totals, sample)

    grid = _LOWEST + _SPACING * torch.arange(_POINTS)
    outranks = torch.sigmoid((grid[:, None] - grid[None]) / _RANK_SOFTNESS)
    # For a true detection at each score: the true ones down to itself, and the false ones above.
    hits, misses = 1 + true @ outranks, false @ outranks
    ranks = hits + misses
    # Detectors drop what scores too low, and then it gains nothing.
    lowest_score = sample.logits.min() if len(sample.logits) else _LOWEST
    is_reported = torch.sigmoid((grid - lowest_score) / _RANK_SOFTNESS)
    # The precision hits / ranks rises by misses / ranks**2 with each true detection above it, and
    # falls by hits / ranks**2 with each false one.
    gains = is_reported * (hits / ranks + (true * misses / ranks**2) @ outranks.T)
    costs = (true * hits / ranks**2) @ outranks.T
    return gains, costs


def _histogram_of_set(flags: Tensor, totals: Tensor, sample: MatchedDetections) -> Tensor:
    """Count the flagged detections of the whole set, as (labels, thresholds, grid points).

    The sample's own are counted by their `flags` (N, thresholds). For each object outside the
    sample, the count is extrapolated from its class, and from all classes where that has few.
    """
    last_label = len(totals) - 1
    labels = sample.labels.clamp(max=last_label)
    sampled = sample.objects.clamp(max=last_label).bincount(minlength=len(totals))[:, None, None]

    counts = torch.zeros(len(totals), _POINTS, len(THRESHOLDS))
    points = _grid_position(sample.logits).round().long()
    counts.index_put_((labels, points), flags, accumulate=True)
    counts = counts.transpose(1, 2)

    over_all_classes = counts[totals > 0].sum(dim=0) / sampled.sum().clamp(min=1)
    per_object = (counts + _TRUSTED_OBJECTS * over_all_classes) / (sampled + _TRUSTED_OBJECTS)
    return counts + per_object * (totals[:, None, None] - sampled).clamp(min=0)
