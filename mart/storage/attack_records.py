"""What the journal keeps of an attack on one image."""

from typing import TypedDict


class ImageChecks(TypedDict, total=False):
    """The self-checks of one image. An attacked image has all, a clean one at most the last."""

    linf_levels: float  # the largest change of a colour value, in 8-bit levels
    l2_levels: float  # the Euclidean length of the whole change
    changed_share: float  # of the pixels
    depth_m: float  # the largest change of the depth, in metres
    gradients: int
    queries: int
    dead_gradients: int  # those that were all zero, or not finite
    empty_mask: int  # 1 if the threat model left no pixel to change
    float32_retries: int  # the passes that failed in half precision


class ImageLog(TypedDict):
    """How an attack went on one image."""

    image_id: int | str
    checks: ImageChecks
    progress: list[float]  # the objective's value at each gradient
