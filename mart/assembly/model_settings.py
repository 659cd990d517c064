"""The settings of the `model` config that the weights, the data or the training decide."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torchvision.models.detection import FasterRCNN, RetinaNet
from torchvision.ops import FrozenBatchNorm2d

from mart.detectors import count_outputs
from mart.errors import UserError
from mart.metrics.average_precision import COCO_LIMIT, detection_limit_for
from mart.runtime.console import say
from mart.storage.checkpoints import (
    MOST_CLASSES,
    MOST_SIDE,
    TRAVELLING_KEYS,
    Checkpoint,
    find_weight,
)
from mart.storage.configs import parse_config
from mart.storage.privacy import is_withheld, with_home

# The most that a file may ask for. The command itself may ask for more.
_LIMITS = {
    "min_size": MOST_SIDE,
    "max_size": MOST_SIDE,
    "detections_per_image": 100_000,
    "num_classes": MOST_CLASSES,
}
_USUAL_LAYERS, _ALL_LAYERS = 3, 5
_COCO_OUTPUTS, _COCO_KEYPOINTS = 91, 17
# Below this variance, an epsilon of 1e-5 changes a channel by over 0.5%.
_SMALL_VARIANCE = 1e-3


def take_settings(
    settings: dict[str, Any], path: Path, checkpoint: Checkpoint, overridden: Sequence[str]
) -> list[str]:
    """Give the keys that the checkpoint changed."""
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


def download_nothing(settings: dict[str, Any]) -> None:
    for key, nothing in (("backbone_weights", None), ("pretrained", False)):
        if key in settings:
            settings[key] = nothing


def stored_group(path: Path, checkpoint: Checkpoint, group: str) -> dict[str, Any]:
    """Give a group of the config in a checkpoint, with its interpolations as text."""
    settings = parse_config(checkpoint.config, path).get(group) if checkpoint.config else None
    return settings if isinstance(settings, dict) else {}


def fit_detection_limit(
    settings: dict[str, Any], most_objects: int, overridden: Sequence[str]
) -> None:
    """Raise a usual limit, which is in whole hundreds, to what the fullest picture needs."""
    key, needed = "detections_per_image", detection_limit_for(most_objects)
    if needed == COCO_LIMIT or not _is_ours_to_set(settings, key, overridden):
        return
    limit = settings[key]
    if limit is None or limit in range(COCO_LIMIT, needed, 100):
        settings[key] = needed
        say(f"model.{key}={needed}, because a picture has {most_objects} objects.")


def train_all_layers(
    settings: dict[str, Any], config: Mapping[str, Any], overridden: Sequence[str]
) -> None:
    """An attack gets through frozen first layers, so adversarial training must change them too."""
    key = "trainable_backbone_layers"
    is_usual = config["model"].get(key) in (None, _USUAL_LAYERS)
    if is_usual and _is_ours_to_set(settings, key, overridden) and settings[key] != _ALL_LAYERS:
        settings[key] = _ALL_LAYERS
        say(f"model.{key}={_ALL_LAYERS}, so that all layers learn against the attack.")


def _is_ours_to_set(settings: Mapping[str, Any], key: str, overridden: Sequence[str]) -> bool:
    is_ours = settings["_target_"].startswith("mart.")
    return is_ours and key in settings and f"model.{key}" not in overridden


def require_known_eps(network: nn.Module, settings: Mapping[str, Any], path: Path) -> None:
    """Refuse what may be a copy of torchvision's COCO weights, where their epsilon would matter."""
    if settings.get("norm_eps", 0) is not None or not isinstance(network, FasterRCNN | RetinaNet):
        return
    weights = network.state_dict()
    keypoints = find_weight(weights, "kps_score_lowres.bias")
    has_keypoints = keypoints is not None and len(keypoints) == _COCO_KEYPOINTS
    is_resnet50 = "backbone.body.layer4.2.conv3.weight" in weights
    if not is_resnet50 or not (count_outputs(weights) == _COCO_OUTPUTS or has_keypoints):
        return
    norms = [layer for layer in network.modules() if isinstance(layer, FrozenBatchNorm2d)]
    # Weights with a variance of 0 can't have run without an epsilon.
    if 0 < min((float(norm.running_var.min()) for norm in norms), default=0) < _SMALL_VARIANCE:
        raise UserError(
            f"{path} has COCO's head, and no state dict holds the epsilon of the frozen norms. Add "
            "model.norm_eps=0 for a copy of torchvision's COCO weights or a model that was tuned "
            "from them, and model.norm_eps=1e-5 for any other."
        )
