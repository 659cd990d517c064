"""Find a YOLO data set's class names, pictures and label files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from mart.data.problems import DataError
from mart.data.text import read_text

NAME_LISTS = ("classes.txt", "obj.names", "classes.names")
_SETTINGS_FILES = ("data.yaml", "data.yml", "dataset.yaml")
_SPLITS = ("train", "val", "valid", "test")


@dataclass
class YoloLayout:
    folders: list[tuple[Path, Path]] = field(default_factory=list)  # of pictures, of labels
    names: dict[int, str] | None = None
    has_keypoints: bool = False


def layout_of_folder(labels: Path, root: Path | None) -> YoloLayout:
    """The class names are looked for in the folder, and in the two above it."""
    layout = YoloLayout()
    places = [labels, *labels.absolute().parents[:2]]
    files = (place / name for place in places for name in (*_SETTINGS_FILES, *NAME_LISTS))
    if (path := next(filter(Path.is_file, files), None)) and path.name in NAME_LISTS:
        layout.names = _checked_names(
            [line.strip() for line in read_text(path).rstrip().splitlines()], path
        )
    elif path:
        layout = _read_settings(path)[0]
    layout.folders = [(root or _swapped(labels, "labels", "images"), labels)]
    return layout


def layout_of_settings(path: Path, root: Path | None, chosen: str | None = None) -> YoloLayout:
    """`root` chooses the split; without it, all of them are read."""
    layout, settings = _read_settings(path)
    bases = [path.parent / str(settings.get("path") or ""), path.parent]
    splits: dict[Path, str] = {}
    for split in _SPLITS:
        entries = settings.get(split) or []
        for entry in map(str, entries if isinstance(entries, list) else [entries]):
            if entry.endswith(".txt"):
                advice = "Put each split in a folder, and give its labels as annFile."
                raise DataError(path, [f"Its {split} split is a list of files, {entry}. {advice}"])
            # Roboflow writes a `../` too many.
            options = [base / e for base in bases for e in (entry, entry.removeprefix("../"))]
            if folder := next(filter(Path.is_dir, options), None):
                splits.setdefault(folder.resolve(), split)
            elif root is None and split != "test":
                raise DataError(path, [f"Its {split} folder, {entry}, doesn't exist."])
    if chosen is not None and root and splits.get(root.resolve()) != chosen:
        raise DataError(path, [f"root={root} is not the folder of its split {chosen}."])
    if root is None and not splits:
        raise DataError(path, ["It names no train or val folder. Give the image folder as root."])
    if root is not None:
        inside = {name for folder, name in splits.items() if folder.is_relative_to(root.resolve())}
        if len(inside) > 1:
            advice = "Point it at the pictures of one."
            raise DataError(path, [f"root={root} holds the splits {sorted(inside)}. {advice}"])
    layout.folders = [
        (each, _swapped(each, "images", "labels")) for each in ([root] if root else splits)
    ]
    return layout


def _read_settings(path: Path) -> tuple[YoloLayout, dict[str, Any]]:
    try:
        # Every value stays text: a class may be called `no` or `010`.
        document = yaml.load(read_text(path), Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(path, [f"It is not valid YAML: {' '.join(str(error).split())}."]) from error
    settings = {k.lower(): v for k, v in document.items()} if isinstance(document, dict) else {}
    for key in ("path", *_SPLITS):
        value = settings.get(key, "")
        if not all(
            isinstance(item, str) for item in (value if isinstance(value, list) else [value])
        ):
            raise DataError(path, [f"Its {key} must be a folder, or a list of folders."])
    names = _checked_names(settings.get("names"), path)
    if settings.get("nc", str(len(names))) != str(len(names)):
        raise DataError(path, [f"It has {len(names)} names, which is not what its nc says."])
    return YoloLayout(names=names, has_keypoints="kpt_shape" in settings), settings


def _checked_names(names: Any, path: Path) -> dict[int, str]:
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


def _swapped(folder: Path, old: str, new: str) -> Path:
    """The folder that YOLO pairs with this one, or else this one itself."""
    parts = list(folder.absolute().parts)
    if old in parts:
        parts[len(parts) - 1 - parts[::-1].index(old)] = new
    return Path(*parts) if Path(*parts).is_dir() else folder
