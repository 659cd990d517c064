"""Check a whole hardening, and then test, train, test again, export and compare."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from mart.assembly.callbacks import monitored_figure
from mart.assembly.execution import check_optimized_metric, execute
from mart.assembly.hardening import jobs
from mart.assembly.hardening.folder import (
    find_earlier,
    is_finished,
    require_free_for_last_test,
    stages_taken_over,
    take_folder,
)
from mart.assembly.job import Job
from mart.assembly.run import Run, assemble_run
from mart.assembly.run_folder import require_free_folder
from mart.assembly.trainer import Hardware
from mart.callbacks.signals import Signals
from mart.detectors.exporting import plan_export, write_export
from mart.distributed import from_rank_zero, gather_to_all, global_rank
from mart.errors import MartWarning, UserError, first_few
from mart.evaluation.store.run_files import set_results_aside
from mart.report.compare.hardening import paired_changes
from mart.report.hardening import failure_signs
from mart.report.page import write_report
from mart.report.results import RESULTS_FILE, read_content, read_results
from mart.report.terminal import closing_table
from mart.runtime.console import recorded_warnings, say
from mart.runtime.stopwatch import Stopwatch
from mart.storage.checkpoints import load_checkpoint, tensors_sha256
from mart.storage.files import as_plain, locked_folder, write_json
from mart.storage.results import Hardening

_VALIDATIONS = 4  # in the whole training
# An ordinary run may skip a stage to get round a mistake, and a hardening may not.
_ADVICE_TO_SKIP = re.compile(r" Add fit=false\.|, or (fit|test)=false|Add fit=false, or (?=train)")
_BUDGET_OF_AN_ATTACK = re.compile(r"^\w*attack\.\w+\.(eps|size|classes)=")


@dataclass
class Stage:
    """An assembled run, and what it has warned of so far."""

    run: Run
    warnings: list[MartWarning]


def harden(
    job: Job, hardware: Hardware, signals: Signals, warnings: list[MartWarning]
) -> tuple[Run, str]:
    """Give the finished last test, and the key of the figure that chose its weights."""
    folder, earlier, own_warnings = Path(job.run_folder), find_earlier(job), list(warnings)
    with stages_taken_over(earlier, folder), _in_the_words_of_hardening(job):
        first, training = _assemble_stages(job, hardware)
        exported = folder / f"hardened{plan_export(training.run.built.detector).suffix}"
        require_free_for_last_test(first.run, folder, exported)
        is_done = from_rank_zero([is_finished(first.run), is_finished(training.run)])

    say(f"Run folder: {folder}")
    if global_rank() == 0:
        trains = training.run.start.progress.global_step < training.run.schedule.max_steps
        take_folder(job, exported, trains=trains)
    _run_stage("Stage 1 of 3, the test of the given weights", first, signals, is_done[0])
    if global_rank() == 0 and not is_done[0]:
        say(f"\n{closing_table(read_results(first.run.record.path))}")
    del first  # with its detector, which may be large
    _run_stage("Stage 2 of 3, the training", training, signals, is_done[1])

    chosen, how_chosen = _choose_weights(training.run)
    trained_job, monitored = training.run.job, monitored_figure(training.run)
    del training
    say("\nStage 3 of 3, the test of the hardened weights.")
    checkpoint = from_rank_zero(
        _with_journal(chosen, folder, earlier) if global_rank() == 0 else ""
    )
    last = _assemble(jobs.last_test(job, trained_job, Path(checkpoint)), hardware)
    last.warnings += own_warnings
    _execute(last, signals)
    if global_rank() == 0:
        _conclude(last.run, exported, how_chosen)
    return last.run, monitored


@contextmanager
def _in_the_words_of_hardening(job: Job) -> Iterator[None]:
    """Make the message of a stage name the keys of the user's own command."""
    try:
        yield
    except UserError as error:
        message = _ADVICE_TO_SKIP.sub("", str(error)).replace(". train without", ". Train without")
        budget = _BUDGET_OF_AN_ATTACK.match(message)
        if budget and budget[0][:-1] not in job.overridden and budget[1] in job.config["harden"]:
            message = f"harden.{budget[1]}={message[budget.end() :]}"
        raise UserError(message) from None


