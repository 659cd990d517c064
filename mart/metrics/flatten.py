"""Nested metric results to flat keys."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from mart.types import Figures


def flatten_metrics(metrics: Mapping[Any, object], prefix: str = "") -> Figures:
    """Join nested keys with `/`, one float each. A vector's entries are keyed by position.

    Raises:
        ValueError: If two entries flatten to the same key.
    """
    flat: Figures = {}
    for key, value in _leaves(metrics, prefix.rstrip("/")):
        if key in flat:
            raise ValueError(f"Two metrics flatten to the key {key!r}. Rename one of them.")
        flat[key] = value
    return flat


def _leaves(value: Any, key: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(item, f"{key}/{name}" if key else str(name))
    else:
        yield key, float("nan") if value is None else float(value)
