"""When a training validates, counted in steps so that a resume changes nothing."""

import sys
from dataclasses import dataclass
from typing import Any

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
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning counts batches from where this process began; 1 divides any count.
        due = ends_step(trainer, batch_idx) and self.validates_after(trainer.global_step)
        trainer.val_check_batch = 1 if due else sys.maxsize


def ends_step(trainer: Trainer, batch_idx: int) -> bool:
    """Whether the optimizer stepped after this batch, rather than accumulate its gradients."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0
