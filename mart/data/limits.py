"""Sizes past which data is refused, rather than left to exhaust the memory."""

import os

from mart.errors import UserError

_DEFAULTS = {"MART_MAX_PIXELS": 200_000_000, "MART_MAX_BOXES": 100_000}


def limit(name: str) -> int:
    """The pixels or boxes that one image may have. The environment variable `name` raises it."""
    text = os.environ.get(name, str(_DEFAULTS[name]))
    if not text.isdecimal():
        raise UserError(f"{name}={text} must be a whole number.")
    return int(text)
