"""The work folder, in which jobs run. Several processes may share it."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from mart.errors import UserError
from mart.storage.files import json_object, write_json
from scripts.figures.job import Job
from scripts.figures.rows import CHECKOUT, Row, this_machine


class WorkFolder:
    """Each job has a folder here, and a note in `notes/` that says how far it has come."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def link(self, name: str, folder: Path) -> None:
        """Give a data set the name by which the commands know it."""
        link = self.path / name
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder.")
        if not link.is_symlink():
            self.path.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder.resolve())
        if link.resolve() != folder.resolve():
            raise UserError(f"{self.path} was begun with {link.resolve()}. Give another --work.")

    def require_inputs(self, job: Job) -> None:
        for name in job.inputs:
            if not (self.path / name).is_dir():
                raise UserError(f"{job.name} needs --{name} FOLDER. See docs/results.md.")
        for need in job.needs:
            self.require_inputs(need)

    def lock(self, job: Job) -> FileLock:
        """The process that works on a job holds this."""
        return FileLock(self._note(job).with_suffix(".lock"), is_singleton=True)

    def finished_row(self, job: Job) -> Row | None:
        note = json_object(self._note(job))
        if note.get("recipe") != job.recipe or "row" not in note:
            return None
        # A time compares only with others of the same CPU, threads and torch.
        if job.timed and note["row"]["machine"] != this_machine():
            return None
        return note["row"]

    def forget(self, job: Job) -> None:
        self._note(job).unlink(missing_ok=True)

    def finish(self, job: Job) -> Row:
        """Run the job unless it is finished. If another process is at it, wait for that one."""
        with self.lock(job):
            return self.finished_row(job) or self._run(job)

    def _run(self, job: Job) -> Row:
        folder, note = self.path / job.name, self._note(job)
        goes_on = job.resumes and json_object(note) == {"recipe": job.recipe}
        if folder.exists() and not goes_on:
            shutil.rmtree(folder)
        write_json(note, {"recipe": job.recipe})

        print(f"\n== {job.name}\n{job.command}", flush=True)
        _python, *arguments = shlex.split(job.command)
        paths = filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "YOLO_OFFLINE": "true"}
        subprocess.run([sys.executable, *arguments], cwd=self.path, env=environment, check=True)

        row = {
            "command": job.command,
            "needs": [need.name for need in job.needs],
            "recipe": job.recipe,
            "versions": job.versions,
            "machine": this_machine(),
            "figures": job.read(folder) if job.read else None,
        }
        write_json(note, {"recipe": job.recipe, "row": row})
        return row

    def _note(self, job: Job) -> Path:
        return self.path / "notes" / f"{job.name}.json"
