"""How far the luck of the seeds could move a mean, beside the luck of the images.

Each kind of luck gives a margin, and the two add in squares. Some of the spread between seeds is
itself luck of the images, and so counts twice, which errs on the safe side.
"""

import math
from collections.abc import Sequence
from statistics import fmean, variance

_UPPER_TAIL = 0.975  # of a 95% interval


def seed_margin(*sides: Sequence[float]) -> float:
    """Give half the width of Student's interval for a mean, or Welch's (1947) for a difference.

    A side has one figure for each seed. With a single one, it shows no spread and adds nothing.
    """
    repeated = [side for side in sides if len(side) > 1]
    variances = [variance(side) / len(side) for side in repeated]
    total = sum(variances)
    if not total:
        return 0.0
    from scipy.special import stdtrit  # slow to import, and single runs never need it

    shares = zip(variances, repeated, strict=True)
    degrees_of_freedom = 1 / sum((own / total) ** 2 / (len(side) - 1) for own, side in shares)
    return float(stdtrit(degrees_of_freedom, _UPPER_TAIL)) * math.sqrt(total)


def widened(figure: float, low: float, high: float, margin: float) -> tuple[float, float]:
    """Add the seeds' `margin` to an interval that covers only the choice of images."""
    if not margin:
        return low, high
    return figure - math.hypot(figure - low, margin), figure + math.hypot(high - figure, margin)


def interval_of_the_mean(
    key: str, figures: Sequence[float], lows: Sequence[float], highs: Sequence[float]
) -> tuple[float, float]:
    """All seeds were tested on the same images, so their mean is no surer of those than each."""
    low, high = widened(fmean(figures), fmean(lows), fmean(highs), seed_margin(figures))
    is_a_share = max(highs) <= 1 and not key.startswith("false_per_image")
    return max(low, min(0, *lows)), min(high, 1) if is_a_share else high
