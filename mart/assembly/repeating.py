"""The commands that repeat a run from its folder alone, wherever that folder is by then.

They resume the stored config. It runs no code by itself, so they name the user's code again.
"""

import json
import re
import shlex
from pathlib import Path

import yaml
from hydra.core.override_parser.types import Quote, QuotedString

from mart.assembly.detector import BuiltDetector
from mart.assembly.job import Config, Job
from mart.assembly.resuming import trains_as_recorded
from mart.assembly.start import Start
from mart.assembly.trust import settings_to_vouch_for
from mart.storage.checkpoints import Settings, Stage
from mart.storage.configs import is_hardening
from mart.storage.keys import is_under
from mart.storage.privacy import with_home

_FOLDER = "RUN"  # the reader puts the folder's path in its place


def repeat_commands(
    job: Job, start: Start, built: BuiltDetector, settings: Settings
) -> dict[str, str]:
    """Give the command that repeats the `test`, and the one that repeats the `training` with it.

    Call it after `settle_record`. `settings` are the job's `training_settings`.
    """
    stored = yaml.safe_load(job.hydra_files["config.yaml"])
    named = _named_again(stored)
    commands = {}
    if trains_as_recorded(job, start, settings) or (is_hardening(stored) and stored["fit"]):
        stage = (start.progress.recipe or [])[-1]
        overrides = {"resume": _FOLDER, "weights": _first_weights(stage)}
        if not stored["fit"]:
            overrides["fit"] = "true"
        # A hardening keeps its own list of what the command set.
        settled = {} if is_hardening(stored) else _settled(stage, built)
        paths = _local_paths(job, "repo", "backbone_weights")
        commands["training"] = _command(overrides, paths | settled | named)
    if job.config["test"]:
        overrides = {"resume": _tested_weights(job, start), "fit": "false", "recall": "false"}
        if "weights" in named:  # any other value would start a new run from them
            overrides["weights"] = "null"
        commands["test"] = _command(overrides, _local_paths(job, "repo") | named)
    return commands


def _named_again(stored: Config) -> Settings:
    """The settings that a stored config can't bring along, such as the user's classes."""
    named = {}
    for key, value in settings_to_vouch_for(stored).items():
        # A logger that sends elsewhere is left out, with its settings.
        is_left_out = is_under(key, "logger") and not key.endswith("._target_")
        if key != "resume" and not is_left_out:
            named[key] = value
    return named


def _local_paths(job: Job, *keys: str) -> Settings:
    """These keys of the model may hold a name or a path, so the stored config has them as given."""
    paths = {}
    for key in keys:
        value = job.config["model"].get(key)
        if isinstance(value, str) and not Path(value).is_absolute() and Path(value).exists():
            paths[f"model.{key}"] = str(Path(value).absolute())
    return paths


def _first_weights(stage: Stage) -> str:
    if stage["weights"] is None:
        return "null"
    path = Path(stage["weights"])
    if Path(with_home(stage["weights"])).is_dir():  # a folder would bring its own `model` settings
        path = path / "checkpoints" / "last.ckpt"
    return _spelled(str(path))


def _settled(stage: Stage, built: BuiltDetector) -> Settings:
    """What first weights or a training attack would choose, unless the command sets it."""
    recorded = stage["settings"]
    if stage["weights"] is None and not any(is_under(key, "train_attack") for key in recorded):
        return {}
    optimizer = ("model.optimizer.name", "model.optimizer.lr")
    settled = {key: recorded[key] for key in optimizer if key in recorded}
    for key, value in built.travelling_settings.items():
        if not isinstance(value, str):  # a text names the model, which the weights can't change
            settled[f"model.{key}"] = value
    return settled


def _tested_weights(job: Job, start: Start) -> str:
    """A test of the folder's own `best.ckpt` leaves other weights in its `last.ckpt`."""
    best = Path(job.run_folder, "checkpoints", "best.ckpt")
    if not job.config["fit"] and start.weights and start.weights[0].resolve() == best.resolve():
        return f"{_FOLDER}/checkpoints/best.ckpt"
    return _FOLDER


def _command(overrides: dict[str, str], named: Settings) -> str:
    more = {key: _spelled(value) for key, value in named.items() if key not in overrides}
    words = [f"{key}={value}" for key, value in (overrides | more).items()]
    return shlex.join(["python", "-m", "mart", *words])


def _spelled(value: object) -> str:
    """Write a value in the grammar of Hydra's overrides."""
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[\w./~-]+", value, re.ASCII):
        return value
    return QuotedString(value, Quote.double).with_quotes()
