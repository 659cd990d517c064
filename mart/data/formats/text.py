"""Text, numbers and rotated boxes as people's tools save them."""

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from mart.data.checks.problems import DataError

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.I | re.A)
# 1,234 is either; 0,234 and 1,23 can only be decimals.
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_LONGEST_NUMBER = 1000


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise DataError(path, [f"It can't be read: {error.strerror}."]) from error


def read_text(path: Path) -> str:
    return as_text(read_bytes(path), path)


def as_text(content: bytes, path: Path) -> str:
    """Take UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise DataError(path, [f"It is not Unicode text ({error}). Save it as UTF-8."]) from error


def tidy_name(name: str) -> str:
    """Give one spelling for a class name's accents and spaces, which nobody can tell apart."""
    return re.sub(r"\s", " ", unicodedata.normalize("NFC", name.strip()))


def to_number(value: object) -> float:
    """Read a number, also from a string with a decimal point or comma. Raises `ValueError`."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        try:
            return float(value)
        except OverflowError:
            raise ValueError("a number is too large") from None
    if isinstance(value, str):
        text = value.strip()
        if len(text) > _LONGEST_NUMBER:
            raise ValueError(f"a number has over {_LONGEST_NUMBER} characters")
        if _MAYBE_THOUSANDS.fullmatch(text):
            raise ValueError(f"{value!r} may be thousands or a decimal; write it with a point")
        text = text.replace(",", ".")
        if _NUMBER.fullmatch(text):
            return float(text)
    raise ValueError(f"{value!r} is no number")


def is_set(flag: object) -> bool:
    """Whether a flag says yes. Unlike `to_flag`, it takes anything else for no."""
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")


def to_flag(value: object) -> bool:
    if is_set(value):
        return True
    if str(value).strip().lower() in ("0", "0.0", "false", "no", "none", ""):
        return False
    raise ValueError(f"{value!r} is neither 0 nor 1")


def to_size(value: object) -> int:
    """Read a width or height; 0 if there is none."""
    number = 0.0 if value in (None, "") else to_number(value)
    if not 0 <= number < 2**31 or number % 1:
        raise ValueError(f"{value!r} is no size in pixels")
    return int(number)


def enclosing_box(xywh: Sequence[float], degrees: object) -> list[float]:
    """Give the upright box around one that is rotated about its centre. Raises `ValueError`."""
    try:
        angle = 0.0 if degrees in (None, "") else math.radians(to_number(degrees) % 180)
    except ValueError as error:
        raise ValueError(f"its rotation {error}") from None
    if not angle:
        return list(xywh)
    x, y, width, height = xywh
    cosine, sine = abs(round(math.cos(angle), 15)), math.sin(angle)
    wide, high = width * cosine + height * sine, width * sine + height * cosine
    return [x + (width - wide) / 2, y + (height - high) / 2, wide, high]
