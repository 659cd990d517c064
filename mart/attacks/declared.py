"""The public settings of an attack, by which a journal knows it.

A builder declares the settings that it was called with. They outlast any renaming of mart's own
classes and attributes, which a fingerprint of the attack itself would not.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from mart.attacks.aim import Aim, as_class_list
from mart.attacks.base import Attack

Built = TypeVar("Built", bound=Attack)

# What changes through ordinary use, such as a fitted picture, or has no part in the pixels.
_NOT_SETTINGS = {"_declaration", "picture", "_copies", "open_settings", "aim", "dead_steps"}
_OPTIONAL = {"classes", "objective"}


class _Declaration(NamedTuple):
    settings: dict[str, object]
    snapshot: object  # of the attack as the builder left it


def declare(attack: Built, builder: str, /, **settings: object) -> Built:
    """Note on `attack` that `builder` made it from these settings, defaults included."""
    if settings.get("classes") is not None:
        settings["classes"] = as_class_list(settings["classes"])
    plain = {key: _plain(value) for key, value in settings.items()}
    # Stored journals were keyed without these, so they count only where they are set.
    plain = {
        key: value for key, value in plain.items() if value is not None or key not in _OPTIONAL
    }
    vars(attack)["_declaration"] = _Declaration({"builder": builder, **plain}, _snapshot(attack))
    return attack


def aimed_copy(attack: Built, aim: Aim, /, **changes: object) -> Built:
    """Give what `Attack.aimed` returns: a shallow copy with `aim` and these other attributes.

    It keeps the declared settings, since the journal's key holds the aim apart from them.
    """
    aimed = copy.copy(attack)
    vars(aimed).update(changes, aim=aim)
    if declared_settings(attack) is not None:
        declaration = vars(attack)["_declaration"]
        vars(aimed)["_declaration"] = declaration._replace(snapshot=_snapshot(aimed))
    return aimed


def declared_settings(attack: Attack) -> dict[str, object] | None:
    """Give the name of the attack's `builder` and its settings, with the defaults filled in.

    Shorthands take the name of the builder behind them, so `fgsm()` is a `pgd`. Objects, such as
    a surrogate, stay as they are. A universal attack has its `picture` in place of a `file`.

    Returns:
        None if no builder made the attack, or if it was changed afterwards.
    """
    declaration = getattr(attack, "_declaration", None)
    if declaration is None or declaration.snapshot != _snapshot(attack):
        return None
    if hasattr(attack, "picture"):
        return {**declaration.settings, "picture": attack.picture}
    return dict(declaration.settings)


def journal_settings(attack: Attack) -> object:
    """Give what is hashed for the attack's journal: its declared settings, or its members'.

    An attack that was made by hand has none, and stands for itself. It is then hashed by its
    attributes, and so is run again after mart has renamed one.
    """
    members = getattr(attack, "defining_members", None)  # of a `Cascade`
    if members:
        return {"cascade": [journal_settings(member) for member in members]}
    return declared_settings(attack) or attack


def _plain(value: object) -> object:
    """Spell equal settings alike: 8.0 as 8, and any sequence as a list."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    if isinstance(value, Sequence) and not isinstance(value, str) and not callable(value):
        return [_plain(item) for item in value]
    return value


def _snapshot(value: object) -> object:
    """Copy the attributes of an attack and its parts, to notice when the user assigns to one.

    Unlike a fingerprint, this doesn't look into the user's objects. A surrogate may be trained,
    and an objective may count its calls, while the attack keeps the settings that it declared.
    """
    if isinstance(value, list):
        return [_snapshot(item) for item in value]
    is_ours = type(value).__module__.startswith("mart.attacks.")
    if not is_ours or not hasattr(value, "__dict__"):
        return value
    attributes = {name: item for name, item in vars(value).items() if name not in _NOT_SETTINGS}
    return type(value), {name: _snapshot(item) for name, item in attributes.items()}
