"""Name the classes of a detector that carries no names, and test what was guessed of it."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from mart.data import CocoDetection
from mart.data.classes import Numbering, names_for_unnamed_head, numberings_of
from mart.detectors.adapter import Adapter
from mart.errors import UserError
from mart.evaluation.guesses.class_order import require_right_order
from mart.evaluation.guesses.input_size import require_right_size
from mart.evaluation.guesses.trial import FIRST_PICTURES, MOST_PICTURES, Observation, Trial
from mart.evaluation.splits import Split


def name_after_data(
    detector: Adapter, dataset: CocoDetection, mapped: Collection[str] = ()
) -> None:
    """Give the detector the names that its head and the data's categories suggest.

    Args:
        mapped: The detector's classes that a class map names.
    """
    if detector.class_count is not None:
        names = names_for_unnamed_head(
            dataset.annotations,
            detector.class_count + 1,
            may_lack_background=detector.may_lack_background,
            mapped=mapped,
        )
        detector.name_classes(names)
    elif dataset.unlabelled:
        raise UserError(
            "Pictures without labels need the detector's model.class_names=[...] (in Python: "
            "class_names=)."
        )
    elif detector.has_hidden_head:
        trial = _choose_numbering(detector, dataset, numberings_of(dataset.annotations, mapped))
        if not mapped:
            require_right_order(trial)
    else:
        detector.name_classes(dataset.class_names)


def try_guesses(
    detector: Adapter,
    dataset: CocoDetection | Split,
    *,
    order: bool,
    size: bool = False,
    device: torch.device | None = None,
) -> None:
    """Refuse a guess that a few of the pictures show to be wrong. With no guess, nothing runs.

    Args:
        order: The detector's labels are only taken to have the data's names.
        size: The weights didn't bring their input size, and nobody chose one.
        device: Where a detector without weights, such as a function, takes its pictures.
    """
    if detector.has_hidden_head and isinstance(dataset, CocoDetection):
        names = detector.class_names
        if detector.first_label is None and names:
            _choose_numbering(detector, dataset, [Numbering(1, names), Numbering(0, names)])
        return
    size = size or detector.guesses_size
    order = order and bool(dataset.class_names)  # plain data may have only labels
    if not (order or size):
        return
    trial = Trial(detector, dataset, device)
    if size:
        require_right_size(trial)
    if order:
        require_right_order(trial)


def _choose_numbering(
    detector: Adapter, dataset: CocoDetection, numberings: Sequence[Numbering]
) -> Trial:
    """Give a detector with a hidden head the numbering that best explains its labels.

    Gives the trial, with its observations under the chosen labels.
    """
    given = detector.class_names
    # So that no label is dropped during the trial. Each then arrives as the network's own plus 1.
    detector.class_names = None
    detector.first_label = 0
    trial = Trial(detector, dataset)
    observations = trial.observe_first(FIRST_PICTURES)
    fits = [_fit(each, observations, dataset) for each in numberings]
    if fits.count(max(fits)) > 1 and any(seen.matches for seen in observations):
        observations = trial.observe_first(MOST_PICTURES)
        fits = [_fit(each, observations, dataset) for each in numberings]
    first, names = numberings[fits.index(max(fits))]
    highest = max((label - first for seen in observations for label in seen.labels), default=0)
    if given and highest > len(names):
        raise UserError(
            f"The ONNX model gave the label {highest + first - 1}, but has only {len(names)} class "
            "names. Name each of its labels with model.class_names=[...] (in Python: class_names=)."
        )
    detector.first_label = first
    detector.name_classes(names)
    for number, seen in enumerate(observations):
        matches = [replace(each, label=each.label - first) for each in seen.matches]
        named = [each for each in matches if 0 < each.label <= len(names)]
        trial.seen[number] = replace(seen, matches=named)
    return trial


def _fit(
    numbering: Numbering, observations: Sequence[Observation], dataset: CocoDetection
) -> tuple[float, int]:
    """Rate a numbering: the scores of the objects named rightly, then the detections named."""
    first, names = numbering
    labels = [label for seen in observations for label in seen.labels]
    if first == 0 and 1 not in labels:  # nothing shows that the file uses its label 0
        return -1.0, 0
    name_of = {first + n: name.casefold() for n, name in enumerate(names, start=1) if name}
    categories = dataset.annotations.categories
    right = sum(
        match.score
        for seen in observations
        for match in seen.matches
        if name_of.get(match.label) == categories[match.category].name.casefold()
    )
    return right, sum(label in name_of for label in labels)
