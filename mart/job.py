"""One run's settings as plain values, which can be sent to another process."""

import re
import shlex
from dataclasses import dataclass
from typing import Any

# These tie a command to the folder that its run now fills.
_IN_PLACE = re.compile(r"""\+*(hydra\.(run\.dir|sweep\.\w+)=.*|resume=["']?auto["']?)""", re.S)


@dataclass(kw_only=True)
class Job:
    config: dict[str, Any]  # resolved
    run_folder: str
    hydra_files: dict[str, str]  # the texts of `.hydra/`, by file name
    overridden: list[str]  # the keys that the command line set
    command: str
    in_sweep: bool


def repeatable(command: str) -> str:
    """Give the command that makes the same run again, in a new folder."""
    return shlex.join(word for word in shlex.split(command) if not _IN_PLACE.fullmatch(word))
