"""What a resuming command vouches for.

The stored config may be a stranger's. A setting of it that could do harm counts only if the user's
own command line or YAML files name the same value.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from yaml import YAMLError

from mart.assembly.trust import Trust, named_in, shipped_settings
from mart.cli.arguments import Arguments, key_of
from mart.storage.configs import leaves


def trust_of(arguments: Arguments, groups: Sequence[str]) -> Trust:
    """`groups` are the names of the config groups, such as `model` and `attack`."""
    return Trust(
        everything=(arguments.value_of("trust_code") or "").lower() == "true",
        replaced={key_of(override) for override in arguments.overrides} - {*groups},
        named=named_in(_own_configs(arguments, groups)),
    )


def keep_output_at_home(saved: dict[str, Any], checkpoint: Path, trust: Trust) -> list[str]:
    """Drop the stored settings that say where to write or send, unless the user says the same.

    Gives the notes that tell the user of it.
    """
    if trust.everything:
        return []
    paths, task_name = saved["paths"], saved.get("task_name")
    if not _is_plain_folder_name(task_name) and not trust.names(("task_name",), task_name):
        saved.pop("task_name", None)
    log_dir = paths.get("log_dir")
    lies_there = _lies_in(checkpoint, Path(str(log_dir), str(saved.get("task_name"))))
    if not lies_there and not trust.names(("log_dir",), log_dir):
        paths.pop("log_dir", None)
    if not trust.names(("output_dir",), paths.get("output_dir")):
        paths.pop("output_dir", None)
    if saved.get("datamodule", {}).get("synthesize_if_missing"):  # into the stored data_dir
        saved["datamodule"]["synthesize_if_missing"] = False

    local = named_in(
        [*shipped_settings("logger", "csv"), *shipped_settings("logger", "tensorboard")]
    )
    known = {value for key, value in named_in(shipped_settings("logger")) if key == "_target_"}
    notes = []
    for name, settings in list((saved.get("logger") or {}).items()):
        targets = {str(value) for place, value in leaves(settings) if "_target_" in place}
        stays_here = named_in([settings]) <= local | trust.named
        # Any other class is code, which is refused by its name.
        if settings is not None and not stays_here and targets <= known:
            del saved["logger"][name]
            notes.append(
                f"The stored logger {name!r} is left out, since it may write or send elsewhere. "
                "Choose it again with logger=, or add trust_code=true."
            )
    return notes


def _is_plain_folder_name(name: object) -> bool:
    if not isinstance(name, str) or "${" in name:
        return False
    return not PurePath(name).anchor and ".." not in PurePath(name).parts


def _lies_in(checkpoint: Path, task_folder: Path) -> bool:
    """Whether the run is where its own settings put it, so that the next one may go beside it."""
    if "${" in str(task_folder):
        return False
    plain = Path(os.path.normpath(checkpoint))
    return any(plain.is_relative_to(task_folder / each) for each in ("runs", "multiruns"))


def _own_configs(arguments: Arguments, groups: Sequence[str]) -> Iterator[Any]:
    """Give each override as a config of one key, and then each of the user's YAML files."""
    for override in OverridesParser.create().parse_overrides(arguments.overrides):
        if not override.is_sweep_override():
            yield {override.key_or_group.rpartition(".")[2]: override.value()}
    for folder in arguments.config_folders:
        # Not every file below it, since the folder may be the one that the run was unpacked into.
        in_groups = [file for group in groups for file in (folder / group).rglob("*.yaml")]
        for file in [*folder.glob("*.yaml"), *in_groups]:
            if ".hydra" not in file.parts:
                with suppress(OSError, ValueError, YAMLError):  # Hydra names it, if it is used
                    yield OmegaConf.to_container(OmegaConf.load(file))
