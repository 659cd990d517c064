"""The truth of a picture that has no annotations."""

from typing import Any

from mart.attacks.search.best_iterate import as_truth
from mart.types import RULE_KEYS, Detections, Target

_TRUTH_KEYS = ("bbox", "area", "iscrowd", *RULE_KEYS)


def labelled(target: Target, clean: Detections, threshold: float) -> Target:
    """Let the clean detections that reach the threshold stand in for the truth."""
    rest: Any = {key: value for key, value in target.items() if key not in _TRUTH_KEYS}
    truth: Target = rest | as_truth(clean, threshold)
    return truth
