"""The Hydra application: compose the config, and hand each job to its processes."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode, TaskFunction
from omegaconf import DictConfig, OmegaConf

from mart.assembly.job import CONFIGS, Job
from mart.cli.arguments import Arguments, key_of, list_experiments
from mart.cli.hardening import require_the_threats_test, settle_hardening
from mart.cli.launch import launch
from mart.cli.old_spellings import refuse_old_spellings
from mart.cli.saved_settings import pin_paths, register_saved_config
from mart.cli.sweeps import run_sweep
from mart.errors import UserError
from mart.runtime.ranks import launched_ranks
from mart.storage.commands import repeatable
from mart.storage.configs import VERSION_KEY
from mart.storage.privacy import variables_read_by
from mart.version import __version__


def run_application(given: list[str]) -> None:
    """Run the command of these words: one job, a sweep, or a question such as `--help`."""
    arguments = Arguments.parse(given)
    refuse_old_spellings(arguments.overrides)
    has_settings = arguments.resumes_a_run or arguments.value_of("experiment")
    if not (has_settings or arguments.only_asks or arguments.names_config):
        raise UserError(list_experiments())

    failures: list[Exception] = []
    named_folder = arguments.value_of("hydra.run.dir")
    folder_was_there = named_folder is not None and Path(named_folder).is_dir()

    def task(config: DictConfig) -> float | None:
        try:
            return launch(_make_job(config, given))
        except Exception as error:
            if HydraConfig.get().mode == RunMode.MULTIRUN:
                raise
            # Hydra would first repeat the overrides, which only helps to tell a sweep's jobs apart.
            failures.append(error)
            return None
        finally:
            # Empty if the run was refused, or if this is a later rank with a time of its own.
            if not folder_was_there:
                with suppress(OSError):
                    Path(HydraConfig.get().runtime.output_dir).rmdir()

    if arguments.is_sweep:
        run_sweep(arguments, task, check=lambda config: _make_job(config, given))
    else:
        _run_hydra_main(arguments, task)
    if failures:
        raise failures[0]


def _run_hydra_main(arguments: Arguments, task: TaskFunction) -> None:
    if arguments.resumes_a_run:  # last, so that it outranks the config that the run began with
        arguments.flags += ["--config-name", register_saved_config(arguments, set())]
    argv, had_variable = sys.argv, "HYDRA_FULL_ERROR" in os.environ
    sys.argv = ["mart", *arguments.overrides, *arguments.flags]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra would print each error and exit with 1
    try:
        hydra.main(version_base="1.3", config_path=str(CONFIGS), config_name="mart")(task)()
    finally:
        sys.argv = argv
        if not had_variable:
            del os.environ["HYDRA_FULL_ERROR"]


def _make_job(config: DictConfig, given: list[str]) -> Job:
    settings = HydraConfig.get()
    in_sweep = settings.mode == RunMode.MULTIRUN
    raw: Any = OmegaConf.to_container(settings)
    if config.resume == "auto" and "${now:" in raw["sweep" if in_sweep else "run"]["dir"]:
        key = "hydra.sweep.dir" if in_sweep else "hydra.run.dir"
        raise UserError(f"resume=auto needs a folder that stays the same. Add {key}=FOLDER.")
    if in_sweep and launched_ranks(config.trainer):
        raise UserError(
            "A sweep (-m) can't run under torchrun or srun, where every rank would replay it. "
            "Start it once, with trainer=ddp."
        )

    overrides = raw["overrides"]["task"]
    overridden = [key_of(override) for override in overrides]
    saved = pin_paths(config)
    settle_hardening(config, saved, overridden)
    # These two come last, so that a file that was cut short lacks them.
    saved["experiment_name"] = saved.pop(
        "experiment_name", settings.runtime.choices.get("experiment")
    )
    saved.pop(VERSION_KEY, None)
    saved[VERSION_KEY] = __version__
    resolved: Any = OmegaConf.to_container(
        OmegaConf.create(saved), resolve=True, throw_on_missing=True
    )
    require_the_threats_test(resolved)
    if in_sweep:  # the command that repeats this job alone
        searched = [w for w in raw["overrides"]["hydra"] if key_of(w) == "hydra.searchpath"]
        given = [*overrides, *searched, *Arguments.parse(given).config_flags]
    return Job(
        config=resolved,
        run_folder=settings.runtime.output_dir,
        hydra_files={
            "config.yaml": OmegaConf.to_yaml(saved),
            "overrides.yaml": OmegaConf.to_yaml(overrides),
            "hydra.yaml": OmegaConf.to_yaml({"hydra": raw}),
        },
        overridden=overridden,
        command=repeatable(shlex.join(["python", "-m", "mart", *given])),
        in_sweep=in_sweep,
        variables=variables_read_by(OmegaConf.to_yaml(saved) + OmegaConf.to_yaml(raw["run"])),
    )
