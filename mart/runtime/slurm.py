"""Ask SLURM to run this job again."""

import os
import subprocess
from dataclasses import dataclass

from mart.errors import warn


def batch_job_id() -> str | None:
    """Give the job's id as `scontrol` takes it; None outside SLURM, and in an interactive job."""
    env = os.environ
    if "SLURM_JOB_ID" not in env or env.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        return None
    if {"SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"} <= env.keys():
        # The last task's own id is the array's, and would requeue all of them.
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


@dataclass
class Requeue:
    """Requeues the job when it is first called, which is once the run is saved.

    The run works on until SLURM ends it with SIGTERM.

    Attributes:
        resumes: Whether the job's command goes on where it stopped.
    """

    resumes: bool
    _asked: bool = False

    def __call__(self) -> None:
        job = batch_job_id()
        if self._asked or not job:
            return
        self._asked = True
        if not self.resumes:
            warn(
                f"Job {job} is saved but not requeued, since its command would start anew each "
                "time. For that, add resume=auto hydra.run.dir=FOLDER."
            )
            return
        try:
            command = ["scontrol", "requeue", job]
            subprocess.run(command, check=True, capture_output=True, text=True, timeout=60)
        except (OSError, subprocess.SubprocessError) as error:
            cause = str(getattr(error, "stderr", None) or error).strip()
            warn(f"Job {job} could not be requeued ({cause}). Submit it again to go on.")
