"""A run's config as it is stored, and as the base of a resumed run."""

import re
import sys
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mart.assembly.job import CONFIGS
from mart.assembly.trust import require_allowed
from mart.cli.arguments import Arguments, key_of
from mart.cli.own_settings import keep_output_at_home, trust_of
from mart.cli.resumed_runs import is_sweep
from mart.errors import UserError
from mart.storage.configs import VERSION_KEY, read_run_config, stored_hardening

_OUR_PATHS = re.compile(r"weights|paths\.(data|log)_dir|datamodule\.\w+_dataset\.(root|annFile)")
_OF_ONE_COMMAND = ("trust_code", "recall", "resume", VERSION_KEY)  # never inherited


def pin_paths(config: DictConfig) -> dict[str, Any]:
    """Make our paths absolute, so that the run resumes from any folder. Interpolations stay."""

    def pinned(key: str, value: Any, is_path: bool) -> Any:
        if isinstance(value, list):
            return [pinned(key, item, is_path) for item in value]
        if isinstance(value, dict):
            is_ours = str(value.get("_target_")).startswith("mart.")
            keys = {name: f"{key}.{name}".removeprefix(".") for name in value}
            paths = {n for n in value if _OUR_PATHS.fullmatch(keys[n]) or (is_ours and n == "file")}
            # A surrogate may also be a model's name.
            if is_ours and Path(str(value.get("surrogate"))).expanduser().exists():
                paths.add("surrogate")
            return {name: pinned(keys[name], item, name in paths) for name, item in value.items()}
        if not is_path or value in (None, "???") or "${" in str(value):
            return value
        return escaped(str(Path(str(value)).expanduser().absolute()))

    return dict(pinned("", OmegaConf.to_container(config), False))


def register_saved_config(arguments: Arguments, printed_notes: set[str]) -> str:
    """Make the resumed run's settings Hydra's primary config, and give its name.

    A group that the command line chooses again replaces what was saved of it. Each note is printed
    once and added to `printed_notes`, since a sweep reads one config many times.
    """
    checkpoint = _find_checkpoint(arguments)
    saved, source = read_run_config(checkpoint)
    experiment = arguments.value_of("experiment")
    if experiment not in (None, saved["experiment_name"]):
        raise UserError(
            f"resume= keeps that run's experiment, {saved['experiment_name']}. To use its "
            f"weights in experiment={experiment}, write weights={checkpoint} instead."
        )
    threat = arguments.value_of("harden.threat")
    if threat not in (None, (saved.get("harden") or {}).get("threat")):
        raise UserError(
            f"resume= keeps that run's threat, which is not harden.threat={threat}. For a new "
            "run, give experiment=harden in place of resume=."
        )
    base = yaml.safe_load((CONFIGS / "mart.yaml").read_text())
    choices = [entry for entry in base.pop("defaults") if isinstance(entry, dict)]
    groups = [group for entry in choices for group in entry if not group.startswith("override")]
    chosen_again = {key_of(override) for override in arguments.overrides} & {*groups} - {"trainer"}
    for key in (*chosen_again, *_OF_ONE_COMMAND):
        saved.pop(key, None)
    trust = trust_of(arguments, groups)
    for note in keep_output_at_home(saved, checkpoint, trust):
        if note not in printed_notes:
            print(note, file=sys.stderr)
            printed_notes.add(note)
    require_allowed(saved, source, trust)

    defaults = [{key: None if key in groups else entry[key] for key in entry} for entry in choices]
    own = {"defaults": ["_self_", *defaults], "resume": escaped(str(checkpoint))}
    try:  # over today's defaults, so that no key is missing
        node = OmegaConf.merge(base, saved, own)
    except (OmegaConfBaseException, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{source} has a setting of the wrong shape: {cause}.") from error
    ConfigStore.instance().store(name="resumed", node=node)
    arguments.overrides = [
        # A key that the first run added is there now.
        f"++{word.lstrip('+')}" if word.startswith("+") and key_of(word) not in groups else word
        for word in arguments.overrides
        if key_of(word) not in ("resume", "experiment", "harden.threat")
    ]
    return "resumed"


def _find_checkpoint(arguments: Arguments) -> Path:
    """Give the checkpoint to resume. That of an unfinished hardening is still to be written."""
    value = str(arguments.value_of("resume"))
    path = Path(value).expanduser().absolute()
    checkpoint = path / "checkpoints" / "last.ckpt" if path.is_dir() else path
    if not checkpoint.is_file() and stored_hardening(path) is not None:
        if (arguments.value_of("fit") or "").lower() == "false":
            raise UserError(
                f"{value} has no hardened weights yet. To go on with it, leave out fit=false."
            )
    elif not checkpoint.is_file() and is_sweep(value):
        raise UserError(
            f"resume={value} is a sweep. Add -m to resume each of its jobs, or name one of them."
        )
    elif not checkpoint.is_file():
        several = " To resume several runs, add -m." if "," in value else ""
        raise UserError(
            f"resume={value} is neither a checkpoint nor a run folder with checkpoints/last.ckpt."
            + several
        )
    return checkpoint


def escaped(text: str) -> str:
    """Give a text that OmegaConf takes as it is."""
    return text.replace("${", r"\${")
