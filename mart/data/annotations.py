"""A data set's annotations as flat arrays, whatever format they came in.

A reader in `formats/` fills a `Table`, and `assemble` checks that and turns it into `Annotations`.
Arrays hold no Python objects, so a loader's forked workers share them instead of copying them.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from mart.boxes import possible_areas
from mart.class_names import loose_name
from mart.data.checks.box_formats import note_other_formats, reach_outside
from mart.data.checks.problems import Problems, limit
from mart.data.formats.text import tidy_name

Array = NDArray[Any]
Id = int | str
# One image's `neg_category_ids` and `not_exhaustive_category_ids`, as positions of categories.
LvisLists = dict[str, list[int]]
Value = TypeVar("Value")
# Coordinates beyond this are damage, and would overflow a float32 area.
_LARGEST_COORDINATE = 1e9


class PackedValues(Generic[Value]):
    """A list of JSON values, kept as one byte string."""

    def __init__(self, values: Sequence[Value]) -> None:
        encoded = [json.dumps(value).encode() for value in values]
        self._ends = np.cumsum([0, *map(len, encoded)])
        self._bytes = b"".join(encoded)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Value:
        value: Value = json.loads(self._bytes[self._ends[index] : self._ends[index + 1]])
        return value

    def select(self, positions: Array) -> "PackedValues[Value]":
        return PackedValues([self[at] for at in positions])

    def tolist(self) -> list[Value]:
        return [self[index] for index in range(len(self))]


@dataclass(frozen=True, kw_only=True)
class Category:
    id: Id  # as the file spells it
    number: int  # the id as a whole number, or else its rank from 1
    name: str
    boxes: int  # how many it has


@dataclass(frozen=True, kw_only=True)
class Annotations:
    """The checked annotations of N images with M boxes.

    Images are sorted by id, and image i has the box rows `first_box[i]:first_box[i + 1]`.
    """

    source: Path
    sha256: str
    synthetic: bool
    categories: list[Category]
    image_ids: PackedValues[Id]  # as the file spells them
    image_numbers: Array  # the ids as int64, or else their ranks from 1
    file_names: PackedValues[str]
    image_sizes: Array  # (N, 2) width and height; 0 where the file gives none
    frames: Array  # each image's `frame_index`, or -1
    lvis_lists: PackedValues[LvisLists] | None
    first_box: Array  # (N + 1,)
    boxes: Array  # (M, 4) float64 xywh
    box_categories: Array  # (M,) positions in `categories`
    crowds: Array  # (M,) bool: COCO's `iscrowd`
    difficult: Array  # (M,) bool: VOC's flag
    areas: Array  # (M,) in pixels
    warnings: list[str]
    root: Path | None = None  # the folder that `file_names` start from, if it is known
    ids_are_ours: bool = False  # the format has no category ids, so their order may be a guess
    states_sizes: bool = True  # false where `image_sizes` are read from the pictures
    is_attacked: bool = False  # a run saved these pictures, as the detector saw them

    def __len__(self) -> int:
        return len(self.image_numbers)

    def rows(self, index: int) -> slice:
        return slice(self.first_box[index], self.first_box[index + 1])

    def frame(self, index: int) -> int | None:
        return int(self.frames[index]) if self.frames[index] >= 0 else None

    def most_objects(self) -> int:
        """Give the number of boxes in the fullest image."""
        return int(np.diff(self.first_box).max(initial=0))

    def has_own_rules(self) -> bool:
        """Whether VOC's or LVIS's rules apply to these images."""
        return bool(self.difficult.any() or self.lvis_lists)

    def truth_sha256(self) -> str:
        """Give a hash of the truth as it is scored.

        It is `sha256`, unless VOC's or LVIS's rules apply. Figures with and without those rules
        don't compare, so their hashes must differ.
        """
        if not self.has_own_rules():
            return self.sha256
        return hashlib.sha256(self.sha256.encode() + self.difficult.tobytes()).hexdigest()

    def sample(self, count: int) -> "Annotations":
        """Keep `count` images, drawn by a hash of their names: a larger sample holds a smaller.

        The categories keep the counts of the whole, so that no label depends on the sample.
        """
        if count >= len(self):
            return self
        stems = (PurePosixPath(name).stem for name in self.file_names.tolist())
        hashes = [hashlib.sha256(ascii(stem).encode()).hexdigest() for stem in stems]
        kept = np.sort(np.argsort(hashes, kind="stable")[:count])
        sha256 = hashlib.sha256(f"{self.sha256} {kept.tolist()}".encode()).hexdigest()
        return replace(self.select(kept), sha256=sha256)

    def select(self, kept: Array) -> "Annotations":
        """Keep the images at these rising positions. `sha256` stays that of the source."""
        counts = np.diff(self.first_box)
        rows = np.repeat(np.isin(np.arange(len(self)), kept), counts)
        return replace(
            self,
            image_ids=self.image_ids.select(kept),
            image_numbers=self.image_numbers[kept],
            file_names=self.file_names.select(kept),
            image_sizes=self.image_sizes[kept],
            frames=self.frames[kept],
            lvis_lists=self.lvis_lists and self.lvis_lists.select(kept),
            first_box=np.concatenate([[0], np.cumsum(counts[kept])]),
            boxes=self.boxes[rows],
            box_categories=self.box_categories[rows],
            crowds=self.crowds[rows],
            difficult=self.difficult[rows],
            areas=self.areas[rows],
        )


@dataclass(kw_only=True)
class Table:
    """What a reader found, in the file's order and not yet checked against itself.

    The fields are those of `Annotations`, but a box names its image and category by their ids.
    """

    image_ids: Sequence[Id]
    file_names: Sequence[str]
    image_sizes: Array
    category_ids: Sequence[Id]
    category_names: Sequence[str]
    box_image_ids: Sequence[Id] | Array
    box_category_ids: Sequence[Id] | Array
    boxes: Array
    crowds: Array
    difficult: Array
    areas: Array  # NaN where the file gives none
    describe_box: Callable[[int], str]  # names the box of a row in a message
    sha256: str
    frames: Sequence[int] = ()  # each image's `frame_index`, or -1
    lvis_lists: Sequence[dict[str, list[Id]]] = ()  # for each image, by their keys
    synthetic: bool = False
    warnings: Sequence[str] = ()
    root: Path | None = None
    ids_are_ours: bool = False
    states_sizes: bool = True
    is_attacked: bool = False


def assemble(table: Table, source: Path, problems: Problems) -> Annotations:
    """Link boxes to their images and categories, and raise all `problems` found on the way."""
    image_numbers, image_order, box_images = _link(
        "image", table.image_ids, table.box_image_ids, table, problems
    )
    category_numbers, category_order, box_categories = _link(
        "category", table.category_ids, table.box_category_ids, table, problems
    )
    if not len(image_numbers):
        problems.add("There are no images", "the list is empty")
    boxes = table.boxes
    problems.add_where(
        "Boxes that are not finite",
        ~(np.abs(boxes) < _LARGEST_COORDINATE).all(axis=1),
        lambda row: f"{table.describe_box(row)} is {boxes[row].tolist()}",
    )
    problems.add_where("Areas that are infinite", np.isinf(table.areas), table.describe_box)
    sizes = table.image_sizes[image_order]
    counts = np.bincount(box_images[box_images >= 0], minlength=len(image_numbers))
    problems.add_where(
        f"Images with over {limit('MART_MAX_BOXES')} boxes; set MART_MAX_BOXES to allow more",
        counts > limit("MART_MAX_BOXES"),
        lambda index: table.file_names[image_order[index]],
    )
    used = np.bincount(box_categories[box_categories >= 0], minlength=len(category_numbers))
    names = _distinct_names(table, category_order, used, problems)
    problems.raise_if_any(source)
    note_other_formats(boxes, box_images, sizes[box_images], table.describe_box, problems)
    problems.raise_if_any(source)

    areas = possible_areas(table.areas, boxes)
    order = np.argsort(box_images, kind="stable")
    frames = np.array(table.frames or [-1] * len(sizes), dtype=np.int64)
    return Annotations(
        source=source,
        sha256=table.sha256,
        synthetic=table.synthetic,
        categories=[
            Category(id=table.category_ids[at], number=int(number), name=name, boxes=int(count))
            for at, number, name, count in zip(
                category_order, category_numbers, names, used, strict=True
            )
        ],
        image_ids=PackedValues([table.image_ids[at] for at in image_order.tolist()]),
        image_numbers=image_numbers,
        file_names=PackedValues(
            [table.file_names[at].replace("\\", "/") for at in image_order.tolist()]
        ),
        image_sizes=sizes,
        frames=frames[image_order],
        lvis_lists=_lvis_lists(table, image_order, category_order),
        first_box=np.concatenate([[0], np.cumsum(counts)]),
        boxes=boxes[order],
        box_categories=box_categories[order],
        crowds=table.crowds[order],
        difficult=table.difficult[order],
        areas=areas[order],
        warnings=[
            *table.warnings,
            *_box_warnings(table, sizes[box_images], areas),
            *_name_warnings(names, used),
        ],
        root=table.root,
        ids_are_ours=table.ids_are_ours,
        states_sizes=table.states_sizes,
        is_attacked=table.is_attacked,
    )


def _link(
    kind: str,
    declared: Sequence[Id],
    referred: Sequence[Id] | Array,
    table: Table,
    problems: Problems,
) -> tuple[Array, Array, Array]:
    """Find the image or the category that each box refers to.

    Args:
        kind: `image` or `category`, for the messages.
        declared: The ids of the images or categories.
        referred: The id that each box names.

    Returns:
        The declared ids as sorted whole numbers, the order that sorts them, and for each box the
        position of its id among them, or -1.
    """
    numbers, references = _whole_numbers(declared), _whole_numbers(referred)
    if numbers is None or references is None:
        keys = [_id_key(value) for value in declared]
        if numbers is None:
            ranks = {key: rank for rank, key in enumerate(sorted(set(keys)), start=1)}
            numbers = np.array([ranks[key] for key in keys], dtype=np.int64)
        number_of = dict(zip(keys, numbers.tolist(), strict=True))
        absent = np.iinfo(np.int64).min
        references = np.array([number_of.get(_id_key(v), absent) for v in referred], dtype=np.int64)

    order = np.argsort(numbers, kind="stable")
    numbers = numbers[order]
    problems.add_where(
        f"Duplicate {kind} ids", numbers[1:] == numbers[:-1], lambda at: str(declared[order[at]])
    )
    known = np.isin(references, numbers)
    problems.add_where(
        f"Annotations whose {kind} doesn't exist",
        ~known,
        lambda row: f"{table.describe_box(row)} has {kind}_id {referred[row]}",
    )
    return numbers, order, np.where(known, np.searchsorted(numbers, references), -1)


def _lvis_lists(
    table: Table, image_order: Array, category_order: Array
) -> PackedValues[LvisLists] | None:
    """Turn the ids in LVIS's lists into positions of categories.

    A file that keeps only some of LVIS's categories still lists the others, which are dropped.
    """
    if not any(table.lvis_lists):
        return None
    places = {_id_key(table.category_ids[at]): place for place, at in enumerate(category_order)}

    def as_places(ids: list[Id]) -> list[int]:
        return [places[key] for key in map(_id_key, ids) if key in places]

    images = (table.lvis_lists[at] for at in image_order.tolist())
    return PackedValues([{key: as_places(ids) for key, ids in each.items()} for each in images])


def _whole_numbers(ids: Sequence[Id] | Array) -> Array | None:
    try:
        return np.asarray(ids, dtype=np.int64)
    except (ValueError, OverflowError):
        return None


def _id_key(value: Id) -> tuple[int, int, str]:
    """Give a key that is the same for 7 and "7", and sorts numbers before words."""
    try:
        return 0, int(value), ""
    except ValueError:
        return 1, 0, str(value)


def _distinct_names(table: Table, order: Array, used: Array, problems: Problems) -> list[str]:
    """Give the categories distinct names, since classes match by name.

    Two categories with boxes may not share a name. One without boxes, such as Roboflow's parent
    class, gets its id added to its name.
    """
    names = [tidy_name(table.category_names[at]) for at in order]
    all_counts = Counter(names)
    used_counts = Counter(name for name, boxes in zip(names, used, strict=True) if boxes)
    for name, count in used_counts.items():
        if count > 1:
            problems.add("Category names with several ids; rename or merge them", repr(name))
    return [
        f"{name} ({table.category_ids[at]})" if all_counts[name] > 1 and not boxes else name
        for name, at, boxes in zip(names, order, used, strict=True)
    ]


def _name_warnings(names: list[str], used: Array) -> list[str]:
    found = Problems()
    first_spellings: dict[str, str] = {}
    for name, boxes in zip(names, used, strict=True):
        if not boxes:
            continue
        first = first_spellings.setdefault(loose_name(name), name)
        if first != name:
            found.add("Classes whose names look alike; they count apart", f"{first!r} and {name!r}")
    return found.lines()


def _box_warnings(table: Table, sizes: Array, areas: Array) -> list[str]:
    found = Problems()
    is_empty = (table.boxes[:, 2:] <= 0).any(axis=1)
    found.add_where(
        "Boxes that are empty or reach outside their image; training drops or clips them, "
        "scoring keeps them",
        is_empty | reach_outside(table.boxes, sizes),
        table.describe_box,
    )
    found.add_where(
        "Areas that can't be their object's; the small, medium and large figures use the box's",
        (np.abs(areas - table.areas) >= 1) & ~is_empty,
        table.describe_box,
    )
    return found.lines()
