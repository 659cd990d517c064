"""Find pictures that two splits share, under whatever names."""

import os
from collections.abc import Sequence
from pathlib import Path

from mart.errors import first_few
from mart.files import file_sha256


def overlap_warning(first: str, ours: Sequence[Path], second: str, theirs: Sequence[Path]) -> str:
    """Count the pictures of split `second` that `first` has too, byte for byte; empty if none."""
    # Each step keeps only what may still match, so few files are read whole.
    for key in (os.path.getsize, _middle_bytes, file_sha256):
        keys = {path: key(path) for path in {*ours, *theirs}}
        shared = {keys[path] for path in ours} & {keys[path] for path in theirs}
        ours, theirs = ([path for path in each if keys[path] in shared] for each in (ours, theirs))
    if not theirs:
        return ""
    return (
        f"Pictures of the {second} split that are also in the {first} split ({len(theirs)}): "
        f"{first_few(path.name for path in theirs)}. Figures on them are too good."
    )


def _middle_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(path.stat().st_size // 2)
        return file.read(256)
