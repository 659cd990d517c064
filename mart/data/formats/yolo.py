"""Read YOLO labels: for each picture a text file, with a box on each line.

A line is `class x_centre y_centre width height`, in shares of the picture's sides. A longer one has
keypoints after the box, or is a polygon. Where no `data.yaml` says which, the numbers must show it.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np

from mart.data.annotations import Table
from mart.data.checks.problems import FormatError, Problems, unreadable
from mart.data.formats.folders import absolute, images_by_stem, list_files, stem_of
from mart.data.formats.listing import Listing
from mart.data.formats.text import read_text, to_number
from mart.data.formats.yolo_layout import YoloLayout, is_label_file, label_folder
from mart.data.images import upright_size
from mart.errors import UserError

LineKind = Literal["keypoints", "polygons", "either"]
_SLACK = 0.02  # of the picture's side, by which a box may reach outside it
_NEARLY_ALL = 0.9
_ROUNDING = 0.002

# Boxes may reach a little outside their picture; numbers beyond this are pixels.
_LARGEST_SHARE = 2
_IF_KEYPOINTS = "keypoints after the box need kpt_shape in data.yaml"
_AMBIGUOUS_LINES = (
    "Lines that may be a box with keypoints, or a polygon; add kpt_shape: [POINTS, 2 or 3] to "
    "data.yaml for keypoints, or kpt_shape: null for polygons"
)
_MOST_JUDGED = 2000  # lines, from which the kind of all is told


def read_yolo(layout: YoloLayout, problems: Problems) -> Table:
    """Read the labels. A picture without any has no objects, and a class's id is its number."""
    listing = Listing(layout.warnings)
    labelled = dict([*_in_folders(layout, problems), *_listed(layout)])
    folders = [absolute(images) for images, _ in layout.folders]
    folders += {picture.parent for picture in layout.listed}
    root = Path(os.path.commonpath(folders)) if folders else None
    if layout.has_keypoints is None:
        layout.has_keypoints = _find_keypoints(filter(None, labelled.values()), problems)
    for picture, labels in labelled.items():
        name = picture.relative_to(root or "").as_posix()
        try:
            size = upright_size(picture)
            text = read_text(labels) if labels else ""
        except UserError as error:
            problems.add(unreadable("image"), str(error))
            continue
        listing.add_image(name, size)
        if labels:
            _add_boxes(text, stem_of(name) + labels.suffix, size, layout, listing, problems)
        else:
            listing.warnings.add("Pictures without a label file; they have no objects", name)
    if layout.names is None:
        listing.warnings.add(
            "Classes named by their numbers", "there is no data.yaml or classes.txt"
        )
    names_by_id = layout.names or {int(n): str(n) for n in sorted(set(listing.classes))}
    return listing.table(names_by_id, root=root, states_sizes=False)


def _in_folders(layout: YoloLayout, problems: Problems) -> Iterator[tuple[Path, Path | None]]:
    """Give each picture with its label file."""
    for images, labels in layout.folders:
        pictures = images_by_stem(images, layout.warnings)
        files = {stem_of(name): labels / name for name in list_files(labels, [".txt"], problems)}
        if not pictures:
            advice = "YOLO boxes are shares of a picture's size, so give the image folder as root."
            raise FormatError(images, [f"It holds no pictures. {advice}"])
        if not files.keys() & pictures.keys():
            raise FormatError(labels, [f"No label file here is named like a picture in {images}."])
        for stem in sorted(files.keys() - pictures.keys()):
            if is_label_file(files[stem].name):
                problems.add("Label files without a picture", stem + files[stem].suffix)
        for stem, names in pictures.items():
            if len(names) > 1:
                problems.add("Pictures that would share a label file", " and ".join(names))
            yield absolute(images) / names[0], files.get(stem)


def _listed(layout: YoloLayout) -> list[tuple[Path, Path | None]]:
    """Give each picture of a split's list with its label file."""
    folder_of = cache(label_folder)
    pairs = []
    for picture in layout.listed:
        files = (folder_of(picture.parent) / f"{picture.stem}.{end}" for end in ("txt", "TXT"))
        pairs.append((picture, next(filter(os.path.lexists, files), None)))
    if pairs and not any(labels for _, labels in pairs):
        folder = folder_of(layout.listed[0].parent)
        raise FormatError(folder, ["No label file here is named like a listed picture."])
    return pairs


def _find_keypoints(files: Iterable[Path], problems: Problems) -> bool:
    """Tell from the first lines whether the files have keypoints."""
    lines = list(islice(_lines(files), _MOST_JUDGED))
    kind = _kind_of_lines([numbers for _, numbers in lines])
    if kind == "either":
        problems.add(_AMBIGUOUS_LINES, lines[0][0].name, count=len(lines))
    return kind != "polygons"


