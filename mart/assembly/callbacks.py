"""The callbacks of a run, and the checkpoint that one of them keeps up to date."""

from omegaconf import OmegaConf
from pytorch_lightning import Callback

from mart.assembly.job import Job
from mart.assembly.objects import create
from mart.assembly.run import Run
from mart.callbacks.checkpoints import CheckpointWriter
from mart.callbacks.progress import Progress
from mart.callbacks.signals import Signals
from mart.callbacks.speed import SpeedMonitor
from mart.callbacks.time_budget import DataWaits, StepStarts
from mart.storage.checkpoints import Checkpoint
from mart.storage.privacy import private


def assemble_callbacks(run: Run, signals: Signals) -> list[Callback]:
    """The user's callbacks, among those that every run has. The order matters."""
    config, progress = run.job.config, run.start.progress
    run.built.describe_in(progress)
    _make_private(progress, run.job)
    writer = CheckpointWriter(
        folder=run.record.path / "checkpoints",
        checkpoint=progress,
        network=run.built.network,
        schedule=run.schedule,
        signals=signals,
        monitor=monitored_figure(run),
        every_seconds=60 * config["checkpoint_every_minutes"],
    )
    shows_progress = config["trainer"].get("enable_progress_bar", True)
    chosen = [
        create(f"callbacks.{name}", settings)
        for name, settings in (config["callbacks"] or {}).items()
        if settings is not None
    ]
    for each in chosen:
        if isinstance(each, SpeedMonitor):
            run.record.throughput = each.throughput  # which it fills as the run goes
    bars = [Progress()] if shows_progress else []
    return [StepStarts(), signals, run.schedule, *bars, writer, *chosen, DataWaits()]


def monitored_figure(run: Run) -> str:
    """The key that chooses `best.ckpt`: the first validation attack's, or else the clean one."""
    for name in run.model.attacks["validation"]:
        # A sticker is meant to hide objects at the threshold, which may leave the mAP high.
        return f"validation_metrics/{name}/{'recall' if name.startswith('stickers') else 'map'}"
    return "validation_metrics/map"


def _make_private(checkpoint: Checkpoint, job: Job) -> None:
    """Give the checkpoint its config, and keep private paths out of it, since people mail it.

    `settle_record` has done the same for its origin and its recipe.
    """
    stored = OmegaConf.to_container(OmegaConf.create(job.hydra_files["config.yaml"]))
    checkpoint.config = OmegaConf.to_yaml(private(stored, job.variables))
    checkpoint.model_settings = private(checkpoint.model_settings, job.variables)
    checkpoint.backbone = private(checkpoint.backbone, job.variables)
    checkpoint.blueprint = private(checkpoint.blueprint, {})
