"""The hardware, the training's length, and Lightning's Trainer."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from mart.assembly.objects import mistakes_under, without
from mart.callbacks.schedule import Schedule
from mart.errors import UserError, require_choice, require_int, require_number
from mart.runtime import compat
from mart.runtime.console import say
from mart.runtime.devices import precision_on, require_working
from mart.runtime.ranks import Ranks, failure_to_meet, has_gpus_to_itself, require_even_spread

# Settings that are turned into steps or hardware here, and don't reach the Trainer as they are.
_TRANSLATED = (
    *("accelerator", "devices", "num_nodes", "strategy", "precision", "fast_dev_run"),
    *("max_steps", "max_epochs", "limit_train_batches", "val_check_interval"),
    *("check_val_every_n_epoch", "enable_progress_bar", "enable_checkpointing"),
)
# One rank may attack or fit for hours while the others wait.
_PATIENCE = timedelta(days=7)


@dataclass(kw_only=True)
class Hardware:
    """What this rank runs on. `devices` is the count on its node, or a list of GPU numbers."""

    accelerator: str
    precision: str  # as really used
    devices: int | list[int]
    ranks: Ranks

    @property
    def device(self) -> torch.device:
        return torch.device(
            f"cuda:{self.own_gpu}" if self.accelerator == "gpu" else self.accelerator
        )

    @property
    def own_gpu(self) -> int:
        local_rank = self.ranks.local_rank
        return self.devices[local_rank] if isinstance(self.devices, list) else local_rank


def choose_hardware(settings: Mapping[str, Any], ranks: Ranks) -> Hardware:
    """Check the `trainer` settings against this machine."""
    accelerator = {"cuda": "gpu"}.get(settings["accelerator"], settings["accelerator"])
    require_choice("trainer.accelerator", accelerator, ("cpu", "gpu", "mps"))
    require_choice("trainer.strategy", settings["strategy"], ("auto", "ddp"))
    tell = say if ranks.rank == 0 else None  # the ranks have not met, so `say` can't know
    precision = precision_on(accelerator, "trainer.precision", settings["precision"], tell)
    if accelerator == "gpu" and has_gpus_to_itself(ranks, torch.cuda.device_count()):
        ranks = replace(ranks, local_rank=0, per_node=1)  # to Lightning, a node with one GPU
        ranks.export()
    else:
        require_even_spread(ranks)
    devices = settings["devices"]
    if accelerator != "gpu" or not isinstance(devices, list) or len(devices) != ranks.per_node:
        devices = ranks.per_node
    if accelerator == "gpu":
        needed = max(devices) + 1 if isinstance(devices, list) else devices
        # Where there is none, `require_working` has the cause, which is often the driver.
        present = torch.cuda.device_count()
        if 0 < present < needed:
            fix = "Lower trainer.devices."
            if ranks.are_slurm_tasks:
                fix = "Ask SLURM for a GPU for each task, as with --gpus-per-task=1."
            raise UserError(f"trainer=gpu needs {needed} CUDA devices and finds {present}. {fix}")
    compat.trainer_arguments(accelerator=accelerator, precision=precision)  # may refuse MPS
    if accelerator == "mps" and not torch.backends.mps.is_available():
        raise UserError("trainer=mps finds no Apple GPU. Use trainer=default for the CPU.")
    hardware = Hardware(accelerator=accelerator, precision=precision, devices=devices, ranks=ranks)
    require_working(hardware.device, instead="trainer=default for the CPU")
    return hardware


@contextmanager
def process_group(hardware: Hardware) -> Iterator[None]:
    """Join the other ranks before the Trainer would, so that setting up can use collectives."""
    ranks = hardware.ranks
    if ranks.world_size == 1:
        yield
        return
    if hardware.accelerator == "gpu":
        torch.cuda.set_device(hardware.own_gpu)
    torch.distributed.init_process_group(
        # With gloo beside NCCL, the ranks can agree on small things without waiting for a GPU.
        "cpu:gloo,cuda:nccl" if hardware.accelerator == "gpu" else "gloo",
        **_meeting(ranks),
        rank=ranks.rank,
        world_size=ranks.world_size,
        timeout=_PATIENCE,
    )
    yield
    torch.distributed.destroy_process_group()


def _meeting(ranks: Ranks) -> dict[str, Any]:
    """How the ranks find each other. Tasks that never started get less patience than slow work."""
    if ranks.seconds_to_meet is None:
        return {"init_method": ranks.meeting_point}
    place, wait = ranks.meeting_point, timedelta(seconds=ranks.seconds_to_meet)
    try:
        meeting = torch.distributed.rendezvous(place, ranks.rank, ranks.world_size, timeout=wait)
        store = next(meeting)[0]
    except torch.distributed.DistError as error:
        raise failure_to_meet(ranks, str(error).partition("\n")[0]) from error
    store.set_timeout(_PATIENCE)
    return {"store": store}


def batches_per_step(settings: Mapping[str, Any]) -> int:
    count = settings.get("accumulate_grad_batches", 1)
    return require_int("trainer.accumulate_grad_batches", count, minimum=1)


def plan_steps(settings: Mapping[str, Any], batches: int, *, validates: bool) -> Schedule:
    """Count Lightning's epochs and batches in steps. The training split has `batches` batches."""

    def in_batches(key: str, whole: int) -> int:
        value = settings.get(key)
        if value is None:
            return whole
        if isinstance(value, float):
            return max(int(require_number(f"trainer.{key}", value, maximum=1) * whole), 1)
        return require_int(f"trainer.{key}", value, minimum=1)

    epoch = min(in_batches("limit_train_batches", batches), batches)
    per_step = batches_per_step(settings)
    limits = []
    if settings["max_steps"] not in (None, -1):
        limits.append(require_int("trainer.max_steps", settings["max_steps"], minimum=0))
    if settings.get("max_epochs") not in (None, -1):
        epochs = require_int("trainer.max_epochs", settings["max_epochs"], minimum=0)
        limits.append(epochs * math.ceil(epoch / per_step))
    if settings.get("fast_dev_run"):
        limits.append(int(settings["fast_dev_run"]))
    if not limits:
        raise UserError("The schedule needs an end. Set trainer.max_steps or +trainer.max_epochs.")
    epochs = settings.get("check_val_every_n_epoch") or 1
    epochs = require_int("trainer.check_val_every_n_epoch", epochs, minimum=1)
    every = math.ceil(in_batches("val_check_interval", epoch * epochs) / per_step)
    return Schedule(max_steps=min(limits), validate_every=every if validates else None)


