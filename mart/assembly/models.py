"""The models that come with mart, and which of them a file of weights belongs to."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from omegaconf import OmegaConf

from mart.assembly.job import CONFIGS, Job
from mart.assembly.model_settings import ModelConfig, stored_group
from mart.assembly.networks import make_detector
from mart.detectors.families import count_outputs
from mart.detectors.registry import ModelChoice, families
from mart.errors import UserError, first_few
from mart.runtime.console import say
from mart.storage.checkpoints import MOST_CLASSES, Checkpoint, load_weights
from mart.storage.privacy import is_withheld, with_home

_FOLDER = CONFIGS / "model"


def shipped_model(name: str | None) -> ModelConfig | None:
    """Give the settings of `model=name`, or None if mart has no such model."""
    if name not in [path.stem for path in _FOLDER.glob("*.yaml")]:
        return None
    own: Any = OmegaConf.load(_FOLDER / f"{name}.yaml")
    bases: Any = [shipped_model(base) for base in own.pop("defaults", []) if base != "_self_"]
    merged: Any = OmegaConf.to_container(OmegaConf.merge(*bases, own))
    return dict(merged)


def pretrained_model(name: str) -> ModelConfig | None:
    """Give the settings of a model of this name that downloads its own weights, if there is one."""
    model = shipped_model(name) or {}
    for family in families():
        if name in family.pretrained_models:
            model = _config_of(family.pretrained_models[name])
    if not model.get("pretrained") or "???" in model.values():
        return None
    return model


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


def _only_fit(current: ModelConfig, path: Path, weights: Checkpoint) -> ModelConfig | None:
    """Give the one model that a bare state dict fits, if it doesn't fit the current one."""
    choices = [choice for family in families() for choice in family.models_to_try]
    if current.get("name") not in {choice.config for choice in choices}:
        return None
    outputs = count_outputs(weights.state_dict)
    if not outputs or outputs > MOST_CLASSES or _fits(current, weights, outputs):
        return None
    fitting = [model for model in map(_config_of, choices) if _fits(model, weights, outputs)]
    if len(fitting) > 1:
        listed = first_few(map(_as_arguments, fitting))
        raise UserError(f"{path} fits several models. Add the one that it is for: {listed}.")
    return fitting[0] if fitting else None


def _config_of(choice: ModelChoice) -> ModelConfig:
    model = shipped_model(choice.config)
    assert model is not None
    if choice.arch is not None:
        model["arch"] = choice.arch
    return model


def _fits(model: ModelConfig, weights: Checkpoint, outputs: int) -> bool:
    """Build the model without its values, which takes no memory and little time."""
    with torch.device("meta"), warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")  # that nothing is copied
        network = make_detector(model, weights, outputs).network
        try:
            load_weights(network, weights.state_dict, mismatch="")
        except UserError:
            return False
    return True


def _take_plain_values(settings: ModelConfig, stored: Mapping[str, Any], path: Path) -> None:
    """Take numbers and words for the keys that the model has, and never a class."""
    for key in settings.keys() & stored.keys() - {"_target_"}:
        own, value = settings[key], stored[key]
        if isinstance(own, dict):
            _take_plain_values(own, value if isinstance(value, dict) else {}, path)
        elif isinstance(value, int | float | str) and not is_withheld(value):
            if own is not None and isinstance(value, str) != isinstance(own, str):
                raise UserError(f"The config in {path} has {key}={value}, where {own} would fit.")
            settings[key] = with_home(value)


def _keep_overrides(chosen: ModelConfig, job: Job, path: Path) -> None:
    """Copy the `model.` keys that the command line sets into the chosen model."""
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


def _as_arguments(model: ModelConfig) -> str:
    arguments = f"model={model['name']}"
    if model.get("arch") not in (None, "???"):
        arguments += f" model.arch={model['arch']}"
    return arguments
