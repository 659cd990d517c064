"""Read COCO and kwcoco JSON.

A tidy file is decoded straight into typed records, skipping the polygons. Any other is decoded as
it is and tidied record by record, which is slower but can name each fault.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from mart.data.annotations import Id, Table
from mart.data.checks.problems import DataError, FormatError, Problems, unreadable
from mart.data.formats.folders import absolute, spellings
from mart.data.formats.text import (
    as_text,
    enclosing_box,
    is_set,
    read_bytes,
    to_flag,
    to_number,
    to_size,
)
from mart.types import LVIS_KEYS

_NAN = float("nan")
_SKIPPED = msgspec.Raw()
_OTHER_SPELLINGS = {"annotation": "annotations", "image": "images", "category": "categories"}
JsonObject = dict[str, Any]  # as the user's file has it
Record = TypeVar("Record")


class _Box(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """One annotation. An unknown key sends the file down the slow path: it might be `isCrowd`."""

    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    id: Any = None
    area: float = _NAN
    iscrowd: int = 0
    difficult: bool = False
    segmentation: msgspec.Raw = _SKIPPED
    attributes: Any = None


class _Image(NamedTuple):
    id: Id
    file_name: str
    size: tuple[int, int]
    frame: int
    lvis_lists: dict[str, list[Id]]


class _TidyFile(msgspec.Struct, forbid_unknown_fields=True):
    images: list[Any]
    categories: list[Any]
    annotations: list[_Box]
    info: Any = None
    licenses: msgspec.Raw = _SKIPPED
    videos: msgspec.Raw = _SKIPPED


def read_coco(path: Path, problems: Problems, root: Path | None = None) -> Table:
    """Read one JSON file. Without `root`, its pictures are looked for in the usual places."""
    content = read_bytes(path)
    sha256 = hashlib.sha256(content).hexdigest()
    text = as_text(content, path)
    del content  # COCO's own file has 450 MB
    file = _decode(text, path, problems)
    places = [root] if root else _picture_places(path)
    images = _tidy_all("image", file.images, partial(_tidy_image, places=places), problems)
    names = [image.file_name for image in images]
    categories = _tidy_all("category", file.categories, _tidy_category, problems)
    boxes = file.annotations
    box_ids = [box.id for box in boxes]
    crowds = np.array([box.iscrowd if box.iscrowd in (0, 1) else 2 for box in boxes], dtype=np.int8)

    def describe(row: int) -> str:
        return f"annotations[{row}]" if box_ids[row] is None else f"annotation {box_ids[row]}"

    problems.add_where("Annotations whose iscrowd is neither 0 nor 1", crowds == 2, describe)
    for row, box in enumerate(boxes):
        if isinstance(box.attributes, dict):
            try:
                degrees = _plain_keys(box.attributes).get("rotation")
                x, y, width, height = enclosing_box(box.bbox, degrees)
                box.bbox = x, y, width, height
            except ValueError as error:
                problems.add("Unreadable attributes", f"{describe(row)} ({error})")
    if root is None:
        root = next((place for place in places if _holds_any(place, names[:20])), None)
    info = file.info if isinstance(file.info, dict) else {}
    coordinates = chain.from_iterable([box.bbox for box in boxes])
    return Table(
        image_ids=[image.id for image in images],
        file_names=names,
        image_sizes=np.array([image.size for image in images], dtype=np.int64).reshape(-1, 2),
        category_ids=[category[0] for category in categories],
        category_names=[category[1] for category in categories],
        box_image_ids=[box.image_id for box in boxes],
        box_category_ids=[box.category_id for box in boxes],
        boxes=np.fromiter(coordinates, np.float64, 4 * len(boxes)).reshape(-1, 4),
        crowds=crowds == 1,
        difficult=np.array([box.difficult for box in boxes], dtype=bool),
        areas=np.array([box.area for box in boxes], dtype=np.float64),
        describe_box=describe,
        sha256=sha256,
        synthetic=info.get("synthetic") is True,
        is_attacked=str(info.get("description")).startswith("Attacked with "),
        frames=[image.frame for image in images],
        lvis_lists=[image.lvis_lists for image in images],
        root=root,
    )


def _picture_places(path: Path) -> list[Path]:
    """List the folders near an annotation file that may hold its pictures.

    Those that are named like the file come first, because splits may use the same picture names.
    """
    folder = absolute(path).parent
    top = folder.parent if folder.name.lower() == "annotations" else folder
    splits = path.stem, path.stem.rpartition("_")[2], path.stem.partition("_")[0]
    named = [each for split in splits for each in (split, f"images/{split}", f"{split}/images")]
    return [top / each for each in (*named, "", "images", "JPEGImages", "data")]


def _holds_any(folder: Path, names: Sequence[str]) -> bool:
    return any(os.path.isfile(folder / name.replace("\\", "/")) for name in names)  # noqa: PTH113


def _first_existing(names: Sequence[str], places: Sequence[Path]) -> str | None:
    for name in names:
        if any(_holds_any(place, [name]) for place in places):
            return name
    return None


def _decode(text: str, path: Path, problems: Problems) -> _TidyFile:
    try:
        return msgspec.json.decode(text, type=_TidyFile)
    except (msgspec.DecodeError, RecursionError):
        pass
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
        if not isinstance(document, dict):
            raise ValueError("it must be one object with images, annotations and categories")
        pairs = _plain_keys(document).items()
        parts = _without_repeats([(_OTHER_SPELLINGS.get(key, key), value) for key, value in pairs])
    except RecursionError as error:
        raise DataError(path, ["Its JSON is nested too deeply to be annotations."]) from error
    except json.JSONDecodeError as error:
        raise FormatError(path, [f"It is not valid JSON: {error}."]) from error
    except ValueError as error:
        raise FormatError(path, [f"It is no COCO file: {error}."]) from error
    for key in ("images", "annotations", "categories"):
        if not isinstance(parts.get(key), list):
            raise FormatError(path, [f"It has no list {key!r}; its keys are {list(document)[:8]}."])
    boxes = _tidy_all("annotation", parts["annotations"], _tidy_box, problems)
    return _TidyFile(parts["images"], parts["categories"], boxes, parts.get("info"))


def _without_repeats(pairs: list[tuple[str, Any]]) -> JsonObject:
    record = dict(pairs)
    if len(record) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"an object has the key {repeated!r} twice")
    return record


def _plain_keys(record: JsonObject) -> JsonObject:
    """Make `image_id`, `imageId` and `Image ID` one key."""
    return _without_repeats([(_plain_key(key), value) for key, value in record.items()])


@lru_cache(maxsize=1024)
def _plain_key(key: str) -> str:
    return "".join(filter(str.isalnum, key)).lower()


def _tidy_all(
    kind: str, records: list[Any], tidy: Callable[[JsonObject], Record], problems: Problems
) -> list[Record]:
    """Apply `tidy` to each record, with its keys made plain. One that fails goes to `problems`."""
    tidied = []
    for position, record in enumerate(records):
        fields = {}
        try:
            fields = _plain_keys(record) if isinstance(record, dict) else {}
            tidied.append(tidy(fields))
        except (KeyError, ValueError) as error:
            name = f"{kind} {fields['id']}" if "id" in fields else f"{kind} at position {position}"
            cause = f"it has no {error.args[0]}" if isinstance(error, KeyError) else error
            problems.add(unreadable(kind), f"{name} ({cause})")
    return tidied


def _tidy_image(fields: JsonObject, places: Sequence[Path]) -> _Image:
    name = fields.get("filename")
    if not name and isinstance(fields.get("cocourl"), str):
        # LVIS's splits mix the pictures of COCO's folders.
        url = PurePosixPath(fields["cocourl"])
        options = f"{url.parent.name}/{url.name}", url.name, f"../{url.parent.name}/{url.name}"
        name = _first_existing(options, places) or url.name
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise KeyError("file_name")
    if not name.isascii():
        name = _first_existing(spellings(name), places) or name
    size = to_size(fields.get("width")), to_size(fields.get("height"))
    lists = {key: _to_ids(fields, key) for key in LVIS_KEYS if _plain_key(key) in fields}
    return _Image(_to_id(fields, "id"), name, size, _to_frame(fields.get("frameindex")), lists)


def _to_frame(value: object) -> int:
    """Read a `frame_index`, or give -1. A video's frames may be numbered in any way."""
    try:
        return -1 if value in (None, "") else to_size(value)
    except ValueError:
        return -1


