"""How much an attack visibly harmed one image, and at which score that shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mart.attacks.search.damage import measure_damage
from mart.metrics.diagnosis import reaches
from mart.metrics.matches import UNMATCHED, match_image
from mart.metrics.records import Array
from mart.types import Detections, Target

_OTHER_SCORES = (np.arange(1, 100) / 100).tolist()


@dataclass(frozen=True)
class Sighting:
    """What the detector made of one image, at T scores: the threshold, and then the others.

    Attributes:
        scores: (T,), from which a detection counts.
        found: (T, M) bool, for each object.
        false: (T,), the number of false detections.
        damage: The AP that the image has lost, which also feels boxes that fit less well.
    """

    scores: list[float]
    found: Array
    false: Array
    damage: float

    @classmethod
    def of(cls, detections: Detections, truth: Target, threshold: float) -> Self:
        """Take the objects and the detections that count, without those of crowds."""
        scores = [threshold, *sorted(_OTHER_SCORES, key=lambda score: abs(score - threshold))]
        given = detections["scores"].detach().float().cpu().numpy()
        counted = np.stack([reaches(given, score) for score in scores])
        objects = match_image(detections, truth)[:, 0].numpy()
        is_true = objects != UNMATCHED
        found = np.zeros((len(scores), len(truth["labels"])), dtype=bool)
        found[:, objects[is_true]] = counted[:, is_true]
        false = counted[:, ~is_true].sum(axis=1)
        return cls(scores, found, false, measure_damage(detections, truth).total)


@dataclass(frozen=True, order=True)
class Harm:
    """The difference between a clean and an attacked image.

    Attributes:
        amount: The objects lost at the threshold, plus less than 1. New false detections decide
            among equals, and after them the harm at all other scores.
        shown_from: The threshold, or the score with the most harm if the threshold shows none.
    """

    amount: float
    shown_from: float


def harm_done(clean: Sighting, attacked: Sighting, truth: Target, labels: Sequence[int]) -> Harm:
    """Only the objects of `labels` count as lost, or all if there are none."""
    lost = clean.found & ~attacked.found
    if labels:
        lost = lost[:, np.isin(truth["labels"].numpy(), labels)]
    new_false = np.maximum(attacked.false - clean.false, 0)
    at_scores = lost.sum(axis=1) + 0.5 * new_false / (1 + new_false)

    overall = at_scores.mean().item() + attacked.damage - clean.damage
    # The first new false detection adds 0.25, so this stays below it.
    amount = at_scores[0].item() + 0.1 * overall / (1 + abs(overall))
    # Of equally good scores, the first is the nearest to the threshold.
    best = 0 if at_scores[0] else at_scores.argmax().item()
    return Harm(amount, clean.scores[best])
