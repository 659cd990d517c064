"""Lists, data sets, loaders and generators, as numbered samples."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    default_collate,
    default_convert,
)

from mart.errors import UserError
from mart.runtime.memory import memory_limit
from mart.runtime.randomness import derive_seed, seeded

_CPU = torch.device("cpu")
_MOST_DRAWS = 10  # for each sample, after which a sampler counts as endless
_INSTEAD = "Give the loader's .dataset, or a Subset of it."


class Container:
    """Gives the samples of `data` one by one, the same at each reading.

    A loader gives those of its data set that it draws from, whatever its batches and their order.
    Each passes through its `collate_fn` alone, so that no sample depends on another.

    Attributes:
        dataset: `data`, or a loader's data set.
    """

    def __init__(self, data: Any) -> None:
        self._loader = data if isinstance(data, DataLoader) else None
        self.dataset = data.dataset if self._loader is not None else data
        self._samples = _indexable(self.dataset)
        self._indices: Sequence[int] = range(len(self._samples))
        if self._loader is not None and not isinstance(self.dataset, IterableDataset):
            self._indices = _drawn_by(self._loader)
        if not self._indices:
            raise UserError(
                "data must be a data set or a list of (image, target), and not empty. A generator "
                "is empty once it has been read."
            )

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> Any:
        index = self._indices[position]
        with seeded(derive_seed("data", index), _CPU):  # for random transforms
            sample = self._samples[index]
            if self._loader is None:
                return sample
            collate: Callable[[Any], Any] = self._loader.collate_fn
            if collate in (default_collate, default_convert):
                return sample
            sample = _copied(sample)  # it may be changed in place, and is read again
            if self._loader.batch_sampler is None:
                return collate(sample)
            batch = collate([sample])
            return sample if batch is sample else _only_sample(batch)

    def origin(self, position: int) -> tuple[Any, int]:
        """Give the innermost data set that a sample comes from, and its index there."""
        return _origin(self.dataset, self._indices[position])


def _origin(dataset: object, index: int) -> tuple[Any, int]:
    if getattr(dataset, "class_names", None) is not None:
        return dataset, index
    if isinstance(dataset, Subset) and len(dataset) == len(dataset.indices):
        return _origin(dataset.dataset, dataset.indices[index])
    if isinstance(dataset, ConcatDataset):
        index %= len(dataset)  # a subset may count from the end
        part = bisect_right(dataset.cumulative_sizes, index)
        starts = [0, *dataset.cumulative_sizes]
        return _origin(dataset.datasets[part], index - starts[part])
    return dataset, index


def _indexable(data: Any) -> Any:
    if isinstance(data, str | Path):
        raise UserError(f"data={data} is a path. Open it with mart.data.CocoDetection.")
    if isinstance(data, Mapping) and list(data) != list(range(len(data))):
        raise UserError(
            f"data is a {type(data).__name__} with the keys {list(data)[:6]}. Give one data set, "
            "or a list of (image, target)."
        )
    has_items = hasattr(data, "__getitem__")
    if has_items and hasattr(data, "__len__") and not isinstance(data, IterableDataset):
        return data
    if has_items or isinstance(data, Iterable):
        return _read_whole(data)
    raise UserError(
        f"data must be a data set, a loader or a list of (image, target). This is a "
        f"{type(data).__name__}."
    )


def _read_whole(stream: Iterable[object]) -> list[object]:
    """Keep all samples in memory, since they are needed more than once."""
    process, samples = psutil.Process(), []
    most_bytes = (process.memory_info().rss + memory_limit()) // 2
    with seeded(derive_seed("data"), _CPU):
        for sample in stream:
            samples.append(_copied(sample))  # a stream may fill one buffer again and again
            if process.memory_info().rss > most_bytes:
                raise UserError(
                    f"data has no index, so it is read whole, and its first {len(samples)} samples "
                    "fill half the free memory. Take fewer with itertools.islice, or give a data "
                    "set with __len__ and __getitem__."
                )
    return samples


def _copied(sample: object) -> Any:
    """Copy a sample. `deepcopy` alone would copy all of a tensor of which it has one row."""
    return tree_map(
        lambda part: part.detach().clone() if isinstance(part, Tensor) else copy.deepcopy(part),
        sample,
    )


def _drawn_by(loader: DataLoader[Any]) -> Sequence[int]:
    """Give the indices that a loader draws from, also those of a last batch that it drops."""
    sampler: Any = loader.sampler
    if loader.batch_sampler is not None:
        sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    if type(sampler) is SequentialSampler:
        return range(len(sampler))
    if type(sampler) is SubsetRandomSampler:
        return [int(index) for index in sampler.indices]
    if type(sampler) is RandomSampler and not sampler.replacement:
        count = len(sampler.data_source)
        if len(sampler) >= count:
            return range(count)
    samples: Any = loader.dataset
    draws, most = [], _MOST_DRAWS * len(samples)
    for seed in range(3):
        with seeded(seed, _CPU):
            drawn = [np.ravel(each) for each in islice(sampler, most + 1)]
        if len(drawn) > most:
            raise UserError(f"The loader's {type(sampler).__name__} draws without end. {_INSTEAD}")
        draws.append({int(index) for batch in drawn for index in batch})
    if getattr(sampler, "replacement", False) or any(each != draws[0] for each in draws):
        raise UserError(
            f"The loader's {type(sampler).__name__} draws other samples each time. {_INSTEAD}"
        )
    return sorted(draws[0])


def _only_sample(batch: Any) -> Any:
    """Take the sample out of a batch of one, whether that lists samples or their parts."""
    if isinstance(batch, list | tuple) and len(batch) > 1:
        return tuple(map(_only_value, batch))
    return _only_value(batch)


def _only_value(values: Any) -> Any:
    if isinstance(values, Mapping):
        return {key: _only_value(each) for key, each in values.items()}
    if isinstance(values, list | tuple) and len(values) == 1:
        return values[0]
    if isinstance(values, Tensor | np.ndarray) and values.ndim > 2 and len(values) == 1:
        return values[0]
    return values
