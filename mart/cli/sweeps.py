"""Run a sweep (-m) with Hydra's sweepers, launchers and callbacks.

Hydra's default sweeper would give every job every override. In its place, a grid's jobs are fitted
and checked here, and then go to the launcher.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper, BasicSweeperConf
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode, TaskFunction
from omegaconf import DictConfig, OmegaConf, read_write

from mart.cli.arguments import Arguments
from mart.cli.job_loader import JobLoader, as_typed
from mart.cli.members import overrides_by_job
from mart.cli.messages import user_message
from mart.cli.saved_settings import escaped
from mart.errors import UserError

Check = Callable[[DictConfig], object]  # raises if a job's config has a mistake


def run_sweep(arguments: Arguments, task: TaskFunction, check: Check) -> None:
    """Run `task` on each job's config. In a grid, all jobs must pass `check` before any runs."""
    version.setbase("1.3")
    loader = JobLoader(arguments)
    GlobalHydra.instance().initialize(Hydra(task_name="mart", config_loader=loader))
    try:
        master = loader.load_master_config()
        is_grid = master.hydra.sweeper._target_ == BasicSweeperConf._target_
        jobs = _plan_grid(master, loader, check) if is_grid else []
        name, callbacks = master.hydra.job.config_name, Callbacks(master)
        context = HydraContext(config_loader=loader, callbacks=callbacks)
        callbacks.on_multirun_start(config=master, config_name=name)
        if is_grid:
            _launch(jobs, master, context, task)
        else:  # as with Optuna's sweeper, whose jobs are not known beforehand
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=task, config=master
            )
            sweeper.sweep(arguments=as_typed(master.hydra.overrides.task))
        callbacks.on_multirun_end(config=master, config_name=name)
    finally:
        GlobalHydra.instance().clear()


def _plan_grid(master: DictConfig, loader: JobLoader, check: Check) -> list[list[str]]:
    """Give the overrides of each job."""
    words = [f"{key}={values}" for key, values in (master.hydra.sweeper.params or {}).items()]
    words += as_typed(master.hydra.overrides.task)
    parsed = OverridesParser.create(config_loader=loader).parse_overrides(words)
    (grid,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
    if not grid:
        raise UserError("This sweep has no job, since one of its keys is given no values.")
    shared = set(grid[0]).intersection(*grid)

    def members_of(job: list[str]) -> set[str]:
        with _naming(job, shared):
            return loader.members_of([*as_typed(master.hydra.overrides.hydra), *job], RunMode.RUN)

    jobs, folders = overrides_by_job(grid, members_of), set()
    for number, job in enumerate(jobs):
        with _naming(job, shared):
            config = loader.load_sweep_config(master, job)
            folder = _check_job(config, number, check)
            if folder in folders and config.resume != "auto":
                raise UserError(
                    f"hydra.sweep.subdir gives it {folder}, as it does an earlier job. Put "
                    "${hydra.job.num} into that setting."
                )
            folders.add(folder)
    return jobs


def _check_job(config: DictConfig, number: int, check: Check) -> Path:
    """Check a job's config as a launcher would complete it, and give its folder."""
    hydra, earlier = config.hydra, HydraConfig.instance().cfg
    hydra.job.id = hydra.job.num = number
    try:
        HydraConfig.instance().set_config(config)  # the folder's name may refer to it
        folder = Path(str(hydra.sweep.dir), str(hydra.sweep.subdir)).absolute()
        with read_write(hydra):
            hydra.runtime.output_dir = escaped(str(folder))
        HydraConfig.instance().set_config(config)
        check(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))
    finally:
        HydraConfig.instance().cfg = earlier
    return folder


def _launch(
    jobs: list[list[str]], master: DictConfig, context: HydraContext, task: TaskFunction
) -> None:
    launcher = Plugins.instance().instantiate_launcher(
        hydra_context=context, task_function=task, config=master
    )
    folder = Path(master.hydra.sweep.dir)
    folder.mkdir(parents=True, exist_ok=True)
    OmegaConf.save(master, folder / "multirun.yaml")
    started = 0
    for batch in BasicSweeper.split_overrides_to_chunks(jobs, master.hydra.sweeper.max_batch_size):
        for outcome in launcher.launch(batch, initial_job_idx=started):
            _ = outcome.return_value  # raises the error of a job that failed
        started += len(batch)


@contextmanager
def _naming(job: list[str], shared: set[str]) -> Iterator[None]:
    """Make a mistake name its job, by the overrides that tell it from the others."""
    try:
        yield
    except Exception as error:
        message, own = user_message(error), [word for word in job if word not in shared]
        if message is None or not own:
            raise
        raise UserError(f"In the job with {' '.join(own)}: {message}") from error
