"""One run's settings as plain values, which can be sent to another process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mart.storage.configs import is_hardening

_PACKAGE = Path(__file__).resolve().parents[1]
# The wheel carries a copy of the checkout's folder.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

Config = dict[str, Any]  # the user's settings, nested as in the YAML files


@dataclass(kw_only=True)
class Job:
    config: Config  # resolved
    run_folder: str
    hydra_files: dict[str, str]  # the texts of `.hydra/`, by file name
    overridden: list[str]  # the keys that the command line set
    command: str  # repeats this run in a new folder
    in_sweep: bool
    variables: dict[str, str]  # of the environment, as far as the config may read them
    is_stage: bool = False  # one of the three runs that make up a hardening
    checks_first_weights: bool = True  # whether `resume=auto` holds `weights=` against its run

    @property
    def hardens(self) -> bool:
        """Whether it is a whole hardening. With `fit=false`, the run of one is only tested."""
        return is_hardening(self.config) and self.config["fit"]
