"""Tell whether a journal of release 0.1.0 was made under the present command's settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mart.errors import UserError
from mart.storage.configs import chosen_settings, read_config_file, with_resolvers_as_text
from mart.storage.files import json_object
from mart.storage.fingerprints import short_hash
from mart.storage.migrations.configs import is_added_default, is_of_first_release
from mart.types import CLEAN

# The weights and sizes aren't among them: detecting a stored picture again shows those.
_DETECTOR_KEYS = (
    *("seed", "trainer.accelerator", "trainer.precision", "defense"),
    *("model.class_map", "model.fast_paths", "model.nms", "datamodule.test_dataset.unlabelled"),
)
_FITTING_KEYS = ("datamodule.train_dataset", "datamodule.ims_per_batch", "datamodule.flip")
_FIRST_WEIGHTS = ("backbone_weights", "pretrained")


@dataclass(kw_only=True)
class AttackFacts:
    """One attack of the present command.

    Attributes:
        family: Its key in the config's `attack` group.
        picture_sha256: Of a universal attack's picture, if that is given and not fitted.
    """

    family: str
    settings: Mapping[str, Any]
    is_fitted_on_training_set: bool
    picture_sha256: str | None


@dataclass(kw_only=True)
class CommandFacts:
    """The present command, as plain values. It implements `journals.CommandSettings`.

    Attributes:
        precision: As really used.
        model_settings: What the detector's builder was given.
        annotations_sha256: By split.
        weights_sha256: Hashes the network's weights, which is only worth it for an old folder.
    """

    config: Mapping[str, Any]
    attacks: Mapping[str, AttackFacts]
    accelerator: str
    precision: str
    class_names: list[str | None]
    model_settings: Mapping[str, Any]
    detections_per_image: int | None
    annotations_sha256: Mapping[str, str]
    ims_per_batch: int
    flip: bool
    weights_sha256: Callable[[], str]

    def keyless_fingerprint(self, name: str, weights_sha256: str) -> str:
        """Compute the fingerprint of 55b2a18. Nothing in it may change."""
        settings = {
            "version": "0.1.0",
            "seed": self.config["seed"],
            "hardware": [self.accelerator, self.precision],
            "annotations": self.annotations_sha256["test"],
            "classes": self.class_names,
            "model": _without(self.model_settings, *_FIRST_WEIGHTS),
            "defense": list((self.config["defense"] or {}).items()),
        }
        if name != CLEAN:
            attack = self.attacks[name]
            settings["attack"] = {
                key: value
                for key, value in attack.settings.items()
                if not is_added_default(key, value)
            }
            if attack.is_fitted_on_training_set:
                settings["fitting"] = (
                    self.annotations_sha256["train"],
                    self.ims_per_batch,
                    self.flip,
                )
            elif attack.picture_sha256 is not None:
                settings["picture"] = attack.picture_sha256
        return short_hash([weights_sha256, settings])

    def were_the_same(self, run: Path, name: str) -> bool:
        try:
            if not self._match_config(run / ".hydra" / "config.yaml", name):
                return False
            # A later command in that folder may have replaced the config, and been stopped at once.
            results = json_object(run / "results.json")
            return not results or self._match_results(results, name)
        except (UserError, OmegaConfBaseException, LookupError, TypeError, AttributeError):
            return False  # it lacks that attack, or is damaged

    def _match_config(self, file: Path, name: str) -> bool:
        plain = read_config_file(file)
        if not is_of_first_release(plain):
            return False
        config = with_resolvers_as_text(plain)
        keys: tuple[str, ...] = _DETECTOR_KEYS
        if name != CLEAN:
            attack = self.attacks[name]
            stored: Any = OmegaConf.to_container(config["attack"][attack.family], resolve=True)
            if isinstance(stored.get("eps"), list):  # the name tells which of them it is
                stored["eps"] = attack.settings["eps"]
            if stored.get("file") or stored.get("surrogate"):  # that file may have changed
                return False
            if not _are_equal(_without(stored, "save_images"), attack.settings):
                return False
            if attack.is_fitted_on_training_set:
                keys += _FITTING_KEYS
        return _are_equal(chosen_settings(config, keys), chosen_settings(self.config, keys))

    def _match_results(self, results: Mapping[str, Any], name: str) -> bool:
        if (
            results["seed"] != self.config["seed"]
            or results["precision"] != self.precision
            or results["model"].get("detections_per_image") != self.detections_per_image
            or results["weights"]["sha256"] != self.weights_sha256()
        ):
            return False
        if name == CLEAN:
            return True
        attack = self.attacks[name]
        stored = results["attacks"][name.partition("/")[0]]["settings"]
        return _are_equal(_without(stored, "draws"), _without(attack.settings, "draws"))


def _are_equal(stored: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """A key that was added since is null by default."""
    return all(stored.get(key) == now.get(key) for key in {*stored, *now})


def _without(settings: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
