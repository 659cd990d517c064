"""Boxes that a labelling tool has turned."""

import math
from collections.abc import Sequence

from mart.data.formats.text import to_number


def enclosing_box(xywh: Sequence[float], degrees: object) -> list[float]:
    """The upright box around one that is turned about its centre. Raises `ValueError`."""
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
