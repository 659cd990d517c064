"""The files of a fitted attack: its state, its checkpoints, and what the user gets."""

import io
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from mart.attacks.fitting import State
from mart.storage.checkpoints import tensors_sha256
from mart.storage.files import write_bytes
from mart.storage.journals import ROUNDS_FOLDER, STATE_FILE, list_artifacts
from mart.storage.migrations.fitted_state import older_state


@dataclass(frozen=True)
class CheckpointFolder:
    """Implements `mart.attacks.fitting.Checkpoints`, with one file for each name."""

    path: Path

    def read(self, name: str) -> State | None:
        return _read(self.path / f"{name}.npz")

    def write(self, name: str, state: State) -> None:
        _write(self.path / f"{name}.npz", state)

    def clear(self) -> None:
        """Call once the journal has every image."""
        for file in self.path.glob("*.npz"):
            file.unlink()
        with suppress(OSError):
            self.path.rmdir()


@dataclass(frozen=True)
class FitFiles:
    """One attack's files in a run folder.

    Attributes:
        journal: The folder of its journal, whose name changes with whatever the fit depends on.
        outputs: The folder `attacks/<name>`.
    """

    journal: Path
    outputs: Path

    @property
    def checkpoints(self) -> CheckpointFolder:
        return CheckpointFolder(self.journal / ROUNDS_FOLDER)

    @property
    def has_earlier_work(self) -> bool:
        """Whether a fit would take its state, or some of its steps, from here."""
        return bool(self.read_state()) or any(self.checkpoints.path.glob("*.npz"))

    def read_state(self) -> State | None:
        return _read(self.journal / STATE_FILE) or older_state(self.outputs)

    def write_state(self, state: State) -> None:
        _write(self.journal / STATE_FILE, state)

    def write_artifacts(self, artifacts: Mapping[str, Callable[[], bytes]]) -> None:
        if artifacts:  # the list comes first, so that a kill leaves no file that seems the user's
            list_artifacts(self.journal, artifacts)
        for name, content in artifacts.items():
            write_bytes(self.outputs / name, content())


def state_sha256(journal: Path) -> str | None:
    """A hash of the finished fit that a journal holds, if it holds one."""
    state = _read(journal / STATE_FILE)
    return tensors_sha256(state) if state else None


def _read(path: Path) -> State | None:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return {name: torch.from_numpy(arrays[name]) for name in arrays}
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile):
        return None  # never written, or damaged: the work is done again


def _write(path: Path, state: State) -> None:
    content = io.BytesIO()
    # `np.savez` takes the names as keywords, and would mistake some for its own.
    with zipfile.ZipFile(content, "w") as archive:
        for name, tensor in state.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, tensor.numpy(force=True), allow_pickle=False)
    write_bytes(path, content.getvalue())
