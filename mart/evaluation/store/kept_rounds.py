"""The rounds that an attack has finished on its sample, kept for a test that is interrupted."""

import io
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mart.storage.files import write_bytes


class KeptRounds:
    """Implements `mart.attacks.fitting.RoundStore`, with one file for each image and round."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, seed: int, number: int) -> dict[str, Tensor] | None:
        try:
            with np.load(self._path(seed, number), allow_pickle=False) as arrays:
                return {name: torch.from_numpy(arrays[name]) for name in arrays}
        except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile):
            return None  # not finished, or damaged: the round runs again

    def write(self, seed: int, number: int, tensors: dict[str, Tensor]) -> None:
        content = io.BytesIO()
        arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
        np.savez(content, **arrays)
        write_bytes(self._path(seed, number), content.getvalue())

    def clear(self) -> None:
        """Call once the journal has every image."""
        for path in self._folder.glob("[0-9]*-[0-9].npz"):
            path.unlink()
        with suppress(OSError):
            self._folder.rmdir()

    def _path(self, seed: int, number: int) -> Path:
        return self._folder / f"{seed}-{number}.npz"
