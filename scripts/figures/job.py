"""A job is one command, which runs in the work folder and writes to the folder of its name."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mart.attacks.methods.standard.attack import STANDARD_VERSION
from mart.version import __version__
from scripts.measures.output import Figures


@dataclass(frozen=True)
class Job:
    """One step towards the published figures.

    Attributes:
        minutes: About what it takes on one core.
        needs: The jobs whose folders it reads.
        inputs: The data sets that it reads, which the user names.
        read: Gives its figures from its folder. A job without it only prepares for others.
        resumes: The command goes on after a kill. Otherwise its folder is emptied first.
        uses_standard: Its figures depend on the version of `standard`.
        timed: Its figures are times, so nothing else should run beside it.
    """

    name: str
    command: str
    minutes: float
    needs: tuple["Job", ...] = ()
    inputs: tuple[str, ...] = ()
    read: Callable[[Path], Figures] | None = None
    resumes: bool = False
    uses_standard: bool = False
    timed: bool = False

    @property
    def versions(self) -> dict[str, Any]:
        return {"mart": __version__, "standard": STANDARD_VERSION if self.uses_standard else None}

    @property
    def recipe(self) -> str:
        """A hash of its command and versions, and of those of all that it needs."""
        parts = [self.command, self.versions, [need.recipe for need in self.needs]]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]
