"""The detector, its weights and the names of its classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from mart.assembly.defenses import build_defense
from mart.assembly.objects import create, mistakes_under, without
from mart.checkpoints import Checkpoint, load_weights
from mart.console import say
from mart.data import ClassNames, CocoDetection, labels_by_name, names_for_unnamed_head
from mart.detectors import Adapter, TorchvisionDetector, as_detector, count_outputs
from mart.detectors.adapter import checked_names
from mart.errors import UserError, first_few, warn

_RUN_KEYS = ("name", "class_names", "training_metrics", "gradient_clip_norm", "optimizer")
_TRAVELLING_KEYS = ["min_size", "max_size", "trainable_backbone_layers", "detections_per_image"]
_TRAVELLING_KEYS += ["repo"]


@dataclass(kw_only=True)
class BuiltDetector:
    detector: Adapter  # behind its defences, with `class_names`
    network: nn.Module  # whose weights are loaded and saved
    architecture: str
    class_names: ClassNames
    settings: dict[str, Any]  # as the builder got them

    @property
    def travelling_settings(self) -> dict[str, Any]:
        return {key: self.settings[key] for key in _TRAVELLING_KEYS if key in self.settings}


def build_detector(
    config: Mapping[str, Any],
    dataset: CocoDetection,
    start: tuple[Path, Checkpoint] | None,
    overridden: Sequence[str],
) -> BuiltDetector:
    """Build for the classes of `start`'s weights, of a pretrained model, or else of `dataset`."""
    model = config["model"]
    architecture = model.get("name") or model["_target_"]
    settings = without(model, *_RUN_KEYS)
    names = _given_names(model.get("class_names"))

    def make(class_names: ClassNames | None) -> nn.Module:
        count = {} if class_names is None else {"num_classes": len(class_names) + 1}
        return create("model", settings, channels=dataset.channels, **count)

    if start is not None:
        path, checkpoint = start
        for key in _take_settings(settings, checkpoint, overridden):
            say(f"model.{key}={settings[key]}, as in the checkpoint.")
        names = _names_of_weights(path, checkpoint, architecture, names, dataset)
        detector = make(names)
        mismatch = f"{path} doesn't fit model={architecture} with {len(names)} classes"
        load_weights(as_detector(detector).network, checkpoint.state_dict, mismatch=mismatch)
    elif settings.get("pretrained"):
        detector = make(names)
        names = names or list(getattr(detector, "class_names", dataset.class_names))
        if config["fit"] and not _covers(names, dataset):
            say("The pretrained model lacks some of the data's classes, so it gets a new head.")
            names = dataset.class_names
            detector = make(names)
    else:
        names = names or dataset.class_names
        detector = make(names)
        if not config["fit"] and isinstance(detector, TorchvisionDetector):
            warn("fit=false without weights= or resume= scores a detector that was never trained.")

    detector = _defended(detector, names, config["defense"])
    return BuiltDetector(
        detector=detector,
        network=detector.network,
        architecture=architecture,
        class_names=names,
        settings=settings,
    )


def rebuild_detector(config: Mapping[str, Any], path: Path, checkpoint: Checkpoint) -> Adapter:
    """Build the detector of one of our checkpoints, with no data set at hand."""
    settings, names = without(config["model"], *_RUN_KEYS), checkpoint.class_names or []
    _take_settings(settings, checkpoint, overridden=())
    first_layer = checkpoint.state_dict.get("backbone.body.conv1.weight")
    channels = 3 if first_layer is None else first_layer.shape[1]
    detector = create("model", settings, channels=channels, num_classes=len(names) + 1)
    mismatch = f"{path} doesn't fit model={checkpoint.architecture}"
    load_weights(as_detector(detector).network, checkpoint.state_dict, mismatch=mismatch)
    return _defended(detector, names, config["defense"])


def _defended(detector: Any, names: ClassNames, defenses: Mapping[str, Any] | None) -> Adapter:
    for name, defense in reversed(list((defenses or {}).items())):
        detector = build_defense(f"defense.{name}", defense, detector)
    adapter = as_detector(detector)
    adapter.class_names = names
    return adapter


def _given_names(given: Any) -> ClassNames | None:
    with mistakes_under("model"):
        return None if given is None else checked_names(given)


def _take_settings(
    settings: dict[str, Any], checkpoint: Checkpoint, overridden: Sequence[str]
) -> list[str]:
    """Give the keys that the checkpoint changed."""
    # The checkpoint has every weight, so nothing is downloaded.
    for key, nothing in (("backbone_weights", None), ("pretrained", False)):
        if key in settings:
            settings[key] = nothing
    taken = []
    for key in _TRAVELLING_KEYS:
        value = checkpoint.model_settings.get(key, settings.get(key))
        if key in settings and value != settings[key] and f"model.{key}" not in overridden:
            if isinstance(value, Mapping):  # `create` would run its `_target_`
                raise UserError(f"The checkpoint's model.{key} is no plain value.")
            settings[key] = value
            taken.append(key)
    return taken


def _names_of_weights(
    path: Path,
    checkpoint: Checkpoint,
    architecture: str,
    given: ClassNames | None,
    dataset: CocoDetection,
) -> ClassNames:
    if checkpoint.architecture not in (None, architecture):
        raise UserError(
            f"{path} holds a {checkpoint.architecture}, but this run has model={architecture}. "
            f"Add model={checkpoint.architecture}."
        )
    outputs = count_outputs(checkpoint.state_dict)
    if given and outputs not in (None, len(given) + 1):
        raise UserError(
            f"model.class_names has {len(given)} names ({first_few(given)}), but {path} has "
            f"{outputs} outputs. Give one name for each but the background."
        )
    if names := given or checkpoint.class_names:
        return names
    if outputs is None:
        return dataset.class_names
    return names_for_unnamed_head(dataset.annotations, outputs)


def _covers(names: ClassNames, dataset: CocoDetection) -> bool:
    try:
        labels_by_name(dataset.annotations, names)
    except UserError:
        return False
    return True
