"""Look at the pictures before a run, for what would otherwise be misread in silence."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from mart.data.annotations import Annotations
from mart.data.images import ValueRange, read_header, read_values, white_of
from mart.data.problems import Problems
from mart.errors import UserError

_MOST_DECODED = 8
# Of 255. A 14-bit sensor fills a quarter of a 16-bit file; a range that was chosen may be wide.
_FEW_LEVELS, _FEW_LEVELS_OF_A_CHOSEN_RANGE = 64, 8
Item = TypeVar("Item")


def survey(
    annotations: Annotations, folder: Path, value_range: ValueRange | None, most: int | None = None
) -> list[str]:
    """Give warnings from the headers of up to `most` pictures, and the values of a few."""
    found, scaled = Problems(), []
    for index in _spread(range(len(annotations)), most or len(annotations)):
        name = annotations.file_names[index]
        with suppress(UserError):  # reading the picture reports that
            header = read_header(folder / name)
            size_tells = annotations.states_sizes and annotations.image_sizes[index].all()
            if header.turned and not (header.sideways and size_tells):
                found.add(
                    "Pictures turned upright by their EXIF rotation; no annotated size confirms "
                    "that the labelling tool showed them so",
                    name,
                )
            if header.has_pages:
                found.add("Pictures with several pages or frames; only the first is read", name)
            if header.deep or value_range:
                scaled.append(folder / name)
    return [*found.lines(), *_lost_contrast(_spread(scaled, _MOST_DECODED), value_range)]


def _spread(items: Sequence[Item], most: int) -> Sequence[Item]:
    return items[:: max(1, math.ceil(len(items) / most))]


def _lost_contrast(paths: Sequence[Path], value_range: ValueRange | None) -> list[str]:
    few = _FEW_LEVELS_OF_A_CHOSEN_RANGE if value_range else _FEW_LEVELS
    ends, flat = [], []
    for path in paths:
        with suppress(UserError):
            values = read_values(path)
            # A sensor's dead pixels are black or white.
            low, high = np.percentile(values, [0.1, 99.9], method="nearest").tolist()
            black, white = value_range or (0, white_of(values))
            span = np.ptp(np.clip([low, high], black, white)) * 255 / (white - black)
            ends += [low, high]
            if low < high and span <= few:
                flat.append(
                    f"The values of {path.name} lie from {low:g} to {high:g}, and keep only "
                    f"{round(span) + 1} of 256 levels where {black:g} is black and {white:g} white."
                )
    if not flat:
        return []
    return [f"{flat[0]} For full contrast, set value_range=[{min(ends):g},{max(ends):g}]."]
