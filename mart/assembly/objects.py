"""Make an object from its `_target_` and settings.

Hydra's `instantiate` would interpolate the resolved values again, and bury our messages.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import Any

from mart.errors import UserError
from mart.storage.configs import leaves


def create(key: str, settings: Any, **offered: Any) -> Any:
    """Call `settings["_target_"]` with the other settings, and those `offered` that it takes.

    `key` is the place of the settings in the config, such as `attack.pgd`, for the messages.
    """
    if not isinstance(settings, Mapping) or "_target_" not in settings:
        raise UserError(f"{key} has no _target_. Choose it from its group before you set its keys.")
    try:
        target = resolve_name(settings["_target_"])
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"{key}._target_={settings['_target_']} can't be imported ({error}). "
            "Install its package, or put it on PYTHONPATH."
        ) from error
    parameters = inspect.signature(target).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    arguments = {name: value for name, value in offered.items() if takes_all or name in parameters}
    for name, value in settings.items():
        if name not in ("_target_", "_partial_"):
            arguments[name] = _argument(f"{key}.{name}", value)
    if settings.get("_partial_"):
        return partial(target, **arguments)
    with mistakes_under(key):
        return target(**arguments)


def builders_in(settings: Any) -> list[object]:
    """Give the classes and functions that `create` has called for these settings."""
    names = [
        value
        for place, value in leaves(settings)
        if place[-1:] == ("_target_",)
        or (place == ("factory",) and settings["_target_"] == "mart.detectors.from_factory")
    ]
    return [resolve_name(name) for name in names]


def _argument(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_argument(f"{key}.{index}", item) for index, item in enumerate(value)]
    return create(key, value) if isinstance(value, Mapping) and "_target_" in value else value


@contextmanager
def mistakes_under(key: str) -> Iterator[None]:
    """Make errors name a setting as the command line does, such as `attack.pgd.eps` for `eps`.

    An unknown or a missing argument becomes a `UserError` too.
    """
    try:
        yield
    except UserError as error:
        if re.match(r"(?!(model|metric|trainer|MART_\w+)=)\w+(=| is no setting)", str(error)):
            raise UserError(f"{key}.{error}") from None
        raise
    except TypeError as error:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if unknown:
            raise UserError(f"{key}.{unknown[1]} is no setting. Remove it.") from error
        missing = re.search(r"missing \d+ required .*?'(\w+)'", str(error))
        if missing:
            raise UserError(f"{key}.{missing[1]} must be set.") from error
        raise


def without(settings: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
