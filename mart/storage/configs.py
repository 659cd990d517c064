"""Read the config that a run stored, as plain values. It may be damaged, or a stranger's.

The command line reads it before Hydra starts, so importing this module must not import torch.
"""

import copy
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Required, TypedDict

import msgspec
import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mart.errors import UserError
from mart.storage.keys import is_under
from mart.storage.migrations.configs import is_added_default, migrate_config
from mart.storage.privacy import with_home
from mart.storage.yaml_files import load_yaml

if TYPE_CHECKING:
    from mart.storage.checkpoints import Checkpoint, Settings

Place = tuple[Any, ...]  # the keys and list positions that lead to a value

VERSION_KEY = "mart_version"
ATTACK_GROUPS = ("attack", "train_attack", "val_attack")
REFERENCE = re.compile(r"\$\{\s*(\.*)([\w\[\].-]*)\s*\}")  # such as ${paths.data_dir} or ${.root}

_MOST_CHARACTERS = 1_000_000  # with every alias and reference written out
_CHARACTERS_OF_A_VALUE = 10  # beside its text

_Group = dict[Any, Any]


class _Built(TypedDict):
    _target_: Any


class _DataModule(_Built, total=False):
    train_dataset: _Group | str | None  # the text may refer to another split
    val_dataset: _Group | str | None
    test_dataset: _Group | str | None


class _Trainer(TypedDict):
    accelerator: Any
    devices: Any
    num_nodes: Any


class _Shape(TypedDict, total=False):
    """What a run's config has, as far as no later check would name a mistake in it."""

    paths: Required[_Group]
    trainer: Required[_Trainer]
    model: Required[_Built]
    datamodule: Required[_DataModule]
    metric: Required[_Built]
    experiment_name: Required[Any]
    weights: str | None
    optimized_metric: str | None
    bootstrap: _Group
    attack: _Group | None
    train_attack: _Group | None
    val_attack: _Group | None
    defense: _Group | None
    callbacks: _Group | None
    logger: _Group | None
    harden: _Group | None


def read_run_config(checkpoint: Path) -> tuple[dict[str, Any], Path]:
    """Give the config of the run that wrote `checkpoint`, and the file that it was read from.

    That is `.hydra/config.yaml`, or the checkpoint's own copy if the file is missing or damaged.
    """
    file, damage = checkpoint.parent.parent / ".hydra" / "config.yaml", None
    if checkpoint.parent.name == "checkpoints" and file.is_file():
        try:
            return read_config_file(file), file
        except UserError as error:
            damage = error

    from mart.storage.checkpoints import load_checkpoint

    text = load_checkpoint(checkpoint).config
    if text is None:
        raise damage or UserError(f"{checkpoint} holds no run's settings. Give it as weights=.")
    config = _whole(with_home(parse_config(text, checkpoint)), checkpoint)
    if damage:
        print(f"{damage} The checkpoint's copy of the settings is used.", file=sys.stderr)
    return config, checkpoint


def is_hardening(config: Mapping[str, Any]) -> bool:
    """Whether these are the settings of `experiment=harden`, and not of one of its stages."""
    harden = config.get("harden")
    return isinstance(harden, Mapping) and "stage" not in harden


def stored_hardening(folder: Path) -> dict[str, Any] | None:
    """Give the `harden` settings of the hardening in this folder, or None if it holds none."""
    with suppress(UserError):
        checkpoint = folder / "checkpoints" / "last.ckpt"
        if checkpoint.is_file():
            config, _ = read_run_config(checkpoint)
        elif (folder / "before" / "checkpoints" / "last.ckpt").is_file():  # it is unfinished
            config = read_config_file(folder / ".hydra" / "config.yaml")
        else:
            return None
        if is_hardening(config):
            return dict(config["harden"])
    return None


def read_config_file(file: Path) -> dict[str, Any]:
    try:
        with file.open(encoding="utf-8-sig") as reader:
            text = reader.read(_MOST_CHARACTERS + 1)
    except (OSError, UnicodeError) as error:
        raise UserError(f"{file} can't be read ({error}).") from error
    return _whole(parse_config(text, file), file)


