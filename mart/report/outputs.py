"""Which files the report command may replace: only those that it wrote."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from mart.errors import UserError
from mart.storage.files import file_sha256, write_bytes, write_json

# A CSV file has no place for a mark of its own, so the hashes lie beside the tables and plots.
_RECORD = ".mart-report.json"
# A run's page is known by these, since it may have been rebuilt or moved with its folder.
_PAGE_MARKS = (b": mart report</title>", b"default-src 'none'; img-src data:;")
_HEAD_BYTES = 65536


def is_report(path: Path) -> bool:
    """Whether the file is a run's page that mart wrote."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return all(mark in head for mark in _PAGE_MARKS)


def write_page(path: Path, content: bytes) -> None:
    if not _is_free(path) and not is_report(path):
        raise UserError(
            f"{path} is not a report that mart wrote, so it is not replaced. Move it away."
        )
    write_bytes(path, content)


def write_outputs(contents: Mapping[Path, bytes]) -> None:
    """Write the files of `-o`, or none of them if one would replace something else."""
    for path, content in contents.items():
        known = {_hashes_in(path.parent).get(path.name), hashlib.sha256(content).hexdigest()}
        is_ours = path.is_file() and not path.is_symlink() and file_sha256(path) in known
        if path.name == _RECORD or not (is_ours or _is_free(path)):
            raise UserError(
                f"-o {path} would replace a file that this command didn't write, or that was "
                "changed since. Choose another name, or delete that file."
            )
    for path, content in contents.items():
        write_bytes(path, content)
        hashes = _hashes_in(path.parent) | {path.name: hashlib.sha256(content).hexdigest()}
        write_json(path.parent / _RECORD, hashes, indent=2)


def _is_free(path: Path) -> bool:
    """Whether nothing is there. An empty file, as `mktemp` makes one, holds nothing to lose."""
    if not os.path.lexists(path):
        return True
    return not path.is_symlink() and path.is_file() and path.stat().st_size == 0


def _hashes_in(folder: Path) -> dict[str, str]:
    record = folder / _RECORD
    if _is_free(record):
        return {}
    try:
        return msgspec.convert(json.loads(record.read_bytes()), dict[str, str])
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{record} should list the files that this command wrote, and is damaged ({error}). "
            "Delete it."
        ) from error
