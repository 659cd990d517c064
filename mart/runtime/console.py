"""What a run says while it works: its own notes and warnings, once each, and no library's."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Never

from tqdm.auto import tqdm

from mart.distributed import global_rank
from mart.errors import MartWarning

# Libraries warning of one another, or advising on choices that were made on purpose.
_NOISY_MODULES = r"(pytorch_lightning|lightning_\w+|torch|torchmetrics|torchvision|transformers)\b"
_SECONDS_BETWEEN_LOG_LINES = 30


def say(message: str) -> None:
    """Print a line on rank 0, above any progress bar."""
    if global_rank() == 0:
        tqdm.write(message, file=sys.stdout)
        sys.stdout.flush()


def progress_bar(
    title: str,
    total: int,
    unit: str,
    *,
    shown: bool = True,
    initial: int = 0,
    smoothing: float = 0.3,
) -> "tqdm[Never]":
    """Make a bar that suits a terminal, a notebook or a log file. Only rank 0 draws it.

    Args:
        smoothing: The weight of the latest updates in the rate. With 0 it is the mean rate.
    """
    is_transient = title == "Validating"  # drawn below the training's bar, and wiped again
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    bar = tqdm if is_watched else _LoggedBar
    return bar(
        desc=title,
        total=total,
        initial=initial,
        unit=unit,
        disable=not shown or global_rank() != 0 or (is_transient and not is_watched),
        leave=not is_transient,
        dynamic_ncols=is_watched,
        miniters=0,
        mininterval=0.2,
        smoothing=smoothing,
    )


class _LoggedBar(tqdm):
    """A log file keeps every redraw. So each is a line, and they come ever more rarely."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(file=io.StringIO(), **settings)  # which takes the cursor's movements

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        print(self, file=sys.stderr, flush=True)
        self.mininterval = min(5 * self.mininterval, _SECONDS_BETWEEN_LOG_LINES)


@contextmanager
def recorded_warnings() -> Iterator[list[MartWarning]]:
    """Keep each different `MartWarning`, and show it as Python would."""
    recorded: list[MartWarning] = []
    show_usually = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if isinstance(message, MartWarning):
            if str(message) in map(str, recorded):
                return
            recorded.append(message)
        show_usually(message, category, *place)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", category=MartWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield recorded


@contextmanager
def collected_warnings() -> Iterator[list[MartWarning]]:
    """Print and keep each different `MartWarning`, and silence the libraries."""
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if issubclass(category, MartWarning):
            say(f"Warning: {message}")
        else:
            show_other(message, category, *place)

    for name in ("pytorch_lightning", "lightning_fabric", "huggingface_hub"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=_NOISY_MODULES)
        warnings.showwarning = show  # type: ignore[assignment]
        with recorded_warnings() as recorded:
            yield recorded
