"""Tell whether a journal of release 0.1.0 was made under this run's settings."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mart.assembly.objects import without
from mart.attacks import UniversalAttack
from mart.errors import UserError
from mart.evaluation.store.old_journals import OldSettings
from mart.storage.checkpoints import tensors_sha256
from mart.storage.configs import (
    VERSION_KEY,
    chosen_settings,
    read_config_file,
    with_resolvers_as_text,
)
from mart.storage.files import json_object
from mart.types import CLEAN

if TYPE_CHECKING:
    from mart.assembly.run import Run

# The weights and sizes aren't among them: detecting a stored picture again shows those.
_DETECTOR_KEYS = (
    *("seed", "trainer.accelerator", "trainer.precision", "defense"),
    *("model.class_map", "model.fast_paths", "model.nms", "datamodule.test_dataset.unlabelled"),
)
_FITTING_KEYS = ("datamodule.train_dataset", "datamodule.ims_per_batch", "datamodule.flip")
_TEST_SET_KEYS = ("datamodule.test_dataset",)


def old_settings(run: "Run") -> OldSettings:
    return OldSettings(keyless=_keyless_settings(run), were_the_same=partial(_were_the_same, run))


def _were_the_same(run: "Run", folder: Path, name: str) -> bool:
    try:
        config = read_config_file(folder / ".hydra" / "config.yaml")
        if VERSION_KEY in config or not _is_in_config(run, with_resolvers_as_text(config), name):
            return False
        # A later command in that folder may have replaced the config, and been stopped at once.
        results = json_object(folder / "results.json")
        return not results or _is_in_results(run, results, name)
    except (UserError, OmegaConfBaseException, LookupError, TypeError, AttributeError):
        return False  # it lacks that attack, or is damaged


def _is_in_config(run: "Run", config: Any, name: str) -> bool:
    keys: tuple[str, ...] = _DETECTOR_KEYS
    if name != CLEAN:
        chosen = run.attacks[name]
        stored: Any = OmegaConf.to_container(config["attack"][chosen.family], resolve=True)
        if isinstance(stored.get("eps"), list):  # the name tells which of them it is
            stored["eps"] = chosen.settings["eps"]
        names_a_file = stored.get("file") or stored.get("surrogate")  # which may have changed
        if names_a_file or not _are_equal(without(stored, "save_images"), chosen.settings):
            return False
        if chosen.fits_on == "training":
            keys += _FITTING_KEYS
        if chosen.fits_on == "calibration":
            keys += _TEST_SET_KEYS
    return _are_equal(chosen_settings(config, keys), chosen_settings(run.job.config, keys))


def _is_in_results(run: "Run", results: Mapping[str, Any], name: str) -> bool:
    limit = run.built.travelling_settings.get("detections_per_image")
    if (
        results["seed"] != run.job.config["seed"]
        or results["precision"] != run.hardware.precision
        or results["model"].get("detections_per_image") != limit
        or results["weights"]["sha256"] != tensors_sha256(run.built.network.state_dict())
    ):
        return False
    if name == CLEAN:
        return True
    stored = results["attacks"][name.partition("/")[0]]["settings"]
    return _are_equal(
        without(stored, "draws", "version"), without(run.attacks[name].settings, "draws", "version")
    )


def _are_equal(stored: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """A key that was added since is null by default."""
    return all(stored.get(key) == now.get(key) for key in {*stored, *now})


def _keyless_settings(run: "Run") -> dict[str, Any]:
    """What named the first journals, beside the weights. It must stay as it is."""
    config, datasets = run.job.config, run.data.datasets
    shared = {
        "version": "0.1.0",
        "seed": config["seed"],
        "hardware": [run.hardware.accelerator, run.hardware.precision],
        "annotations": datasets["test"].annotations.sha256,
        "classes": run.built.class_names,
        "model": without(run.built.settings, "backbone_weights", "pretrained"),
        "defense": list((config["defense"] or {}).items()),
    }
    settings: dict[str, Any] = {CLEAN: shared}
    for name, chosen in run.attacks.items():
        settings[name] = {**shared, "attack": chosen.settings}
        if chosen.fits_on == "training":
            fitting = datasets["train"].annotations.sha256, run.data.ims_per_batch, run.data.flip
            settings[name]["fitting"] = fitting
        elif isinstance(chosen.attack, UniversalAttack) and chosen.attack.picture is not None:
            settings[name]["picture"] = tensors_sha256({"picture": chosen.attack.picture})
    return settings
