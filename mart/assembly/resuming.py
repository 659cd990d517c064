"""Hold a command against the run that it resumes.

A resumed run keeps its weights and its step, so some settings of the command can have no effect.
None of them is ignored in silence: each is refused, or named in a warning.
"""

from collections.abc import Iterable
from pathlib import Path

from mart.assembly.job import Job
from mart.assembly.recipe import FIRST_WEIGHTS_KEYS, SHARED_KEYS, finished_stages, training_settings
from mart.assembly.start import Start, open_start_weights
from mart.attacks.methods.standard.attack import STANDARD_VERSION
from mart.errors import UserError, first_few, warn
from mart.evaluation.run import note_version_of_standard
from mart.storage.checkpoints import Checkpoint, Settings, Stage, tensors_sha256
from mart.storage.configs import chosen_settings, config_of
from mart.storage.keys import is_under
from mart.storage.migrations.configs import standard_versions
from mart.storage.migrations.recipes import comparable, read_origin
from mart.storage.privacy import private

_ORIGIN_KEYS = ("weights", "seed", *FIRST_WEIGHTS_KEYS)
_LENGTH_KEYS = ("trainer.max_steps", "trainer.max_epochs")
_VALIDATION_KEYS = ("val_attack", "datamodule.val_dataset", "threshold")
_GROUPS = ("model", "datamodule", "trainer")  # choosing one names none of its keys


def settle_record(
    job: Job, start: Start, settings: Settings, max_steps: int, *, fits_attack: bool
) -> None:
    """Refuse what a resumed run would ignore, and give `start.progress` its origin and recipe.

    Args:
        settings: This job's `training_settings`.
        max_steps: The length of its schedule; 0 with `fit=false`.
        fits_attack: Whether a test attack is fitted on the training split.
    """
    progress, step = start.progress, start.progress.global_step
    stages = finished_stages(start.weights[1]) if start.weights else []
    stages, settings = private((stages, settings), job.variables)  # as they are stored
    origin = chosen_settings(job.config, _ORIGIN_KEYS)
    if start.weights is not None and start.resumes:
        run = start.earlier_run or start.weights[0]
        progress.origin = private(read_origin(progress, _ORIGIN_KEYS), job.variables)
        _require_same_origin(job, run, progress, origin)
        _compare_versions(job, progress)
        changes = _training_changes(job, progress, stages, settings)
        if step < max_steps:
            _go_on_training(progress, changes)
        else:
            _require_no_training(job, run, step, changes, fits_attack)
        _require_step_within(job, run, step, max_steps)
    else:
        if start.weights:
            origin["sha256"] = tensors_sha256(start.weights[1].state_dict)
        progress.origin = private(origin, job.variables)

    if step < max_steps:
        stage = Stage(
            first_step=step,
            last_step=None,
            max_steps=max_steps,
            weights=(progress.origin or {}).get("weights"),
            settings=settings,
        )
        if step and (stages[-1]["max_steps"], stages[-1]["settings"]) == (max_steps, settings):
            stage["first_step"] = stages.pop()["first_step"]  # the same stage goes on
        stages.append(stage)
    progress.recipe = stages


def trains_as_recorded(job: Job, start: Start, settings: Settings) -> bool:
    """Whether this job's settings, from the first weights on, give the weights that it ends with.

    Call it after `settle_record`, with the same `settings`.
    """
    progress = start.progress
    if not progress.recipe or not (job.config["fit"] or progress.global_step):
        return False
    stage = progress.recipe[-1]
    # An open stage is one that this job trains to its end.
    is_whole = stage["first_step"] == 0 and stage["last_step"] in (None, stage["max_steps"])
    changed = _changes(job, stage["settings"], settings)
    if stage["weights"] is None:
        first_weights = chosen_settings(job.config, FIRST_WEIGHTS_KEYS)
        origin = {key: (progress.origin or {}).get(key) for key in first_weights}
        changed |= _changes(job, origin, first_weights)
    # A test doesn't settle the optimizer as the training did, and can't choose another.
    return is_whole and all(is_under(key, "model.optimizer") for key in changed)


def _is_repeated(job: Job) -> bool:
    """With `resume=auto` the command describes the whole run, and not just what is new."""
    return bool(job.config["resume"] == "auto")


def _is_named(job: Job, key: str) -> bool:
    """Whether the command line sets this key, or a parent of it."""
    return is_under(key, *(each for each in job.overridden if each not in _GROUPS))


def _compare_versions(job: Job, progress: Checkpoint) -> None:
    """Warn if the resumed run chose a version of `standard` that this one can't give it."""
    for key, version in standard_versions(progress.config or "", "The checkpoint").items():
        group, _, path = key.partition(".")
        name = path.partition(".")[0]
        stage_runs = job.config["test"] if group == "attack" else job.config["fit"]
        if not stage_runs or not (job.config[group] or {}).get(name):
            continue
        note_version_of_standard(version)
        if group == "val_attack" and version != STANDARD_VERSION:
            progress.best_score = None  # a weaker attack's figure would keep best.ckpt stale


def _training_changes(
    job: Job, progress: Checkpoint, stages: list[Stage], now: Settings
) -> dict[str, str]:
    if progress.global_step:
        earlier = stages[-1]["settings"]
    else:
        earlier = training_settings(config_of(progress), progress.model_settings)
    changes = _changes(job, earlier, now)
    if job.config["fit"]:
        return changes
    # Dropping a training attack claims nothing.
    return {key: change for key, change in changes.items() if key in now}


