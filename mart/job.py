"""One run's settings as plain values, which can be sent to another process."""

from dataclasses import dataclass
from typing import Any


@dataclass(kw_only=True)
class Job:
    config: dict[str, Any]  # resolved
    run_folder: str
    hydra_files: dict[str, str]  # the texts of `.hydra/`, by file name
    overridden: list[str]  # the keys that the command line set
    command: str
    in_sweep: bool
