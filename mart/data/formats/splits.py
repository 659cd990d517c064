"""Find the splits of a data set as it was downloaded."""

from dataclasses import dataclass
from pathlib import Path

from mart.data.formats.folders import ROLES, list_files, role_of, subfolder, visible_entries
from mart.data.formats.yolo_layout import (
    find_data_yaml,
    is_label_file,
    is_yaml_file,
    label_files,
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
    """Give the splits by their names.

    Args:
        path: A `data.yaml`, a top folder, or the folder of annotations in one.
        depth: How many levels of folders that only wrap the data set are looked through.
    """
    settings = path if is_yaml_file(path) else find_data_yaml(path)
    if settings:
        splits = {key: Split(settings, key) for key in split_keys(settings)}
        if splits or settings == path:
            return splits
    if not path.is_dir():
        return {}
    # A data set may come in several formats, of which some cover only a part.
    found = max(_lists(path), _folders(path), _coco_files(path), key=len)
    if found:
        return {name: Split(each) for name, each in found.items()}
    if path.name.lower() in ("annotations", "labels"):
        above = find_splits(path.absolute().parent, depth=0)
        return {} if WHOLE in above else above
    whole = _annotations_in(path, own_files=False)
    if whole:
        return {WHOLE: Split(whole)}
    # Archives wrap a data set in a folder or two, and VOCdevkit holds one for each year.
    if not depth or _holds_annotations(path):
        return {}
    by_folder = {folder.name: find_splits(folder, depth - 1) for folder in _subfolders(path)}
    inner = {name: splits for name, splits in by_folder.items() if splits}
    if len(inner) == 1:
        return next(iter(inner.values()))
    return {f"{name}/{key}": each for name, own in inner.items() for key, each in own.items()}


def choose_split(path: Path, name: str | None) -> Split:
    """Give the one split with this name or role, or without a name the only one."""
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
    """Find splits that are lists of pictures."""
    sets = subfolder(top, "imagesets")
    if sets:
        lists = {
            f.stem: f
            for f in visible_entries(subfolder(sets, "main") or sets)
            if f.suffix == ".txt"
        }
        # `cat_train` is the split `train` again, with a flag for one class.
        return {name: f for name, f in lists.items() if name.partition("_")[2] not in lists}
    if _holds_annotations(top):
        return {}
    return {f.stem: f for f in visible_entries(top) if f.suffix == ".txt" and role_of(f.stem)}


def _folders(top: Path) -> dict[str, Path]:
    """Find splits that are folders, such as `train/` or `labels/train/`."""
    for parent in filter(None, (top, subfolder(top, "labels"), subfolder(top, "annotations"))):
        found = {}
        for folder in _subfolders(parent):
            annotations = _annotations_in(folder, own_files=True) if role_of(folder.name) else None
            if annotations:
                found[folder.name] = annotations
        if found:
            return found
    return {}


def _coco_files(top: Path) -> dict[str, Path]:
    files = {path.stem.removeprefix("instances_"): path for path in _json_files(top)}
    return {name: path for name, path in files.items() if role_of(name)}


def _annotations_in(folder: Path, *, own_files: bool) -> Path | None:
    """Give a folder's annotations: a folder with a file for each picture, or its one JSON file.

    With `own_files`, that may be the folder itself.
    """
    own = folder if own_files else None
    for each in (subfolder(folder, "annotations"), subfolder(folder, "labels"), own):
        if each and (list_files(each, [".xml"]) or label_files(each)):
            return each
    files = _json_files(folder)
    return files[0] if len(files) == 1 and not _holds_annotations(folder) else None


def _holds_annotations(folder: Path) -> bool:
    """Whether files for single pictures lie in the folder itself."""
    names = [path.name for path in visible_entries(folder) if not role_of(path.stem)]
    return any(name.lower().endswith(".xml") or is_label_file(name) for name in names)


def _json_files(folder: Path) -> list[Path]:
    files = visible_entries(subfolder(folder, "annotations") or folder)
    return [f for f in files if f.suffix.lower() == ".json" and not f.name.startswith(_NO_BOXES)]


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible_entries(folder) if path.is_dir()]
