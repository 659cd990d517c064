"""Refuse a guessed order of classes where the detector clearly has another.

Each object that the detector finds votes, with its score, for the label that it was found under.
If the objects of a class steadily vote for another label than their own, the guess is wrong.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from mart.data.classes import ClassNames, labels_by_name
from mart.errors import UserError, first_few
from mart.evaluation.guesses.trial import FIRST_PICTURES, MOST_PICTURES, Observation, Trial

# Sums of scores against the guess: enough to look at more pictures, and enough to refuse it.
_DOUBT = 1.0
_PROOF = 3.0
_CLEAR_SHARE = 0.75  # of a class's scores that one label must have
_FOUND_SHARE = 0.25  # of a class's objects that must be found under that label
_CONFIDENT = 0.5  # the mean score of those

# For each label that the guess gives a class, the detector's labels with their summed scores.
Votes = Mapping[int, Mapping[int, float]]


def require_right_order(trial: Trial) -> None:
    names, guessed = _guess(trial)
    if len(names) < 2:
        return
    if not _raises_doubt(trial.observe_first(FIRST_PICTURES), names, guessed):
        return
    observations = trial.observe_first(MOST_PICTURES)
    if _evidence(observations, names, guessed, fewest_pictures=min(2, len(observations))) < _PROOF:
        return
    votes = _votes(observations, guessed)
    pairs = [(guessed[each.category], each.label) for seen in observations for each in seen.matches]
    names += [None] * (max(label for _, label in pairs) - len(names))
    moves = _best_moves(votes, len(names))
    order = [names[old - 1] for old in sorted(moves, key=moves.__getitem__)]
    if trial.detector.may_lack_background and trial.detector.class_count == len(order) - 1:
        order.insert(0, order.pop())  # the class that has no label is what it took for background
    missed = set(guessed) - votes.keys()
    unseen = [name for label, name in enumerate(names, start=1) if name and label in missed]
    raise UserError(
        "The weights carry no class names, and the order taken from the data names "
        f"{sum(old == label for old, label in pairs)} of {len(pairs)} found objects rightly. "
        f"Another names {sum(moves[old] == label for old, label in pairs)}. Add "
        f'"model.class_names=[{",".join(map(_as_argument, order))}]" (in Python: class_names=).'
        + (f" It found no {first_few(unseen)}, so check their places." if unseen else "")
    )


def _guess(trial: Trial) -> tuple[ClassNames, Sequence[int]]:
    """Give the names that the detector's labels are taken to have, and each category's label."""
    names = list(trial.detector.class_names or trial.dataset.class_names)
    labels = labels_by_name(trial.dataset.annotations, names)
    return names + [None] * ((trial.detector.class_count or 0) - len(names)), labels


def _raises_doubt(
    observations: Sequence[Observation], names: ClassNames, guessed: Sequence[int]
) -> bool:
    """The first pictures may show too little of a class to prove anything, yet misname it all."""
    matches = [match for seen in observations for match in seen.matches]
    misnamed = sum(each.score for each in matches if each.label != guessed[each.category])
    if misnamed >= max(_PROOF, _CLEAR_SHARE * sum(each.score for each in matches)):
        return True
    return _evidence(observations, names, guessed, fewest_pictures=1) >= _DOUBT


def _votes(observations: Sequence[Observation], guessed: Sequence[int]) -> Votes:
    votes: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for seen in observations:
        for match in seen.matches:
            votes[guessed[match.category]][match.label] += match.score
    return dict(votes)


def _evidence(
    observations: Sequence[Observation],
    names: ClassNames,
    guessed: Sequence[int],
    *,
    fewest_pictures: int,
) -> float:
    """Sum the scores that speak for another order, and leave out a weak detector's mistakes.

    A weak detector gives several classes one label, or one class several, or finds few of the
    objects. `own` is the label that the guess gives a class, and its favourite the one with most
    votes, which must come from at least `fewest_pictures`.
    """
    votes = _votes(observations, guessed)
    favourite = {own: max(labels, key=labels.__getitem__) for own, labels in votes.items()}
    claims = Counter(favourite.values())
    objects = Counter(guessed[category] for seen in observations for category in seen.objects)
    scores: dict[int, list[float]] = defaultdict(list)  # of each class, under its favourite
    pictures: dict[int, set[int]] = defaultdict(set)
    for number, seen in enumerate(observations):
        for match in seen.matches:
            own = guessed[match.category]
            if match.label == favourite[own]:
                scores[own].append(match.score)
                pictures[own].add(number)
    margins = {}  # for each class that clearly has another label, by how much
    for own, label in favourite.items():
        total = sum(votes[own].values())
        margin = (votes[own][label] - _CLEAR_SHARE * total) / (1 - _CLEAR_SHARE)
        is_seen = len(pictures[own]) >= fewest_pictures
        is_found = len(scores[own]) >= _FOUND_SHARE * objects[own]
        if label != own and claims[label] == 1 and margin > 0 and is_seen and is_found:
            margins[own] = margin
    # A sheep may be taken for a cow. It takes a wrong order to misname the cows as well.
    linked = {end for own in margins if favourite[own] in margins for end in (own, favourite[own])}
    confident = [own for own in margins if sum(scores[own]) >= _CONFIDENT * len(scores[own])]
    named_rightly = sum(labels.get(own, 0) for own, labels in votes.items())
    most_are_wrong = sum(margins[own] for own in confident) >= 2 * named_rightly
    named = {label for label, name in enumerate(names, start=1) if name}
    misplaced = [own for own in confident if most_are_wrong or favourite[own] not in named]
    return sum(margins[own] for own in linked.union(misplaced))


def _best_moves(votes: Votes, count: int) -> dict[int, int]:
    """Give each label of the guess its new one, the strongest pairs first."""
    pairs = [(mass, old, new) for old, labels in votes.items() for new, mass in labels.items()]
    moves: dict[int, int] = {}
    free = set(range(1, count + 1))
    staying = [(0.0, label, label) for label in sorted(free)]
    for _, old, new in sorted(pairs, reverse=True) + staying:
        if old not in moves and new in free:
            moves[old] = new
            free.remove(new)
    displaced = [label for label in range(1, count + 1) if label not in moves]
    return moves | dict(zip(displaced, sorted(free), strict=True))


def _as_argument(name: str | None) -> str:
    if name is None:
        return "null"
    return name if re.fullmatch(r"[A-Za-z_][\w -]*", name, re.ASCII) else repr(name)