def parse_config(text: str, source: object) -> dict[str, Any]:
    """Give a config, migrated to today's spelling. Its interpolations stay text."""
    if len(text) > _MOST_CHARACTERS:
        raise UserError(f"{source} has over {_MOST_CHARACTERS:,} characters of settings.")
    plain = load_yaml(text, source)
    if not plain or not isinstance(plain, dict):
        raise UserError(f"{source} holds no settings.")
    try:
        _require_bounded(plain, source)
        # OmegaConf reads some values otherwise, such as 1e-3, and it wrote them.
        config: Any = OmegaConf.to_container(OmegaConf.create(text))
    except (OmegaConfBaseException, RecursionError, yaml.YAMLError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{source} holds settings that can't be read: {cause}.") from error
    migrate_config(config)
    return dict(config)


def config_of(checkpoint: "Checkpoint") -> DictConfig:
    """Give a checkpoint's copy of its run's config, which is empty for another tool's file."""
    if not checkpoint.config:
        return OmegaConf.create()
    return with_resolvers_as_text(parse_config(checkpoint.config, "The checkpoint"))


def with_resolvers_as_text(config: dict[str, Any]) -> DictConfig:
    """Give an OmegaConf config whose references resolve, while `${oc.env:NAME}` reads nothing."""
    config = copy.deepcopy(config)
    for place, value in list(leaves(config)):
        if isinstance(value, str):
            set_value(config, place, re.sub(r"\$\{(?![\w.]+\})", "$ {", value))
    return OmegaConf.create(config)


def chosen_settings(config: Any, keys: tuple[str, ...], prefix: str = "") -> "Settings":
    """Give the settings of a config that lie under the dotted `keys`, each under its own key."""
    settings: Settings = {}
    for name in config:
        key = f"{prefix}{name}"
        if not any(is_under(key, each) or is_under(each, key) for each in keys):
            continue  # unread, so its interpolations need not resolve
        value = config[name]
        if isinstance(value, Mapping):
            settings |= chosen_settings(value, keys, f"{key}.")
        elif is_under(key, *keys) and name != "save_images" and not is_added_default(name, value):
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
            settings[key] = value
    return settings


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Give every value that holds no others, with its place."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from leaves(item, (*place, key))
    elif isinstance(value, list) and value:
        for position, item in enumerate(value):
            yield from leaves(item, (*place, position))
    else:
        yield place, value


def set_value(config: Any, place: Place, value: Any) -> None:
    for key in place[:-1]:
        config = config[key]
    config[place[-1]] = value


def _whole(config: dict[str, Any], source: Path) -> dict[str, Any]:
    """Refuse a damaged config. A run writes `experiment_name` last, so a cut file lacks it."""
    try:
        msgspec.convert(config, _Shape)
    except msgspec.ValidationError as error:
        raise UserError(f"{source} is cut short or damaged ({error}).") from error
    return config


def _require_bounded(config: dict[str, Any], source: object) -> None:
    """Refuse a config that is too large once its references are resolved, without resolving them.

    Thirty values that each refer twice to the one before stand for a billion.
    """
    sizes: dict[Place, int] = {}

    def size_of(place: Place, value: Any) -> int:
        if place not in sizes:
            sizes[place] = 0  # OmegaConf itself refuses a value that refers to itself
            size = _CHARACTERS_OF_A_VALUE
            if isinstance(value, dict | list):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                size += sum(size_of((*place, key), item) for key, item in items)
            elif isinstance(value, str):
                referred = (_referred(config, place, each) for each in REFERENCE.finditer(value))
                size += len(value) + sum(size_of(*each) for each in referred)
            if size > _MOST_CHARACTERS:
                raise UserError(
                    f"{source}: With their references written out, its settings have over "
                    f"{_MOST_CHARACTERS:,} characters."
                )
            sizes[place] = size
        return sizes[place]

    size_of((), config)


def _referred(config: Any, origin: Place, reference: re.Match[str]) -> tuple[Place, Any]:
    """Give the place and the value that a reference at `origin` leads to, as far as it leads."""
    dots, path = reference.groups()
    start = origin[: -len(dots)] if dots else ()
    place: Place = ()
    for word in (*start, *re.findall(r"[\w-]+", path)):
        if isinstance(config, list) and re.fullmatch(r"-?\d{1,9}", str(word)):
            word = int(word)
        elif not isinstance(config, dict | list):
            break
        try:
            config, place = config[word], (*place, word)
        except (LookupError, TypeError):
            return (*place, word), None
    return place, config
