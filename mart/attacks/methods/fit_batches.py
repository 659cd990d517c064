"""The batches on which a universal attack is fitted, from whatever data its `fit` is given."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from mart.errors import UserError, warn
from mart.pixels import require_image, to_levels
from mart.runtime.randomness import derive_seed
from mart.types import Batch, Target

Sample: TypeAlias = tuple[Tensor, Target]
# A step takes one batch, or so many single samples, as the command does by default.
_SAMPLES_PER_STEP = 2
_MOST_KEPT_BYTES = 2**30  # of the images of a stream


def going_round(data: Any, seed: int) -> Iterator[Iterable[Any]]:
    """Give round after round of batches or samples. Samples that can be indexed are shuffled."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "fitting order"))
    if isinstance(getattr(data, "dataset", data), Iterator | IterableDataset):
        stream, data = data, []
        yield _keeping(stream, data)
    while True:
        yield _one_round(data, generator)


def useful_batches(
    rounds: Iterable[Iterable[Any]], is_useful: Callable[[Sample], bool]
) -> Iterator[list[Sample]]:
    """Fill batches of the given size with useful samples alone, until a round has none."""
    waiting: list[Sample] = []
    for items in rounds:
        has_useful = False
        for item in items:
            samples = _samples_of(item)
            size = _SAMPLES_PER_STEP if _is_sample(item) else len(samples)
            for sample in filter(is_useful, samples):
                has_useful = True
                waiting.append(sample)
                if len(waiting) >= size:
                    yield waiting
                    waiting = []
        if not has_useful:
            return


def under_labels_of(detector: object, data: Any) -> Any:
    """Match the classes of mart's own data sets to the detector's by name, in a copy."""
    names = getattr(detector, "class_names", None)
    if hasattr(data, "use_class_names"):
        data = copy.copy(data)
        data.follow_value_range(getattr(detector, "value_range", None))
        data.use_class_names(names or data.class_names)
    elif hasattr(data, "dataset"):
        data = copy.copy(data)
        vars(data)["dataset"] = under_labels_of(detector, data.dataset)  # a loader forbids setattr
    elif hasattr(data, "datasets"):
        data = copy.copy(data)
        data.datasets = [under_labels_of(detector, part) for part in data.datasets]
    return data


def _one_round(data: Any, generator: torch.Generator) -> Iterable[Any]:
    can_be_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if can_be_indexed and len(data) and _is_sample(data[0]):
        return (data[index] for index in torch.randperm(len(data), generator=generator).tolist())
    return iter(data)


def _keeping(stream: Iterable[Any], kept: list[Sample | Batch]) -> Iterator[Any]:
    """Go through what may be readable only once, and keep its start for the further rounds."""
    size, count = 0, 0
    for item in stream:
        count += 1
        if size < _MOST_KEPT_BYTES:
            samples = [(_compact(image), copy.copy(target)) for image, target in _samples_of(item)]
            images, targets = [each[0] for each in samples], [each[1] for each in samples]
            size += sum(image.nbytes for image in images)
            kept.append(samples[0] if _is_sample(item) else (images, targets))
        yield item
    if len(kept) < count:
        warn(
            f"The data for the fit is a stream that ended after {count} items, and the fit goes on "
            f"with the first {len(kept)}, which it could keep. Give a data set to use them all."
        )


def _compact(image: Tensor) -> Tensor:
    """Give a copy on the CPU, in 8 bits unless it has depth."""
    if image.is_floating_point() and len(image) == 3:
        require_image(image)
        return to_levels(image.detach()).cpu()
    return image.detach().to("cpu", copy=True)


def _is_sample(item: Any) -> bool:
    return isinstance(item, Sequence) and len(item) == 2 and isinstance(item[1], Mapping)


def _samples_of(item: Any) -> list[Sample]:
    samples = None
    if _is_sample(item):
        samples = [(item[0], item[1])]
    elif isinstance(item, Sequence) and len(item) == 2 and isinstance(item[1], Sequence):
        samples = list(zip(*item, strict=True))
    if samples is None or not all(_is_usable(*sample) for sample in samples):
        raise UserError(
            "fit() takes (image, target) samples, or (images, targets) batches with a list of "
            "targets. An image is a CHW tensor, and a target a dict of the tensors boxes and "
            "labels. mart.evaluate(fit_data=) takes other forms too, and fits the attack itself."
        )
    return samples


def _is_usable(image: object, target: object) -> bool:
    if not isinstance(image, Tensor) or image.ndim != 3 or not isinstance(target, Mapping):
        return False
    return all(isinstance(target.get(key), Tensor) for key in ("boxes", "labels"))
