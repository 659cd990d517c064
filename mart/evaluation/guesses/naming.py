"""Name the classes of a detector that carries no names, and test what was guessed of it."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from mart.class_names import match_names
from mart.data import CocoDetection
from mart.data.classes import ClassNames, Numbering, names_for_unnamed_head, numberings_of
from mart.detectors.adapter import Adapter
from mart.detectors.adapters.any_module import Wrapped
from mart.errors import UserError
from mart.evaluation.guesses.carried_names import take_carried_names
from mart.evaluation.guesses.class_order import require_right_order
from mart.evaluation.guesses.input_size import require_right_size
from mart.evaluation.guesses.trial import FIRST_PICTURES, MOST_PICTURES, Observation, Trial
from mart.evaluation.samples import Samples
from mart.evaluation.splits import Split


def name_after_data(
    detector: Adapter,
    dataset: CocoDetection | Samples,
    mapped: Collection[str] = (),
    device: torch.device | None = None,
) -> None:
    """Give the detector the names that its results, or its head and the data's categories suggest.

    Args:
        mapped: The detector's classes that a class map names.
        device: Where a detector without weights, such as a function, takes its pictures.
    """
    take_carried_names(detector, dataset, mapped, device)
    if detector.results_carry_names:
        return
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
        detector.name_classes(_names_for_own_code(detector, dataset, device))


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
    assert isinstance(dataset, CocoDetection | Samples)
    names = detector.class_names
    if detector.has_hidden_head and names:
        if detector.first_label is None:
            _choose_numbering(detector, dataset, [Numbering(1, names), Numbering(0, names)])
        return
    size = size or detector.guesses_size
    # Plain data may have only labels.
    order = order and bool(dataset.class_names) and not detector.results_carry_names
    if not (order or size):
        return
    trial = Trial(detector, dataset, device)
    if size:
        require_right_size(trial)
    if order:
        require_right_order(trial)


def _names_for_own_code(
    detector: Adapter, dataset: CocoDetection | Samples, device: torch.device | None
) -> ClassNames:
    """A function shows no head. Its labels are the categories' positions, unless ids fit better."""
    options = [list(dataset.class_names)]
    for first, names in numberings_of(dataset.annotations):
        if first == 1 and names not in options:
            options.append(names)
    if len(options) == 1 or not isinstance(detector, Wrapped):
        return options[0]
    trial = Trial(detector, dataset, device)
    fits = [_fit(names, trial.observe_first(FIRST_PICTURES), dataset) for names in options]
    if fits.count(max(fits)) > 1:
        fits = [_fit(names, trial.observe_first(MOST_PICTURES), dataset) for names in options]
    return options[fits.index(max(fits))]


def _choose_numbering(
    detector: Adapter, dataset: CocoDetection | Samples, numberings: Sequence[Numbering]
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
    fits = [_fit_of_head(each, observations, dataset) for each in numberings]
    if fits.count(max(fits)) > 1 and any(seen.matches for seen in observations):
        observations = trial.observe_first(MOST_PICTURES)
        fits = [_fit_of_head(each, observations, dataset) for each in numberings]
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


def _fit_of_head(
    numbering: Numbering, observations: Sequence[Observation], dataset: CocoDetection | Samples
) -> tuple[float, int]:
    """Rate a numbering by observations whose labels are the network's own plus 1."""
    first, names = numbering
    if first == 0 and not any(1 in seen.labels for seen in observations):
        return -1.0, 0  # nothing shows that the file uses its label 0
    return _fit([*[None] * first, *names], observations, dataset)


def _fit(
    names: ClassNames, observations: Sequence[Observation], dataset: CocoDetection | Samples
) -> tuple[float, int]:
    """Rate names for labels 1, 2, ...: the scores of the objects named rightly, then the count of
    the detections that have a name.
    """
    labels = match_names([category.name for category in dataset.annotations.categories], names)
    matches = (match for seen in observations for match in seen.matches)
    right = sum(match.score for match in matches if match.label == labels[match.category] != 0)
    named = {label for label, name in enumerate(names, start=1) if name}
    return right, sum(label in named for seen in observations for label in seen.labels)
