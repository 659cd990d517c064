"""The base of the monitors: when they measure and log, and what happens if they fail."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytorch_lightning import Callback, Trainer

from mart.callbacks.schedule import ends_step
from mart.errors import warn
from mart.models import LitModular
from mart.types import Batch, Figures


class Monitor(Callback):
    """Calls `start` for each loop, `observe` after each batch and `read` on logging steps.

    With `enabled=False`, or no logger, it calls none of them. A `stage` is `train`, `val` or
    `test`. Validation is logged once, at its training step; test batches count on from the last
    training step. A monitor that fails gives a warning, and the run goes on.
    """

    def __init__(self, *, enabled: bool = True) -> None:
        self.enabled = enabled

    def start(self, stage: str, trainer: Trainer, model: LitModular) -> None:
        pass

    def observe(self, stage: str, trainer: Trainer, model: LitModular, batch: Batch) -> None:
        pass

    def read(self, stage: str, trainer: Trainer, model: LitModular) -> Figures:
        raise NotImplementedError

    @contextmanager
    def tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warn(f"{type(self).__name__} failed, so some of its figures are missing: {error!r}")

    def on_train_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        self._start("train", trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        self._start("val", trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        self._start("test", trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LitModular, outputs: object, batch: Batch, batch_idx: int
    ) -> None:
        step = trainer.global_step
        due = ends_step(trainer, batch_idx) and _is_due(trainer, step, trainer.max_steps)
        self._after_batch("train", trainer, pl_module, batch, step if due else None)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LitModular,
        outputs: object,
        batch: Batch,
        index: int,
        *_: int,
    ) -> None:
        due = index + 1 == sum(trainer.num_val_batches)
        self._after_batch("val", trainer, pl_module, batch, trainer.global_step if due else None)

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LitModular,
        outputs: object,
        batch: Batch,
        index: int,
        *_: int,
    ) -> None:
        due = _is_due(trainer, index + 1, sum(trainer.num_test_batches))
        step = trainer.global_step + index + 1
        self._after_batch("test", trainer, pl_module, batch, step if due else None)

    def _is_on(self, trainer: Trainer) -> bool:
        return self.enabled and bool(trainer.loggers) and not trainer.sanity_checking

    def _start(self, stage: str, trainer: Trainer, model: LitModular) -> None:
        if self._is_on(trainer):
            with self.tolerating_failure():
                self.start(stage, trainer, model)

    def _after_batch(
        self, stage: str, trainer: Trainer, model: LitModular, batch: Batch, log_at: int | None
    ) -> None:
        if not self._is_on(trainer):
            return
        with model.stopwatch.during("monitors"):
            with self.tolerating_failure():
                self.observe(stage, trainer, model, batch)
            # Apart from `observe`, so that a rank which failed there still joins the collectives.
            if log_at is not None:
                with self.tolerating_failure():
                    figures = self.read(stage, trainer, model)
                    if figures:
                        for logger in trainer.loggers:
                            logger.log_metrics(figures, step=log_at)


def _is_due(trainer: Trainer, count: int, last: int) -> bool:
    """Whether the step with this count, from 1, is logged."""
    every = trainer.log_every_n_steps
    return count == last or bool(every and count % every == 0)
