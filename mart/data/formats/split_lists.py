"""Text files that list a split's pictures: VOC's `ImageSets`, and YOLO's `train.txt`.

Such a list often has the paths of the machine that it was written on. So a path is looked for by
its ends: `/home/a/images/x.jpg`, then `home/a/images/x.jpg`, and so on. That gives a warning.
An end that could be another split's picture doesn't count.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

from mart.data.checks.problems import DataError, FormatError, Problems
from mart.data.formats.folders import (
    PICTURE_FOLDERS,
    absolute,
    images_by_stem,
    role_of,
    spellings,
    stem_of,
    subfolder,
)
from mart.data.formats.text import read_text
from mart.data.images import IMAGE_SUFFIXES

_YOLO_BOX = re.compile(r"\d+(\s+[\d.,]+){4,}")
# VOC's lists for one class say after each name whether the picture shows it.
_CLASS_FLAG = re.compile(r"\s+(-1|0|1)$")
_MOVED = "Paths that don't exist here, and were found by their ends"


def read_entries(path: Path) -> list[str]:
    lines = (line.strip().strip("\"'").replace("\\", "/") for line in read_text(path).splitlines())
    entries = [line for line in lines if line and not line.startswith("#")]
    if not entries:
        raise DataError(path, ["It lists no pictures."])
    if _YOLO_BOX.fullmatch(entries[0]):
        raise FormatError(path, ["It holds one picture's boxes. Give the folder of these files."])
    return entries


def is_picture(entry: str) -> bool:
    return entry.lower().endswith(IMAGE_SUFFIXES)


def listed_stems(
    path: Path, folder: Path, known: Collection[str], problems: Problems, warnings: Problems
) -> set[str]:
    """Give the `known` stems of `folder` that the list names, with or without folders or suffix."""
    stems: dict[str, str] = {}  # each with the entry that named it
    for entry in read_entries(path):
        name = entry
        if not any(each in known for each in spellings(entry)):
            name = _CLASS_FLAG.sub("", entry)
        if name != entry:
            warnings.add("Lines with a class's flag, which is ignored; all are read", entry)
        bare = stem_of(name) if is_picture(name) or name.lower().endswith(".xml") else name
        options = (each for end in (name, *_ends(bare)) for each in spellings(end))
        stem = next(filter(known.__contains__, options), None)
        if stem is None or _is_another_splits(bare, stem, folder):
            problems.add("Listed pictures that don't exist", entry)
        elif stem in stems:
            _note_repeat(stems[stem], entry, absolute(folder) / stem, problems, warnings)
        else:
            stems[stem] = entry
            above = PurePosixPath(bare).parts[: -len(PurePosixPath(stem).parts)]
            if above and above[-1] not in ("Annotations", *PICTURE_FOLDERS):
                warnings.add(_MOVED, f"{entry} as {stem}")
    return set(stems)


def listed_pictures(
    path: Path, bases: Sequence[Path], problems: Problems, warnings: Problems
) -> list[Path]:
    """Give the listed pictures. A path starts from the list's folder, or from one of `bases`."""
    above = absolute(path).parents[:3]
    folders = [found for each in above if (found := subfolder(each, *PICTURE_FOLDERS))]
    entries = read_entries(path)
    if not any(map(is_picture, entries)) and (folders or bases):  # names without suffixes
        folder = [*folders, *bases][0]
        names = images_by_stem(folder)
        stems = listed_stems(path, folder, names, problems, warnings)
        return [absolute(folder / name) for stem in sorted(stems) for name in names[stem]]
    pictures: dict[Path, str] = {}  # each with the entry that named it
    for entry in entries:
        picture = locate(entry, [above[0], *bases, *above[1:], *folders], warnings)
        if picture is None:
            problems.add("Listed pictures that don't exist", entry)
        elif picture in pictures:
            _note_repeat(pictures[picture], entry, picture, problems, warnings)
        else:
            pictures[picture] = entry
    return sorted(pictures)


def _note_repeat(
    first: str, second: str, found: Path, problems: Problems, warnings: Problems
) -> None:
    """Note two entries that found one picture: a warning if they mean the same, else a problem.

    `day/images/a.jpg` and `night/images/a.jpg` are two pictures, though their ends are one.
    """
    folders = (reversed(PurePosixPath(entry).parent.parts) for entry in (first, second))
    differ = [{a, b} for a, b in zip(*folders, strict=False) if a != b]
    if differ and not differ[0] & {"..", "Annotations", *PICTURE_FOLDERS}:
        kind = "Different paths whose ends find the same picture; correct them"
        problems.add(kind, f"{first} and {second} as {found}")
    else:
        warnings.add("Pictures listed more than once; each is read once", second)


def locate(entry: str, bases: Sequence[Path], warnings: Problems) -> Path | None:
    """Find a path that may have been written on another machine, by its longest end that exists."""
    written = PurePosixPath(entry.replace("\\", "/"))
    for end in _ends(str(written)):
        # Alone, these could be another split's.
        if end != str(written) and "/" not in end and (is_picture(end) or end in PICTURE_FOLDERS):
            break
        # Roboflow writes a `../` too many.
        ways = [*spellings(end.removeprefix("../")), *spellings(end)]
        own_bases = (base for base in bases if not _is_another_splits(str(written), end, base))
        options = (base / way for base in own_bases for way in dict.fromkeys(ways))
        found = next(filter(os.path.exists, options), None)
        if found:
            if str(written) not in (end, f"data/{end}"):  # darknet runs from above `data`
                warnings.add(_MOVED, f"{entry} as {end}")
            return absolute(found)
    return None


def _is_another_splits(written: str, end: str, base: Path) -> bool:
    """Whether `end` has lost its split's name, as `images/a.jpg` of `val/images/a.jpg` has.

    Only the nearest folder that was cut off is asked. One further up may be a project's name.
    """
    kept = PurePosixPath(end).parts
    if end == written or any(map(role_of, kept[:-1] if is_picture(end) else kept)):
        return False
    cut_off = _last_named_folder(PurePosixPath(written).parts[: -len(kept)])
    above = _last_named_folder(absolute(base).parts)
    role = role_of(re.split("[^a-z]", cut_off.lower())[0])
    return role is not None and role != role_of(above)


def _last_named_folder(parts: Sequence[str]) -> str:
    """Give the last of a path's parts that says more than `images`."""
    return next((part for part in reversed(parts) if part not in PICTURE_FOLDERS), "")


def _ends(name: str) -> Iterator[str]:
    """Give `a/b/c`, `b/c` and `c` for `a/b/c`."""
    parts = PurePosixPath(name).parts
    return (str(PurePosixPath(*parts[start:])) for start in range(len(parts)))
