"""Measure a model that a file describes, before it takes any memory.

A few bytes of config can ask for a network that no machine holds.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mart.errors import UserError

MOST_REPEATS = 1_000  # of one layer
MOST_TENSORS = 20_000
MOST_WEIGHTS = 2_000_000_000
MOST_IN_A_TENSOR = 200_000_000
MOST_OPERATIONS = 500_000
_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}
_FACTORIES |= {Tensor.clone}  # a layer may be repeated by `copy.deepcopy`


@contextmanager
def dry_build(source: str) -> Iterator[None]:
    """Inside the block, tensors have shapes and no values, and too many of them are an error.

    Args:
        source: What describes the model, as the subject of that error's sentence.
    """
    with (
        torch.random.fork_rng([]),
        warnings.catch_warnings(action="ignore"),
        torch.device("meta"),
        _Counting(source),
    ):
        yield


class _Counting(TorchFunctionMode):
    def __init__(self, source: str) -> None:
        self._source = source
        self._tensors = 0
        self._weights = 0
        self._operations = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._operations += 1
        if self._operations > MOST_OPERATIONS:
            raise UserError(f"{self._source} asks for over {MOST_OPERATIONS:,} operations.")
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.numel() > MOST_IN_A_TENSOR:
            raise UserError(
                f"{self._source} asks for a tensor of {tuple(result.shape)}, and the limit is "
                f"{MOST_IN_A_TENSOR:,} values."
            )
        if func in _FACTORIES:
            self._tensors += 1
            self._weights += result.numel()
            if self._tensors > MOST_TENSORS or self._weights > MOST_WEIGHTS:
                raise UserError(
                    f"{self._source} asks for over {MOST_TENSORS:,} tensors or "
                    f"{MOST_WEIGHTS:,} weights."
                )
        return result
