"""Where a run starts from: nothing, some weights, or another run's checkpoint."""

import uuid
from dataclasses import dataclass
from pathlib import Path

from mart.assembly.job import Job
from mart.assembly.models import choose_model
from mart.detectors.families import open_weights
from mart.errors import UserError
from mart.evaluation.store.run_files import refuse_to_replace
from mart.storage.checkpoints import Checkpoint, load_checkpoint
from mart.storage.configs import stored_hardening
from mart.storage.files import json_object, require_known_format
from mart.storage.results import RESULTS_FORMAT


@dataclass(kw_only=True)
class Start:
    """What a run begins with.

    Attributes:
        weights: The file that was opened, and what it holds. None for new weights.
        progress: The checkpoint that this run keeps up to date. It is at step 0 unless resumed.
        earlier_run: The folder of the run that is resumed.
    """

    weights: tuple[Path, Checkpoint] | None
    progress: Checkpoint
    earlier_run: Path | None = None

    @property
    def resumes(self) -> bool:
        return self.weights is not None and self.weights[1] is self.progress


def open_start_weights(weights: str) -> tuple[Path, Checkpoint]:
    """Open what `weights=` names."""
    file = weights_file(Path(weights))
    return file, open_weights(file)


def lends_settings(job: Job) -> bool:
    """With `weights=` beside it, `resume=RUN` only lends its settings to a new run.

    That holds for `weights=null` too if the run trains, which it then does from the beginning.
    """
    config = job.config
    is_new = "weights" in job.overridden and bool(config["weights"] or config["fit"])
    return is_new and config["resume"] != "auto"


def find_start(job: Job, run_folder: Path) -> Start:
    """Open what `resume=` or `weights=` names.

    Call it before anything reads the job's `model` settings, which the weights may choose.
    """
    resume, weights = job.config["resume"], job.config["weights"]
    own = run_folder / "checkpoints" / "last.ckpt"
    resumed = None
    if resume == "auto":
        resumed = own if own.is_file() else None
    elif resume:
        resumed = Path(resume)
    earlier_run = resumed.parents[1] if resumed and resumed.parent.name == "checkpoints" else None
    goes_on = not lends_settings(job)
    if own.is_file() and not (goes_on and earlier_run and earlier_run.samefile(run_folder)):
        raise UserError(
            f"{run_folder} already holds a run. Add resume=auto to go on with it, or choose "
            "another hydra.run.dir."
        )
    if earlier_run:
        _refuse_a_newer_format(earlier_run / "results.json")
    if resumed and goes_on:
        checkpoint = load_checkpoint(resumed)
        if checkpoint.config is None and own.is_file():  # each checkpoint of ours has one
            refuse_to_replace([own])
        branches_off = job.in_sweep and resume != "auto"  # each job is a run of its own
        if branches_off or not checkpoint.run_id:
            checkpoint.run_id = uuid.uuid4().hex[:12]
        if resume == "auto" and weights:  # they chose the model when the run began
            choose_model(job, resumed, checkpoint, with_settings=Path(weights).is_dir())
        return Start(weights=(resumed, checkpoint), progress=checkpoint, earlier_run=earlier_run)
    start = Start(weights=None, progress=Checkpoint(state_dict={}, run_id=uuid.uuid4().hex[:12]))
    if weights:
        start.weights = open_start_weights(weights)
        choose_model(job, *start.weights, with_settings=Path(weights).is_dir())
    return start


def _refuse_a_newer_format(results: Path) -> None:
    """A missing or damaged file is no obstacle, since the run writes its results anew."""
    found = json_object(results).get("format")
    if isinstance(found, int):
        require_known_format(results, found, RESULTS_FORMAT)


def weights_file(path: Path) -> Path:
    """A run folder stands for its final weights."""
    last = path / "checkpoints" / "last.ckpt"
    if path.is_dir() and not last.is_file():
        if stored_hardening(path) is not None:
            raise UserError(f"The hardening in {path} is unfinished. Go on with resume={path}.")
        raise UserError(
            f"{path} is no run folder: it has no checkpoints/last.ckpt. Give a file of weights, "
            f"or for a Hugging Face model's folder, model=hf model.repo={path}."
        )
    return last if path.is_dir() else path
