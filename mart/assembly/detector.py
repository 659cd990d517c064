"""The detector, its weights and the names of its classes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mart.assembly.defenses import build_defense
from mart.assembly.model_settings import (
    download_nothing,
    fit_detection_limit,
    require_known_eps,
    stored_group,
    take_settings,
    train_all_layers,
)
from mart.assembly.objects import create, mistakes_under, without
from mart.data import ClassNames, CocoDetection, labels_by_name
from mart.detectors import Adapter, ClassMap, HuggingFaceDetector, as_detector, count_outputs
from mart.detectors.adapter import checked_names
from mart.detectors.adapters.torchvision.pickled_models import apply_settings, differences
from mart.errors import UserError, first_few, warn
from mart.evaluation.guesses.naming import name_after_data, try_guesses
from mart.runtime.console import say
from mart.storage.checkpoints import (
    MOST_CLASSES,
    TRAVELLING_KEYS,
    Checkpoint,
    find_weight,
    load_weights,
    may_travel,
)

_RUN_KEYS = ["name", "class_names", "class_map", "training_metrics", "gradient_clip_norm"]
_RUN_KEYS += ["optimizer"]


@dataclass(kw_only=True)
class BuiltDetector:
    detector: Adapter  # behind its defences and its class map, with `class_names`
    network: nn.Module  # whose weights are loaded and saved
    architecture: str
    class_names: ClassNames
    network_names: ClassNames  # before the class map
    settings: dict[str, Any]  # as the builder got them
    # What a model that was pickled whole has otherwise than the builder makes it, by layer.
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def travelling_settings(self) -> dict[str, Any]:
        given = {key: self.settings.get(key) for key in TRAVELLING_KEYS}
        return {
            k: value for k, value in given.items() if value is not None and may_travel(k, value)
        }

    def describe_in(self, checkpoint: Checkpoint) -> None:
        """Note what it takes to build this detector again."""
        checkpoint.class_names, checkpoint.architecture = self.network_names, self.architecture
        checkpoint.model_settings = self.travelling_settings
        checkpoint.blueprint = self.detector.blueprint
        if self.attributes:
            checkpoint.blueprint = {**(checkpoint.blueprint or {}), "attributes": self.attributes}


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
        most_objects: In the fullest picture of any split; by default of `dataset`.
        device: Where the run's pictures will be.
    """
    if most_objects is None:
        most_objects = dataset.annotations.most_objects()
    model = _settled_model(config, start, overridden, resumes, most_objects)
    fit = config["fit"]
    architecture, class_map = model.get("name") or model["_target_"], model.get("class_map")
    given = _given_names(model.get("class_names"))
    if fit and class_map is not None:
        raise UserError("model.class_map is for scoring. Add fit=false, or train without it.")
    is_trained = start is not None or model.get("pretrained") or "factory" in model
    renews = fit and is_trained and not resumes and "factory" not in model  # its head, if need be

    attributes: dict[str, dict[str, Any]] = {}
    if start is not None:
        path, checkpoint = start
        if resumes and "model.class_names" not in overridden:
            given = checkpoint.class_names or given  # the run may have replaced that head
        given = given or checkpoint.class_names
        detector = _with_weights(model, path, checkpoint, given, dataset.channels, dataset)
        attributes = _fit_to_file(detector, model, path, checkpoint)
    elif is_trained:
        detector = _ready_made(model, given, dataset)
        if renews and given and detector.class_count not in (None, len(given)):
            detector = _with_new_head(model, detector, given, dataset.channels)
    else:
        given = given or dataset.class_names
        detector = as_detector(make_detector(model, None, len(given) + 1, dataset.channels))
        if not fit and model["_target_"].startswith("mart."):
            warn("fit=false without weights= or resume= scores a detector that was never trained.")
    if fit:
        _require_trainable(detector, architecture)

    if isinstance(detector, HuggingFaceDetector):
        say(str(detector.preprocessing))
        # What mart trains is at the size of this config, whatever the repo lacks.
        detector.guesses_size &= bool(is_trained) and not (start and start[1].architecture)

    guesses_order = not (given or detector.class_names or class_map)
    try:
        _name(detector, given, dataset, class_map)
        if renews:
            labels_by_name(dataset.annotations, detector.class_names or [])
    except UserError:
        if not renews:
            raise
        detector = _with_new_head(model, detector, dataset.class_names, dataset.channels)
        apply_settings(detector.network, attributes)
    else:
        size = start is not None and _guesses_size(model, start[1], overridden)
        try_guesses(detector, dataset, order=guesses_order, size=size, device=device)

    network_names, detector = detector.class_names or [], _dressed(detector, config)
    return BuiltDetector(
        detector=detector,
        network=detector.network,
        architecture=architecture,
        class_names=detector.class_names or [],
        network_names=network_names,
        settings=_builder_settings(model),
        attributes=attributes,
    )