def _changes(job: Job, earlier: Settings, now: Settings) -> dict[str, str]:
    """Give the keys that differ, each with a phrase that says how."""
    earlier, now = private((comparable(earlier, now), now), job.variables)
    changes = {}
    for key in sorted(earlier.keys() | now.keys()):
        before, after = earlier.get(key), now.get(key)
        parent, _, name = key.rpartition(".")
        if parent == "datamodule.held_out":  # it follows from the test split, which may change
            continue
        if (key in earlier) != (key in now):
            if name == "_target_":
                group, _, choice = parent.rpartition(".")
                changes[key] = f"{group}={choice} is {'new' if after else 'gone'}"
            if key not in job.overridden:
                continue  # nobody chose that: it came or went with its attack, say
        if before == after or _is_unknown(before):
            continue
        hash_key = f"{parent}.sha256"
        if name == "annFile" and earlier.get(hash_key, "") == now.get(hash_key):
            continue  # the same annotations in another place
        if name == "sha256":
            changes[key] = f"{parent} has other annotations"
        else:
            changes[key] = f"{key}={_shown(after)} was {_shown(before)}"
    return changes


def _require_same_origin(job: Job, run: Path, progress: Checkpoint, now: Settings) -> None:
    """Refuse settings that would choose other first weights than the run began from."""
    origin, fix = progress.origin or {}, "For a new run, choose another hydra.run.dir."
    began, given = origin.get("weights"), now["weights"]
    if not _is_repeated(job):
        fix = "For a new run, give experiment= in place of resume=."
    elif job.checks_first_weights and not _is_same_weights(job, origin, given):
        given = private(given, job.variables)
        difference = f"this command has weights={_shown(given)}"
        if began == given:
            difference = "that file has changed since"
        raise UserError(
            f"The run in {run} began from weights={_shown(began)}, and {difference}. "
            f"resume=auto would go on with the run's own. {fix}"
        )
    for key, change in _changes(job, origin, now).items():
        if not _is_repeated(job):  # the other keys also say how to build the stored model
            is_ignored = key == "model.backbone_weights" and now.get(key) and _is_named(job, key)
        elif key == "seed":
            is_ignored = job.config["fit"] and (progress.global_step or not given)
        else:
            is_ignored = key in FIRST_WEIGHTS_KEYS and not given
        if is_ignored:
            raise UserError(
                f"{change} when the run in {run} began, and it keeps its weights. {fix}"
            )


def _is_same_weights(job: Job, origin: Settings, given: str | None) -> bool:
    """Compare the weights themselves where the file is there, and otherwise its path."""
    began = origin.get("weights")
    if began and given and "sha256" in origin and Path(given).exists():
        return bool(tensors_sha256(open_start_weights(given)[1].state_dict) == origin["sha256"])
    return began == private(given, job.variables) or bool(given and _is_unknown(began))


def _is_unknown(stored: object) -> bool:
    """Whether it came from the environment, whose values are not stored."""
    return "$ {" in str(stored) or "${oc.env:" in str(stored)


def _go_on_training(progress: Checkpoint, changes: dict[str, str]) -> None:
    if not (changes and progress.global_step):
        return
    warn(
        f"The settings change after step {progress.global_step}, and the steps until then stay as "
        f"they were trained: {_listed(changes.values())}."
    )
    of_validation = [key for key in changes if is_under(key, *_VALIDATION_KEYS)]
    if any(not key.endswith(".root") for key in of_validation):
        progress.best_score = None  # a figure of another validation would keep best.ckpt stale


def _require_no_training(
    job: Job, run: Path, step: int, changes: dict[str, str], fits_attack: bool
) -> None:
    """Refuse changes that only a training would feel, since no step is left to take."""
    fit, ignored, test_only = job.config["fit"], [], []
    for key, change in changes.items():
        is_data = is_under(key, "datamodule")
        if not (_is_named(job, key) or (fit and _is_repeated(job))):
            continue
        # Pictures may have been moved, as to a node's own disk.
        is_shared = is_under(key, "threshold", *SHARED_KEYS)
        if is_shared or key.endswith(".root") or (is_data and fits_attack):
            test_only.append(change)
        elif fit or not is_data:
            ignored.append(change)
    if ignored:
        why = f"{run} has finished its training at step {step}" if fit else "this run has fit=false"
        raise UserError(
            f"{_listed(ignored)}, but {why}, so that would change no weight. To train on from its "
            f"weights, start a new run with weights={run}. To test them, give fit=false and no "
            "training settings."
        )
    if fit and step and test_only:
        warn(f"Nothing is left to train, so this changes no weight: {_listed(test_only)}.")


def _require_step_within(job: Job, run: Path, step: int, max_steps: int) -> None:
    is_asked = _is_repeated(job) or any(key in job.overridden for key in _LENGTH_KEYS)
    if job.config["fit"] and max_steps < step and is_asked:
        raise UserError(
            f"This command ends the training at step {max_steps}, but the weights in {run} "
            f"are at step {step}. Raise trainer.max_steps, or start a new run."
        )


def _listed(changes: Iterable[str]) -> str:
    return first_few(changes, 5)


def _shown(value: object) -> str:
    """Spell a value as the command line does."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)
