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
    """Say what a split is for: `val` for `valid`, `val2017` and `VOC2007/val`."""
    words = re.findall("[a-z]+", name.rpartition("/")[2].lower())
    for role, names in ROLES.items():
        if set(words) & set(names):
            return role
    return None


def list_files(folder: Path, suffixes: Sequence[str], lost: Problems | None = None) -> list[str]:
    """Give the sorted relative names below `folder`, without hidden files and folders.

    Links to folders are followed last, and a folder is listed once, so they add no duplicates.

    Args:
        lost: Takes note of links that lead nowhere, and of folders that may not be read.
    """
    lost = lost or Problems()
    names = []
    waiting = deque([""])
    seen = set(folder.resolve().parents)  # so that a link to a folder above is not followed
    while waiting:
        inside = waiting.popleft()
        real = (folder / inside).resolve()
        if real in seen:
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


def visible_entries(folder: Path) -> list[Path]:
    """Give what a folder holds, sorted and without hidden entries; nothing if it is no folder."""
    return [Path(entry) for entry in _entries(folder)]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(_HIDDEN)]
    except OSError:
        return []
    return sorted(entries, key=lambda entry: entry.name)


def subfolder(folder: Path, *names: str) -> Path | None:
    """Give the first of these sub-folders that exists, in any letter case."""
    present = {entry.name.lower(): Path(entry) for entry in _entries(folder)}
    for name in names:
        found = present.get(name.lower())
        if found is not None and found.is_dir():
            return found
    return None


def parallel_folder(folder: Path, old: Sequence[str], new: Sequence[str]) -> Path | None:
    """Give the folder whose path has one of `new` for the last of `old`: labels/a for images/a."""
    folder = absolute(folder)
    old = [name.lower() for name in old]
    replaced = next((each for each in (folder, *folder.parents) if each.name.lower() in old), None)
    if replaced is None:
        return None
    for name in new:
        other = subfolder(replaced.parent, name)
        if other is not None and (other / folder.relative_to(replaced)).is_dir():
            return other / folder.relative_to(replaced)
    return None


def picture_folder(annotations: Path, root: Path | None) -> Path | None:
    """Give the folder of a VOC or YOLO folder's pictures, or `root` if that lies elsewhere."""
    usual = parallel_folder(annotations, ("annotations", "labels"), PICTURE_FOLDERS)
    if usual is None and list_files(annotations, IMAGE_SUFFIXES):
        usual = annotations
    if usual and (root is None or relative(usual, root)):
        return usual
    return root


def absolute(path: Path) -> Path:
    """Make a path absolute, resolving links only up to its last `..`.

    Later links stay, because `images` may be a link where the `labels` beside it is none.
    """
    parts = path.absolute().parts
    if ".." not in parts:
        return Path(*parts)
    cut = len(parts) - parts[::-1].index("..")
    return Path(*parts[:cut]).resolve().joinpath(*parts[cut:])


def relative(folder: Path, root: Path) -> Path | None:
    """Give the way from `root` down to `folder`, if there is one."""
    for inner, outer in ((absolute(folder), absolute(root)), (folder.resolve(), root.resolve())):
        if inner.is_relative_to(outer):
            return inner.relative_to(outer)
    return None


def images_by_stem(root: Path, lost: Problems | None = None) -> dict[str, list[str]]:
    """Give the names of the pictures below `root`, grouped by `stem_of`."""
    images: dict[str, list[str]] = {}
    for name in list_files(root, IMAGE_SUFFIXES, lost):
        images.setdefault(stem_of(name), []).append(name)
    return images


def stem_of(name: str) -> str:
    """Give the name without its suffix, sub-folders included."""
    return name.removesuffix(PurePosixPath(name).suffix)


def spellings(name: str) -> list[str]:
    """Give a name in each Unicode form, since macOS stores an accent apart from its letter."""
    return list(dict.fromkeys([name, *(unicodedata.normalize(f, name) for f in ("NFC", "NFD"))]))


def combined_sha256(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()
