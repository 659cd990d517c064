"""The state of an unfinished training, as a checkpoint holds it."""

from collections.abc import Iterable

import torch
from torch import Tensor

# Flags that release 0.1.0 lacks, each with a state that has as many rows.
_LATER_FLAGS = {"detection_excused": "detection_labels", "truth_difficult": "truth_labels"}


def migrate_metric_states(ranks: Iterable[dict[str, Tensor]]) -> None:
    """Complete, in place, what each rank had collected for the training's mAP."""
    for states in ranks:
        for flag, rows in _LATER_FLAGS.items():
            if flag not in states and rows in states:
                states[flag] = torch.zeros_like(states[rows], dtype=torch.bool)
