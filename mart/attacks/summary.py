"""One attack's self-checks over many images."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np


def summarize_attack(logs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Give `checks` and `progress` from each image's `image_id`, `checks` and `progress`.

    The progress is the mean objective at each step; an image that stopped keeps its last value.
    """

    def column(key: str) -> list[float]:
        return [log["checks"][key] for log in logs]

    def images_with(key: str) -> list[int]:
        return [log["image_id"] for log in logs if log["checks"][key]]

    return {
        "checks": {
            "images": len(logs),
            "max_linf_levels": max(column("linf_levels"), default=0),
            "max_l2_levels": max(column("l2_levels"), default=0),
            "max_changed_share": max(column("changed_share"), default=0),
            "max_depth_m": max(column("depth_m"), default=0),
            "gradients": sum(column("gradients")),
            "queries": sum(log["checks"].get("queries", 0) for log in logs),
            "float32_retries": sum(log["checks"].get("float32_retries", 0) for log in logs),
            "dead_gradient_images": images_with("dead_gradients"),
            "empty_mask_images": images_with("empty_mask"),
        },
        "progress": _mean_trace([log["progress"] for log in logs]),
    }


def progress_by_member(
    logs: Sequence[Mapping[str, Any]], steps: Sequence[int]
) -> list[list[float]]:
    """Give the progress of each member of a cascade, over the images that reached it."""
    ends = accumulate(steps, initial=0)
    return [_mean_trace([log["progress"][a:b] for log in logs]) for a, b in pairwise(ends)]


def _mean_trace(traces: Sequence[Sequence[float]]) -> list[float]:
    length = max(map(len, traces), default=0)
    padded = [np.pad(trace, (0, length - len(trace)), mode="edge") for trace in traces if trace]
    finite = [trace for trace in padded if np.isfinite(trace).all()]
    return np.mean(finite, axis=0).tolist() if finite else []
