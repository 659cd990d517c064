"""A run's detector: its network, the names of its classes, its class map and its defences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mart.assembly.model_settings import (
    ModelConfig,
    architecture_of,
    builder_settings,
    settled_model,
    take_settings,
)
from mart.assembly.networks import make_detector, with_new_head, with_own_weights, with_weights
from mart.assembly.objects import create, mistakes_under, without
from mart.class_names import match_names
from mart.data import CocoDetection
from mart.data.classes import ClassNames, labels_by_name
from mart.detectors import ClassMap, Defended
from mart.detectors.adapter import Adapter, Blueprint, checked_names
from mart.detectors.families import restore
from mart.errors import UserError, first_few, warn
from mart.evaluation.guesses.naming import name_after_data, try_guesses
from mart.runtime.console import say
from mart.storage.checkpoints import (
    TRAVELLING_KEYS,
    Backbone,
    Checkpoint,
    may_travel,
    tensors_sha256,
)


@dataclass(kw_only=True)
class BuiltDetector:
    """A detector, and what a checkpoint must say of it.

    Attributes:
        detector: Behind its defences and its class map. Its labels have `class_names`.
        network: The module whose weights are loaded and saved. Its labels have `network_names`.
        architecture: The name of the `model` config.
        settings: Those that the builder got.
        restored: What the file of weights set on the network after it was built.
        backbone: The pretrained weights that it began from, in this run or an earlier one.
    """

    detector: Adapter
    network: nn.Module
    architecture: str
    class_names: ClassNames
    network_names: ClassNames
    settings: ModelConfig
    restored: Blueprint = field(default_factory=dict)
    backbone: Backbone | None = None

    @property
    def travelling_settings(self) -> ModelConfig:
        """The settings that a checkpoint takes along to the next run."""
        given = {key: self.settings.get(key) for key in TRAVELLING_KEYS}
        return {
            key: value
            for key, value in given.items()
            if value is not None and may_travel(key, value)
        }

    def describe_in(self, checkpoint: Checkpoint) -> None:
        """Note what it takes to build this detector again."""
        checkpoint.class_names = self.network_names
        checkpoint.architecture = self.architecture
        checkpoint.model_settings = self.travelling_settings
        checkpoint.backbone = self.backbone
        checkpoint.blueprint = self.detector.blueprint
        if self.restored:
            checkpoint.blueprint = {**(checkpoint.blueprint or {}), **self.restored}


def build_detector(
    config: Mapping[str, Any],
    dataset: CocoDetection,
    start: tuple[Path, Checkpoint] | None,
    overridden: Sequence[str],
    *,
    resumes: bool = False,
    most_objects: int | None = None,
    device: torch.device | None = None,
) -> BuiltDetector:
    """Build for the classes of `start`'s weights, of a pretrained model, or else of `dataset`.

    Args:
        config: The run's whole config.
        start: The file that the weights come from, and its content.
        overridden: The keys that the command line sets.
        resumes: Whether `start` is a checkpoint of this very run.
        most_objects: In the fullest picture of any split; by default of `dataset`.
        device: Where the run's pictures will be.
    """
    if most_objects is None:
        most_objects = dataset.annotations.most_objects()
    model = settled_model(config, start, overridden, resumes, most_objects)
    trains = config["fit"]
    class_map = model.get("class_map")
    names = _given_names(model)
    if trains and class_map is not None:
        raise UserError("model.class_map is for scoring. Add fit=false, or train without it.")
    is_trained = start is not None or model.get("pretrained") or "factory" in model
    may_replace_head = trains and is_trained and not resumes and "factory" not in model

    restored: Blueprint = {}
    if start is not None:
        path, checkpoint = start
        if resumes and "model.class_names" not in overridden:
            names = checkpoint.class_names or names  # the run may have replaced that head
        elif resumes and names and checkpoint.class_names:
            _require_the_heads_order(names, checkpoint.class_names)
        names = names or checkpoint.class_names
        detector = with_weights(model, path, checkpoint, names, dataset)
        restored = restore(detector.network, checkpoint, path, model)
        backbone = checkpoint.backbone
    elif is_trained:
        detector = with_own_weights(model, names, dataset.channels)
        backbone = _pretrained_backbone(model, detector.network)
        if may_replace_head and names and detector.class_count not in (None, len(names)):
            detector = with_new_head(model, detector, names, dataset.channels)
    else:
        names = names or dataset.class_names
        detector = make_detector(model, None, len(names) + 1, dataset.channels)
        backbone = _pretrained_backbone(model, detector.network)
        if not trains and model["_target_"].startswith("mart."):
            warn("fit=false without weights= or resume= scores a detector that was never trained.")
    if trains:
        _require_trainable(detector, architecture_of(model))
    if detector.preprocessing_note:
        say(detector.preprocessing_note)
    # What mart trains, or has trained, is at the size of this config.
    if detector.guesses_size and (not is_trained or (start and start[1].architecture)):
        detector.guesses_size = False

    guesses_order = not (names or detector.class_names or class_map)
    try:
        _name_classes(detector, names, dataset, class_map, device)
        if may_replace_head:
            labels_by_name(dataset.annotations, detector.class_names or [])  # or it raises
            if not set(dataset.class_names) <= set(detector.class_names or []):
                say("The weights' classes match the data's, so the head is kept.")
    except UserError:
        if not may_replace_head:
            raise
        detector = with_new_head(model, detector, dataset.class_names, dataset.channels)
        if start is not None:
            restore(detector.network, Checkpoint(state_dict={}, blueprint=restored), path, model)
    else:
        guesses_size = start is not None and _lacks_size(model, start[1], overridden)
        try_guesses(detector, dataset, order=guesses_order, size=guesses_size, device=device)

    if model.get("nms") is True and detector.settings().get("nms") is False:
        model["nms"] = False  # it has no head for NMS, as RT-DETR, and the results should say so
    network_names = detector.class_names or []
    detector = _with_class_map_and_defenses(detector, config)
    return BuiltDetector(
        detector=detector,
        network=detector.network,
        architecture=architecture_of(model),
        class_names=detector.class_names or [],
        network_names=network_names,
        settings=builder_settings(model),
        restored=restored,
        backbone=backbone,
    )


def rebuild_detector(config: Mapping[str, Any], path: Path, checkpoint: Checkpoint) -> Adapter:
    """Build the detector of a checkpoint that names its model, with no data set at hand."""
    model = dict(config["model"])
    take_settings(model, path, checkpoint, overridden=())
    detector = with_weights(model, path, checkpoint, checkpoint.class_names, dataset=None)
    restore(detector.network, checkpoint, path, model)
    if detector.guesses_size:  # it was trained at the size of this config
        detector.guesses_size = False
    if checkpoint.class_names:
        detector.name_classes(checkpoint.class_names)
    return _with_class_map_and_defenses(detector, config)


def _pretrained_backbone(model: ModelConfig, network: nn.Module) -> Backbone | None:
    """Name and hash the weights that the builder has just loaded, without any that it drew."""
    if model.get("backbone_weights"):
        name, part = model["backbone_weights"], "backbone.body."  # the pyramid on it is random
    elif model.get("pretrained"):
        name, part = model.get("repo") or model.get("arch") or architecture_of(model), "backbone."
    else:
        return None
    weights = {key: value for key, value in network.state_dict().items() if part in key}
    return Backbone(name=str(name), sha256=tensors_sha256(weights)) if weights else None


def _given_names(model: ModelConfig) -> ClassNames | None:
    if model.get("class_names") is None:
        return None
    with mistakes_under("model"):
        return checked_names(model["class_names"])


def _require_the_heads_order(given: ClassNames, trained: ClassNames) -> None:
    """The names of the first weights may also fit a head that the run made in another order."""
    labels = match_names(given, trained)
    is_moved = any(label not in (0, place) for place, label in enumerate(labels, start=1))
    if is_moved and set(given) != set(trained):
        raise UserError(
            f"model.class_names ({first_few(given)}) has another order than the head that this "
            f"run trained ({first_few(trained)}). Leave that key out to resume it."
        )


def _require_trainable(detector: Adapter, architecture: str) -> None:
    if detector.training_refusal:
        raise UserError(f"{detector.training_refusal} Add fit=false.")
    if "losses" not in detector.gives or not any(p.requires_grad for p in detector.parameters()):
        raise UserError(
            f"model={architecture} has no training losses, or no weight that learns. Add fit=false."
        )


def _lacks_size(model: ModelConfig, checkpoint: Checkpoint, overridden: Sequence[str]) -> bool:
    """Whether the model has an input size that neither the weights nor the command have set."""
    is_bare = checkpoint.architecture is None and "max_size" not in checkpoint.model_settings
    is_chosen = "model.min_size" in overridden or "model.max_size" in overridden
    return is_bare and "max_size" in model and not is_chosen


def _name_classes(
    detector: Adapter,
    given: ClassNames | None,
    dataset: CocoDetection,
    class_map: object,
    device: torch.device | None,
) -> None:
    names = given or detector.class_names
    if names:
        with mistakes_under("model"):
            detector.name_classes(names)
        return
    mapped: list[object] = []
    if isinstance(class_map, Mapping):
        for members in class_map.values():
            mapped += members if isinstance(members, list) else [members]
    name_after_data(detector, dataset, [str(name) for name in mapped], device)


def _with_class_map_and_defenses(detector: Adapter, config: Mapping[str, Any]) -> Adapter:
    class_map = config["model"].get("class_map")
    if class_map is not None:
        with mistakes_under("model"):
            detector = ClassMap(detector, class_map)
    # The first defence of the config is the outermost, and so sees the picture first.
    for name, settings in reversed(list((config["defense"] or {}).items())):
        detector = _defended(detector, f"defense.{name}", settings)
    return detector


def _defended(detector: Adapter, key: str, settings: object) -> Defended:
    gradient = "auto"
    if isinstance(settings, Mapping):
        gradient = str(settings.get("gradient", gradient)).lower()  # YAML reads `true` as a boolean
        settings = without(settings, "gradient")
    transform = create(key, settings)
    with mistakes_under(key):
        return Defended(detector, transform, gradient)
