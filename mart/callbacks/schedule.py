"""When a training validates, counted in steps so that a resume changes nothing."""

import sys
from dataclasses import dataclass

from pytorch_lightning import Callback, Trainer


@dataclass(kw_only=True, eq=False)
class Schedule(Callback):
    """Validates every `validate_every` steps (None: never), and after the last one."""

    max_steps: int
    validate_every: int | None

    def validates_after(self, step: int) -> bool:
        if self.validate_every is None or step == 0:
            return False
        return step % self.validate_every == 0 or step == self.max_steps

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: object, outputs: object, batch: object, batch_idx: int
    ) -> None:
        # Lightning validates when `val_check_batch` divides its count of batches, which starts anew
        # on a resume. So we decide by the step, and set a number that divides every count or none.
        due = ends_step(trainer, batch_idx) and self.validates_after(trainer.global_step)
        trainer.val_check_batch = 1 if due else sys.maxsize


def ends_step(trainer: Trainer, batch_idx: int) -> bool:
    """Whether the optimizer stepped after this batch, rather than accumulate its gradients."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0
