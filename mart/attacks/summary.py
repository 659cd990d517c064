"""One attack's self-checks and progress over many images."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from mart.storage.attack_records import ImageLog
from mart.storage.results import AttackChecks


def summarize_checks(logs: Sequence[ImageLog]) -> AttackChecks:
    checks = [log["checks"] for log in logs]
    return AttackChecks(
        images=len(logs),
        max_linf_levels=max((each["linf_levels"] for each in checks), default=0),
        max_l2_levels=max((each["l2_levels"] for each in checks), default=0),
        max_changed_share=max((each["changed_share"] for each in checks), default=0),
        max_depth_m=max((each["depth_m"] for each in checks), default=0),
        gradients=sum(each["gradients"] for each in checks),
        queries=sum(each.get("queries", 0) for each in checks),
        float32_retries=sum(each.get("float32_retries", 0) for each in checks),
        dead_gradient_images=[log["image_id"] for log in logs if log["checks"]["dead_gradients"]],
        empty_mask_images=[log["image_id"] for log in logs if log["checks"]["empty_mask"]],
    )


def mean_progress(logs: Sequence[ImageLog]) -> list[float]:
    """Give the objective's mean at each gradient. An image that stopped keeps its last value."""
    return _mean_trace([log["progress"] for log in logs])


def progress_by_member(logs: Sequence[ImageLog], steps: Sequence[int]) -> list[list[float]]:
    """Give the progress of each member of a cascade, over the images that reached it.

    Args:
        steps: The gradients of each member.
    """
    spans = pairwise(accumulate(steps, initial=0))
    return [_mean_trace([log["progress"][start:end] for log in logs]) for start, end in spans]


def _mean_trace(traces: Sequence[Sequence[float]]) -> list[float]:
    length = max(map(len, traces), default=0)
    padded = [np.pad(trace, (0, length - len(trace)), mode="edge") for trace in traces if trace]
    finite = [trace for trace in padded if np.isfinite(trace).all()]
    if not finite:
        return []
    means: list[float] = np.mean(finite, axis=0).tolist()
    return means
