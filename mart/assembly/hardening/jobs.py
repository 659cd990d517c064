"""The three jobs of a hardening, each made from the command's own."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from mart.assembly.job import Config, Job
from mart.assembly.objects import without
from mart.storage.configs import set_value
from mart.storage.keys import is_under

BEFORE, TRAINING = "before", "training"  # their folders
_MODEL_KEYS_OF_TRAINING = (
    *("model.optimizer", "model.hardening_lr", "model.gradient_clip_norm"),
    *("model.trainable_backbone_layers", "model.training_metrics"),
)


def first_test(job: Job, detection_limit: int | None = None) -> Job:
    """Give the test of the given weights. `detection_limit` is one that the training has raised."""
    changes: dict[str, Any] = {"fit": False, "train_attack": {}, "val_attack": {}}
    overridden = _keys_of_the_model(job)
    if detection_limit is not None:
        changes["model.detections_per_image"] = detection_limit
        overridden.append("model.detections_per_image")
    return _stage(job, BEFORE, changes, overridden)


def training(job: Job) -> Job:
    config, overridden = job.config, job.config["harden"]["overridden"]
    changes: dict[str, Any] = {"test": False}
    split = config["datamodule"]["val_dataset"] or {}
    has_split = split.get("root") or split.get("annFile")
    is_chosen = any(is_under(key, "val_attack") for key in overridden)
    if not (has_split or is_chosen):
        changes["val_attack"] = {}
    return _stage(job, TRAINING, changes, overridden)


def last_test(job: Job, trained: Job, checkpoint: Path) -> Job:
    """Give the test of a checkpoint of the job `trained`, in the hardening's own folder.

    It stores the whole hardening's settings, with the model that the weights turned out to be.
    """
    config = copy.deepcopy(job.config | {"model": trained.config["model"]})
    stored = stored_config(job) | {"model": stored_config(trained)["model"]}
    return replace(
        job,
        config=config | {"fit": False, "resume": str(checkpoint)},
        hydra_files=job.hydra_files | {"config.yaml": OmegaConf.to_yaml(stored)},
        overridden=_keys_of_the_model(job),
        in_sweep=False,  # or it would not go on in the loggers' run
        is_stage=True,
    )


def last_checkpoint(folder: Path) -> Path:
    return folder / "checkpoints" / "last.ckpt"


def stored_config(job: Job) -> Config:
    """The job's settings as its folder keeps them, with their interpolations."""
    stored: Any = OmegaConf.to_container(OmegaConf.create(job.hydra_files["config.yaml"]))
    return dict(stored)


def _stage(job: Job, name: str, changes: Mapping[str, Any], overridden: list[str]) -> Job:
    config, stored = copy.deepcopy(job.config), stored_config(job)
    for settings in (config, stored):
        settings["harden"] = without(settings["harden"], "overridden") | {"stage": name}
        for key, value in {**changes, "resume": "auto"}.items():
            set_value(settings, tuple(key.split(".")), copy.copy(value))
    # Once both stages hold their weights, the user may have put the hardened ones in their place.
    has_trained = last_checkpoint(Path(job.run_folder, TRAINING)).is_file()
    return replace(
        job,
        config=config,
        run_folder=str(Path(job.run_folder, name)),
        hydra_files=job.hydra_files | {"config.yaml": OmegaConf.to_yaml(stored)},
        overridden=list(overridden),
        is_stage=True,
        checks_first_weights=job.config["resume"] == "auto" or not has_trained,
    )


def _keys_of_the_model(job: Job) -> list[str]:
    """Those that the command sets and a test needs. A test would refuse those of a training."""
    keys = job.config["harden"]["overridden"]
    return [k for k in keys if is_under(k, "model") and not is_under(k, *_MODEL_KEYS_OF_TRAINING)]