def _settled_model(
    config: Mapping[str, Any],
    start: tuple[Path, Checkpoint] | None,
    overridden: Sequence[str],
    resumes: bool,
    most_objects: int,
) -> dict[str, Any]:
    model = dict(config["model"])
    hardens = config["fit"] and config.get("train_attack")
    if start is not None:
        _require_architecture(*start, model.get("name") or model["_target_"])
        for key in take_settings(model, *start, overridden):
            say(f"model.{key}={model[key]}, as in the checkpoint.")
        if hardens and resumes and stored_group(*start, "train_attack"):
            hardens = False  # it goes on as it began
    if hardens:
        train_all_layers(model, config, overridden)
    fit_detection_limit(model, most_objects, overridden)
    return model


def _fit_to_file(
    detector: Adapter, model: Mapping[str, Any], path: Path, checkpoint: Checkpoint
) -> dict[str, dict[str, Any]]:
    """Settle what no state dict holds, and give the attributes that this set, by layer."""
    if checkpoint.architecture is None and checkpoint.blueprint is None:
        require_known_eps(detector.network, model, path)
    keep_eps = model.get("norm_eps") is not None
    attributes = differences(detector.network, checkpoint, path, keep_eps=keep_eps)
    apply_settings(detector.network, attributes)
    return attributes


def _guesses_size(
    model: Mapping[str, Any], checkpoint: Checkpoint, overridden: Sequence[str]
) -> bool:
    is_bare = checkpoint.architecture is None and "max_size" not in checkpoint.model_settings
    is_chosen = "model.min_size" in overridden or "model.max_size" in overridden
    return is_bare and "max_size" in model and not is_chosen


def rebuild_detector(config: Mapping[str, Any], path: Path, checkpoint: Checkpoint) -> Adapter:
    """Build the detector of a checkpoint that names its model, with no data set at hand."""
    model, names = dict(config["model"]), checkpoint.class_names
    take_settings(model, path, checkpoint, overridden=())
    detector = _with_weights(model, path, checkpoint, names, None, None)
    _fit_to_file(detector, model, path, checkpoint)
    if isinstance(detector, HuggingFaceDetector):
        detector.guesses_size = False
    if names:
        detector.name_classes(names)
    return _dressed(detector, config)


def make_detector(
    model: Mapping[str, Any],
    saved: Checkpoint | None,
    outputs: int | None,
    channels: int | None = None,
) -> Any:
    """Call the builder of the `model` config.

    Args:
        saved: The weights that it will get, so it downloads none. A builder may ask to see them.
        outputs: The number of classes with the background, or None for the builder's own.
        channels: By default, as many as the weights take.
    """
    settings = _builder_settings(model)
    if channels is None:
        stem = find_weight(saved.state_dict if saved else {}, "backbone.body.conv1.weight")
        channels = 3 if stem is None or "arch" in model else stem.shape[1]
    offered = {"channels": channels} | ({} if outputs is None else {"num_classes": outputs})
    if saved is not None:
        download_nothing(settings)
        if "saved" in inspect.signature(_builder(model)).parameters:
            settings["saved"] = saved
    return create("model", settings, **offered)


def _builder(model: Mapping[str, Any]) -> Callable[..., Any]:
    named = {key: model[key] for key in model.keys() & {"_target_"}}
    builder: Callable[..., Any] = create("model", named | {"_partial_": True}).func
    return builder


def _builder_settings(model: Mapping[str, Any]) -> dict[str, Any]:
    # A journal is named by these, and not every model of release 0.1.0 had these two.
    unset = [key for key in ("norm_eps", "trainable_backbone_layers") if model.get(key) is None]
    return without(model, *_RUN_KEYS, *unset)


