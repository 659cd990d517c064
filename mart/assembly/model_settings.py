"""The settings of the `model` config that the weights, the data or the training decide."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from mart.assembly.objects import without
from mart.errors import UserError
from mart.metrics.average_precision import COCO_LIMIT, detection_limit_for
from mart.runtime.console import say
from mart.storage.checkpoints import MOST_CLASSES, MOST_SIDE, TRAVELLING_KEYS, Checkpoint
from mart.storage.configs import parse_config
from mart.storage.privacy import is_withheld, with_home

# The `model` group of a config. A user's YAML may put anything there.
ModelConfig: TypeAlias = dict[str, Any]

# The run reads these keys itself. All others go to the builder.
_RUN_KEYS = (
    "name",
    "class_names",
    "class_map",
    "training_metrics",
    "gradient_clip_norm",
    "optimizer",
    "hardening_lr",
)
# The most that a file may ask for. The command itself may ask for more.
_LIMITS = {
    "min_size": MOST_SIDE,
    "max_size": MOST_SIDE,
    "detections_per_image": 100_000,
    "num_classes": MOST_CLASSES,
}
# Values of `trainable_backbone_layers`.
_USUAL_LAYERS = 3
_ALL_LAYERS = 5


def architecture_of(model: ModelConfig) -> str:
    """Give the name under which checkpoints and messages know this model."""
    name: str = model.get("name") or model["_target_"]
    return name


def builder_settings(model: ModelConfig) -> ModelConfig:
    """Give the builder's `_target_` and arguments."""
    # A user's config may inherit these two from one of ours, for a builder that takes neither.
    unset = [key for key in ("norm_eps", "trainable_backbone_layers") if model.get(key) is None]
    return without(model, *_RUN_KEYS, *unset)


def settled_model(
    config: Mapping[str, Any],
    start: tuple[Path, Checkpoint] | None,
    overridden: Sequence[str],
    resumes: bool,
    most_objects: int,
) -> ModelConfig:
    """Give the run's `model` config after all such changes, and print each of them.

    The arguments are those of `build_detector`. A key that the command line sets never changes.
    """
    model = dict(config["model"])
    hardens = config["fit"] and config.get("train_attack")
    if start is not None:
        path, checkpoint = start
        _require_architecture(path, checkpoint, architecture_of(model))
        for key in take_settings(model, path, checkpoint, overridden):
            say(f"model.{key}={model[key]}, as in the checkpoint.")
        if hardens and resumes and stored_group(path, checkpoint, "train_attack"):
            hardens = False  # it goes on as it began
    if hardens:
        _train_all_layers(model, config, start[1].model_settings if start else {}, overridden)
    _fit_detection_limit(model, most_objects, overridden)
    return model


def take_settings(
    settings: ModelConfig, path: Path, checkpoint: Checkpoint, overridden: Sequence[str]
) -> list[str]:
    """Write the checkpoint's sizes and limits into `settings`, and give the keys that changed."""
    download_nothing(settings)  # the checkpoint has every weight
    taken = []
    for key in TRAVELLING_KEYS:
        if key not in settings or f"model.{key}" in overridden:
            continue
        value = with_home(checkpoint.model_settings.get(key, settings[key]))
        if value != settings[key] and not is_withheld(value):
            settings[key] = value
            taken.append(key)
    for key, limit in _LIMITS.items():  # a run's stored config may hold these too
        value = settings.get(key)
        if isinstance(value, int) and value > limit and f"model.{key}" not in overridden:
            raise UserError(
                f"{path} comes with model.{key}={value}, and a file may ask for at most "
                f"{limit:,}. Set model.{key} yourself."
            )
    return taken


def download_nothing(settings: ModelConfig) -> None:
    """Turn off the keys by which builders fetch weights."""
    for key, nothing in (("backbone_weights", None), ("pretrained", False)):
        if key in settings:
            settings[key] = nothing


def stored_group(path: Path, checkpoint: Checkpoint, group: str) -> dict[str, Any]:
    """Give a group of the config in a checkpoint, with its interpolations as text."""
    settings = parse_config(checkpoint.config, path).get(group) if checkpoint.config else None
    return settings if isinstance(settings, dict) else {}


def _fit_detection_limit(
    settings: ModelConfig, most_objects: int, overridden: Sequence[str]
) -> None:
    """Raise the limit to what the fullest picture needs. One not in hundreds counts as chosen."""
    key = "detections_per_image"
    needed = detection_limit_for(most_objects)
    if needed == COCO_LIMIT or not _is_ours_to_set(settings, key, overridden):
        return
    limit = settings[key]
    if limit is None or limit in range(COCO_LIMIT, needed, 100):
        settings[key] = needed
        say(f"model.{key}={needed}, because a picture has {most_objects} objects.")


def _train_all_layers(
    settings: ModelConfig,
    config: Mapping[str, Any],
    of_the_weights: Mapping[str, Any],
    overridden: Sequence[str],
) -> None:
    """An attack gets through frozen first layers, so adversarial training must change them too."""
    key = "trainable_backbone_layers"
    # Any other value is from the user's YAML. A run folder as `weights=` brings its own.
    is_usual = config["model"].get(key) in (None, _USUAL_LAYERS, of_the_weights.get(key))
    if is_usual and _is_ours_to_set(settings, key, overridden) and settings[key] != _ALL_LAYERS:
        settings[key] = _ALL_LAYERS
        say(f"model.{key}={_ALL_LAYERS}, so that all layers learn against the attack.")


def _is_ours_to_set(settings: ModelConfig, key: str, overridden: Sequence[str]) -> bool:
    is_ours = settings["_target_"].startswith("mart.")
    return is_ours and key in settings and f"model.{key}" not in overridden


def _require_architecture(path: Path, checkpoint: Checkpoint, architecture: str) -> None:
    if checkpoint.architecture not in (None, architecture):
        raise UserError(
            f"{path} holds a {checkpoint.architecture}, but this run has model={architecture}. "
            f"Add model={checkpoint.architecture}."
        )
