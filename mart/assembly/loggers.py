"""The loggers of the `logger` group."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from mart.assembly.job import Job
from mart.assembly.objects import create, without
from mart.errors import UserError
from mart.storage.configs import leaves, set_value
from mart.storage.privacy import private


@contextmanager
def open_loggers(config: Mapping[str, Any], run_id: str) -> Iterator[list[Any]]:
    """Give the loggers. With the same `run_id`, a resumed run goes on in its run of wandb."""
    loggers, uses_wandb = [], False
    try:
        for name, settings in (config["logger"] or {}).items():
            if isinstance(settings, Mapping) and "WandbLogger" in settings.get("_target_", ""):
                if find_spec("wandb") is None:
                    raise UserError('logger=wandb needs an extra: pip install ".[wandb]"')
                settings, uses_wandb = {**settings, "id": settings.get("id") or run_id}, True
                loggers.append(create(f"logger.{name}", settings))
                _ = loggers[-1].experiment  # logs in, which may fail, while the folder is untouched
            elif settings is not None:
                loggers.append(create(f"logger.{name}", settings))
        yield loggers
    finally:
        if uses_wandb and "wandb" in sys.modules:
            sys.modules["wandb"].finish()  # or a sweep's next job would log into this run


def log_settings(loggers: list[Any], job: Job) -> None:
    """Give each logger the run's settings, but for the loggers' own, which may hold a key."""
    settings = private(without(job.config, "logger"), job.variables)
    for place, value in list(leaves(settings)):
        if isinstance(value, str):  # Lightning saves through OmegaConf, which refuses a stray `${`
            set_value(settings, place, re.sub(r"\$\{(?!oc\.env:\w+\})", "$ {", value))
    for logger in loggers:
        logger.log_hyperparams(settings)
