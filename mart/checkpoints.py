"""Read and write checkpoints and weights, without ever running code from a file."""

import hashlib
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from mart.errors import UserError, first_few
from mart.files import atomic_write, require_known_format, require_whole
from mart.types import Figures, History

CHECKPOINT_FORMAT = 1

# Where other tools keep the detector: Intel's MART, and DistributedDataParallel.
_PREFIXES = ("model.losses_and_detections.model.", "module.")
# Training scripts pickle their settings beside the weights. These load as inert placeholders.
_SETTINGS_CLASSES = re.compile(
    r"(omegaconf|hydra|typing|pathlib|numpy|argparse|functools|mart|torchmetrics|torchvision"
    r"|pytorch_lightning|lightning|torch\.optim)\..+|collections\.defaultdict"
    r"|builtins\.(dict|list|tuple|int|float|bool|str|object)"
)


@dataclass(kw_only=True)
class Checkpoint:
    """Weights, and what is known about them. Only `state_dict` is known of a foreign file."""

    state_dict: dict[str, Tensor]
    # The names of labels 1, 2, ...; None where a label has no class.
    class_names: list[str | None] | None = None
    architecture: str | None = None
    model_settings: dict[str, Any] = field(default_factory=dict)
    config: str | None = None  # the run's settings, as YAML
    origin: dict[str, Any] | None = None  # what chose the run's first weights
    recipe: list[dict[str, Any]] | None = None  # the stages of training, of earlier runs too
    run_id: str | None = None  # the same after a resume, for loggers that keep runs
    global_step: int = 0
    max_steps: int = 0
    validated_step: int = 0
    best_score: float | None = None
    figures: Figures = field(default_factory=dict)
    history: History = field(default_factory=dict)
    training_state: dict[str, Any] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        with atomic_write(path) as file:
            torch.save({"format": CHECKPOINT_FORMAT, **vars(self)}, file)


def load_checkpoint(path: Path) -> Checkpoint:
    """Open a checkpoint of ours, a plain state dict, or another tool's checkpoint around one."""
    require_whole(path)
    content = _read(path)
    if isinstance(content, Mapping) and "format" in content:
        require_known_format(path, content["format"], CHECKPOINT_FORMAT)
        if "state_dict" in content:
            known = {item.name for item in fields(Checkpoint)}
            return Checkpoint(**{key: content[key] for key in known & content.keys()})
    for key in ("state_dict", "model", "model_state_dict"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    items = content.items() if isinstance(content, Mapping) else []
    weights = {str(key): value for key, value in items if isinstance(value, Tensor)}
    if not weights:
        raise UserError(f"{path} holds no weights. Give a checkpoint or a state dict.")
    for prefix in _PREFIXES:
        inside = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        weights = inside or weights
    return Checkpoint(state_dict=weights)


class _Placeholder:
    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


def _plain_dict(*_arguments: object) -> dict[Any, Any]:
    return {}


def _read(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"There is no weights file at {path}.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        names = []
        if zipfile.is_zipfile(path):
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if refused := sorted(name for name in names if not _SETTINGS_CLASSES.fullmatch(name)):
            raise pickle.UnpicklingError(f"it would run {first_few(refused)}")
        placeholders: list[Any] = [
            (_plain_dict if name == "collections.defaultdict" else _Placeholder, name)
            for name in names
        ]
        with torch.serialization.safe_globals(placeholders), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file raises all kinds
        cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise UserError(
            f"{path} can't be opened as plain weights ({cause}). If it is whole and you trust it, "
            "open it yourself and save the model's state_dict() alone."
        ) from error


def load_weights(network: nn.Module, weights: Mapping[str, Tensor], *, mismatch: str) -> None:
    """Load every weight, or raise a `UserError` that starts with `mismatch`."""
    expected = network.state_dict()
    problems = [
        f"{key} is {tuple(value.shape)} there and {tuple(expected[key].shape)} here"
        for key, value in weights.items()
        if key in expected and value.shape != expected[key].shape
    ]
    if not problems:
        # Loading also renames the keys of older torchvision releases, so it judges the rest.
        missing, unexpected = network.load_state_dict(dict(weights), strict=False)
        problems = [f"{key} is missing" for key in missing]
        problems += [f"{key} has no place" for key in unexpected]
    if problems:
        raise UserError(f"{mismatch}: {first_few(problems, 2)} ({len(problems)} in all).")


def tensors_sha256(tensors: Mapping[str, Tensor]) -> str:
    """Hash names and values, whatever the device, memory layout or file format."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name}{tuple(tensors[name].shape)}".encode())
        flat = tensors[name].detach().cpu().contiguous().reshape(-1)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()
