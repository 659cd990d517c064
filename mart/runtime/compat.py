"""Every difference between the two stacks.

Pinned: Lightning 1.6 with torchmetrics 0.6.0. Current: Lightning 2 with torchmetrics 1.
Lightning is imported inside the functions, so that the metrics can be used without it.
"""

import warnings
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from mart.errors import UserError

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "pkg_resources is deprecated")
    import torchmetrics

_OLD_LIGHTNING = version("pytorch-lightning").startswith("1.")
_OLD_TORCHMETRICS = version("torchmetrics").startswith("0.")

if _OLD_LIGHTNING:
    vars(np).setdefault("Inf", np.inf)  # gone from NumPy 2; Lightning's callbacks still use it

if _OLD_TORCHMETRICS:
    # Each new metric would import all of Lightning, only to ask whether it is 1.3 or later. That is
    # the module's only use of this function, and mart installs with no earlier Lightning.
    vars(torchmetrics.metric)["_compare_version"] = lambda *_question: True


class Metric(torchmetrics.Metric):
    """torchmetrics' base class, with the one argument that both stacks share."""

    def __init__(self, *, process_group: Any = None) -> None:
        super().__init__(process_group=process_group)


def trainer_arguments(*, accelerator: str, precision: str) -> dict[str, Any]:
    """Spell `cpu`, `gpu` or `mps`, and `32`, `16` or `bf16`, as this Lightning wants them.

    The trainer also leaves the samplers alone, and lets test steps take input gradients.
    """
    if not _OLD_LIGHTNING:
        return {
            "accelerator": "cuda" if accelerator == "gpu" else accelerator,
            "precision": "32-true" if precision == "32" else f"{precision}-mixed",
            "use_distributed_sampler": False,
            "inference_mode": False,
        }
    if accelerator == "mps":
        raise UserError(
            "trainer=mps needs Lightning 2, which the torchmetrics==0.6.0 pin keeps out. "
            "Use trainer=default, or the current stack (make setup STACK=current)."
        )
    return {
        "accelerator": accelerator,
        "precision": precision if precision == "bf16" else int(precision),
        "replace_sampler_ddp": False,
    }


def set_global_step(trainer: Any, step: int) -> None:
    """Let a new trainer count on from `step`."""
    loop = trainer.fit_loop.epoch_loop
    optimization = loop.batch_loop.optimizer_loop if _OLD_LIGHTNING else loop.automatic_optimization
    optimization.optim_progress.optimizer.step.total.completed = step
    loop._batches_that_stepped = step


def torchmetrics_map() -> Any:
    """Make torchmetrics' own mAP class, per class and with no syncing of its own."""
    if _OLD_TORCHMETRICS:
        metric = vars(torchmetrics)["MAP"](class_metrics=True)
    else:
        metric = vars(torchmetrics.detection)["MeanAveragePrecision"](class_metrics=True)
    metric._to_sync = False
    return metric


def simple_profiler(folder: Path) -> Any:
    """Make the profiler that saves its table in `folder`, as `<stage>-profile.txt`."""
    module = import_module("pytorch_lightning." + ("profiler" if _OLD_LIGHTNING else "profilers"))
    return module.SimpleProfiler(dirpath=str(folder), filename="profile")
