"""Find pictures that two splits share, under whatever names."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mart.data.images import PageError, read_header
from mart.errors import UserError, first_few
from mart.storage.files import file_sha256


class Picture(NamedTuple):
    path: Path
    frame: int | None = None


def shared_pictures(ours: Sequence[Picture], theirs: Sequence[Picture]) -> list[int]:
    """Give the positions of our pictures that they have too, byte for byte."""
    our_files = {picture.path for picture in ours}
    their_files = {picture.path for picture in theirs}
    # Each step keeps only what may still match, so few files are read whole.
    for key in (os.path.getsize, _middle_bytes, file_sha256):
        keys = {path: key(path) for path in our_files | their_files}
        shared = {keys[path] for path in our_files} & {keys[path] for path in their_files}
        our_files = {path for path in our_files if keys[path] in shared}
        their_files = {path for path in their_files if keys[path] in shared}
    has_pages = {path: _has_pages(path) for path in our_files | their_files}

    def identity(picture: Picture) -> tuple[object, int | None]:
        """Give the file's sha256, and the frame where the file has several."""
        return keys[picture.path], picture.frame if has_pages[picture.path] else None

    known = {identity(picture) for picture in theirs if picture.path in their_files}
    return [
        at for at, each in enumerate(ours) if each.path in our_files and identity(each) in known
    ]


def describe_overlap(
    first: str, ours: Sequence[Picture], second: str, theirs: Sequence[Picture]
) -> str:
    """Count the pictures of split `second` that `first` has too; empty if there are none."""
    shared = [theirs[at] for at in shared_pictures(theirs, ours)]
    if not shared:
        return ""
    return (
        f"Pictures of the {second} split that are also in the {first} split ({len(shared)}): "
        f"{first_few(picture.path.name for picture in shared)}."
    )


def _has_pages(path: Path) -> bool:
    with suppress(UserError):  # reading the picture reports that
        try:
            read_header(path)
        except PageError:
            return True
    return False


def _middle_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(path.stat().st_size // 2)
        return file.read(256)
