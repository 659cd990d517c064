"""Tell the model's stopwatch when the loop waits for data and when it runs a step.

Lightning has no hook around its loader, but it calls callbacks in their order. So `StepStarts` is
the first and `DataWaits` the last, and the time from the last to the next batch is the loader's.
"""

from pytorch_lightning import Callback, Trainer

from mart.models import LitModular


class StepStarts(Callback):
    """The first callback: its batch-end hook stops the model's time before the others run."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: LitModular, *_: object) -> None:
        pl_module.stopwatch.switch("model")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LitModular, *_: object) -> None:
        pl_module.stopwatch.switch("other")

    on_validation_batch_start = on_test_batch_start = on_train_batch_start
    on_validation_batch_end = on_test_batch_end = on_train_batch_end
    on_validation_epoch_end = on_test_epoch_end = on_train_end = on_train_batch_end


class DataWaits(Callback):
    """The last callback: what follows it until the next step is the loader's time."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LitModular, *_: object) -> None:
        pl_module.stopwatch.switch("data")

    on_validation_batch_end = on_test_batch_end = on_train_batch_end
    on_train_start = on_validation_start = on_test_start = on_train_batch_end
