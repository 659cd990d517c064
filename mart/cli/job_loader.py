"""Compose each job of a sweep as the command that runs it alone would be composed.

Hydra gives all jobs one primary config, and a resumed job needs that of its own run. Its launchers
ask a config loader for each job's config, so that is where ours steps in.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from mart.assembly.job import CONFIGS
from mart.cli.arguments import Arguments, key_of
from mart.cli.members import member_of, members_in
from mart.cli.resumed_runs import as_resume, resumed_runs
from mart.cli.saved_settings import escaped, register_saved_config
from mart.errors import UserError


class JobLoader(ConfigLoaderImpl):
    """The config loader of the sweep that `arguments` describe."""

    def __init__(self, arguments: Arguments) -> None:
        flags = get_args_parser().parse_args(arguments.flags)
        super().__init__(_search_path(flags.config_path, flags.config_dir))
        self.arguments = arguments
        self.config_name = flags.config_name or "mart"
        self.runs = resumed_runs(arguments)
        self.notes: set[str] = set()

    def load_master_config(self) -> DictConfig:
        """Give the config of the sweep itself, which names its folder, sweeper and launcher."""
        words = of_first_run = [*self.arguments.overrides, "hydra.mode=MULTIRUN"]
        if self.runs:
            others = [word for word in words if key_of(word) != "resume"]
            words = [as_resume(self.runs), *others]
            of_first_run = [as_resume(self.runs[:1]), *others]
        members = self.members_of(of_first_run, RunMode.MULTIRUN)
        name, overrides = self._prepare(of_first_run)
        overrides = [word for word in overrides if member_of(word) in (None, *members)]
        config = self.load_configuration(name, overrides, RunMode.MULTIRUN)
        config.hydra.overrides.task = [word for word in words if not _is_for_hydra(word)]
        _ = config.hydra.sweep.dir  # reading it fixes its time for all jobs
        return config

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        for_hydra = as_typed(master_config.hydra.overrides.hydra)
        name, overrides = self._prepare([*for_hydra, *sweep_overrides])
        config = self.load_configuration(name, overrides, RunMode.RUN)
        OmegaConf.copy_cache(from_config=master_config, to_config=config)
        if self.runs:  # for the command that repeats the job
            resume = [word for word in sweep_overrides if key_of(word) == "resume"]
            config.hydra.overrides.task = [*resume, *as_typed(config.hydra.overrides.task)]
        if len(self.runs) > 1:  # they may have other task names, and still form one sweep
            config.hydra.sweep.dir = escaped(str(master_config.hydra.sweep.dir))
        return config

    def members_of(self, words: Sequence[str], mode: RunMode) -> set[str]:
        """Give the attacks, defences, callbacks and loggers that these overrides choose."""
        name, overrides = self._prepare(words)
        choices = [word for word in overrides if member_of(word) is None]
        return members_in(self.load_configuration(name, choices, mode))

    def _prepare(self, words: Sequence[str]) -> tuple[str, list[str]]:
        """Give the name of the primary config, and the overrides that go on top of it."""
        arguments = Arguments.parse([*words, *self.arguments.flags])
        name = self.config_name
        if arguments.resumes_a_run:
            name = register_saved_config(arguments, self.notes)
        return name, arguments.overrides


def as_typed(overrides: Any) -> list[str]:
    """Give one of Hydra's lists of overrides, without resolving the `${...}` in them."""
    return cast(list[str], OmegaConf.to_container(overrides))


def _search_path(config_path: str | None, config_dir: str | None) -> ConfigSearchPath:
    """Give the folders of the YAML files, in the order that `hydra.main` has them."""
    search_path = create_config_search_path(config_path or str(CONFIGS))
    if config_dir is not None:
        folder = Path(config_dir).absolute()
        if not folder.is_dir():
            raise UserError(f"--config-dir {config_dir} is no folder.")
        search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
    return search_path


def _is_for_hydra(word: str) -> bool:
    return key_of(word).startswith(("hydra.", "hydra/"))
