"""What one detection adds to a whole test set's `map`, given the other images' detections."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, TypedDict

import torch
from torch import Tensor

THRESHOLDS = torch.linspace(0.5, 0.95, 10)
_LOWEST, _SPACING, _POINTS = -6.0, 0.5, 37  # the grid of log-odds
_RANK_SOFTNESS = 0.35
# The share that is valued as `Erode` does. It leads on where nothing seems to be at stake.
_PRIOR_SHARE = 0.03
_PRIOR_FALSE_WEIGHT, _HARMFUL_LOGIT, _LOGIT_SOFTNESS = 0.02, 2.0, 2.0
# A class with this many objects in the sample is judged half by them, and half by all classes.
_TRUSTED_OBJECTS = 5


class Sample(TypedDict):
    """The detections and objects of some images, as plain lists."""

    labels: list[int]
    logits: list[float]
    passed: list[list[bool]]  # at which of the IoU thresholds a detection is true
    objects: list[int]  # their labels


def joined(samples: Sequence[Sample]) -> Sample:
    return {
        "labels": [label for each in samples for label in each["labels"]],
        "logits": [logit for each in samples for logit in each["logits"]],
        "passed": [flags for each in samples for flags in each["passed"]],
        "objects": [label for each in samples for label in each["objects"]],
    }


@dataclass
class APSensitivity:
    """The first-order change in `map` that a detection makes, by class, score and fit.

    A true detection adds the precision at its rank, and lifts those below it. A false one lowers
    the precision of every true one below it. Both are divided by the class's count of objects, so
    a rare class's object is worth more. A detection is true at the IoU thresholds that it passes.

    Attributes:
        weights: (K + 1,) by label. None where the set is unknown, and all classes weigh alike.
        gains, costs: (K + 1, thresholds, log-odds): of a true and of a false detection.
    """

    weights: Tensor | None = None
    gains: Tensor | None = None
    costs: Tensor | None = None
    _on_device: dict[torch.device, "APSensitivity"] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, counts: Sequence[int], samples: Sequence[Sample] = ()) -> Self:
        """Take the set's count of objects by label, and samples of its detections under attack."""
        totals = torch.tensor([*counts, 0], dtype=torch.float32)  # the last is for all others
        mean_count = totals.sum() / totals.count_nonzero().clamp(min=1)
        weights = torch.where(totals > 0, mean_count / totals, 0)
        if not samples:
            return cls(weights)
        gains, costs = zip(*(_tables(totals, sample) for sample in samples), strict=True)
        return cls(weights, torch.stack(gains).mean(dim=0), torch.stack(costs).mean(dim=0))

    def weight_of(self, labels: Tensor) -> Tensor:
        if (weights := self._on(labels.device).weights) is None:
            return torch.ones_like(labels, dtype=torch.float32)
        return weights[labels.clamp(max=len(weights) - 1)]

    def worth(self, labels: Tensor, logits: Tensor, passed: Tensor) -> Tensor:
        """Give (N,) for N detections that are true at the shares `passed` (N, thresholds)."""
        gain = torch.sigmoid(logits / _LOGIT_SOFTNESS)[:, None]
        cost = torch.sigmoid((logits - _HARMFUL_LOGIT) / _LOGIT_SOFTNESS)[:, None]
        cost = _PRIOR_FALSE_WEIGHT * cost
        own = self._on(logits.device)
        if own.gains is not None and own.costs is not None:
            rows = labels.clamp(max=len(own.gains) - 1)
            gain = _PRIOR_SHARE * gain + _at(own.gains, rows, logits)
            cost = _PRIOR_SHARE * cost + _at(own.costs, rows, logits)
        return self.weight_of(labels) * (passed * gain - (1 - passed) * cost).mean(dim=1)

    def _on(self, device: torch.device) -> "APSensitivity":
        if device not in self._on_device:
            tables = self.weights, self.gains, self.costs
            weights, gains, costs = (each if each is None else each.to(device) for each in tables)
            self._on_device[device] = APSensitivity(weights, gains, costs)
        return self._on_device[device]


def _place(logits: Tensor) -> Tensor:
    return ((logits - _LOWEST) / _SPACING).clamp(0, _POINTS - 1.001)


def _at(table: Tensor, rows: Tensor, logits: Tensor) -> Tensor:
    place = _place(logits)
    below = place.detach().long()
    left, right = table[rows, :, below], table[rows, :, below + 1]
    return left + (right - left) * (place - below)[:, None]


def _tables(totals: Tensor, sample: Sample) -> tuple[Tensor, Tensor]:
    last = len(totals) - 1
    labels = torch.tensor(sample["labels"], dtype=torch.int64).clamp(max=last)
    logits = torch.tensor(sample["logits"], dtype=torch.float32)
    is_true = torch.tensor(sample["passed"], dtype=torch.float32).reshape(-1, len(THRESHOLDS))
    objects = torch.tensor(sample["objects"], dtype=torch.int64).clamp(max=last)
    seen = objects.bincount(minlength=len(totals))[:, None, None]

    def in_the_set(flags: Tensor) -> Tensor:
        """Count by class, threshold and score, and guess at the images that were not sampled."""
        counts = torch.zeros(len(totals), _POINTS, len(THRESHOLDS))
        counts.index_put_((labels, _place(logits).round().long()), flags, accumulate=True)
        counts = counts.transpose(1, 2)
        usual = counts[totals > 0].sum(dim=0) / seen.sum().clamp(min=1)
        per_object = (counts + _TRUSTED_OBJECTS * usual) / (seen + _TRUSTED_OBJECTS)
        return counts + per_object * (totals[:, None, None] - seen).clamp(min=0)

    grid = _LOWEST + _SPACING * torch.arange(_POINTS)
    outranks = torch.sigmoid((grid[:, None] - grid[None]) / _RANK_SOFTNESS)
    true, false = in_the_set(is_true), in_the_set(1 - is_true)
    hits, misses = 1 + true @ outranks, false @ outranks
    ranks = hits + misses
    # Detectors drop what scores too low, and then it gains nothing.
    is_reported = torch.sigmoid(
        (grid - (logits.min() if len(logits) else _LOWEST)) / _RANK_SOFTNESS
    )
    gains = is_reported * (hits / ranks + (true * misses / ranks**2) @ outranks.T)
    return gains, (true * hits / ranks**2) @ outranks.T
