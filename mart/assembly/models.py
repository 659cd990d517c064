"""The models that come with mart, and which of them a file of weights belongs to."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from omegaconf import OmegaConf

from mart.assembly.detector import make_detector
from mart.assembly.job import CONFIGS, Job
from mart.assembly.model_settings import stored_group
from mart.detectors import as_detector, count_outputs
from mart.detectors.adapters.torchvision.models import ARCHITECTURES
from mart.errors import UserError, first_few
from mart.runtime.console import say
from mart.storage.checkpoints import MOST_CLASSES, Checkpoint, load_weights
from mart.storage.privacy import is_withheld, with_home

_FOLDER = CONFIGS / "model"
# What a plain state dict is tried in. Each is the stock model beside it, where there is one.
_OWN_MODELS = {
    "small_faster_rcnn": None,
    "torchvision_faster_rcnn": "fasterrcnn_resnet50_fpn",
    "torchvision_retinanet": "retinanet_resnet50_fpn",
    "torchvision_fcos": "fcos_resnet50_fpn",
}


def shipped_model(name: str | None) -> dict[str, Any] | None:
    """Give the settings of `model=name`, or None if mart has no such model."""
    if name not in [path.stem for path in _FOLDER.glob("*.yaml")]:
        return None
    own: Any = OmegaConf.load(_FOLDER / f"{name}.yaml")
    bases: Any = [shipped_model(base) for base in own.pop("defaults", []) if base != "_self_"]
    merged: Any = OmegaConf.to_container(OmegaConf.merge(*bases, own))
    return dict(merged)


def choose_model(job: Job, path: Path, checkpoint: Checkpoint, *, with_settings: bool) -> None:
    """Give the job the model of these weights, unless it fits them or the command names it.

    A file never names code to run, so only mart's own models are chosen.

    Args:
        with_settings: Also take the settings of the run that wrote the checkpoint.
    """
    current = job.config["model"]
    if "model" in job.overridden:
        return
    if checkpoint.architecture is None:
        chosen = _only_fit(current, path, checkpoint)
    elif with_settings or checkpoint.architecture != current.get("name"):
        chosen = shipped_model(checkpoint.architecture)
    else:
        return
    if chosen is None or "factory" in chosen:
        return  # loading the weights will say what is wrong
    if with_settings:
        stored = stored_group(path, checkpoint, "model")
        _take_plain_values(chosen, stored | {"name": chosen["name"]}, path)
    chosen |= {"class_names": None, "class_map": None}
    _keep_overrides(chosen, job, path)
    if chosen["name"] != current.get("name") or checkpoint.architecture is None:
        say(f"{path} holds weights of {_as_arguments(chosen)}, so this run takes that model.")
    job.config["model"] = chosen
    saved = yaml.safe_load(job.hydra_files["config.yaml"])
    job.hydra_files["config.yaml"] = OmegaConf.to_yaml({**saved, "model": chosen})


def _only_fit(current: Mapping[str, Any], path: Path, weights: Checkpoint) -> dict[str, Any] | None:
    outputs = count_outputs(weights.state_dict)
    is_ours = current.get("name") in (*_OWN_MODELS, "torchvision")
    if not outputs or outputs > MOST_CLASSES or not is_ours or _fits(current, weights, outputs):
        return None
    fitting = [model for model in _torchvision_models() if _fits(model, weights, outputs)]
    if len(fitting) > 1:
        choices = first_few(map(_as_arguments, fitting))
        raise UserError(f"{path} fits several models. Add the one that it is for: {choices}.")
    return fitting[0] if fitting else None


def _torchvision_models() -> Iterator[dict[str, Any]]:
    yield from filter(None, map(shipped_model, _OWN_MODELS))
    for arch in ARCHITECTURES:
        if arch not in _OWN_MODELS.values():
            yield {**(shipped_model("torchvision") or {}), "arch": arch}


def _fits(model: Mapping[str, Any], weights: Checkpoint, outputs: int) -> bool:
    """Build the model without its values, which takes no memory and little time."""
    with torch.device("meta"), warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")  # that nothing is copied
        network = as_detector(make_detector(model, weights, outputs)).network
        try:
            load_weights(network, weights.state_dict, mismatch="")
        except UserError:
            return False
    return True


def _take_plain_values(settings: dict[str, Any], stored: Mapping[str, Any], path: Path) -> None:
    """Take numbers and words for the keys that the model has, and never a class."""
    for key in settings.keys() & stored.keys() - {"_target_"}:
        own, value = settings[key], stored[key]
        if isinstance(own, dict):
            _take_plain_values(own, value if isinstance(value, dict) else {}, path)
        elif isinstance(value, int | float | str) and not is_withheld(value):
            if own is not None and isinstance(value, str) != isinstance(own, str):
                raise UserError(f"The config in {path} has {key}={value}, where {own} would fit.")
            settings[key] = with_home(value)


def _keep_overrides(chosen: dict[str, Any], job: Job, path: Path) -> None:
    for key in job.overridden:
        if key.startswith("model."):
            *parents, last = key.split(".")[1:]
            given, target = job.config["model"], chosen
            for parent in parents:
                given, target = given[parent], target.get(parent) or {}
            if last not in target:
                raise UserError(
                    f"{path} holds weights of {_as_arguments(chosen)}, which has no {key}. "
                    "Remove that setting."
                )
            target[last] = given.get(last)


def _as_arguments(model: Mapping[str, Any]) -> str:
    arch = model.get("arch")
    return f"model={model['name']}" + (f" model.arch={arch}" if arch not in (None, "???") else "")
