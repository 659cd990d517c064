"""Refuse a guessed input size where the detector works far better at another."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from mart.detectors import Adapter, HuggingFaceDetector, YoloDetector
from mart.detectors.temporary import with_attributes
from mart.errors import UserError
from mart.evaluation.trial import FIRST_PICTURES, Look, Trial

Sides = tuple[int, int]  # `min_size` and `max_size`

_ENOUGH = 0.4  # the share of found objects that raises no doubt
_FAR_BETTER, _FEWEST_MORE = 2, 4  # times as many objects, and so many more
_SMALLEST, _LARGEST = 48, 1400  # of the `min_size`s that are tried
_PICTURES, _OBJECTS_IN_A_GLANCE = 12, 4


def require_right_size(trial: Trial) -> None:
    own = _sides(trial.detector)
    if own is None or not trial.pictures:
        return
    first = trial.looks(FIRST_PICTURES)
    if _share(first) >= _ENOUGH:
        return
    glance = 1
    while glance < len(first) and _objects(first[:glance]) < _OBJECTS_IN_A_GLANCE:
        glance += 1
    others = _other_sides(own, first[0])
    found = {sides: _found(_looks_at(trial, sides, glance)) for sides in others}
    promising = [sides for sides in others if found[sides] > _found(first[:glance])]
    if not promising:
        return
    best_two = sorted(promising, key=lambda sides: -found[sides])[:2]
    looks = {sides: _looks_at(trial, sides, _PICTURES) for sides in best_two}
    best = max(looks, key=lambda sides: _found(looks[sides]))
    now, then = _found(trial.looks(_PICTURES)), _found(looks[best])
    if then >= max(_FAR_BETTER * now, now + _FEWEST_MORE) and _share(looks[best]) >= _ENOUGH:
        raise UserError(
            "The weights don't say at which size they were trained. At "
            f"{_as_arguments(trial.detector, own)} they find {now} of {_objects(looks[best])} "
            f"objects, and at {_as_arguments(trial.detector, best)} they find {then}. Set the size "
            "that they were trained at, or either of these (in Python: save the model's image "
            "processor beside it)."
        )


def _other_sides(own: Sides, look: Look) -> list[Sides]:
    """The picture's own size, and ours doubled or halved several times."""
    longer = max(look.size)
    native = (longer, longer) if own[0] == own[1] else (min(look.size), longer)
    others = [(round(own[0] * 2.0**n), round(own[1] * 2.0**n)) for n in range(-5, 6) if n]
    others = [each for each in others if _SMALLEST <= each[0] <= _LARGEST]
    # Enlarging takes long, and is seldom what a large size lacks.
    others = [each for each in others if each[0] <= max(own[0], native[0], _LARGEST // 2)]
    if native[0] > _LARGEST or _are_near(native, own):
        return others
    return [native, *(each for each in others if not _are_near(each, native))]


def _are_near(first: Sides, second: Sides) -> bool:
    return abs(math.log2(first[0] / second[0])) < 0.3


def _looks_at(trial: Trial, sides: Sides, count: int) -> list[Look]:
    try:
        with _resized(trial.detector, sides):
            return [trial.look_at(index) for index in trial.pictures[:count]]
    except UserError:
        raise
    except (RuntimeError, ValueError):  # some models take only certain sizes
        return []


def _sides(detector: Adapter) -> Sides | None:
    if isinstance(detector, HuggingFaceDetector):
        return detector.preprocessing.sides
    if isinstance(detector, YoloDetector):
        return detector.max_size, detector.max_size
    transform: Any = getattr(detector.network, "transform", None)
    if getattr(transform, "fixed_size", True) is not None:
        return None
    return transform.min_size[-1], transform.max_size


def _resized(detector: Adapter, sides: Sides) -> AbstractContextManager[None]:
    if isinstance(detector, HuggingFaceDetector):
        return with_attributes(detector.preprocessing, sides=sides)
    if isinstance(detector, YoloDetector):
        return with_attributes(detector, max_size=sides[1])
    return with_attributes(detector.network.transform, min_size=sides[:1], max_size=sides[1])


def _as_arguments(detector: Adapter, sides: Sides) -> str:
    longer = f"model.max_size={sides[1]}"
    return longer if isinstance(detector, YoloDetector) else f"model.min_size={sides[0]} {longer}"


def _objects(looks: Sequence[Look]) -> int:
    return sum(len(look.objects) for look in looks)


def _found(looks: Sequence[Look]) -> int:
    return sum(len(look.matches) for look in looks)


def _share(looks: Sequence[Look]) -> float:
    """The mean over the pictures, so that one crowd of small objects doesn't decide."""
    shares = [len(look.matches) / len(look.objects) for look in looks if look.objects]
    return sum(shares) / max(len(shares), 1)
