"""Of each image's results from several rounds, choose those that leave the set the least `map`."""

from collections.abc import Sequence

import numpy as np

from mart.attacks.objectives.sensitivity import Sample, joined

_RECALLS = np.linspace(0, 1, 101)


def choose_rounds(rounds: Sequence[Sequence[Sample]]) -> list[int]:
    """Take each round's sample of every image, and give each image's round.

    The choice grows round by round, so a further round never leaves more.
    """

    def left(choice: list[int]) -> float:
        return set_map(joined([rounds[each][image] for image, each in enumerate(choice)]))

    choice = [0] * len(rounds[0])
    least = left(choice)
    for newest in range(1, len(rounds)):
        if (value := left([newest] * len(choice))) <= least:
            choice, least = [newest] * len(choice), value
        for image in range(len(choice)):
            for other in range(newest + 1):
                if least and rounds[other][image] != rounds[choice[image]][image]:
                    trial = [*choice[:image], other, *choice[image + 1 :]]
                    if (value := left(trial)) < least:
                        choice, least = trial, value
    return choice


def set_map(sample: Sample) -> float:
    """COCO's `map` of a whole set."""
    order = np.argsort(-np.array(sample["logits"]), kind="stable")
    labels, passed = np.array(sample["labels"])[order], np.array(sample["passed"])[order]
    classes, counts = np.unique(sample["objects"], return_counts=True)
    total = 0.0
    for label, count in zip(classes, counts, strict=True):
        if not (own := labels == label).any():
            continue
        hits = passed[own].cumsum(axis=0)
        precision = hits / np.arange(1, len(hits) + 1)[:, None]
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        for recall, best in zip(hits.T / count, envelope.T, strict=True):
            reached = np.append(best, 0)[np.searchsorted(recall, _RECALLS)]
            total += reached.mean() / hits.shape[1]
    return total / max(len(classes), 1)