def _assemble_stages(job: Job, hardware: Hardware) -> tuple[Stage, Stage]:
    """Build the first test and the training, so that a mistake in either shows at once."""
    model = job.config["model"]
    if not (job.config["weights"] or model.get("pretrained") or "factory" in model):
        raise UserError(
            "experiment=harden needs a trained detector. Give weights=, or a model that brings "
            "its own, such as model=hf model.repo=FOLDER."
        )
    if (job.config["datamodule"]["test_dataset"] or {}).get("unlabelled"):
        raise UserError(
            "datamodule.test_dataset.unlabelled would score each detector against its own "
            "detections, so the two could not be compared. Give the test split an annFile."
        )
    training = _assemble(jobs.training(job), hardware)
    _plan_validation(training.run)
    first = _assemble(jobs.first_test(job), hardware)

    # The crowds of the training split may have raised the limit, and both tests need the same.
    before, after = (
        each.run.built.settings.get("detections_per_image") or 0 for each in (first, training)
    )
    if after > before:
        first = _assemble(jobs.first_test(job, detection_limit=after), hardware)
    _require_same_classes(first.run, training.run)
    is_of_test = str(job.config["optimized_metric"]).startswith("test_")
    check_optimized_metric(first.run if is_of_test else training.run)
    return first, training


def _assemble(job: Job, hardware: Hardware) -> Stage:
    with recorded_warnings() as warnings:
        run = assemble_run(job, Path(job.run_folder), hardware)
        require_free_folder(run)
    gather_to_all(None)  # every rank has looked at the folder before it changes
    return Stage(run, warnings)


def _plan_validation(training: Run) -> None:
    """Validate a few times in all, since an attack after each epoch could outlast the training."""
    schedule, trainer = training.schedule, training.job.config["trainer"]
    if not schedule.max_steps:
        raise UserError("A training of 0 steps hardens nothing. Raise trainer.max_steps.")
    is_chosen = trainer.get("val_check_interval") or trainer.get("check_val_every_n_epoch")
    if schedule.validate_every is not None and not is_chosen:
        schedule.validate_every = math.ceil(schedule.max_steps / _VALIDATIONS)


def _require_same_classes(first: Run, training: Run) -> None:
    known, trained = first.built.network_names, training.built.network_names
    if known != trained:
        raise UserError(
            f"The training data has classes that the detector lacks: it has "
            f"{first_few(filter(None, trained), 10)}, and the detector has "
            f"{first_few(filter(None, known), 10)}. Hardening keeps the detector's head. Rename "
            "its classes with model.class_names, or first train it with experiment=custom."
        )


def _run_stage(title: str, stage: Stage, signals: Signals, is_done: bool) -> None:
    say(f"\n{title}, is finished already." if is_done else f"\n{title}.")
    if not is_done:
        with locked_folder(stage.run.record.path) if global_rank() == 0 else nullcontext():
            _execute(stage, signals)
            if global_rank() == 0:
                write_report(stage.run.record.path)
    gather_to_all(None)


def _execute(stage: Stage, signals: Signals) -> None:
    stage.run.model.stopwatch = Stopwatch()  # it has waited for the stages before it
    with recorded_warnings() as warnings:
        warnings += stage.warnings
        execute(stage.run, signals, warnings)


def _choose_weights(training: Run) -> tuple[Path, str]:
    """Give the checkpoint to test and export, and a sentence that says why."""
    progress, last = training.start.progress, jobs.last_checkpoint(training.record.path)
    best, key = last.with_name("best.ckpt"), monitored_figure(training)
    if training.schedule.validate_every is None or progress.best_score is None:
        return last, "No validation could choose among the weights, so the last ones were kept."
    figure = f"{key} of {progress.best_score:.3f}"
    # Of equal figures, `best.ckpt` has the first, which has learned the least.
    if (progress.figures.get(key) or 0) >= progress.best_score:
        return last, f"The last weights were kept, which had the best {figure}."
    step = load_checkpoint(best).global_step
    return best, (
        f"The weights of step {step} of {progress.global_step} were kept, which had the best "
        f"{figure}."
    )


def _with_journal(chosen: Path, folder: Path, earlier: Path | None) -> str:
    """Give the same weights in a run that has begun to test them, or else `chosen` itself."""
    wanted = tensors_sha256(load_checkpoint(chosen).state_dict)
    for run in filter(None, (folder, earlier)):
        file = jobs.last_checkpoint(run)
        if file.is_file() and tensors_sha256(load_checkpoint(file).state_dict) == wanted:
            return str(file)
        if run is folder:
            set_results_aside(folder, along=[file])
    return str(chosen)


def _conclude(last: Run, exported: Path, how_chosen: str) -> None:
    """Export the tested weights, and add the comparison to their results."""
    folder, config = last.record.path, last.job.config
    export = plan_export(last.built.detector)
    write_export(export, exported)
    changes, cautions = paired_changes(folder / jobs.BEFORE, folder)
    threat = config["harden"]["threat"]
    budget = config["harden"]["size" if threat == "patch" else "eps"]
    before, after = read_results(folder / jobs.BEFORE), read_results(folder)
    hardening = Hardening(
        changes=changes,
        failure_signs=failure_signs(before, after, changes, threat, budget),
        notes=[how_chosen, *cautions, *export.left_out],
        exported=exported.name,
    )
    content = read_content(folder) | {"hardening": as_plain(hardening)}
    write_json(folder / RESULTS_FILE, content, indent=2)
