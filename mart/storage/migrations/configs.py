"""A run's stored config, as `.hydra/config.yaml` and a checkpoint hold it."""

from collections.abc import Iterator
from typing import Any

from mart.storage.yaml_files import load_yaml

_ATTACK_GROUPS = ("attack", "train_attack", "val_attack")
_STANDARD = "mart.attacks.standard"
# By setting, the builders that were once without it. An override can only set a key that exists.
_ADDED_SETTINGS = {
    "objective": ("square", "standard", "transfer"),
    "classes": (
        *("pgd", "fgsm", "apgd", "pgd_l2", "mask", "patch", "armory_patch"),
        *("universal_patch", "universal_perturbation", "square", "standard", "transfer"),
    ),
}


def migrate_config(config: dict[str, Any]) -> None:
    """Change a parsed config in place to today's spelling."""
    for _, settings in _attack_settings(config):
        # Release 0.1.0 wrote its default, which is too few for a random detector.
        if is_of_first_release(config) and settings.get("draws") == 1:
            settings["draws"] = None
        # Up to release 0.2.0, `standard` had several versions to choose from.
        if settings.get("_target_") == _STANDARD:
            settings.pop("version", None)
        builder = str(settings.get("_target_"))
        for key, builders in _ADDED_SETTINGS.items():
            if builder in (f"mart.attacks.{name}" for name in builders):
                settings.setdefault(key, None)


def is_added_default(key: object, value: object) -> bool:
    """Whether an attack's setting says what earlier releases said by not having it."""
    return key in _ADDED_SETTINGS and value is None


def is_of_first_release(config: dict[str, Any]) -> bool:
    """Release 0.1.0 did not store its number."""
    return "mart_version" not in config


def standard_versions(text: str, source: object) -> dict[str, object]:
    """Give the versions of `standard` that a config chose, by keys like `attack.standard`."""
    config = load_yaml(text, source)
    if not isinstance(config, dict):
        return {}
    return {
        key: settings["version"]
        for key, settings in _attack_settings(config)
        if settings.get("_target_") == _STANDARD and "version" in settings
    }


def _attack_settings(config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Give every mapping under the attack groups, such as a cascade's members, with its key."""
    for group in _ATTACK_GROUPS:
        yield from _mappings(group, config.get(group))


def _mappings(key: str, value: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict):
        yield key, value
        for name, item in value.items():
            yield from _mappings(f"{key}.{name}", item)
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _mappings(f"{key}.{position}", item)
