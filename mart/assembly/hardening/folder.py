"""The folder of a hardening: what it may hold at the start, and what an earlier one hands over."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from mart.assembly.hardening.jobs import BEFORE, TRAINING, last_checkpoint, stored_config
from mart.assembly.job import Job
from mart.assembly.objects import without
from mart.assembly.run import Run
from mart.assembly.run_folder import require_free_folder
from mart.assembly.start import lends_settings
from mart.distributed import gather_to_all, global_rank
from mart.errors import UserError
from mart.evaluation.store.run_files import holds_results, refuse_to_replace, set_results_aside
from mart.report.results import read_results
from mart.storage.configs import read_config_file, stored_hardening
from mart.storage.files import write_bytes

_FOR_A_NEW_RUN = "For a new run, give experiment=harden and another hydra.run.dir."
_OF_NO_FIGURE = ("trust_code", "recall", "task_name", "tags", "paths", "logger", "callbacks")


def find_earlier(job: Job) -> Path | None:
    """Give the folder of the hardening that this job goes on with, and refuse any other run."""
    folder, resume = Path(job.run_folder), job.config["resume"]
    holds_hardening = stored_hardening(folder) is not None
    earlier = None
    if resume == "auto":
        earlier = folder if holds_hardening else None
    elif resume and not lends_settings(job):
        earlier = Path(resume).parent.parent
        _require_stages(earlier, Path(resume))

    if not (earlier and earlier.samefile(folder)):
        if holds_hardening:
            raise UserError(
                f"{folder} already holds a run. Add resume=auto to go on with it, or choose "
                "another hydra.run.dir."
            )
        for each in (folder, folder / BEFORE, folder / TRAINING):
            if last_checkpoint(each).is_file():
                raise UserError(
                    f"{each} holds a run that is no hardening. Choose another hydra.run.dir."
                )
    refuse_to_replace([path for path in (folder / BEFORE, folder / TRAINING) if path.is_file()])
    if earlier:
        _require_stages(earlier, last_checkpoint(earlier))
        _require_same_threat(job, earlier)
    return earlier


def _require_stages(earlier: Path, checkpoint: Path) -> None:
    lacks_training = checkpoint.is_file() and not last_checkpoint(earlier / TRAINING).is_file()
    if lacks_training or stored_hardening(earlier) is None:
        raise UserError(
            f"{checkpoint} has hardened weights, but the {TRAINING}/ folder of their run is not "
            f"beside them. To test them, give resume={checkpoint} fit=false. {_FOR_A_NEW_RUN}"
        )


def _require_same_threat(job: Job, earlier: Path) -> None:
    stored = stored_hardening(earlier) or {}
    for key, value in stored_config(job)["harden"].items():
        if key != "overridden" and stored.get(key) != value:
            raise UserError(
                f"The run in {earlier} hardens against harden.{key}={stored.get(key)}, and this "
                f"command has harden.{key}={value}. {_FOR_A_NEW_RUN}"
            )


@contextmanager
def stages_taken_over(earlier: Path | None, folder: Path) -> Iterator[None]:
    """Copy the stages of a hardening in another folder. They go again if the block fails."""
    copies = []
    if earlier and not earlier.samefile(folder):
        begun = [name for name in (BEFORE, TRAINING) if last_checkpoint(earlier / name).is_file()]
        copies = [folder / name for name in begun]
        refuse_to_replace([path for path in copies if path.exists()])
    gather_to_all(None)  # every rank has looked at the folder before it changes
    own = copies if global_rank() == 0 else []
    try:
        for path in own:
            shutil.copytree(Path(earlier or "", path.name), path, ignore=_not_to_copy)
        gather_to_all(None)
        yield
    except BaseException:
        for path in own:
            shutil.rmtree(path, ignore_errors=True)
        raise


def _not_to_copy(folder: str, names: list[str]) -> list[str]:
    """The run may be a stranger's, whose links and devices could lead anywhere."""
    paths = [Path(folder, name) for name in names]
    return [p.name for p in paths if p.is_symlink() or not (p.is_file() or p.is_dir())]


def require_free_for_last_test(first: Run, folder: Path, exported: Path) -> None:
    """Refuse now what the last test would refuse. It writes the same files as the `first`."""
    assert first.record.test is not None
    record = replace(first.record, path=folder, test=replace(first.record.test, path=folder))
    require_free_folder(replace(first, record=record))
    is_ours = last_checkpoint(folder).is_file() and not exported.is_symlink()
    if not is_ours and (exported.exists() or exported.is_symlink()):
        refuse_to_replace([exported])


def is_finished(stage: Run) -> bool:
    """Whether its folder has the results of these very settings and annotations."""
    folder = stage.record.path
    if not holds_results(folder) or stage.start.progress.global_step < stage.schedule.max_steps:
        return False
    with suppress(UserError):  # the stage then runs again, from its journal
        stored, results = read_config_file(folder / ".hydra" / "config.yaml"), read_results(folder)
        hashes = {name: each.annotations.sha256 for name, each in stage.data.datasets.items()}
        is_same_data = hashes == {n: each.annotations_sha256 for n, each in results.data.items()}
        now = stored_config(stage.job)
        is_same = without(stored, *_OF_NO_FIGURE) == without(now, *_OF_NO_FIGURE)
        return is_same and is_same_data and now["recall"]
    return False


def take_folder(job: Job, exported: Path, *, trains: bool) -> None:
    """Set the outcome of an earlier command aside, and store the settings. Call on rank 0."""
    folder = Path(job.run_folder)
    outdated = [exported, last_checkpoint(folder)] if trains else [exported]
    set_results_aside(folder, along=outdated)
    for name, text in job.hydra_files.items():
        write_bytes(folder / ".hydra" / name, text.encode())