def _with_weights(
    model: Mapping[str, Any],
    path: Path,
    checkpoint: Checkpoint,
    names: ClassNames | None,
    channels: int | None,
    dataset: CocoDetection | None,
) -> Adapter:
    def loaded(outputs: int | None) -> Adapter:
        detector = as_detector(make_detector(model, checkpoint, outputs, channels))
        count = f" with {outputs - 1} classes" if outputs else ""
        mismatch = f"{path} doesn't fit model={model.get('name') or model['_target_']}{count}"
        load_weights(detector.network, checkpoint.state_dict, mismatch=mismatch)
        return detector

    if (outputs := count_outputs(checkpoint.state_dict)) is not None:
        if not 0 < outputs <= MOST_CLASSES:
            raise UserError(f"{path} has {outputs:,} outputs, and the limit is {MOST_CLASSES:,}.")
        detector = loaded(outputs)
        if names and len(names) not in (outputs - 1, outputs - 1 + detector.may_lack_background):
            raise UserError(
                f"model.class_names has {len(names)} names ({first_few(names)}), but {path} has "
                f"{outputs} outputs. Give one name for each but the background."
            )
        return detector
    if names or dataset is None:
        return loaded(len(names) + 1 if names else None)
    try:
        return loaded(len(dataset.class_names) + 1)
    except UserError:
        if "repo" not in model:
            raise
        return loaded(None)  # the classes may be those of the repository's own model


def _ready_made(
    model: Mapping[str, Any], names: ClassNames | None, dataset: CocoDetection
) -> Adapter:
    """Build a model that brings its own weights, with the head that they have."""
    count = inspect.signature(_builder(model)).parameters.get("num_classes")
    needs_count = names and count is not None and count.default is not None
    outputs = len(names or ()) + 1 if needs_count else None
    return as_detector(make_detector(model, None, outputs, dataset.channels))


def _name(
    detector: Adapter, given: ClassNames | None, dataset: CocoDetection, class_map: Any
) -> None:
    if names := given or detector.class_names:
        with mistakes_under("model"):
            detector.name_classes(names)
    else:
        groups = class_map.values() if isinstance(class_map, Mapping) else ()
        members = [each if isinstance(each, list) else [each] for each in groups]
        name_after_data(detector, dataset, [str(name) for each in members for name in each])


def _with_new_head(
    model: dict[str, Any], old: Adapter, names: ClassNames, channels: int
) -> Adapter:
    """The head is whatever changes its shape with the number of classes."""
    say("The weights are for other classes, so the head is new. The rest is loaded.")
    weights, outputs = old.network.state_dict(), len(names) + 1
    saved = Checkpoint(state_dict=weights, blueprint=old.blueprint)
    new, larger = (
        as_detector(make_detector(model, saved, count, channels))
        for count in (outputs, outputs + 1)
    )
    others = new.network.state_dict(), larger.network.state_dict()
    body = {k: v for k, v in weights.items() if all(each[k].shape == v.shape for each in others)}
    new.network.load_state_dict(body, strict=False)
    new.name_classes(names)
    return new


def _dressed(detector: Adapter, config: Mapping[str, Any]) -> Adapter:
    if (class_map := config["model"].get("class_map")) is not None:
        with mistakes_under("model"):
            detector = ClassMap(detector, class_map)
    for name, defense in reversed(list((config["defense"] or {}).items())):
        detector = build_defense(f"defense.{name}", defense, detector)
    return detector


def _require_trainable(detector: Adapter, architecture: str) -> None:
    if "losses" not in detector.gives or not any(p.requires_grad for p in detector.parameters()):
        raise UserError(
            f"model={architecture} has no training losses, or no weight that learns. Add fit=false."
        )


def _require_architecture(path: Path, checkpoint: Checkpoint, architecture: str) -> None:
    if checkpoint.architecture not in (None, architecture):
        raise UserError(
            f"{path} holds a {checkpoint.architecture}, but this run has model={architecture}. "
            f"Add model={checkpoint.architecture}."
        )


def _given_names(given: Any) -> ClassNames | None:
    with mistakes_under("model"):
        return None if given is None else checked_names(given)
