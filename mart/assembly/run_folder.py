"""What only the command keeps in a run folder: the checkpoints, and the config in `.hydra/`."""

from contextlib import suppress
from pathlib import Path

from mart.assembly.run import Run
from mart.callbacks.checkpoints import CheckpointWriter
from mart.errors import UserError
from mart.evaluation.store.run_files import refuse_to_replace
from mart.storage.configs import read_config_file, stored_hardening
from mart.storage.files import copy_file, write_bytes


def require_free_folder(run: Run) -> None:
    """Refuse a folder in which the run would replace a file of the user's."""
    if not _goes_on_in_place(run):
        folder = run.record.path
        if not run.job.is_stage and stored_hardening(folder) is not None:
            raise UserError(
                f"{folder} holds a hardening. Go on with resume={folder}, or choose another "
                "hydra.run.dir."
            )
        files = [folder / "checkpoints" / "best.ckpt"]
        if not _is_a_runs_config(folder / ".hydra" / "config.yaml"):
            files += [folder / ".hydra" / name for name in run.job.hydra_files]
        refuse_to_replace([path for path in files if path.exists()])
    run.record.require_free_folder()


def take_folder(run: Run, writer: CheckpointWriter) -> None:
    """Set earlier results aside, and save what it takes to resume. Call on rank 0."""
    start, folder = run.start, run.record.path
    last, step = folder / "checkpoints" / "last.ckpt", start.progress.global_step
    trains = step < run.schedule.max_steps
    has_other_weights = last.is_file() and not (start.weights and start.weights[0].samefile(last))
    was_finished = 0 < start.progress.max_steps <= step or (folder / "results.json").is_file()
    replaces_final_weights = trains and last.is_file() and (has_other_weights or was_finished)
    run.record.take_folder(with_checkpoints=replaces_final_weights)

    if trains or not has_other_weights:  # a test of `best.ckpt` leaves the final weights alone
        writer.write()
    if start.earlier_run and run.job.config["fit"] and not _goes_on_in_place(run):
        best = start.earlier_run / "checkpoints" / "best.ckpt"
        if best.is_file() and not best.is_symlink():
            copy_file(best, last.with_name("best.ckpt"))
    for name, text in run.job.hydra_files.items():
        write_bytes(folder / ".hydra" / name, text.encode())


def _goes_on_in_place(run: Run) -> bool:
    earlier = run.start.earlier_run
    return earlier is not None and earlier.samefile(run.record.path)


def _is_a_runs_config(file: Path) -> bool:
    with suppress(UserError):
        return bool(read_config_file(file))
    return False
