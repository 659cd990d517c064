"""The `data` that `mart.evaluate` is given, as a `Split`."""

import copy
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from mart.data import CocoDetection
from mart.detectors.adapter import Adapter
from mart.errors import UserError
from mart.evaluation.guesses.carried_names import take_carried_names
from mart.evaluation.guesses.naming import name_after_data
from mart.evaluation.guesses.trial import own_results
from mart.evaluation.samples import ALPHA_ADVICE, Samples
from mart.evaluation.splits import AnnotatedSplit, Split


def split_for(
    data: Any, detector: Adapter, device: torch.device | None = None
) -> tuple[Split, dict[int, str] | None]:
    """Give the data under the detector's labels, and the names of the labels that are scored.

    Args:
        detector: It is given class names, if it has none and its results or the data show them.
        device: Where a detector without weights, such as a function, takes its pictures.
    """
    data = _own_copy(data, detector)
    if not isinstance(data, CocoDetection):
        samples = _as_samples(data, detector, device)
        return samples, samples.scored_names or None
    in_id_order = data.class_names == [category.name for category in data.annotations.categories]
    if detector.class_names is None and in_id_order:
        name_after_data(detector, data, device=device)
    elif detector.class_names is None:
        take_carried_names(detector, data, device=device)
    data.use_class_names(detector.class_names or data.class_names)
    return AnnotatedSplit(data), {n: each.name for n, each in data.categories_by_label.items()}


def _as_samples(data: Any, detector: Adapter, device: torch.device | None) -> Samples:
    samples = Samples(data, detector.class_names)
    if samples.channels == 4:
        _require_depth_detector(detector, samples, device)
    if detector.class_names is not None:
        return samples
    if not _has_the_detectors_labels(samples, detector):
        name_after_data(detector, samples, device=device)
    else:
        take_carried_names(detector, samples, device=device)
    samples.use_class_names(detector.class_names or _own_names(samples))
    return samples


def _own_names(samples: Samples) -> list[str | None]:
    by_number = {each.number: each.name for each in samples.annotations.categories}
    return [by_number.get(label) for label in range(1, max(by_number, default=0) + 1)]


def _has_the_detectors_labels(samples: Samples, detector: Adapter) -> bool:
    """Whether the data's numbers are taken as they are, for a detector without names."""
    numbers = [each.number for each in samples.annotations.categories]
    if not numbers:
        return True
    if samples.annotations.ids_are_ours or numbers[0] < 1:
        return False
    stated = [each for each in samples.datasets if not isinstance(each, CocoDetection)]
    if any(getattr(each, "class_names", None) is not None for each in stated):
        return True
    fits_the_head = detector.class_count in (None, len(numbers)) and not detector.has_hidden_head
    return fits_the_head and numbers[-1] == len(numbers)


def _require_depth_detector(
    detector: Adapter, samples: Samples, device: torch.device | None
) -> None:
    """Only the detector can tell depth from alpha, by taking it."""
    image, _ = samples[0]
    try:
        own_results(detector, image, device)
    except Exception as error:
        raise UserError(
            f"The images have a fourth channel, and the detector fails on them ({error}). "
            f"{ALPHA_ADVICE} If it is depth, give a detector that takes depth."
        ) from error


def _own_copy(data: Any, detector: Adapter) -> Any:
    """Give our data sets the detector's `value_range`, and leave the caller's as they are."""
    if isinstance(data, CocoDetection):
        data = copy.copy(data)
        data.follow_value_range(detector.value_range)
    elif isinstance(data, Subset):
        data = copy.copy(data)
        data.dataset = _own_copy(data.dataset, detector)
        data.indices = [int(index) for index in data.indices]  # torchvision takes no other type
    elif isinstance(data, DataLoader):
        data = copy.copy(data)
        vars(data)["dataset"] = _own_copy(data.dataset, detector)  # a loader forbids setting it
    elif isinstance(data, ConcatDataset):
        data = copy.copy(data)
        data.datasets = [_own_copy(part, detector) for part in data.datasets]
    return data
