"""Find the score below which a detector reports nothing, since that caps its recall and its AP."""

import math
from collections.abc import Iterable

import numpy as np
from torch import nn

from mart.detectors.adapters.any_module import InFront
from mart.detectors.adapters.by_parts import ByParts
from mart.errors import warn
from mart.metrics.diagnosis import reaches
from mart.metrics.records import Records
from mart.storage.results import ScoreFloor

_USUAL_FLOOR = 0.05  # torchvision's, with which published figures are measured
_FEWEST_DETECTIONS = 5  # the lowest of fewer scores says nothing about a floor
_SURE = 0.5  # a detector that scores above this and misses nothing shows no sign of a floor


def find_score_floor(
    detector: nn.Module, records: Iterable[Records], threshold: float, *, misses_objects: bool
) -> ScoreFloor | None:
    """Give the floor if it matters: if it is higher than usual, or lies above the threshold.

    It warns of a threshold below a floor that is one of the detector's settings.

    Args:
        misses_objects: Whether some object has no detection at any score, clean or attacked.
    """
    scores = [each.detection_scores for each in records]
    lowest = min((own.min().item() for own in scores if len(own)), default=math.inf)
    setting = _score_thresh(detector)
    # Code around a network may rescale its scores, and then the setting isn't the floor.
    is_obeyed = reaches(np.array(lowest), setting)
    if is_obeyed and setting > threshold:
        warn(
            f"threshold={threshold:g} lies below the detector's own score_thresh of {setting:g}, "
            f"so the figures at the threshold are those at {setting:g}. Lower that setting to "
            "count its weaker detections."
        )
    if is_obeyed and setting > min(_USUAL_FLOOR, threshold):
        return ScoreFloor(score=setting, source="settings")

    if _is_stock_model(detector) or sum(map(len, scores)) < _FEWEST_DETECTIONS:
        return None
    if lowest > _SURE and not misses_objects:
        return None
    # The lowest score lies a little above the floor, and so it is rounded down.
    seen = math.floor(round(100 * lowest, 4)) / 100
    if seen >= 2 * _USUAL_FLOOR or seen > threshold:
        return ScoreFloor(score=seen, source="detections")
    return None


def _is_stock_model(detector: nn.Module) -> bool:
    """Whether only its library's code makes the detections, so that it hides no further floor."""
    while isinstance(detector, InFront):
        detector = detector.inner
    return isinstance(detector, ByParts) and not detector.alterations()


def _score_thresh(detector: nn.Module) -> float:
    """Give torchvision's setting, behind any wrapper or defence, or 0 for another detector."""
    # A region proposal network has a `score_thresh` too, but no `detections_per_img`.
    last_stages = [each for each in detector.modules() if hasattr(each, "detections_per_img")]
    settings = [getattr(each, "score_thresh", None) for each in last_stages]
    return min((float(each) for each in settings if isinstance(each, int | float)), default=0.0)
