"""Find the splits of a data set as it was downloaded."""

from dataclasses import dataclass
from pathlib import Path

from mart.data.formats.folders import ROLES, child, list_files, role_of, visible
from mart.data.formats.yolo_layout import (
    is_label_file,
    is_settings,
    label_files,
    settings_file,
    split_keys,
)
from mart.errors import UserError, first_few

WHOLE = "all"  # the one split of a data set that names none
# COCO's files for other tasks, and the notes that tools leave.
_NO_BOXES = ("captions", "person_keypoints", "image_info", "panoptic", "stuff", "notes")


@dataclass(frozen=True)
class Split:
    path: Path  # its annotations
    key: str | None = None  # its name in there, if that is a `data.yaml`


def find_splits(path: Path, depth: int = 2) -> dict[str, Split]:
    """`path` is a `data.yaml`, a top folder, or the folder of annotations in one."""
    if settings := path if is_settings(path) else settings_file(path):
        splits = {key: Split(settings, key) for key in split_keys(settings)}
        if splits or settings == path:
            return splits
    if not path.is_dir():
        return {}
    # A data set may come in several formats, of which some cover only a part.
    if found := max(_lists(path), _folders(path), _coco_files(path), key=len):
        return {name: Split(each) for name, each in found.items()}
    if path.name.lower() in ("annotations", "labels"):
        above = find_splits(path.absolute().parent, depth=0)
        return {} if WHOLE in above else above
    if whole := _annotations_in(path, own_files=False):
        return {WHOLE: Split(whole)}
    # Archives wrap a data set in a folder or two, and VOCdevkit holds one for each year.
    if not depth or _holds_annotations(path):
        return {}
    inner = {f.name: own for f in _subfolders(path) if (own := find_splits(f, depth - 1))}
    if len(inner) == 1:
        return next(iter(inner.values()))
    return {f"{name}/{key}": each for name, own in inner.items() for key, each in own.items()}


def choose_split(path: Path, name: str | None) -> Split:
    splits = find_splits(path)
    if name is None:
        fitting = list(splits)
    elif name in splits:
        fitting = [name]
    else:
        fitting = [each for each in splits if name.lower() in ROLES.get(role_of(each) or "", ())]
    if len(fitting) == 1:
        return splits[fitting[0]]
    if not splits.keys() - {WHOLE}:
        raise UserError(
            f"split={name} needs a data.yaml, or a top folder with splits, as annFile. "
            f"{path} has none; set split=null to read all of it."
        )
    raise UserError(f"split={name or ''} must name one split of {path}: {first_few(splits, 12)}.")


def _lists(top: Path) -> dict[str, Path]:
    if sets := child(top, "imagesets"):
        lists = {f.stem: f for f in visible(child(sets, "main") or sets) if f.suffix == ".txt"}
        # `cat_train` is the split `train` again, with a flag for one class.
        return {name: f for name, f in lists.items() if name.partition("_")[2] not in lists}
    if _holds_annotations(top):
        return {}
    return {f.stem: f for f in visible(top) if f.suffix == ".txt" and role_of(f.stem)}


def _folders(top: Path) -> dict[str, Path]:
    for parent in filter(None, (top, child(top, "labels"), child(top, "annotations"))):
        named = (folder for folder in _subfolders(parent) if role_of(folder.name))
        if found := {f.name: each for f in named if (each := _annotations_in(f, own_files=True))}:
            return found
    return {}


def _coco_files(top: Path) -> dict[str, Path]:
    files = {path.stem.removeprefix("instances_"): path for path in _json_files(top)}
    return {name: path for name, path in files.items() if role_of(name)}


def _annotations_in(folder: Path, *, own_files: bool) -> Path | None:
    """With `own_files`, the folder itself may be the one that holds a file for each picture."""
    own = folder if own_files else None
    for each in (child(folder, "annotations"), child(folder, "labels"), own):
        if each and (list_files(each, [".xml"]) or label_files(each)):
            return each
    files = _json_files(folder)
    return files[0] if len(files) == 1 and not _holds_annotations(folder) else None


def _holds_annotations(folder: Path) -> bool:
    """Whether files for single pictures lie in the folder itself."""
    names = [path.name for path in visible(folder) if not role_of(path.stem)]
    return any(name.lower().endswith(".xml") or is_label_file(name) for name in names)


def _json_files(folder: Path) -> list[Path]:
    files = visible(child(folder, "annotations") or folder)
    return [f for f in files if f.suffix.lower() == ".json" and not f.name.startswith(_NO_BOXES)]


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]
