"""Check a stored config before anything is built from it.

It may be a stranger's. So whatever in it would run code, read the environment or steer Hydra is
refused, unless the user has vouched for it.
"""

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import MISSING

from mart.assembly.job import CONFIGS
from mart.errors import UserError
from mart.storage.configs import ATTACK_GROUPS, REFERENCE, Place, leaves, set_value

_ESCAPES = re.compile(r"\\\\|\\\$\{")
_HARMLESS_RESOLVERS = re.compile(r"\$\{(hydra:[\w.]+|now:[%\w:./-]*)\}")
# Lightning's other settings that take text name files, and it unpickles one of them.
_TRAINER_TEXTS = re.compile(
    r"accelerator|devices|strategy|precision|profiler|deterministic|gradient_clip_\w+"
    r"|(max|min|limit)_\w+|val_check_interval|log_every_n_steps|accumulate_grad_batches"
)


@dataclass(kw_only=True)
class Trust:
    """What the user has vouched for.

    Attributes:
        everything: As with `trust_code=true`.
        replaced: The dotted keys to which the command gives values of its own.
        named: Each last key and value in the user's own configs, such as `_target_` and a class.
    """

    everything: bool = False
    replaced: set[str] = field(default_factory=set)
    named: set[tuple[str, str]] = field(default_factory=set)

    def names(self, place: Place, value: Any) -> bool:
        """Whether the user has vouched for this value under this key."""
        if self.everything:
            return True
        # Naming that builder isn't enough, since it calls whatever `factory` stands beside it.
        return value != "mart.detectors.from_factory" and _pair(place, value) in self.named

    def replaces(self, place: Place) -> bool:
        """Whether the command overrides this setting, so that its stored value is never used."""
        return any(_dotted(place[:length]) in self.replaced for length in range(len(place) + 1))


def named_in(configs: Iterable[Any]) -> set[tuple[str, str]]:
    """Give these configs' settings for `Trust.named`."""
    return {_pair(place, value) for config in configs for place, value in leaves(config)}


def code_named_in(config: Mapping[str, Any]) -> set[tuple[str, str]]:
    """Give what a checked config builds. Its other settings may be a stranger's, unchecked."""
    return {
        _pair(place, value)
        for place, value in leaves(config)
        if place[-1] == "_target_" or place == ("model", "factory")
    }


def require_allowed(config: dict[str, Any], source: Path, trust: Trust) -> None:
    """Refuse a harmful setting, or set it to null if the command replaces it anyway."""
    for place, value in list(leaves(config)):
        harm = _harm(place, value)
        if harm is None or trust.names(place, value):
            continue
        if not trust.replaces(place):
            raise UserError(
                f"{source} has {_dotted(place)}={str(value)[:200]}, which {harm}. If you trust "
                "that run, add trust_code=true (in Python, trust_code=True). Otherwise give that "
                "setting a value of your own, or take only its weights with weights=."
            )
        set_value(config, place, None)


def settings_to_vouch_for(config: dict[str, Any]) -> dict[str, Any]:
    """Give what `require_allowed` refuses unless the command names it, under dotted keys."""
    return {_dotted(place): value for place, value in leaves(config) if _harm(place, value)}


def without_harm(config: dict[str, Any], trust: Trust) -> dict[str, Any]:
    """Give a copy in which all that `require_allowed` would refuse counts as not set."""
    config = copy.deepcopy(config)
    for place, value in list(leaves(config)):
        if _harm(place, value) and not trust.names(place, value):
            set_value(config, place, MISSING)
    return config


def shipped_settings(group: str, choice: str = "*") -> list[Any]:
    """Give the content of mart's own YAML files of a config group."""
    files = sorted((CONFIGS / group).glob(f"{choice}.yaml"))
    return [yaml.safe_load(file.read_bytes()) for file in files]


def _harm(place: Place, value: Any) -> str | None:
    """Say what harm a setting could do, or give None."""
    if "_target_" in place and not _is_our_target(place, value):
        return "names code that isn't mart's own for that place"
    if place[:2] == ("model", "factory") and value is not None:
        return "names code that isn't mart's"
    if place[0] in ("hydra", "defaults"):
        return "steers Hydra"
    if not isinstance(value, str):
        return None
    if place[0] == "trainer" and not _TRAINER_TEXTS.fullmatch(str(place[1])):
        return "may name a file for Lightning to run or write"
    plain = _ESCAPES.sub(" ", value)
    if "${" in _HARMLESS_RESOLVERS.sub(" ", REFERENCE.sub(" ", plain)):
        return "reads from the environment or calls a resolver"
    return None


def _is_our_target(place: Place, value: Any) -> bool:
    """Whether this `_target_` is one that mart's own configs have in such a place.

    Being part of mart is not enough: some of its functions do harm if a stranger chooses their
    arguments.
    """
    group, *path, last = place if len(place) > 1 else (None, None)
    if last != "_target_" or not isinstance(value, str):
        return False
    if group in ATTACK_GROUPS:  # a cascade has members, and they have objectives
        return value in _shipped_targets("attack", 1) or _is_public_attack(value)
    if group == "datamodule" and len(path) == 1:
        return value == "mart.data.CocoDetection"
    if group in ("model", "datamodule", "metric", "defense", "callbacks", "logger"):
        return value in _shipped_targets(group, len(path))
    return False


@cache
def _shipped_targets(group: str, depth: int) -> set[str]:
    found = (leaf for settings in shipped_settings(group) for leaf in leaves(settings))
    return {value for place, value in found if place[depth:] == ("_target_",)}


def _is_public_attack(target: str) -> bool:
    package, _, name = target.rpartition(".")
    if package != "mart.attacks":
        return False
    from mart import attacks  # only here, because it imports torch

    return name in attacks.__all__


def _pair(place: Place, value: Any) -> tuple[str, str]:
    keys = [key for key in place if isinstance(key, str)]
    return keys[-1] if keys else "", str(value)


def _dotted(place: Place) -> str:
    return ".".join(map(str, place))
