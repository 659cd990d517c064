"""The errors and warnings that are meant for the user's eyes."""

import signal
import warnings
from collections.abc import Iterable
from itertools import islice

# The first two stop a run; the third, which Windows lacks, asks for a checkpoint.
HANDLED_SIGNALS: list[int] = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)
]
HOW_TO_GET_A_GRADIENT = (
    "To get one, give the torch model from before its export, and keep the pictures, boxes and "
    "scores as torch tensors from end to end: NumPy, lists, PIL and ONNX lose the gradient."
)


class UserError(ValueError):
    """A mistake in the config, data, weights or device: one message and exit code 2."""


class Interrupted(BaseException):
    """A signal stopped the run. Not an `Exception`, so that no handler swallows it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number


class RankFailed(RuntimeError):
    """One of the processes that the command started has ended without finishing."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class MartWarning(UserWarning):
    """Something that may change how a figure should be read. Runs store these in their results.

    Attributes:
        false_figures_of: The attack whose figures this warning calls false, or `clean` for all
            test figures. Such figures are marked in reports, and fail the gate.
    """

    def __init__(self, message: str, false_figures_of: str | None = None) -> None:
        super().__init__(message)
        self.false_figures_of = false_figures_of


def warn(message: str, *, false_figures_of: str | None = None) -> None:
    warnings.warn(MartWarning(message, false_figures_of), stacklevel=2)


def first_few(items: Iterable[object], count: int = 3) -> str:
    """List the first items for a message."""
    shown = [str(item) for item in islice(items, count + 1)]
    return ", ".join(shown[:count]) + (", ..." if len(shown) > count else "")


def require_int(key: str, value: object, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise UserError(f"{key}={value} must be a whole number, {minimum} or more.")
    return value


def require_number(key: str, value: object, *, maximum: float = float("inf")) -> float:
    """Check for a finite number from 0 to `maximum`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not 0 <= value <= maximum
        or value == float("inf")
    ):
        allowed = "0 or more" if maximum == float("inf") else f"from 0 to {maximum:g}"
        raise UserError(f"{key}={value} must be a number, {allowed}.")
    return value


def require_choice(key: str, value: object, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise UserError(f"{key}={value} is unknown. Choose from: {', '.join(choices)}.")
    return value
