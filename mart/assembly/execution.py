"""Do the work of an assembled run: fit, test, and write the results."""

import msgspec
from pytorch_lightning import Trainer

from mart.assembly.callbacks import assemble_callbacks
from mart.assembly.loggers import log_settings, open_loggers
from mart.assembly.recipe import closed_at
from mart.assembly.run import Run
from mart.assembly.run_folder import take_folder
from mart.assembly.trainer import build_trainer, restart_profile
from mart.callbacks.checkpoints import CheckpointWriter
from mart.callbacks.signals import Signals
from mart.distributed import from_rank_zero, global_rank
from mart.errors import MartWarning, UserError, first_few, warn
from mart.evaluation.summary import Training, write_results
from mart.runtime import compat
from mart.runtime.console import say
from mart.runtime.determinism import repeatable_kernels
from mart.storage.results import TrainingStage
from mart.types import CLEAN


def execute(parts: Run, signals: Signals, warnings: list[MartWarning]) -> None:
    """Do the work on every rank. The first one then writes `results.json`."""
    config, callbacks = parts.job.config, assemble_callbacks(parts, signals)
    writer = next(each for each in callbacks if isinstance(each, CheckpointWriter))
    run_id = from_rank_zero(parts.start.progress.run_id)
    with open_loggers(config, run_id) as loggers:
        trainer = build_trainer(
            config,
            parts.hardware,
            parts.schedule,
            run_folder=parts.record.path,
            callbacks=callbacks,
            loggers=loggers,
            may_skip_weights=not parts.built.detector.uses_every_weight,
            sizes_are_fixed=parts.data.sizes_are_fixed,
        )
        compat.set_global_step(trainer, parts.start.progress.global_step)
        with repeatable_kernels():  # once the Trainer has set torch's deterministic mode
            _open_run_folder(parts, writer)
            log_settings(loggers, parts.job)
            if config["fit"]:
                _fit(parts, trainer)
            if config["test"]:
                restart_profile(trainer, config)
                trainer.test(parts.model, datamodule=parts.data, verbose=False)
    if global_rank() == 0:
        _write_results(parts, trainer.global_step, warnings)


def _open_run_folder(parts: Run, writer: CheckpointWriter) -> None:
    names = [f"{n} {name}" for n, name in enumerate(parts.built.class_names, start=1) if name]
    if not parts.job.is_stage:
        say(f"Labels: {first_few(names, 100)}\nRun folder: {parts.record.path}")
    if global_rank() != 0:
        return
    with parts.model.stopwatch.during("saving"):
        take_folder(parts, writer)


def _fit(parts: Run, trainer: Trainer) -> None:
    progress, schedule = parts.start.progress, parts.schedule
    step = progress.global_step
    if step and step >= schedule.max_steps:
        say(f"The weights are at step {step} of {schedule.max_steps}: nothing is left to train.")
    elif step:
        say(f"Training goes on from step {step}.")
        if progress.max_steps != schedule.max_steps:
            warn(
                f"trainer.max_steps changed from {progress.max_steps} to {schedule.max_steps}, "
                "so the learning rate follows a schedule rebuilt for the new length."
            )
    if schedule.validates_after(step) and progress.validated_step != step:
        trainer.validate(parts.model, datamodule=parts.data, verbose=False)  # it was cut short
    if step < schedule.max_steps:
        restart_profile(trainer, parts.job.config)
        trainer.fit(parts.model, datamodule=parts.data)


def _write_results(parts: Run, step: int, warnings: list[MartWarning]) -> None:
    start, model = parts.start, parts.model
    training = Training(
        started_from=str(start.weights[0]) if start.weights else None,
        step=step,
        recipe=msgspec.convert(closed_at(step, start.progress.recipe or []), list[TrainingStage]),
        history=model.history,
        numerics={
            key: model.figures.get(f"training/{key}") for key in ("loss_scale", "skipped_steps")
        },
    )
    write_results(
        parts.record,
        model.figures,
        model.scoreboards["test"],
        batch_size=model.eval_batch_size,
        training=training,
        stopwatch=model.stopwatch,
        warnings=warnings,
    )


def check_optimized_metric(parts: Run) -> None:
    """Refuse a key that the run will never have, before a sweep spends hours on it."""
    key, model = parts.job.config["optimized_metric"], parts.model
    if key is None:
        return
    runs = {
        "training": model.training_window,
        "validation": parts.schedule.validate_every,
        "test": parts.job.config["test"],
    }
    known = {*model.figures}
    for stage, board in model.scoreboards.items():
        if runs[stage]:
            known |= board.close().keys()  # still empty, so every figure is undefined
    if key not in known and not (parts.job.config["fit"] and str(key).startswith("training/")):
        examples = sorted(name for name in known if name.endswith("/map"))
        raise UserError(
            f"optimized_metric={key} is no figure of this run. It has: {first_few(examples)}."
        )
    if parts.job.in_sweep and key.startswith("test_"):
        warn(
            f"optimized_metric={key} tunes on the test split, so its figures will be too good.",
            false_figures_of=CLEAN,
        )
