"""Collect everything that is wrong with a data set, to report it at once; and the size limits."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from mart.errors import UserError, first_few

# Past these, data is refused rather than left to exhaust the memory.
_DEFAULT_LIMITS = {"MART_MAX_PIXELS": 200_000_000, "MART_MAX_BOXES": 100_000}
_FORMATS = (
    "mart reads three formats: COCO (one JSON file with images, annotations and categories), "
    "Pascal VOC (an XML file for each picture, with a <name> and a <bndbox> in each <object>) and "
    "YOLO (a text file for each picture, whose lines are: class x_centre y_centre width height, "
    "such as 0 0.5 0.5 0.2 0.1). Convert any other, such as KITTI or CSV, to one of these."
)


class DataError(UserError):
    """Data that a run can't use. `problems` has one line for each kind of fault."""

    def __init__(self, source: object, problems: Iterable[str] = ()) -> None:
        self.problems = list(problems)
        # A loader's worker raises its errors again from the message alone.
        super().__init__(f"{source}: {' '.join(self.problems)}" if self.problems else source)


class FormatError(DataError):
    """Annotations of which no box can be read. They may be in another format, so it names ours."""

    def __init__(self, source: object, problems: Iterable[str] = ()) -> None:
        super().__init__(source, [*problems, _FORMATS] if problems else ())


@dataclass
class Problems:
    """Faults or warnings by kind. Each kind becomes a sentence with its count and a few records."""

    _found: dict[str, list[str]] = field(default_factory=dict)
    _counts: dict[str, int] = field(default_factory=dict)

    def add(self, kind: str, record: str, count: int = 1) -> None:
        examples = self._found.setdefault(kind, [])
        self._counts[kind] = self._counts.get(kind, 0) + count
        if len(examples) < 4:
            examples.append(record if len(record) <= 300 else f"{record[:297]}...")

    def add_where(self, kind: str, flags: ArrayLike, describe: Callable[[int], str]) -> None:
        """Add each row whose flag is set. `describe` names a row, and is called for a few only."""
        rows = np.flatnonzero(flags)
        for position, row in enumerate(rows[:4].tolist()):
            self.add(kind, describe(row), count=0 if position else len(rows))

    def count(self, kind: str) -> int:
        return self._counts.get(kind, 0)

    def lines(self) -> list[str]:
        return [
            f"{kind} ({self._counts[kind]}): {first_few(examples)}."
            for kind, examples in self._found.items()
        ]

    def raise_if_any(self, source: object) -> None:
        if self._found:
            raise DataError(source, self.lines())


def unreadable(record: str) -> str:
    """Name the fault of an `image`, `annotation` or `category` that a reader had to skip."""
    return f"Unreadable {record} records"


def limit(name: str) -> int:
    """Give the pixels or boxes that an image may have, by the environment variable `name`."""
    text = os.environ.get(name, str(_DEFAULT_LIMITS[name]))
    if not text.isdecimal():
        raise UserError(f"{name}={text} must be a whole number.")
    return int(text)
