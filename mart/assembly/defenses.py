"""A detector behind one entry of the `defense` group."""

from collections.abc import Mapping
from typing import Any

from mart.assembly.objects import create, mistakes_under, without
from mart.detectors import Defended


def build_defense(key: str, settings: Any, detector: Any) -> Defended:
    gradient = "auto"
    if isinstance(settings, Mapping):
        # YAML reads `true` as a boolean.
        gradient = str(settings.get("gradient", gradient)).lower()
        settings = without(settings, "gradient")
    transform = create(key, settings)
    with mistakes_under(key):
        return Defended(detector, transform, gradient)
