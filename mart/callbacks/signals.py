"""SIGTERM and Ctrl-C stop a run where it can be resumed; SIGUSR1 asks for a checkpoint."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pytorch_lightning import Callback, Trainer

from mart.errors import HANDLED_SIGNALS, Interrupted


class Signals(Callback):
    """During training a signal only sets a flag, which the checkpoint writer reads after the step.

    At any other time everything is already on the disk, and the run stops at once.

    Args:
        on_saved: Called after SIGUSR1, as soon as the run could go on from the disk.

    Attributes:
        stop: The number of the signal that asked the run to stop, or 0.
        save: Whether SIGUSR1 has asked for a checkpoint.
    """

    def __init__(self, on_saved: Callable[[], None] | None = None) -> None:
        self.on_saved = on_saved or (lambda: None)
        self.stop = 0
        self.save = False
        self._deferring = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Handle the signals inside the block, and put the earlier handlers back afterwards."""
        earlier = self._install()
        try:
            yield
        except Exception as error:
            if self.stop:  # another rank left first, and took its collectives with it
                raise Interrupted(self.stop) from error
            raise
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def on_train_start(self, trainer: Trainer, pl_module: object) -> None:
        self._defer(True)

    def on_validation_start(self, trainer: Trainer, pl_module: object) -> None:
        self._defer(False)

    def on_validation_end(self, trainer: Trainer, pl_module: object) -> None:
        self._defer(trainer.state.fn == "fit")

    def on_fit_end(self, trainer: Trainer, pl_module: object) -> None:
        self._defer(False)

    def on_test_start(self, trainer: Trainer, pl_module: object) -> None:
        self._defer(False)

    def _defer(self, deferring: bool) -> None:
        """Say whether signals wait for the step's end. If not, act on any that has waited."""
        self._install()  # again, because Lightning puts in handlers of its own
        self._deferring = deferring
        if self.stop and not deferring:
            raise Interrupted(self.stop)
        if self.save and not deferring:
            self.on_saved()

    def _install(self) -> dict[int, Any]:
        if threading.current_thread() is not threading.main_thread():
            return {}
        return {number: signal.signal(number, self._receive) for number in HANDLED_SIGNALS}

    def _receive(self, number: int, _frame: object) -> None:
        if number not in (signal.SIGTERM, signal.SIGINT):
            self.save = True
            if not self._deferring:
                self.on_saved()
        elif not self.stop:  # a rank may hear it twice: from the terminal and from its launcher
            self.stop = number
            if not self._deferring:
                raise Interrupted(number)
