"""The settings of `experiment=harden`: check them, and give the threat's budget to its attacks."""

from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig

from mart.assembly.job import Config
from mart.assembly.trust import shipped_settings
from mart.errors import UserError, require_choice, require_number
from mart.storage.configs import ATTACK_GROUPS, is_hardening
from mart.storage.keys import EFFORT_KEYS, is_under

# By threat: its keys under `harden`, and the attacks that both tests need. The first is the judge.
_BUDGET_KEYS = {"linf": ("eps",), "patch": ("classes", "size")}
_TEST_ATTACKS = {"linf": ("standard", "fgsm"), "patch": ("standard_patch",)}
_PATCH_ATTACKS = ("standard_patch", "stickers")
_LARGEST_INHERITED_SIZE = 10_000  # a stored run may ask for no more than any file


def settle_hardening(config: DictConfig, saved: Config, overridden: Sequence[str]) -> None:
    """Complete the settings `saved` of a hardening, which are `config` with its interpolations."""
    if not is_hardening(saved):
        return
    if config.fit is False and config.resume not in (None, "auto"):
        for key in overridden:
            if is_under(key, "harden"):
                raise UserError(
                    f"{key} is for a hardening, and fit=false only tests its weights. Give the "
                    "attack its own budget, as with attack=standard attack.standard.eps=8."
                )
        return
    _check_settings(config)
    threat = config.harden.threat
    keys = _with_inherited_keys(saved, overridden)
    saved["harden"]["overridden"] = keys

    saved["attack"] = _with_test_attacks(saved["attack"] or {}, threat)
    for group in ATTACK_GROUPS:
        attacks = {}
        for name, settings in (saved[group] or {}).items():
            # The threat's file leaves its budget behind where the command chose another attack.
            is_leftover = isinstance(settings, dict) and "_target_" not in settings
            if not is_leftover or any(is_under(key, f"{group}.{name}") for key in keys):
                attacks[name] = settings
                _give_budget(f"{group}.{name}", settings, threat, keys)
        saved[group] = attacks
    if not any(saved["train_attack"].values()):
        raise UserError("experiment=harden trains against an attack. Choose a train_attack=.")


def require_the_threats_test(resolved: Config) -> None:
    """Refuse a test that would not judge the threat that the detector is trained against."""
    if not (is_hardening(resolved) and resolved["fit"]):
        return
    harden = resolved["harden"]
    name = _TEST_ATTACKS[harden["threat"]][0]
    settings = resolved["attack"][name]
    for key in _BUDGET_KEYS[harden["threat"]]:
        value = settings.get(key)
        is_listed = isinstance(value, list) and harden[key] in value
        if value != harden[key] and not is_listed:
            raise UserError(
                f"attack.{name}.{key}={value} differs from harden.{key}={harden[key]}, so the "
                f"tests would miss the threat. Set harden.{key} alone."
            )
    for key in EFFORT_KEYS:
        if isinstance(settings.get(key), list):
            raise UserError(
                f"attack.{name}.{key}={settings[key]} gives several attacks, and one must judge "
                "the hardening. Give one value. Afterwards, resume=RUN fit=false can test the list."
            )
    if settings.get("file"):
        raise UserError(
            f"attack.{name}.file would judge the hardened detector by an old patch. Remove it, so "
            "that each test fits its own. Afterwards, resume=RUN fit=false can test that file."
        )


def _check_settings(config: DictConfig) -> None:
    if config.fit is False:
        raise UserError(
            "fit=false leaves nothing to harden. To test the hardened weights of a run, give "
            "resume=RUN fit=false. To test any others, give experiment=custom."
        )
    if config.test is False:
        raise UserError(
            "test=false would leave it unknown whether the hardening worked. To shorten the tests, "
            "set datamodule.test_dataset.limit. To train alone, give experiment=custom with a "
            "train_attack=."
        )
    harden = config.harden
    threat = require_choice("harden.threat", harden.get("threat"), _BUDGET_KEYS)
    own_keys = _BUDGET_KEYS[threat]
    for key in {*harden} ^ {"threat", *own_keys}:
        if key != "overridden":
            listed = " and ".join(f"harden.{each}" for each in own_keys)
            raise UserError(f"harden.{key} doesn't fit harden.threat={threat}, which has {listed}.")
    budget = own_keys[-1]
    if not isinstance(harden[budget], int | float) or harden[budget] <= 0:
        raise UserError(
            f"harden.{budget}={harden[budget]} must be one number above 0. To harden against "
            f"several, run a sweep: -m harden.{budget}=A,B"
        )
    require_number(f"harden.{budget}", harden[budget])


def _with_inherited_keys(saved: Config, overridden: Sequence[str]) -> list[str]:
    """Give the keys that this command sets, and those that the commands before it in this run set.

    A run chooses many settings by itself unless the command sets them. So a stage that begins
    after a resume must know what the first command set.
    """
    stored = saved["harden"].get("overridden")
    kept = []
    for key in map(str, stored if isinstance(stored, list) else []):
        group, _, name = key.partition(".")
        value = saved["model"].get(name) if group == "model" else None
        is_too_large = isinstance(value, int) and value > _LARGEST_INHERITED_SIZE
        is_chosen_again = group in overridden and group != "trainer"
        if not (is_too_large or is_chosen_again):
            kept.append(key)
    return sorted({*kept, *overridden})


def _with_test_attacks(chosen: Config, threat: str) -> Config:
    """The command's `attack=` adds rows to the threat's own, and doesn't replace them."""
    attacks = {}
    for name in _TEST_ATTACKS[threat]:
        given = chosen.get(name) or {}
        if not isinstance(given, dict):
            raise UserError(f"attack.{name}={given} is no attack. Set keys under its name.")
        attacks[name] = _shipped("attack", name) | given
    return attacks | {name: each for name, each in chosen.items() if name not in attacks}


def _give_budget(key: str, settings: Any, threat: str, overridden: Sequence[str]) -> None:
    """Give one of mart's attacks of this threat the budget, unless the user has given it one."""
    if not isinstance(settings, dict):
        return
    group, _, name = key.partition(".")
    shipped = _shipped("attack", name) | _shipped(group, name)
    if threat == "patch":
        is_of_threat = name in _PATCH_ATTACKS
    else:
        is_of_threat = shipped.get("eps") is not None and settings.get("norm") in (None, "linf")
    for budget in _BUDGET_KEYS[threat] if is_of_threat else ():
        if f"{key}.{budget}" not in overridden and settings.get(budget) == shipped.get(budget):
            settings[budget] = f"${{harden.{budget}}}"


def _shipped(group: str, name: str) -> Config:
    """Give what mart's own file of `group=name` sets, or nothing if there is no such file."""
    files = shipped_settings(group, name) if name.isidentifier() else []
    return dict(files[0].get(name, {})) if files else {}
