"""List the files of formats that keep one annotation file for each image."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from mart.data.images import IMAGE_SUFFIXES


def list_files(folder: Path, suffixes: Sequence[str]) -> list[str]:
    """Give the sorted relative names below `folder`, without hidden files and folders."""
    names = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        inside = Path(parent).relative_to(folder)
        wanted = (f for f in files if f.lower().endswith(tuple(suffixes)) and f[0] != ".")
        names += [(inside / name).as_posix() for name in wanted]
    return sorted(names)


def images_by_stem(root: Path) -> dict[str, list[str]]:
    images: dict[str, list[str]] = {}
    for name in list_files(root, IMAGE_SUFFIXES):
        images.setdefault(stem_of(name), []).append(name)
    return images


def stem_of(name: str) -> str:
    """The name without its suffix, sub-folders included."""
    return name.removesuffix(PurePosixPath(name).suffix)


def combined_sha256(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()
