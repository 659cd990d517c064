"""An attack as its builder's public settings, which outlast any renaming of our own classes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from mart.attacks.base import Attack

Built = TypeVar("Built", bound=Attack)

# What changes through ordinary use, such as a fitted picture, or has no part in the pixels.
_NOT_SETTINGS = {"_declaration", "picture", "_copies", "open_settings"}


class _Declaration(NamedTuple):
    settings: dict[str, Any]
    state: Any  # the attack's attributes as the builder left them


def declare(attack: Built, builder: str, /, **settings: Any) -> Built:
    """Note on `attack` that `builder` made it from these settings, defaults included."""
    plain = {key: _plain(value) for key, value in settings.items()}
    vars(attack)["_declaration"] = _Declaration({"builder": builder, **plain}, _state(attack))
    return attack


def declared_settings(attack: Attack) -> dict[str, Any] | None:
    """Give the name of the attack's `builder` and its settings, with the defaults filled in.

    Shorthands take the name of the builder behind them, so `fgsm()` is a `pgd`. Objects, such as
    a surrogate, stay as they are. A universal attack has its `picture` in place of a `file`.

    Returns:
        None if no builder made the attack, or if it was changed afterwards.
    """
    declaration = getattr(attack, "_declaration", None)
    if declaration is None or declaration.state != _state(attack):
        return None
    if hasattr(attack, "picture"):
        return {**declaration.settings, "picture": attack.picture}
    return dict(declaration.settings)


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    if isinstance(value, Sequence) and not isinstance(value, str) and not callable(value):
        return [_plain(item) for item in value]
    return value


def _state(value: Any) -> Any:
    """A copy of all that the parts of an attack hold. Other objects stand for themselves."""
    if isinstance(value, list):
        return [_state(item) for item in value]
    is_ours = type(value).__module__.startswith("mart.attacks.")
    if not is_ours or not hasattr(value, "__dict__"):
        return value
    attributes = {name: item for name, item in vars(value).items() if name not in _NOT_SETTINGS}
    return type(value), {name: _state(item) for name, item in attributes.items()}
