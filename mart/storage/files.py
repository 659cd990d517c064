"""Write files whole or not at all, and keep users' names inside a folder."""

import errno
import hashlib
import json
import os
import re
import shutil
import unicodedata
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from msgspec import to_builtins

from mart.errors import UserError, warn

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# How NFS, Lustre and others say that they have no locks. Python has no name for Linux's 524.
_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS, 524)
_LONGEST_NAME_BYTES = 200
_LOCK = ".mart-lock"
_PARTIAL = f".{'[0-9a-f]' * 32}.partial"


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write to a temporary file beside `path`, and rename it once it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:
        # A failed write names no file, and torch.save buries it under an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            raise OSError(cause.errno, cause.strerror, str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Keep other runs out, where the file system has locks. It frees those of a dead process."""
    folder.mkdir(parents=True, exist_ok=True)
    # A soft lock is only a file, and that of a dead job on another node would stay for ever.
    lock = FileLock(folder / _LOCK, fallback_to_soft=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"Another run is working in {folder}. Wait for it to end, or choose another folder."
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        warn(
            f"The run folder can't be locked on its file system ({error.strerror}). Make sure "
            "that no other run works in it at the same time."
        )
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes no open file
            (folder / _LOCK).unlink()
        lock.release()


def remove_partial_files(run: Path) -> None:
    """Delete what a killed `atomic_write` left behind. Other runs may be at work below `run`."""
    below = [
        (run / name).rglob(_PARTIAL) for name in ("attacks", "journal", "checkpoints", ".hydra")
    ]
    for path in chain(run.glob(_PARTIAL), *below):
        path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def write_json(path: Path, content: Any, *, indent: int | None = None) -> None:
    """Write strict JSON, with null for NaN and infinity."""
    finite = json.loads(json.dumps(content), parse_constant=lambda _: None)
    write_bytes(path, f"{json.dumps(finite, indent=indent)}\n".encode())


def write_json_list(path: Path, parts: Iterable[list[Any]]) -> None:
    """Write one list of finite values, holding only a part of it at a time."""
    with atomic_write(path) as file:
        file.write(b"[")
        for place, part in enumerate(filter(None, parts)):
            file.write(f"{', ' if place else ''}{json.dumps(part, allow_nan=False)[1:-1]}".encode())
        file.write(b"]\n")


def json_object(path: Path) -> dict[str, Any]:
    """Give a file's JSON object, or an empty one if it is missing, damaged or anything else."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def copy_file(source: Path, destination: Path) -> None:
    with source.open("rb") as reader, atomic_write(destination) as writer:
        shutil.copyfileobj(reader, writer)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_known_format(path: Path, found: object, newest: int) -> None:
    if not isinstance(found, int) or found > newest:
        raise UserError(
            f"{path} has format {found}, and this mart reads formats up to {newest}. Upgrade mart."
        )


def export_names(file_names: Iterable[str], suffix: str) -> list[str]:
    """Give each file name a relative path with a new suffix that no other one shares.

    Sub-folders are kept; roots and `..` are dropped. Names that would collide, on a file system
    that ignores case too, get `~2`, `~3` and so on.
    """
    paths = [_relative_path(name) for name in file_names]
    taken = {_spelling(str(folder)) for path in paths for folder in path.parents}
    names = []
    for path in paths:
        stem = path.parent / path.stem
        name, copies = f"{stem}{suffix}", 1
        while _spelling(name) in taken:
            copies += 1
            name = f"{stem}~{copies}{suffix}"
        taken.add(_spelling(name))
        names.append(name)
    return names


def _relative_path(file_name: str) -> PurePosixPath:
    parts = [part for part in re.split(r"[/\\]", file_name) if part.strip(".")]
    plain = [re.sub(r"[\x00-\x1f:]", "_", part) for part in parts]
    short = [
        p.encode(errors="replace")[:_LONGEST_NAME_BYTES].decode(errors="ignore") for p in plain
    ]
    return PurePosixPath(*short or ["image"])


def _spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def as_plain(value: object) -> Any:
    """Turn structs into the dicts and lists that a file holds."""
    return to_builtins(value, enc_hook=_as_builtin)


def _as_builtin(value: object) -> object:
    """msgspec takes no subclass of a built-in type, such as a user's `eps` from NumPy."""
    for builtin in (float, int, str):
        if isinstance(value, builtin):
            return builtin(value)
    raise TypeError(f"A {type(value).__name__} can't be stored as JSON.")
