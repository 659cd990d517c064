"""The detector, its weights and the names of its classes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from mart.assembly.defenses import build_defense
from mart.assembly.objects import create, mistakes_under, without
from mart.checkpoints import (
    MOST_CLASSES,
    MOST_SIDE,
    TRAVELLING_KEYS,
    Checkpoint,
    find_weight,
    load_weights,
    may_travel,
)
from mart.console import say
from mart.data import ClassNames, CocoDetection, labels_by_name
from mart.detectors import Adapter, ClassMap, as_detector, count_outputs
from mart.detectors.adapter import checked_names
from mart.errors import UserError, first_few, warn
from mart.evaluation.naming import name_after_data
from mart.privacy import with_home
from mart.yaml_files import load_yaml

_RUN_KEYS = ["name", "class_names", "class_map", "training_metrics", "gradient_clip_norm"]
_RUN_KEYS += ["optimizer"]
# The most that a file may ask for. The command itself may ask for more.
_LIMITS = {"min_size": MOST_SIDE, "max_size": MOST_SIDE, "detections_per_image": 100_000}


@dataclass(kw_only=True)
class BuiltDetector:
    detector: Adapter  # behind its defences and its class map, with `class_names`
    network: nn.Module  # whose weights are loaded and saved
    architecture: str
    class_names: ClassNames
    network_names: ClassNames  # before the class map
    settings: dict[str, Any]  # as the builder got them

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


def build_detector(
    config: Mapping[str, Any],
    dataset: CocoDetection,
    start: tuple[Path, Checkpoint] | None,
    overridden: Sequence[str],
    *,
    resumes: bool = False,
) -> BuiltDetector:
    """Build for the classes of `start`'s weights, of a pretrained model, or else of `dataset`."""
    model, fit = dict(config["model"]), config["fit"]
    architecture, class_map = model.get("name") or model["_target_"], model.get("class_map")
    given = _given_names(model.get("class_names"))
    if fit and class_map is not None:
        raise UserError("model.class_map is for scoring. Add fit=false, or train without it.")
    is_trained = start is not None or model.get("pretrained") or "factory" in model
    renews = fit and is_trained and not resumes and "factory" not in model  # its head, if need be

    if start is not None:
        path, checkpoint = start
        _require_architecture(path, checkpoint, architecture)
        for key in _take_settings(model, path, checkpoint, overridden):
            say(f"model.{key}={model[key]}, as in the checkpoint.")
        if resumes and "model.class_names" not in overridden:
            given = checkpoint.class_names or given  # the run may have replaced that head
        given = given or checkpoint.class_names
        detector = _with_weights(model, path, checkpoint, given, dataset.channels, dataset)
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

    try:
        _name(detector, given, dataset, class_map)
        if renews:
            labels_by_name(dataset.annotations, detector.class_names or [])
    except UserError:
        if not renews:
            raise
        detector = _with_new_head(model, detector, dataset.class_names, dataset.channels)

    network_names, detector = detector.class_names or [], _dressed(detector, config)
    return BuiltDetector(
        detector=detector,
        network=detector.network,
        architecture=architecture,
        class_names=detector.class_names or [],
        network_names=network_names,
        settings=_builder_settings(model),
    )


def rebuild_detector(config: Mapping[str, Any], path: Path, checkpoint: Checkpoint) -> Adapter:
    """Build the detector of a checkpoint that names its model, with no data set at hand."""
    model, names = dict(config["model"]), checkpoint.class_names
    _take_settings(model, path, checkpoint, overridden=())
    detector = _with_weights(model, path, checkpoint, names, None, None)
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
        _download_nothing(settings)
        if "saved" in inspect.signature(_builder(model)).parameters:
            settings["saved"] = saved
    return create("model", settings, **offered)


def stored_group(path: Path, checkpoint: Checkpoint, group: str) -> dict[str, Any]:
    """Give a group of the config in a checkpoint, with its interpolations as text."""
    config = load_yaml(checkpoint.config or "", f"The config in {path}")
    settings = config.get(group) if isinstance(config, dict) else None
    return settings if isinstance(settings, dict) else {}


def _builder(model: Mapping[str, Any]) -> Callable[..., Any]:
    named = {key: model[key] for key in model.keys() & {"_target_"}}
    builder: Callable[..., Any] = create("model", named | {"_partial_": True}).func
    return builder


def _builder_settings(model: Mapping[str, Any]) -> dict[str, Any]:
    # A journal is named by these, and release 0.1.0 had no `norm_eps`.
    return without(model, *_RUN_KEYS, *(["norm_eps"] if model.get("norm_eps") is None else []))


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


def _take_settings(
    settings: dict[str, Any], path: Path, checkpoint: Checkpoint, overridden: Sequence[str]
) -> list[str]:
    """Give the keys that the checkpoint changed."""
    _download_nothing(settings)  # the checkpoint has every weight
    taken = []
    for key in TRAVELLING_KEYS:
        if key not in settings or f"model.{key}" in overridden:
            continue
        value = with_home(checkpoint.model_settings.get(key, settings[key]))
        # `${oc.env:NAME}` stands for a value that was kept out of the file.
        if value != settings[key] and "${" not in str(value):
            settings[key] = value
            taken.append(key)
        if key in _LIMITS and isinstance(value, int) and value > _LIMITS[key]:
            raise UserError(
                f"{path} comes with model.{key}={value}, and a file may ask for at most "
                f"{_LIMITS[key]:,}. Set model.{key} yourself."
            )
    return taken


def _download_nothing(settings: dict[str, Any]) -> None:
    for key, nothing in (("backbone_weights", None), ("pretrained", False)):
        if key in settings:
            settings[key] = nothing
