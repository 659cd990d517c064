"""Save a training so that it can go on from the exact step, and restore it."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor, nn

from mart.callbacks.schedule import Schedule, ends_step
from mart.callbacks.signals import Signals
from mart.distributed import gather_states, global_rank, largest_across_ranks
from mart.errors import Interrupted, warn
from mart.models import LitModular
from mart.models.divergence import require_finite_weights
from mart.storage.checkpoints import Checkpoint, TrainingState, without_prefix
from mart.types import CLEAN


@dataclass(kw_only=True, eq=False)
class CheckpointWriter(Callback):
    """Writes `last.ckpt` around each validation, on a timer, on a signal and at the end.

    Attributes:
        checkpoint: Where the run stands; kept up to date. It shares `figures` and `history` with
            the model.
        network: The module whose `state_dict` is saved.
        monitor: The validation figure that chooses `best.ckpt`.
    """

    folder: Path
    checkpoint: Checkpoint
    network: nn.Module
    schedule: Schedule
    signals: Signals
    monitor: str
    every_seconds: float
    _saved_at: float = field(default_factory=time.monotonic)

    def write(self, name: str = "last.ckpt") -> None:
        """Save the checkpoint as it stands, with the network's present weights, on rank 0."""
        if global_rank() == 0:
            weights = self.network.state_dict()
            self.checkpoint.state_dict = {k: v.cpu().contiguous() for k, v in weights.items()}
            self.checkpoint.save(self.folder / name)
            self.checkpoint.state_dict = {}
        self._saved_at = time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        state = self.checkpoint.training_state
        if not state:
            return
        _restore_optimizer(trainer.optimizers[0], state, pl_module.detector)
        scaler = _scaler(trainer)
        if scaler is not None and state["scaler"]:
            scaler.load_state_dict(state["scaler"])
        if global_rank() == 0:
            for states in state["metric"]:
                pl_module.scoreboards["training"].metrics[CLEAN].add_local_states(states)

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LitModular,
        outputs: object,
        batch: object,
        batch_idx: int,
    ) -> None:
        if not ends_step(trainer, batch_idx):
            return
        asked = self.signals.save
        self.signals.save = False
        overdue = time.monotonic() - self._saved_at >= self.every_seconds
        # Saving gathers from all ranks, so they must agree, whichever of them heard the signal.
        stop, save, requeue = largest_across_ranks([self.signals.stop, int(overdue), int(asked)])
        if stop or save or requeue or self.schedule.validates_after(trainer.global_step):
            self._save_training(trainer, pl_module)
        if requeue:
            self.signals.on_saved()
        if stop:
            largest_across_ranks([0])  # no rank leaves before the file is written
            raise Interrupted(stop)

    def on_validation_end(self, trainer: Trainer, pl_module: LitModular) -> None:
        if trainer.sanity_checking:
            return
        if self.checkpoint.global_step != trainer.global_step:  # stopped early
            self._save_training(trainer, pl_module)
        score = pl_module.figures.get(self.monitor, math.nan)
        best = self.checkpoint.best_score
        self.checkpoint.validated_step = trainer.global_step
        with pl_module.stopwatch.during("saving"):
            if not math.isnan(score) and (best is None or score > best):
                self.checkpoint.best_score = score
                self.write("best.ckpt")
            self.write()

    def on_train_end(self, trainer: Trainer, pl_module: LitModular) -> None:
        if self.checkpoint.global_step != trainer.global_step:
            self._save_training(trainer, pl_module)

    def _save_training(self, trainer: Trainer, model: LitModular) -> None:
        with model.stopwatch.during("saving"):
            require_finite_weights(self.network, trainer.global_step)
            optimizer, scaler = trainer.optimizers[0], _scaler(trainer)
            trainable = {weight for group in optimizer.param_groups for weight in group["params"]}
            metric = model.training_metric()
            self.checkpoint.global_step = trainer.global_step
            self.checkpoint.max_steps = self.schedule.max_steps
            self.checkpoint.training_state = {
                "optimizer_kind": type(optimizer).__name__,
                "optimizer": {
                    name: _on_cpu(optimizer.state.get(weight, {}))  # none before its first gradient
                    for name, weight in _named_weights(model.detector).items()
                    if weight in trainable
                },
                "scaler": {} if scaler is None else scaler.state_dict(),
                "metric": gather_states(metric.local_states(), rank=0) or [],
            }
            self.write()
            for logger in trainer.loggers:
                logger.save()


def _restore_optimizer(
    optimizer: torch.optim.Optimizer, saved: TrainingState, detector: nn.Module
) -> None:
    """Restore the moments alone: the rates and decays are the config's, which may have changed."""
    names = {weight: name for name, weight in _named_weights(detector).items()}
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    trainable = {names[weight] for weight in weights}
    by_name = saved["optimizer"]
    if by_name.keys() != trainable:  # the model may have been in a wrapper, or compiled
        plain = {name.replace("_orig_mod.", ""): moments for name, moments in by_name.items()}
        by_name = without_prefix(plain, trainable)
    if saved["optimizer_kind"] != type(optimizer).__name__ or by_name.keys() != trainable:
        warn("The optimizer or the trainable weights changed, so the optimizer starts afresh.")
        return
    state = {}
    for position, weight in enumerate(weights):
        moments = by_name[names[weight]]
        state[position] = {key: _laid_out_as(weight, value) for key, value in moments.items()}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


def _laid_out_as(weight: Tensor, value: object) -> object:
    """Fused optimizers walk a weight and its moments as flat memory, so the layouts must agree."""
    if isinstance(value, Tensor) and value.shape == weight.shape:
        return torch.empty_like(weight).copy_(value)
    return value


def _named_weights(detector: nn.Module) -> dict[str, nn.Parameter]:
    # A defence wraps the detector, and may be added or dropped on a resume.
    return {name.removeprefix("detector."): weight for name, weight in detector.named_parameters()}


def _scaler(trainer: Trainer) -> torch.GradScaler | None:
    """Give the loss scaler, which only training in fp16 has."""
    return getattr(trainer.precision_plugin, "scaler", None)


def _on_cpu(moments: dict[str, object]) -> dict[str, object]:
    return {key: each.cpu() if isinstance(each, Tensor) else each for key, each in moments.items()}
