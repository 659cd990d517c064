"""Call the builder that a `model` config names, and give the network its weights.

`outputs` is always the number of classes with the background.
"""

import inspect
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from mart.assembly.model_settings import (
    ModelConfig,
    architecture_of,
    builder_settings,
    download_nothing,
)
from mart.assembly.objects import create
from mart.data import CocoDetection
from mart.data.classes import ClassNames
from mart.detectors.adapter import Adapter
from mart.detectors.families import as_detector, count_channels, count_outputs
from mart.errors import UserError, first_few
from mart.runtime.console import say
from mart.storage.checkpoints import MOST_CLASSES, Checkpoint, load_weights


def make_detector(
    model: ModelConfig, saved: Checkpoint | None, outputs: int | None, channels: int | None = None
) -> Adapter:
    """Call the builder, and adapt what it gives.

    Args:
        saved: The weights that it will get, so it downloads none. A builder may ask to see them.
        outputs: None for the builder's own number.
        channels: By default, as many as the weights take.
    """
    if channels is None and saved is not None and "arch" not in model:
        channels = count_channels(saved.state_dict)  # a library's own architectures take colours
    offered = {"channels": 3 if channels is None else channels}
    if outputs is not None:
        offered["num_classes"] = outputs
    settings = builder_settings(model)
    if saved is not None:
        download_nothing(settings)
        if "saved" in _builder_parameters(model):
            settings["saved"] = saved
    return as_detector(create("model", settings, **offered))


def with_weights(
    model: ModelConfig,
    path: Path,
    checkpoint: Checkpoint,
    names: ClassNames | None,
    dataset: CocoDetection | None,
) -> Adapter:
    """Build a detector with the head that the checkpoint has, and load its weights.

    The size of that head is read from the weights if possible, else from `names`, else from
    `dataset`.
    """
    channels = None if dataset is None else dataset.channels

    def loaded(outputs: int | None) -> Adapter:
        detector = make_detector(model, checkpoint, outputs, channels)
        mismatch = f"{path} doesn't fit model={architecture_of(model)}"
        if outputs:
            mismatch += f" with {outputs - 1} classes"
        load_weights(detector.network, _weights_for(detector, checkpoint), mismatch=mismatch)
        return detector

    outputs = count_outputs(checkpoint.state_dict)
    if outputs is not None:
        if not 0 < outputs <= MOST_CLASSES:
            raise UserError(f"{path} has {outputs:,} outputs, and the limit is {MOST_CLASSES:,}.")
        detector = loaded(outputs)
        most_names = outputs if detector.may_lack_background else outputs - 1
        if names and not outputs - 1 <= len(names) <= most_names:
            raise UserError(
                f"model.class_names has {len(names)} names ({first_few(names)}), but {path} has "
                f"{outputs} outputs. Give one name for each but the background."
            )
        return detector
    if names:
        return loaded(len(names) + 1)
    if dataset is None:
        return loaded(None)
    try:
        return loaded(len(dataset.class_names) + 1)
    except UserError:
        if "repo" not in model:
            raise
        return loaded(None)  # the classes may be those of the repository's own model


def with_own_weights(model: ModelConfig, names: ClassNames | None, channels: int) -> Adapter:
    """Build a model that brings its weights, such as a pretrained one, with their head."""
    num_classes = _builder_parameters(model).get("num_classes")
    if names and num_classes is not None and num_classes.default is not None:
        return make_detector(model, None, len(names) + 1, channels)
    return make_detector(model, None, None, channels)


def with_new_head(model: ModelConfig, old: Adapter, names: ClassNames, channels: int) -> Adapter:
    """Build the detector again for other classes, and keep all weights but those of its head.

    The head is whatever changes its shape with the number of classes. A second build with one
    more class shows that, also where the old and the new number are the same.
    """
    say("The weights are for other classes, so the head is new. The rest is loaded.")
    weights = old.network.state_dict()
    saved = Checkpoint(state_dict=weights, blueprint=old.blueprint)
    new = make_detector(model, saved, len(names) + 1, channels)
    larger = make_detector(model, saved, len(names) + 2, channels)
    builds = new.network.state_dict(), larger.network.state_dict()
    body = {
        name: weight
        for name, weight in weights.items()
        if all(build[name].shape == weight.shape for build in builds)
    }
    new.network.load_state_dict(body, strict=False)
    new.name_classes(names)
    return new


def _weights_for(detector: Adapter, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
    """Match the weights to a model that is in a wrapper, or was in one when they were saved."""
    saved = {_plain(name): weight for name, weight in checkpoint.state_dict.items()}
    names = list(detector.network.state_dict())
    # The wrapper may hold further models, and only it knows which of them it calls.
    prefix = _plain(detector.weights_prefix)
    inside = {name: weight for name, weight in saved.items() if name.startswith(prefix)}
    if prefix and len(inside) >= len(names):
        saved = inside
    # A wrapper that runs as it is may be given the weights of the bare model.
    paths = [_plain(name).split(".") for name in names]
    while all(paths):
        inner_names = [".".join(path) for path in paths]
        if set(inner_names) == saved.keys():
            return {name: saved[inner] for name, inner in zip(names, inner_names, strict=True)}
        if len({path[0] for path in paths}) > 1:
            break
        paths = [path[1:] for path in paths]
    return saved


def _plain(name: str) -> str:
    """Take off what `torch.compile` and `DataParallel` add to a weight's name."""
    return name.replace("_orig_mod.", "").removeprefix("module.")


def _builder_parameters(model: ModelConfig) -> Mapping[str, inspect.Parameter]:
    target = {key: value for key, value in model.items() if key == "_target_"}
    builder = create("model", target | {"_partial_": True}).func
    return inspect.signature(builder).parameters
