"""The loggers of the `logger` group."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from mart.assembly.objects import create, without
from mart.errors import UserError
from mart.storage.privacy import private


@contextmanager
def open_loggers(
    config: Mapping[str, Any], run_id: str, variables: Mapping[str, str]
) -> Iterator[list[Any]]:
    """Give the loggers. With the same `run_id`, a resumed run goes on in its run of wandb."""
    loggers, uses_wandb = [], False
    try:
        for name, settings in (config["logger"] or {}).items():
            if isinstance(settings, Mapping) and "WandbLogger" in settings.get("_target_", ""):
                if find_spec("wandb") is None:
                    raise UserError('logger=wandb needs an extra: pip install ".[wandb]"')
                settings, uses_wandb = {**settings, "id": settings.get("id") or run_id}, True
                loggers.append(create(f"logger.{name}", settings))
                loggers[-1].log_hyperparams(private(without(config, "logger"), variables))
            elif settings is not None:
                loggers.append(create(f"logger.{name}", settings))
        yield loggers
    finally:
        if uses_wandb and "wandb" in sys.modules:
            sys.modules["wandb"].finish()  # or a sweep's next job would log into this run