def _lines(files: Iterable[Path]) -> Iterator[tuple[Path, list[float]]]:
    """Give each line's numbers after the class. One of five or under four is reported later."""
    for file in files:
        with suppress(ValueError):  # reading its boxes reports that
            for words in map(str.split, read_text(file).splitlines()):
                if (len(words) == 5 or len(words) > 6) and not words[0].startswith("#"):
                    yield file, [to_number(word) for word in words[1:]]


def _add_boxes(
    text: str,
    name: str,
    size: tuple[int, int],
    layout: YoloLayout,
    listing: Listing,
    problems: Problems,
) -> None:
    seen = set()
    for number, line in enumerate(text.splitlines(), start=1):
        words = line.split()[:5] if layout.has_keypoints else line.split()
        if not words or words[0].startswith("#"):
            continue
        try:
            kind, shares = _read_line(words)
        except ValueError as error:
            problems.add(unreadable("annotation"), f"{name} line {number} ({error})")
            continue
        if (kind, *shares) in seen:
            listing.warnings.add("Repeated lines; each is read once", f"{name} line {number}")
            continue
        seen.add((kind, *shares))
        if len(words) > 5:
            listing.warnings.add("Lines read as polygons, whose bounding boxes are used", name)
        box = [share * side for share, side in zip(shares, size * 2, strict=True)]
        listing.add_box(kind, box, place=(f"{name} line", number))


def _read_line(words: list[str]) -> tuple[int, list[float]]:
    """Give the class, and xywh as shares of the picture."""
    wrong_count = f"it has {len(words)} fields, not: class x_centre y_centre width height"
    if len(words) < 5 or len(words) == 6:
        raise ValueError(wrong_count)
    kind, *values = map(to_number, words)  # first, since a line with words holds no keypoints
    if len(values) % 2:
        raise ValueError(f"{wrong_count}; {_IF_KEYPOINTS}")
    visibility = set(values[6::3])
    if 2 in visibility and visibility <= {0, 1, 2}:
        raise ValueError(_IF_KEYPOINTS)
    if not (0 <= kind < 2**31 and kind.is_integer()):
        raise ValueError(f"its class is {words[0]}")
    if not all(abs(value) <= _LARGEST_SHARE for value in values):
        raise ValueError("its numbers must be shares of the picture, from 0 to 1")
    if len(values) == 4:
        x, y, width, height = values
        return int(kind), [x - width / 2, y - height / 2, width, height]
    xs, ys = values[::2], values[1::2]
    return int(kind), [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def _kind_of_lines(lines: Sequence[Sequence[float]]) -> LineKind:
    """Tell what the long lines hold, from each line's numbers after its class.

    Four numbers are a plain box. A polygon is pairs of x and y. Keypoints follow a box, as pairs
    too, or with a visibility of 0, 1 or 2 as a third number. Every object has as many of them.
    """
    if all(len(line) == 4 for line in lines):
        return "polygons"
    has_flags = all(len(line) % 3 == 1 and set(line[6::3]) <= {0, 1, 2} for line in lines)
    has_pairs = all(len(line) % 2 == 0 for line in lines)
    if has_flags and (not has_pairs or any(2 in line[6::3] for line in lines)):
        return "keypoints"
    if len({len(line) for line in lines}) > 1 or not has_pairs:
        return "polygons"
    values = np.array(lines)
    if _are_rotated_boxes(values):
        return "polygons"
    for numbers_a_point in (2, 3):
        divides = (values.shape[1] - 4) % numbers_a_point == 0
        if divides and _lie_around_boxes(values, numbers_a_point):
            return "either"
    return "polygons"


def _are_rotated_boxes(values: np.ndarray) -> bool:
    """Whether each line has four corners whose diagonals share their middle."""
    if values.shape[1] != 8:
        return False
    gap = values[:, 0:2] + values[:, 4:6] - values[:, 2:4] - values[:, 6:8]
    return bool((np.abs(gap) <= _ROUNDING).all())


def _lie_around_boxes(values: np.ndarray, numbers_a_point: int) -> bool:
    """Whether the lines start with boxes inside the picture, and their points are near those."""
    centres, sizes = values[:, None, :2], values[:, None, 2:4]
    is_a_box = (sizes > 0) & (np.abs(centres - 0.5) + sizes / 2 <= 0.5 + _SLACK)
    points = values[:, 4:].reshape(len(values), -1, numbers_a_point)[..., :2]
    is_near = (np.abs(points - centres) <= sizes).all(axis=2)
    is_unlabelled = (points <= 0).all(axis=2)
    return bool(
        is_a_box.all(axis=2).mean() >= _NEARLY_ALL and (is_near | is_unlabelled).mean() >= 0.5
    )
