"""Up to release 0.2.0, each kind of fitted attack kept its state in a file of its own.

`standard` wrote `plan.json` into its journal. A universal attack had only its `picture.png`.
"""

from pathlib import Path

import msgspec
import numpy as np
import torch
from PIL import Image
from torch import Tensor

OLDER_STATE_FILES = ("plan.json",)  # in a journal's folder
_IOU_THRESHOLDS = 10


class _Sample(msgspec.Struct):
    seed: int
    labels: list[int]
    logits: list[float]
    passed: list[list[bool]]
    objects: list[int]


def older_state(journal_folder: Path, attack_folder: Path) -> dict[str, Tensor] | None:
    """Give the state as today's `load_state_dict` takes it, or None if there is none to read."""
    plan, picture = journal_folder / "plan.json", attack_folder / "picture.png"
    try:
        if plan.is_file():
            return _from_plan(plan)
        if picture.is_file():
            return _from_picture(picture)
    except (OSError, ValueError, RuntimeError, msgspec.DecodeError, Image.DecompressionBombError):
        pass  # a damaged file is made again, and the same
    return None


def _from_plan(path: Path) -> dict[str, Tensor]:
    rounds = msgspec.json.decode(path.read_bytes(), type=list[list[_Sample]])
    state: dict[str, Tensor] = {}
    for number, samples in enumerate(rounds):
        for image, sample in enumerate(samples):
            tensors = {
                "seed": torch.tensor(sample.seed),
                "labels": torch.tensor(sample.labels, dtype=torch.int64),
                "logits": torch.tensor(sample.logits, dtype=torch.float32),
                "hits": torch.tensor(sample.passed, dtype=torch.bool).reshape(-1, _IOU_THRESHOLDS),
                "objects": torch.tensor(sample.objects, dtype=torch.int64),
            }
            state |= {f"{number}/{image}/{key}": tensor for key, tensor in tensors.items()}
    return state


def _from_picture(path: Path) -> dict[str, Tensor]:
    with Image.open(path) as file:
        return {"picture": torch.from_numpy(np.array(file.convert("RGB"))).permute(2, 0, 1)}
