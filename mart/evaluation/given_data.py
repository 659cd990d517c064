"""The `data` that `mart.evaluate` is given, as a `Split`."""

import copy
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from mart.data import CocoDetection
from mart.detectors.adapter import Adapter
from mart.errors import UserError
from mart.evaluation.guesses.naming import name_after_data
from mart.evaluation.samples import Samples
from mart.evaluation.splits import AnnotatedSplit, Split


def split_for(data: Any, detector: Adapter) -> tuple[Split, dict[int, str] | None]:
    """Give the data under the detector's labels, and the names of the labels that are scored."""
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__") and len(data)):
        raise UserError(
            f"data must be a data set or a list of (image, target), and not empty. This is a "
            f"{type(data).__name__}. Of a DataLoader, give its .dataset."
        )
    data = _own_copy(data, detector)
    if not isinstance(data, CocoDetection):
        samples = Samples(data, detector.class_names)
        return samples, samples.scored_names or None
    in_id_order = data.class_names == [category.name for category in data.annotations.categories]
    if detector.class_names is None and in_id_order:
        name_after_data(detector, data)
    data.use_class_names(detector.class_names or data.class_names)
    return AnnotatedSplit(data), {n: each.name for n, each in data.categories_by_label.items()}


def _own_copy(data: Any, detector: Adapter) -> Any:
    """Give our data sets the detector's `value_range`, and leave the caller's as they are."""
    if isinstance(data, CocoDetection):
        data = copy.copy(data)
        data.follow_value_range(detector.value_range)
    elif isinstance(data, Subset):
        data = copy.copy(data)
        data.dataset = _own_copy(data.dataset, detector)
    elif isinstance(data, ConcatDataset):
        data = copy.copy(data)
        data.datasets = [_own_copy(part, detector) for part in data.datasets]
    return data
