"""One run on one rank: config -> objects -> fit, test -> results."""

import math
from contextlib import nullcontext
from pathlib import Path

from mart.assembly.execution import check_optimized_metric, execute
from mart.assembly.hardening.sequence import harden
from mart.assembly.job import Config, Job
from mart.assembly.objects import mistakes_under
from mart.assembly.run import assemble_run
from mart.assembly.run_folder import require_free_folder
from mart.assembly.trainer import choose_hardware, process_group
from mart.callbacks.signals import Signals
from mart.distributed import from_rank_zero, gather_to_all, global_rank
from mart.errors import UserError, require_int, require_number
from mart.evaluation.chosen import require_threshold
from mart.evaluation.intervals import Bootstrap
from mart.report.page import write_report
from mart.report.terminal import print_summary
from mart.runtime.console import collected_warnings
from mart.runtime.memory import explaining_lack_of_memory
from mart.runtime.ranks import Ranks, require_agreement
from mart.runtime.slurm import Requeue
from mart.storage.files import locked_folder

_DEFAULT_METRIC = "validation_metrics/map"


def run(job: Job, ranks: Ranks) -> float | None:
    """Give the optimized metric, or None where the run has none."""
    signals = Signals(on_saved=Requeue(_goes_on_in_place(job)) if ranks.rank == 0 else None)
    with collected_warnings() as warnings, signals.handled(), explaining_lack_of_memory():
        _check_settings(job.config)
        require_agreement(job.config["trainer"], ranks, job.overridden)
        hardware = choose_hardware(job.config["trainer"], ranks)
        with process_group(hardware):
            # Under torchrun and SLURM, each rank has composed a folder with its own time.
            job = Job(**from_rank_zero(vars(job)))
            folder = Path(job.run_folder)
            with locked_folder(folder) if global_rank() == 0 else nullcontext():
                gather_to_all(None)  # no rank reads a folder that another run is working in
                if job.hardens:
                    parts, default_metric = harden(job, hardware, signals, warnings)
                else:
                    parts, default_metric = assemble_run(job, folder, hardware), _DEFAULT_METRIC
                    require_free_folder(parts)
                    gather_to_all(None)  # and every rank has looked at it before it changes
                    check_optimized_metric(parts)
                    execute(parts, signals, warnings)
                if global_rank() == 0:
                    write_report(folder)
                    print_summary(folder)
                gather_to_all(None)  # a launcher may end the job once one rank has left
    value = parts.model.figures.get(job.config["optimized_metric"] or default_metric, math.nan)
    return None if math.isnan(value) else value


def _goes_on_in_place(job: Job) -> bool:
    """Whether the same command, given again, would continue this run."""
    resume, own = job.config["resume"], Path(job.run_folder, "checkpoints", "last.ckpt")
    return resume == "auto" or (bool(resume) and Path(resume).resolve() == own.resolve())


def _check_settings(config: Config) -> None:
    for key in ("fit", "test", "recall", "trust_code"):
        if not isinstance(config[key], bool):
            raise UserError(f"{key}={config[key]} must be true or false.")
    if not (config["fit"] or config["test"]):
        raise UserError("fit=false with test=false leaves nothing to do.")
    config["threshold"] = require_threshold(config["threshold"])
    require_int("seed", config["seed"], minimum=0)
    require_number("checkpoint_every_minutes", config["checkpoint_every_minutes"])
    require_int("trainer.log_every_n_steps", config["trainer"]["log_every_n_steps"], minimum=1)
    images = config["datamodule"]["eval_batch_size"]
    if images is not None:
        require_int("datamodule.eval_batch_size", images, minimum=1)
    with mistakes_under("bootstrap"):
        Bootstrap(**config["bootstrap"])
    if not isinstance(config["tags"], list):
        config["tags"] = [] if config["tags"] is None else [config["tags"]]
