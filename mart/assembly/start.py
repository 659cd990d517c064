"""Where a run starts from: nothing, some weights, or another run's checkpoint."""

import uuid
from dataclasses import dataclass
from pathlib import Path

from mart.checkpoints import Checkpoint, load_checkpoint
from mart.errors import UserError
from mart.job import Job
from mart.report.results import read_results


@dataclass(kw_only=True)
class Start:
    weights: tuple[Path, Checkpoint] | None  # and the file that they came from
    progress: Checkpoint  # at step 0 unless resumed
    earlier_run: Path | None = None


def find_start(job: Job, run_folder: Path) -> Start:
    """Call before anything reads the job's `model` settings, which the weights may choose."""
    resume, weights = job.config["resume"], job.config["weights"]
    own = run_folder / "checkpoints" / "last.ckpt"
    resumed = (own if own.is_file() else None) if resume == "auto" else resume and Path(resume)
    earlier_run = resumed.parents[1] if resumed and resumed.parent.name == "checkpoints" else None
    if own.is_file() and not (earlier_run and earlier_run.samefile(run_folder)):
        raise UserError(
            f"{run_folder} already holds a run. Add resume=auto to go on with it, or choose "
            "another hydra.run.dir."
        )
    if earlier_run and (earlier_run / "results.json").is_file():
        read_results(earlier_run)  # refuses a newer format
    if resumed and (resume == "auto" or "weights" not in job.overridden or not weights):
        checkpoint = load_checkpoint(resumed)
        checkpoint.run_id = checkpoint.run_id or uuid.uuid4().hex[:12]
        return Start(weights=(resumed, checkpoint), progress=checkpoint, earlier_run=earlier_run)
    return Start(
        weights=(Path(weights), load_checkpoint(Path(weights))) if weights else None,
        progress=Checkpoint(state_dict={}, run_id=uuid.uuid4().hex[:12]),
    )
