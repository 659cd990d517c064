"""Up to release 0.2.0, each kind of fitted attack kept its state in a file of its own.

A universal attack had only its `picture.png`. `standard` wrote `plan.json` into its journal. That
is of an older version, so it is set aside with its journal and never read.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

OLDER_STATE_FILES = ("plan.json",)  # in a journal's folder


def older_state(attack_folder: Path) -> dict[str, Tensor] | None:
    """Give the state as today's `load_state_dict` takes it, or None if there is none to read."""
    try:
        with Image.open(attack_folder / "picture.png") as file:
            return {"picture": torch.from_numpy(np.array(file.convert("RGB"))).permute(2, 0, 1)}
    except (OSError, ValueError, Image.DecompressionBombError):
        return None  # a damaged file is made again, and the same
