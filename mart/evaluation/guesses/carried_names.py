"""Name the classes of a function or module whose results name them, as a YOLO's `Results` do."""

from collections.abc import Collection

import torch

from mart.class_names import match_names
from mart.data import CocoDetection
from mart.detectors.adapter import Adapter
from mart.detectors.adapters.any_module import Wrapped
from mart.detectors.adapters.outputs import OTHER_CLASSES
from mart.detectors.adapters.result_forms import Found, read_results
from mart.errors import UserError, first_few
from mart.evaluation.guesses.trial import MOST_PICTURES, Trial, own_results
from mart.evaluation.samples import Samples
from mart.types import DetectorOutput

_MOST_WITHOUT_RESULTS = 8  # pictures, in search of one in which it finds something


def take_carried_names(
    detector: Adapter,
    dataset: CocoDetection | Samples,
    mapped: Collection[str] = (),
    device: torch.device | None = None,
) -> None:
    """Give the detector the names that its results carry. If they carry none, it keeps none.

    Args:
        mapped: The detector's classes that a class map names.
    """
    if not isinstance(detector, Wrapped):
        return
    trial = Trial(detector, dataset, device)
    found = _first_results(trial)
    own = [category.name for category in dataset.annotations.categories]
    if found is None or not (found.all_names or (found.names and own)):
        return
    detector.results_carry_names = True
    if found.all_names:
        detector.name_classes(found.all_names)
        return
    # Only what it finds is named, so its whole list of classes is unknown.
    names = list(dict.fromkeys([*own, *mapped]))
    if not mapped:
        _require_the_datas_words(trial, names)
    detector.name_classes([*names, OTHER_CLASSES])


def _first_results(trial: Trial) -> Found | None:
    """Give the first results that show whether they carry names."""
    for index in trial.pictures[:_MOST_WITHOUT_RESULTS] or [0]:
        found = _results(trial, index)
        if found is None or found.all_names or found.names or len(found.boxes):
            return found
    return None


def _results(trial: Trial, index: int) -> Found | None:
    given = own_results(trial.detector, trial.dataset[index][0], trial.device)
    return None if isinstance(given, DetectorOutput) else read_results(given, 1)[0]


def _require_the_datas_words(trial: Trial, names: list[str]) -> None:
    """Refuse a detector that finds the objects of a class, but only ever under another word."""
    carried: dict[str, None] = {}
    unnamed = set(range(len(names)))
    for index in trial.pictures:
        found = _results(trial, index)
        carried |= dict.fromkeys(found.names or []) if found else {}
        unnamed -= {label - 1 for label in match_names(list(carried), names)}
        if not unnamed:
            return
    labels = match_names(list(carried), names)
    others = [name for name, label in zip(carried, labels, strict=True) if not label]
    if not others:
        return
    trial.detector.name_classes([*names, *others, OTHER_CLASSES])
    for seen in trial.observe_first(MOST_PICTURES):
        for match in seen.matches:
            if match.category in unnamed and 0 < match.label - len(names) <= len(others):
                own, other = names[match.category], others[match.label - len(names) - 1]
                raise UserError(
                    f"The detector calls the data's {own} {other}, and never {own}. Its classes "
                    f"({first_few(carried, 6)}) match the data's by name. Rename them, or say "
                    f"which count as which with model.class_map={{{own}:[{other}]}}. If it has a "
                    f"class {own} too, list all in model.class_names=[...] (in Python: "
                    "class_names=)."
                )