def _to_ids(fields: JsonObject, key: str) -> list[Id]:
    values = fields[_plain_key(key)] or []
    if not isinstance(values, list):
        raise ValueError(f"its {key} is {values!r}, not a list")
    return [_to_id({_plain_key(key): value}, key) for value in values]


def _tidy_category(fields: JsonObject) -> tuple[Id, str]:
    name = fields["name"]
    if not isinstance(name, str | int) or not str(name).strip():
        raise ValueError(f"its name is {name!r}")
    return _to_id(fields, "id"), str(name).encode(errors="replace").decode()


def _tidy_box(fields: JsonObject) -> _Box:
    bbox, area = fields["bbox"], fields.get("area")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"its bbox is {bbox!r}, not [x, y, width, height]")
    x, y, width, height = map(to_number, bbox)
    return _Box(
        image_id=_to_id(fields, "image_id"),
        category_id=_to_id(fields, "category_id"),
        bbox=(x, y, width, height),
        id=fields.get("id"),
        area=_NAN if area in (None, "") else to_number(area),
        iscrowd=to_flag(fields.get("iscrowd")),
        difficult=is_set(fields.get("difficult")),
        attributes=fields.get("attributes"),
    )


def _to_id(fields: JsonObject, key: str) -> Id:
    value = fields.get(_plain_key(key))
    if value is None:
        raise KeyError(key)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ValueError(f"its {key} is {value!r}")
    return value