def build_trainer(
    config: Mapping[str, Any],
    hardware: Hardware,
    schedule: Schedule,
    *,
    run_folder: Path,
    callbacks: list[Callback],
    loggers: list[Any],
    may_skip_weights: bool,
    sizes_are_fixed: bool = False,
) -> Trainer:
    """Make the Trainer from the user's settings, and from those that the run sets itself.

    Args:
        may_skip_weights: Whether a step may leave some weights without a gradient.
        sizes_are_fixed: Whether all pictures have one size.
    """
    settings, ranks = config["trainer"], hardware.ranks
    given = {"num_sanity_val_steps": 0, "enable_model_summary": False}
    given |= {"gradient_clip_val": config["model"].get("gradient_clip_norm")}
    if hardware.accelerator == "gpu":  # cuDNN's autotuner starts anew for each size
        given["benchmark"] = sizes_are_fixed and not settings.get("deterministic")
    given |= without(settings, *_TRANSLATED)
    batches = int(settings.get("fast_dev_run") or 0)
    if batches:
        given |= {"limit_val_batches": batches, "limit_test_batches": batches}
    if schedule.validate_every is None:
        given["limit_val_batches"] = 0
    if given.get("profiler") == "simple":
        given["profiler"] = compat.simple_profiler(run_folder)
    ours = {
        **compat.trainer_arguments(accelerator=hardware.accelerator, precision=hardware.precision),
        "devices": hardware.devices,
        "num_nodes": ranks.world_size // ranks.per_node,
        "max_steps": schedule.max_steps,
        "max_epochs": 1,  # all steps are one epoch to Lightning
        "callbacks": callbacks,
        "logger": loggers or False,
        "default_root_dir": str(run_folder),
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        # Named, or Lightning would take over on finding SLURM's variables.
        "plugins": [TorchElasticEnvironment() if ranks.world_size > 1 else LightningEnvironment()],
    }
    if ranks.world_size > 1:
        ours["strategy"] = DDPStrategy(
            find_unused_parameters=may_skip_weights, broadcast_buffers=False
        )
    taken = given.keys() & ours.keys()
    if taken:
        raise UserError(f"trainer.{min(taken)} is set by the run itself. Remove it.")
    try:
        with mistakes_under("trainer"):
            return Trainer(**ours, **given)
    except MisconfigurationException as error:
        raise UserError(f"trainer: {error}") from error


def restart_profile(trainer: Trainer, config: Mapping[str, Any]) -> None:
    """Time the next stage alone. Lightning's profiler would add it to the stages before."""
    if config["trainer"].get("profiler") == "simple":
        trainer.profiler = compat.simple_profiler(Path(trainer.default_root_dir))
