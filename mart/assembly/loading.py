"""The detector of a finished run, for use in Python."""

from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mart.assembly.detector import rebuild_detector
from mart.assembly.models import shipped_model
from mart.assembly.recipe import trained_value_range
from mart.assembly.start import weights_file
from mart.assembly.trust import Trust, require_allowed, without_harm
from mart.detectors.adapter import Adapter
from mart.detectors.families import open_weights
from mart.errors import UserError
from mart.runtime.randomness import seeded
from mart.storage.checkpoints import Checkpoint
from mart.storage.configs import read_run_config


def load_detector(path: str | Path, *, trust_code: bool = False) -> Adapter:
    """Give the detector of a run folder, a checkpoint or a YOLO's file, in eval mode.

    A folder gives its final weights behind its defences. A checkpoint alone is only ever built as
    one of mart's own models.

    Args:
        trust_code: Let the folder's config name code that isn't mart's, and read the environment.
    """
    if not isinstance(trust_code, bool):
        raise UserError(f"trust_code={trust_code!r} must be True or False.")
    return open_detector(Path(path).expanduser(), Trust(everything=trust_code))


def open_detector(path: Path, trust: Trust, *, as_in_its_run: bool = False) -> Adapter:
    """As `load_detector`, with a finer choice of the code that a run folder may name.

    Args:
        as_in_its_run: Build a checkpoint of mart by its run's config too, as a folder is built.
    """
    file = weights_file(path)
    checkpoint = open_weights(file)
    if path.is_dir() or (as_in_its_run and checkpoint.config is not None):
        config = _config_of_run(file, trust)
    else:
        config = _config_of(path, checkpoint)
    # Building draws weights, but not from the caller's stream. Inference tensors take no gradient.
    with seeded(0, torch.device("cpu")), torch.inference_mode(False):
        detector = rebuild_detector(config, file, checkpoint).eval()
    detector.value_range = trained_value_range(checkpoint)
    return detector


def _config_of_run(checkpoint: Path, trust: Trust) -> dict[str, Any]:
    """Give the `model` and `defense` groups that the run of this checkpoint stored."""
    stored, source = read_run_config(checkpoint)
    used = {key: stored.get(key) or {} for key in ("model", "defense")}
    require_allowed(used, source, trust)
    # The run's other settings are not built, but these two groups may refer to them.
    config = OmegaConf.create(without_harm(stored, trust) | used)
    try:
        return {key: OmegaConf.to_container(config[key], resolve=True) for key in used}
    except OmegaConfBaseException as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{source} has a setting that can't be resolved: {cause}.") from error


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
