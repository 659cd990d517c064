"""Find a YOLO data set's class names, pictures and label files."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from mart.data.checks.problems import DataError, Problems
from mart.data.formats.folders import (
    PICTURE_FOLDERS,
    list_files,
    parallel_folder,
    picture_folder,
    relative,
    subfolder,
    visible_entries,
)
from mart.data.formats.split_lists import listed_pictures, locate
from mart.data.formats.text import read_text
from mart.errors import UserError
from mart.storage.yaml_files import load_yaml

NAME_LISTS = ("classes.txt", "obj.names", "classes.names")
_USUAL_YAML_NAMES = ("data.yaml", "data.yml", "dataset.yaml")
_SPLITS = ("train", "val", "valid", "validation", "test")
_NOTES = ("readme.", "license.txt", "licence.txt")
_NO_NAME = re.compile(r"#+ \S|```|sep=.$")
_UNSET: tuple[object, ...] = ("", "null", "None", "~", [])  # the YAML is read as text
_MOST_CLASSES = 100_000


@dataclass
class YoloLayout:
    """What `read_yolo` is to read: whole folders, single listed pictures, or both."""

    folders: list[tuple[Path, Path]] = field(default_factory=list)  # of pictures, of labels
    names: dict[int, str] | None = None
    has_keypoints: bool | None = None  # None where no `kpt_shape` says
    listed: list[Path] = field(default_factory=list)  # pictures from a split's list
    warnings: Problems = field(default_factory=Problems)


@dataclass
class _DataYaml:
    layout: YoloLayout  # with the classes only
    bases: list[Path]  # the folders that its paths may start from
    splits: dict[str, list[str]]  # each split's folders or lists, as written


def is_yaml_file(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and path.is_file()


def is_label_file(name: str) -> bool:
    name = PurePosixPath(name).name.lower()
    return name.endswith(".txt") and name not in NAME_LISTS and not name.startswith(_NOTES)


def label_files(folder: Path) -> list[str]:
    return [name for name in list_files(folder, [".txt"]) if is_label_file(name)]


def label_folder(pictures: Path) -> Path:
    return parallel_folder(pictures, PICTURE_FOLDERS, ["labels"]) or pictures


def find_data_yaml(folder: Path) -> Path | None:
    """Give the folder's `data.yaml`, or else its one YAML file with classes."""
    for name in _USUAL_YAML_NAMES:
        if (folder / name).is_file():
            return folder / name
    others = []
    for path in filter(is_yaml_file, visible_entries(folder)):
        with suppress(DataError):
            _read_data_yaml(path)
            others.append(path)
    return others[0] if len(others) == 1 else None


def split_keys(path: Path) -> list[str]:
    """Give the splits of a `data.yaml`. Many name a test split that was never published."""
    settings = _read_data_yaml(path)
    return [
        split
        for split, entries in settings.splits.items()
        if split != "test" or locate(entries[0], settings.bases, Problems())
    ]


def layout_of_folder(labels: Path, root: Path | None, name_lists: Sequence[str] = ()) -> YoloLayout:
    layout = _classes_near(labels, name_lists)
    layout.folders = [(picture_folder(labels, root) or labels, labels)]
    return layout


def layout_of_list(path: Path, root: Path | None, problems: Problems) -> YoloLayout:
    layout = _classes_near(path.parent)
    layout.listed = listed_pictures(path, [root] if root else [], problems, layout.warnings)
    return layout


