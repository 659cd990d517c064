"""The detector of a finished run, for use in Python."""

from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from mart.assembly.detector import rebuild_detector
from mart.assembly.models import shipped_model
from mart.assembly.start import weights_file
from mart.checkpoints import Checkpoint
from mart.detectors import Adapter, open_weights
from mart.errors import UserError
from mart.isolation import seeded


def load_detector(path: str | Path) -> Adapter:
    """Give the detector of a run folder, a checkpoint or a YOLO's file, in eval mode.

    A folder gives its final weights behind its defences, and like `resume=` it imports the classes
    that its config names. A checkpoint alone is only ever built as one of mart's own models.
    """
    path = Path(path).expanduser()
    file = weights_file(path)
    checkpoint = open_weights(file)
    config = _config_of_run(path, checkpoint) if path.is_dir() else _config_of(path, checkpoint)
    # Building draws weights, but not from the caller's stream. Inference tensors take no gradient.
    with seeded(0, torch.device("cpu")), torch.inference_mode(False):
        return rebuild_detector(config, file, checkpoint).eval()


def _config_of_run(folder: Path, checkpoint: Checkpoint) -> dict[str, Any]:
    saved = folder / ".hydra" / "config.yaml"
    text = saved.read_text(encoding="utf-8") if saved.is_file() else checkpoint.config
    if text is None:
        raise UserError(f"{folder} is no run folder: it has no .hydra/config.yaml.")
    config: Any = OmegaConf.create(text)
    # The other keys may refer to Hydra's own, which exist only while it runs.
    return {key: OmegaConf.to_container(config[key], resolve=True) for key in ("model", "defense")}


def _config_of(path: Path, checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.architecture is None:
        raise UserError(
            f"{path} holds weights alone. Load them into their model, and give that to "
            "mart.as_detector."
        )
    model = shipped_model(checkpoint.architecture)
    if model is None or "factory" in model:
        raise UserError(
            f"{path} holds a {checkpoint.architecture}, which is none of mart's models, and a "
            "checkpoint alone never runs code. Give its run folder."
        )
    return {"model": model, "defense": {}}
