"""Refuse a guessed input size where the detector works far better at another."""

import math
from collections.abc import Sequence

from mart.detectors.adapter import InputSize, Sides
from mart.errors import UserError
from mart.evaluation.guesses.trial import FIRST_PICTURES, Observation, Trial

# If the guessed size finds this share of the objects, no other is tried.
_NO_DOUBT = 0.5
# To count as far better, another size must find this share of the objects, have this many times
# the score, and find this many more objects.
_ENOUGH = 0.4
_FAR_BETTER = 1.5
_FEWEST_MORE = 4
# The range of the `min_size`s that are tried.
_SMALLEST = 48
_LARGEST = 1400
_OBJECTS_IN_FIRST_ROUND = 4
_PICTURES_IN_LAST_ROUND = 12


def require_right_size(trial: Trial) -> None:
    size = trial.detector.input_size
    if size is None or not trial.pictures:
        return
    if _share(trial.observe_first(FIRST_PICTURES)) >= _NO_DOUBT:
        return
    best = _best_other_size(trial, size)
    if best is None:
        return
    sides, other = best
    own = trial.observe_first(_PICTURES_IN_LAST_ROUND)
    scores_higher = _score(other) >= _FAR_BETTER * _score(own)
    finds_more = _found(other) >= _found(own) + _FEWEST_MORE
    if scores_higher and finds_more and _share(other) >= _ENOUGH:
        raise UserError(
            "The weights don't say at which size they were trained. At "
            f"{_as_arguments(size, size.sides)} they find {_found(own)} of {_objects(other)} "
            f"objects, and at {_as_arguments(size, sides)} they find {_found(other)}. Set the size "
            "that they were trained at, or either of these (in Python: save the model's image "
            "processor beside it)."
        )


def _best_other_size(trial: Trial, size: InputSize) -> tuple[Sides, list[Observation]] | None:
    """Try other sizes in three rounds, and give the winner if it beats the guess in each.

    Only the sizes that do better see more pictures, so a right guess costs few passes.
    """
    first = trial.observe_first(FIRST_PICTURES)
    fewest = 1
    while fewest < len(first) and _objects(first[:fewest]) < _OBJECTS_IN_FIRST_ROUND:
        fewest += 1
    tried: dict[Sides, list[Observation]] = {
        sides: [] for sides in _other_sides(size.sides, first[0])
    }
    for pictures, kept in ((fewest, 2), (FIRST_PICTURES, 1), (_PICTURES_IN_LAST_ROUND, 1)):
        for sides, observations in tried.items():
            observations += _observe_resized(
                trial, size, sides, trial.pictures[len(observations) : pictures]
            )
        better = [
            sides for sides in tried if _is_promising(tried[sides], trial.observe_first(pictures))
        ]
        if not better:
            return None
        better.sort(key=lambda sides: _score(tried[sides]), reverse=True)
        tried = {sides: tried[sides] for sides in better[:kept]}
    (winner,) = tried.items()
    return winner


def _is_promising(observations: Sequence[Observation], at_own_size: Sequence[Observation]) -> bool:
    return _score(observations) > _score(at_own_size) and _share(observations) >= _ENOUGH / 2


def _other_sides(own: Sides, seen: Observation) -> list[Sides]:
    """Give the picture's own size, and the guess doubled or halved several times."""
    longer = max(seen.size)
    native = (longer, longer) if own[0] == own[1] else (min(seen.size), longer)
    others = [(round(own[0] * 2.0**n), round(own[1] * 2.0**n)) for n in range(-5, 6) if n]
    others = [each for each in others if _SMALLEST <= each[0] <= _LARGEST]
    # Enlarging takes long, and is seldom what a large size lacks.
    others = [each for each in others if each[0] <= max(own[0], native[0], _LARGEST // 2)]
    if native[0] > _LARGEST or _are_near(native, own):
        return others
    return [native, *(each for each in others if not _are_near(each, native))]


def _are_near(first: Sides, second: Sides) -> bool:
    return abs(math.log2(first[0] / second[0])) < 0.3


def _observe_resized(
    trial: Trial, size: InputSize, sides: Sides, pictures: Sequence[int]
) -> list[Observation]:
    try:
        with size.changed_to(sides):
            return [trial.observe(index) for index in pictures]
    except UserError:
        raise
    except (RuntimeError, ValueError):  # some models take only certain sizes
        return []


def _as_arguments(size: InputSize, sides: Sides) -> str:
    longer = f"model.max_size={sides[1]}"
    return f"model.min_size={sides[0]} {longer}" if size.has_min_size else longer


def _objects(observations: Sequence[Observation]) -> int:
    return sum(len(seen.objects) for seen in observations)


def _found(observations: Sequence[Observation]) -> int:
    return sum(len(seen.matches) for seen in observations)


def _share(observations: Sequence[Observation]) -> float:
    """Give the share of found objects, as a mean over pictures, so that no one crowd decides."""
    shares = [len(seen.matches) / len(seen.objects) for seen in observations if seen.objects]
    return sum(shares) / max(len(shares), 1)


def _score(observations: Sequence[Observation]) -> float:
    """As `_share`, with each object counted by its score, which follows the mAP more closely."""
    labelled = [seen for seen in observations if seen.objects]
    scores = [sum(each.score for each in seen.matches) / len(seen.objects) for seen in labelled]
    return sum(scores) / max(len(scores), 1)
