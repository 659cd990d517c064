"""Find the files and folders of formats that keep one annotation file for each image."""

import hashlib
import os
import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from mart.data.checks.problems import Problems
from mart.data.images import IMAGE_SUFFIXES

PICTURE_FOLDERS = ("images", "JPEGImages")
_HIDDEN = (".", "__MACOSX", "lost+found")
ROLES = {
    "trainval": ("trainval",),
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing", "dev"),
}


def role_of(name: str) -> str | None:
    """What a split is for: `val` for `valid`, `val2017` and `VOC2007/val`."""
    words = re.findall("[a-z]+", name.rpartition("/")[2].lower())
    return next((role for role, names in ROLES.items() if set(words) & set(names)), None)


def list_files(folder: Path, suffixes: Sequence[str], lost: Problems | None = None) -> list[str]:
    """Give the sorted relative names below `folder`, without hidden files and folders.

    Links to folders are followed last, and a folder is listed once, so they add no duplicates.

    Args:
        lost: Takes note of links that lead nowhere, and of folders that may not be read.
    """
    lost = lost or Problems()
    names, waiting, seen = [], deque([""]), set(folder.resolve().parents)
    while waiting:
        inside = waiting.popleft()
        if (real := (folder / inside).resolve()) in seen:
            continue
        seen.add(real)
        if real.is_dir() and not os.access(real, os.R_OK | os.X_OK):
            lost.add("Folders that may not be read", str(folder / inside))
            continue
        for entry in _entries(folder / inside):
            if entry.is_symlink() and os.path.isdir(entry):  # noqa: PTH112 - it may be a loop
                waiting.append(f"{inside}{entry.name}/")
            elif entry.is_dir(follow_symlinks=False):
                waiting.appendleft(f"{inside}{entry.name}/")
            elif entry.name.lower().endswith(tuple(suffixes)):
                names.append(inside + entry.name)
            elif entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
                lost.add("Folders or files that are missing", f"{entry.path} is a link to nowhere")
    return sorted(names)


def visible(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder)]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(_HIDDEN)]
    except OSError:
        return []
    return sorted(entries, key=lambda entry: entry.name)


def child(folder: Path, *names: str) -> Path | None:
    """The first of these sub-folders that exists, in any letter case."""
    present = {entry.name.lower(): entry for entry in _entries(folder)}
    found = (Path(present[name.lower()]) for name in names if name.lower() in present)
    return next(filter(Path.is_dir, found), None)


def paired(folder: Path, old: Sequence[str], new: Sequence[str]) -> Path | None:
    """The folder with one of `new` in place of the last of `old`: labels/a for images/a."""
    folder, old = absolute(folder), [name.lower() for name in old]
    named = next((each for each in (folder, *folder.parents) if each.name.lower() in old), None)
    for other in filter(None, (child(named.parent, name) for name in new) if named else []):
        if named and (found := other / folder.relative_to(named)).is_dir():
            return found
    return None


def picture_folder(annotations: Path, root: Path | None) -> Path | None:
    """Where VOC and YOLO keep the pictures of this folder, unless `root` is somewhere else."""
    own = paired(annotations, ("annotations", "labels"), PICTURE_FOLDERS)
    if own is None and list_files(annotations, IMAGE_SUFFIXES):
        own = annotations
    return own if own and (root is None or relative(own, root)) else root


def absolute(path: Path) -> Path:
    """Without `..`, but with the links after it: `images` may be a link where `labels` is none."""
    parts = path.absolute().parts
    cut = len(parts) - parts[::-1].index("..") if ".." in parts else 0
    return Path(*parts[:cut]).resolve().joinpath(*parts[cut:]) if cut else Path(*parts)


def relative(folder: Path, root: Path) -> Path | None:
    """The way from `root` down to `folder`, if there is one."""
    for inner, outer in ((absolute(folder), absolute(root)), (folder.resolve(), root.resolve())):
        if inner.is_relative_to(outer):
            return inner.relative_to(outer)
    return None


def images_by_stem(root: Path, lost: Problems | None = None) -> dict[str, list[str]]:
    images: dict[str, list[str]] = {}
    for name in list_files(root, IMAGE_SUFFIXES, lost):
        images.setdefault(stem_of(name), []).append(name)
    return images


def stem_of(name: str) -> str:
    """The name without its suffix, sub-folders included."""
    return name.removesuffix(PurePosixPath(name).suffix)


def spellings(name: str) -> list[str]:
    """macOS stores an accent apart from its letter, in names that look the same."""
    return list(dict.fromkeys([name, *(unicodedata.normalize(f, name) for f in ("NFC", "NFD"))]))


def combined_sha256(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()
