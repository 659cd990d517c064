"""Look at the pictures before a run, for what would otherwise be misread in silence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mart.data.annotations import Annotations
from mart.data.checks.problems import DataError, Problems
from mart.data.images import PageError, ValueRange, fits_8_bits, read_header, read_values, white_of
from mart.errors import UserError

_MOST_DECODED = 8
# Of 255. A 14-bit sensor fills a quarter of a 16-bit file; a range that was chosen may be wide.
_FEW_LEVELS, _FEW_LEVELS_OF_A_CHOSEN_RANGE = 64, 8


@dataclass(frozen=True)
class _Values:
    """Where one picture's values lie."""

    name: str
    low: float
    high: float
    white: float  # of its type

    def levels(self, black: float, white: float) -> float:
        """Give how many 8-bit levels the values span, if they are scaled to this range."""
        return float(np.ptp(np.clip([self.low, self.high], black, white))) * 255 / (white - black)


class PictureCheck:
    """Reads the headers of up to `most` pictures, and on request the values of a few.

    Attributes:
        warnings: What the headers show.

    Raises:
        DataError: If a file has several pages, and none is chosen.
    """

    def __init__(self, annotations: Annotations, folder: Path, most: int | None = None) -> None:
        self._annotations, self._folder = annotations, folder
        self._deep: list[int] = []  # the pictures with over 8 bits a channel
        found, problems = Problems(), Problems()
        for index in _spread(range(len(annotations)), most or len(annotations)):
            name = annotations.file_names[index]
            try:
                header = read_header(folder / name, annotations.frame(index))
            except PageError as error:
                problems.add("Pictures with several pages", str(error).removeprefix(f"{folder}/"))
                continue
            except UserError:
                continue  # reading the picture reports that
            size_tells = annotations.states_sizes and annotations.image_sizes[index].all()
            if header.turned and not (header.sideways and size_tells):
                found.add(
                    "Pictures turned upright by their EXIF rotation; no annotated size confirms "
                    "that the labelling tool showed them so",
                    name,
                )
            if header.deep:
                self._deep.append(index)
        problems.raise_if_any(annotations.source)
        self.warnings = found.lines()

    def scales_any(self, value_range: ValueRange) -> bool:
        """Whether this range would change any of the pictures."""
        return bool(self._deep) or fits_8_bits(value_range)

    def check_contrast(self, value_range: ValueRange | None) -> list[str]:
        """Give a warning if a few pictures lose their contrast, and refuse if most do."""
        scales_all = value_range and (fits_8_bits(value_range) or not self._deep)
        pictures = self._read(range(len(self._annotations)) if scales_all else self._deep)
        if not pictures:
            return []
        low, high = min(each.low for each in pictures), max(each.high for each in pictures)
        advice = f"For full contrast, set value_range=[{low:g},{high:g}]"
        if value_range and not self.scales_any(value_range):
            raise self._error(
                "value_range=[{:g},{:g}] is not for these pictures".format(*value_range)
                + f", which have 8 bits. {advice}, or to read them as they are, value_range=null."
            )
        if value_range is None and (low < 0 or any(each.high > each.white for each in pictures)):
            raise self._error(
                f"The pictures' values lie from {low:g} to {high:g}, outside the usual 0 to "
                f"{pictures[0].white:g}. {advice}."
            )
        few = _FEW_LEVELS_OF_A_CHOSEN_RANGE if value_range else _FEW_LEVELS
        varied = [each for each in pictures if each.low < each.high]
        levels = {each: each.levels(*value_range or (0, each.white)) for each in varied}
        flat = [each for each in varied if levels[each] <= few]
        if not flat:
            return []
        first = flat[0]
        black, white = value_range or (0, first.white)
        finding = (
            f"The values of {first.name} lie from {first.low:g} to {first.high:g}, and keep only "
            f"{round(levels[first]) + 1} of 256 levels where {black:g} is black and {white:g} "
            f"white. {advice}"
        )
        # A range that the user chose stands, unless it leaves nothing to see.
        ruined = [each for each in flat if value_range is None or levels[each] < 1]
        if 2 * len(ruined) >= len(varied):
            raise self._error(f"{finding}, or the range that the detector was trained with.")
        return [f"{finding}."]

    def _read(self, indices: Sequence[int]) -> list[_Values]:
        pictures = []
        for index in _spread(indices, _MOST_DECODED):
            name = self._annotations.file_names[index]
            try:
                values = read_values(self._folder / name, self._annotations.frame(index))
            except UserError:
                continue  # reading the picture reports that
            # A sensor's dead pixels are black or white.
            low, high = np.percentile(values, [0.1, 99.9], method="nearest").tolist()
            if low == high:  # a small object on a flat ground
                low, high = values.min().item(), values.max().item()
            pictures.append(_Values(name, low, high, white_of(values)))
        return pictures

    def _error(self, problem: str) -> DataError:
        return DataError(self._annotations.source, [problem])


def _spread(indices: Sequence[int], most: int) -> Sequence[int]:
    """Take at most `most` of the indices, evenly spaced."""
    return indices[:: max(1, math.ceil(len(indices) / most))]