def layout_of_yaml(
    path: Path, root: Path | None, split: str | None, problems: Problems
) -> YoloLayout:
    """Find a `data.yaml`'s split. Without `split`, `root` chooses; without both, all are read."""
    settings = _read_data_yaml(path)
    layout, bases = settings.layout, settings.bases
    places: dict[Path, str] = {}  # folders and lists, with their splits
    for name, entries in settings.splits.items():
        if split not in (None, name):
            continue
        for entry in entries:
            found = locate(entry, bases, layout.warnings)
            if found:
                places.setdefault(subfolder(found, "images") or found, name)
            elif split or (root is None and name != "test"):
                raise DataError(path, [f"Its {name} split, {entry}, doesn't exist."])
    if root is None and not places:
        raise DataError(path, ["It names no train or val folder. Give the image folder as root."])
    if root is not None and split is None:
        places = {p: name for p, name in places.items() if p.is_file() or relative(p, root)}
        inside = sorted(set(places.values()))
        if len(inside) > 1:
            advice = "Choose one with split=."
            raise DataError(path, [f"root={root} holds the splits {inside}. {advice}"])
        places = places or {root: ""}
    for place in places:
        if place.is_dir():
            layout.folders.append((place, label_folder(place)))
        else:
            near = [*bases, root] if root else bases
            layout.listed += listed_pictures(place, near, problems, layout.warnings)
    return layout


def _classes_near(folder: Path, name_lists: Sequence[str] = ()) -> YoloLayout:
    """Look for the class names in the folder, and in the two above it."""
    places = [folder, *folder.absolute().parents[:2]]
    names = (*_USUAL_YAML_NAMES, *NAME_LISTS, *name_lists)
    files = ({path.name.lower(): path for path in visible_entries(place)} for place in places)
    path = next((each[name] for each in files for name in names if name in each), None)
    if path is None:
        return YoloLayout()
    if is_yaml_file(path):
        return _read_data_yaml(path).layout
    lines = [line.strip() for line in read_text(path).rstrip().splitlines()]
    note = next(filter(_NO_NAME.match, lines), None)
    if note:
        advice = "Remove it, because a class's number is that of its line."
        raise DataError(path, [f"Its line {note!r} is no class name. {advice}"])
    # As a spreadsheet saves them, or as they are copied from a list in Python.
    bare = [re.sub(r"""^(["']?)(.+?)\1[,;]?$""", r"\2", line) for line in lines]
    return YoloLayout(names=_checked_names(bare, path))


def _read_data_yaml(path: Path) -> _DataYaml:
    text = read_text(path)
    try:
        document = load_yaml(text, path, as_text=True)  # a class may be called `no` or `010`
    except UserError as error:
        raise DataError(path, [str(error).removeprefix(f"{path}: ")]) from error
    settings = {k.lower(): v for k, v in document.items()} if isinstance(document, dict) else {}
    splits = {}
    for key in ("path", *_SPLITS):
        value = settings.get(key, "")
        entries = value if isinstance(value, list) else [value]
        if not all(isinstance(entry, str) for entry in entries):
            raise DataError(path, [f"Its {key} must be a folder, or a list of folders."])
        if key in _SPLITS and value not in _UNSET:
            splits[key] = entries
    layout = YoloLayout()
    count = str(settings.get("nc"))
    if "kpt_shape" in settings:
        layout.has_keypoints = settings["kpt_shape"] not in _UNSET
    if not settings.get("names") and count.isdecimal() and float(count) <= _MOST_CLASSES:
        settings["names"] = [str(number) for number in range(int(count))]
        layout.warnings.add("Classes named by their numbers", f"{path.name} has nc, but no names")
    layout.names = _checked_names(settings.get("names"), path)
    if "nc" in settings and count != str(len(layout.names)):
        raise DataError(path, [f"It has {len(layout.names)} names, which is not what its nc says."])
    top = path.parent / str(settings.get("path") or "").replace("\\", "/")
    return _DataYaml(layout, [top, path.parent], splits)


def _checked_names(names: object, path: Path) -> dict[int, str]:
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not names:
        raise DataError(path, ["It has no list of class names."])
    for number, name in names.items():
        if not (number.isdecimal() and len(number) < 10 and isinstance(name, str) and name.strip()):
            raise DataError(
                path, [f"Class {number} needs a whole number and a name that is not blank."]
            )
    return {int(number): name for number, name in names.items()}
