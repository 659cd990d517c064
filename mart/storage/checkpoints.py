"""Read and write checkpoints and weights, without ever running code from a file."""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, TypedDict, TypeVar

import msgspec
import torch
from torch import Tensor, nn

from mart.errors import UserError, first_few
from mart.storage.files import atomic_write, require_known_format
from mart.storage.migrations.checkpoints import migrate_metric_states
from mart.storage.unpickling import read_inertly, require_plain, require_stored, weights_of
from mart.types import Figures, History

CHECKPOINT_FORMAT = 1
MOST_CLASSES = 100_000
MOST_SIDE = 10_000  # pixels of a size that a file asks for

Value = TypeVar("Value")
Settings = dict[str, Any]  # values of a config under dotted keys, such as `trainer.precision`

# Where other tools keep the detector: Intel's MART, and DistributedDataParallel.
_PREFIXES = ("model.losses_and_detections.model.", "module.")


class _ModelSettings(TypedDict, total=False):
    """What `model_settings` may hold. The types are wide, since a user's builder may differ."""

    min_size: float | list[int] | None
    max_size: float | list[int] | None
    trainable_backbone_layers: int | None
    detections_per_image: int | None
    repo: str | None
    arch: str | int | None
    norm_eps: float | None
    nms: bool | float | None


class Stage(TypedDict):
    """A stretch of training under the same settings.

    Attributes:
        last_step: None while the training goes on, when it is the checkpoint's step.
        max_steps: The length of the schedule that the steps were part of.
        weights: What `weights=` named when the run began.
    """

    first_step: int
    last_step: int | None
    max_steps: int
    weights: str | None
    settings: Settings


class Backbone(TypedDict):
    """The pretrained weights that a training began from: their source, and their hash."""

    name: str
    sha256: str


class TrainingState(TypedDict, total=False):
    """What it takes to go on from the exact step. It has all its keys, or before any step none.

    Attributes:
        optimizer_kind: The name of its class.
        optimizer: Its moments, by the name of each weight.
        scaler: The loss scale of float16 training.
        metric: For each rank, what it has collected for the next training mAP.
    """

    optimizer_kind: str
    optimizer: dict[str, dict[str, Any]]
    scaler: dict[str, float]
    metric: list[dict[str, Tensor]]


class _Stored(TypedDict, total=False):
    """What the fields of a `Checkpoint` may be in a file. Each family checks its blueprint."""

    state_dict: dict[str, Tensor]
    class_names: Annotated[list[str | None], msgspec.Meta(max_length=MOST_CLASSES)] | None
    architecture: str | None
    model_settings: _ModelSettings
    blueprint: dict[str, Any] | None
    config: str | None
    origin: Settings | None
    backbone: Backbone | None
    recipe: list[Stage] | None
    run_id: Annotated[str, msgspec.Meta(pattern=r"^[\w-]*$")] | None
    global_step: Annotated[int, msgspec.Meta(ge=0)]
    max_steps: Annotated[int, msgspec.Meta(ge=0)]
    validated_step: int
    best_score: float | None
    figures: dict[str, float | None]
    history: History
    training_state: TrainingState


# The keys of a `model` config that a checkpoint takes along.
TRAVELLING_KEYS = tuple(_ModelSettings.__annotations__)


@dataclass(kw_only=True)
class Checkpoint:
    """Weights, and what is known about them. Of another tool's file, only `state_dict` is.

    Attributes:
        class_names: The names of labels 1, 2, ...; None where a label has no class.
        architecture: The name of the `model` config.
        model_settings: Those of its keys that a later run takes over, the `TRAVELLING_KEYS`.
        blueprint: What the detector's family needs to build the layers, where no name tells that.
        config: The run's settings, as YAML.
        origin: The settings that chose the run's first weights.
        backbone: Handed on from run to run, like the recipe.
        recipe: The stages of training, those of earlier runs too.
        run_id: It stays the same after a resume, for loggers that keep runs.
        validated_step: The step after which the last whole validation ran.
        best_score: The validation figure of `best.ckpt`.
    """

    state_dict: dict[str, Tensor]
    class_names: list[str | None] | None = None
    architecture: str | None = None
    model_settings: dict[str, Any] = field(default_factory=dict)
    blueprint: dict[str, Any] | None = None
    config: str | None = None
    origin: Settings | None = None
    backbone: Backbone | None = None
    recipe: list[Stage] | None = None
    run_id: str | None = None
    global_step: int = 0
    max_steps: int = 0
    validated_step: int = 0
    best_score: float | None = None
    figures: Figures = field(default_factory=dict)
    history: History = field(default_factory=dict)
    training_state: TrainingState = field(default_factory=TrainingState)

    def save(self, path: Path) -> None:
        with atomic_write(path) as file:
            torch.save({"format": CHECKPOINT_FORMAT, **vars(self)}, file)


