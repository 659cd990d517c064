"""Progress bars for training, validation and attacks."""

from typing import Never

from pytorch_lightning import Callback, Trainer
from tqdm import tqdm

from mart.callbacks.schedule import ends_step
from mart.models import LitModular
from mart.runtime.console import progress_bar


class Progress(Callback):
    """An evaluation's bar counts this rank's images, and the attack steps on the current one."""

    def __init__(self) -> None:
        self._bars: list[tqdm[Never]] = []  # the innermost last
        self._attack_steps = 0

    def on_train_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        total, done = trainer.max_steps, trainer.global_step
        self._bars.append(progress_bar("Training", total, "step", shown=True, initial=done))

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LitModular,
        outputs: object,
        batch: object,
        batch_idx: int,
    ) -> None:
        keys = {"loss": "training/loss", "val map_50": "validation_metrics/map_50"}
        shown = {name: pl_module.figures[k] for name, k in keys.items() if k in pl_module.figures}
        self._bars[-1].set_postfix(shown, refresh=False)
        self._bars[-1].update(int(ends_step(trainer, batch_idx)))

    def on_validation_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        self._open("Validating", trainer.num_val_batches, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        title = "Attacking" if pl_module.attacks["test"] else "Testing"
        self._open(title, trainer.num_test_batches, pl_module)

    def on_validation_batch_end(self, *_arguments: object) -> None:
        self._attack_steps = 0
        self._bars[-1].set_postfix_str("", refresh=False)
        self._bars[-1].update()

    def on_validation_end(self, trainer: Trainer, pl_module: LitModular) -> None:
        pl_module.attack_step_listeners.remove(self._show_attack_step)
        pl_module.ready_listeners.remove(self._restart_clock)
        self._bars.pop().close()

    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def on_train_end(self, trainer: Trainer, pl_module: LitModular) -> None:
        self._bars.pop().close()

    def on_exception(self, trainer: Trainer, pl_module: LitModular, error: BaseException) -> None:
        while self._bars:
            self._bars.pop().close()

    def _open(self, title: str, batches: list[int], model: LitModular) -> None:
        self._bars.append(progress_bar(title, sum(batches), "image", shown=True))
        model.attack_step_listeners.append(self._show_attack_step)
        model.ready_listeners.append(self._restart_clock)

    def _restart_clock(self) -> None:
        """Or the time of a fit would count into the time that remains."""
        self._bars[-1].reset()

    def _show_attack_step(self) -> None:
        self._attack_steps += 1
        self._bars[-1].set_postfix_str(f"attack step {self._attack_steps}", refresh=False)
        self._bars[-1].update(0)
