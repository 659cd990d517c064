"""Progress bars for training, validation and attacks."""

from typing import Never

from pytorch_lightning import Callback, Trainer
from tqdm import tqdm

from mart.callbacks.schedule import ends_step
from mart.evaluation.progress import EvaluationProgress
from mart.models import LitModular
from mart.runtime.console import progress_bar


class Progress(Callback):
    """Draws the training's bar, and opens and closes the one that an evaluation moves on."""

    def __init__(self) -> None:
        self._training: tqdm[Never] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        total, done = trainer.max_steps, trainer.global_step
        self._training = progress_bar("Training", total, "step", shown=True, initial=done)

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
        assert self._training is not None
        self._training.set_postfix(shown, refresh=False)
        self._training.update(int(ends_step(trainer, batch_idx)))

    def on_validation_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        _open("validation", trainer.num_val_batches, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        _open("test", trainer.num_test_batches, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LitModular) -> None:
        _close(pl_module)

    on_test_end = on_validation_end

    def on_train_end(self, trainer: Trainer, pl_module: LitModular) -> None:
        if self._training is not None:
            self._training.close()
            self._training = None

    def on_exception(self, trainer: Trainer, pl_module: LitModular, error: BaseException) -> None:
        _close(pl_module)
        self.on_train_end(trainer, pl_module)


def _open(stage: str, batches: list[int], model: LitModular) -> None:
    images = sum(batches)  # each has one
    model.evaluation_progress = EvaluationProgress(stage, model.attacks[stage], images)


def _close(model: LitModular) -> None:
    if model.evaluation_progress is not None:
        model.evaluation_progress.close()
        model.evaluation_progress = None