def load_checkpoint(path: Path) -> Checkpoint:
    """Open a checkpoint of ours, a plain state dict, or another tool's checkpoint around one."""
    return as_checkpoint(read_inertly(path), path)


def as_checkpoint(content: Any, path: Path) -> Checkpoint:
    """Find the checkpoint, or else the weights, in what `read_inertly` gave for `path`."""
    if isinstance(content, Mapping) and "format" in content:
        require_known_format(path, content["format"], CHECKPOINT_FORMAT)
        if "state_dict" in content:
            return checked_checkpoint(content, path)
    for key in ("state_dict", "model", "model_state_dict"):
        inner = content.get(key) if isinstance(content, Mapping) else None
        if isinstance(inner, Mapping) or weights_of(inner):
            content = inner
    items = (content if isinstance(content, Mapping) else weights_of(content)).items()
    # torch.compile may have wrapped any part of the model.
    weights = {str(k).replace("_orig_mod.", ""): v for k, v in items if isinstance(v, Tensor)}
    if not weights:
        raise UserError(f"{path} holds no weights. Give a checkpoint or a state dict.")
    for prefix in _PREFIXES:
        inside = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        weights = inside or weights
    return checked_checkpoint({"state_dict": weights}, path)


def checked_checkpoint(content: Mapping[str, Any], path: Path) -> Checkpoint:
    """Check and migrate a file's values. Every `Checkpoint` that is read is made here."""
    stored = {each.name: content[each.name] for each in fields(Checkpoint) if each.name in content}
    require_plain(stored, str(path))
    require_type(stored, _Stored, path)
    checkpoint = Checkpoint(**stored)
    unknown = checkpoint.model_settings.keys() - set(TRAVELLING_KEYS)
    if unknown:
        raise UserError(f"{path} has the unknown model_settings {first_few(sorted(unknown))}.")
    if checkpoint.training_state:
        missing = TrainingState.__annotations__.keys() - checkpoint.training_state.keys()
        if missing:
            raise UserError(f"The training_state of {path} lacks {first_few(sorted(missing))}.")
        migrate_metric_states(checkpoint.training_state["metric"])
    require_stored(checkpoint.state_dict, path)
    return checkpoint


def require_type(value: object, kind: Any, source: object) -> None:
    """Refuse a stored value that is not of the type `kind`. `source` starts the message."""
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        cause = str(error).replace("`$.", "`")
        raise UserError(f"{source} holds a value that isn't allowed there: {cause}.") from None


def may_travel(key: str, value: object) -> bool:
    """Whether a checkpoint may hold this value under its `model_settings`."""
    try:
        require_type({key: value}, _ModelSettings, key)
    except UserError:
        return False
    return key in TRAVELLING_KEYS


def find_weight(weights: Mapping[str, Tensor], name: str) -> Tensor | None:
    """Give the weight of this name, under any prefix."""
    return next((value for key, value in weights.items() if f".{key}".endswith(f".{name}")), None)


def without_prefix(weights: Mapping[str, Value], expected: Collection[str]) -> dict[str, Value]:
    """Keep what lies under the prefix that gives the most of the `expected` names."""
    found = Counter(
        key[:start]
        for key in weights
        for start in (0, *(at + 1 for at, letter in enumerate(key) if letter == "."))
        if key[start:] in expected
    )
    most = max(found.values(), default=0)
    prefixes = sorted(prefix for prefix, count in found.items() if count == most)
    if len(prefixes) > 1 and prefixes[0] and most == len(expected):
        raise UserError(
            f"The weights hold the model more than once, under {first_few(map(repr, prefixes))}. "
            "Save the one that you mean as a state dict of its own."
        )
    prefix = prefixes[0] if most > len(expected) / 2 else ""
    return {key.removeprefix(prefix): v for key, v in weights.items() if key.startswith(prefix)}


def load_weights(network: nn.Module, weights: Mapping[str, Tensor], *, mismatch: str) -> None:
    """Load every weight, or raise a `UserError` that starts with `mismatch`."""
    expected = network.state_dict()
    weights = without_prefix(weights, expected)
    problems = [
        f"{key} is {tuple(value.shape)} there and {tuple(expected[key].shape)} here"
        for key, value in weights.items()
        if key in expected and value.shape != expected[key].shape
    ]
    if not problems:
        # Loading also renames the keys of older torchvision releases, so it judges the rest.
        missing, unexpected = network.load_state_dict(weights, strict=False)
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
        flat = flat.as_strided(flat.shape, (1,))  # with one value or none, any stride is contiguous
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()
