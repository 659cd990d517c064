"""Refuse a guessed input size where the detector works far better at another."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from mart.detectors import Adapter, HuggingFaceDetector, YoloDetector
from mart.detectors.adapters.temporary import with_attributes
from mart.errors import UserError
from mart.evaluation.guesses.trial import FIRST_PICTURES, Look, Trial

Sides = tuple[int, int]  # `min_size` and `max_size`

# Shares of the objects that are found: that which raises no doubt, and the least of a better size.
_NO_DOUBT, _ENOUGH = 0.5, 0.4
_FAR_BETTER, _FEWEST_MORE = 1.5, 4  # times the score, and so many more objects
_SMALLEST, _LARGEST = 48, 1400  # of the `min_size`s that are tried
_PICTURES, _OBJECTS_IN_A_GLANCE = 12, 4


def require_right_size(trial: Trial) -> None:
    own = _sides(trial.detector)
    if own is None or not trial.pictures:
        return
    first = trial.looks(FIRST_PICTURES)
    if _share(first) >= _NO_DOUBT:
        return
    glance = 1
    while glance < len(first) and _objects(first[:glance]) < _OBJECTS_IN_A_GLANCE:
        glance += 1
    rivals: dict[Sides, list[Look]] = {sides: [] for sides in _other_sides(own, first[0])}
    # Only the sizes that do better see more pictures, so a right size costs few passes.
    for count, kept in ((glance, 2), (FIRST_PICTURES, 1), (_PICTURES, 1)):
        for sides, looks in rivals.items():
            looks += _looks_at(trial, sides, trial.pictures[len(looks) : count])
        better = [sides for sides in rivals if _is_promising(rivals[sides], trial.looks(count))]
        if not better:
            return
        better.sort(key=lambda sides: _score(rivals[sides]), reverse=True)
        rivals = {sides: rivals[sides] for sides in better[:kept]}
    ((best, looks),) = rivals.items()
    now, then = _found(trial.looks(_PICTURES)), _found(looks)
    is_far_better = _score(looks) >= _FAR_BETTER * _score(trial.looks(_PICTURES))
    if is_far_better and then >= now + _FEWEST_MORE and _share(looks) >= _ENOUGH:
        raise UserError(
            "The weights don't say at which size they were trained. At "
            f"{_as_arguments(trial.detector, own)} they find {now} of {_objects(looks)} "
            f"objects, and at {_as_arguments(trial.detector, best)} they find {then}. Set the size "
            "that they were trained at, or either of these (in Python: save the model's image "
            "processor beside it)."
        )


def _is_promising(looks: Sequence[Look], at_own_size: Sequence[Look]) -> bool:
    return _score(looks) > _score(at_own_size) and _share(looks) >= _ENOUGH / 2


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


def _looks_at(trial: Trial, sides: Sides, pictures: Sequence[int]) -> list[Look]:
    try:
        with _resized(trial.detector, sides):
            return [trial.look_at(index) for index in pictures]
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


def _score(looks: Sequence[Look]) -> float:
    """As `_share`, with each object counted by its score, which follows the mAP more closely."""
    labelled = [look for look in looks if look.objects]
    scores = [sum(each.score for each in look.matches) / len(look.objects) for look in labelled]
    return sum(scores) / max(len(scores), 1)
