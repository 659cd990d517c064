"""What a run says while it works: its own notes and warnings, once each, and no library's."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from mart.distributed import global_rank
from mart.errors import MartWarning

# Libraries warning of one another, or advising on choices that were made on purpose.
_NOISY_MODULES = r"(pytorch_lightning|lightning_\w+|torch|torchmetrics|torchvision|transformers)\b"


def say(message: str) -> None:
    if global_rank() == 0:
        tqdm.write(message, file=sys.stdout)
        sys.stdout.flush()


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Print and keep each different `MartWarning`."""
    messages: list[str] = []
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if not issubclass(category, MartWarning):
            show_other(message, category, *place)
        elif str(message) not in messages:
            messages.append(str(message))
            say(f"Warning: {message}")

    for name in ("pytorch_lightning", "lightning_fabric", "huggingface_hub"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=_NOISY_MODULES)
        warnings.filterwarnings("always", category=MartWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield messages
