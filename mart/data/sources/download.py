"""Fetch, verify and unpack the archives of Armory's CARLA overhead data."""

import http.client
import shutil
import tarfile
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Never

from tqdm import tqdm

from mart.errors import UserError
from mart.storage.files import file_sha256

CARLA_SOURCE = "https://armory-public-data.s3.us-east-2.amazonaws.com/carla"
_MARKER = ".archive"  # in each split's folder: the archive that it came from
_CHUNK = 2**20


@dataclass(frozen=True)
class Archive:
    name: str
    size: int
    sha256: str
    folders: tuple[str, ...]

    @property
    def file_name(self) -> str:
        return f"carla_over_od_{self.name}.tar.gz"


CARLA_ARCHIVES = (
    Archive(
        "train_val_1.0.0",
        14777373276,
        "969f0d11884733d7c4cbf06ae6245e546e3676e53d5433025f423dd74b803716",
        ("train", "val"),
    ),
    Archive(
        "dev_1.0.0",
        61751299,
        "ee6fbd0f00cf88aaef3ae097e9d661d52b0d97e5688098d342dad4780f931c8a",
        ("dev",),
    ),
    Archive(
        "dev_2.0.1",
        64846910,
        "499cd578a8c9ebb4dc2b8578e9ae3ac89c60bd57d55250327f683e164944a749",
        ("dev",),
    ),
    Archive(
        "test_2.0.0",
        153756875,
        "96f5e4e0846c8e4b970691ff750c0ec4631dd92ac527ddd633eb9b0bbae648a4",
        ("test",),
    ),
)


def carla_archives(splits: Sequence[str], dev_version: str = "2.0.1") -> list[Archive]:
    return [
        archive
        for archive in CARLA_ARCHIVES
        if set(archive.folders) & set(splits)
        and (archive.folders != ("dev",) or archive.name == f"dev_{dev_version}")
    ]


def download(
    archives: Sequence[Archive],
    destination: Path,
    *,
    source: str = CARLA_SOURCE,
    timeout_s: float = 60,
    retry_wait_s: float = 2,
) -> None:
    """Put each archive's folders into `destination`, each whole or not at all.

    A cut-off download goes on where it stopped, in this call or the next. Folders that are already
    there are never changed.
    """
    wanted = [archive for archive in archives if _missing_folders(archive, destination)]
    try:
        destination.mkdir(parents=True, exist_ok=True)
        _require_space(wanted, destination)
        for archive in wanted:
            partial = destination / f".{archive.file_name}.part"
            url = f"{source.rstrip('/')}/{archive.file_name}"
            _fetch(url, partial, archive.size, timeout_s, retry_wait_s)
            if file_sha256(partial) != archive.sha256:
                partial.unlink()
                raise UserError(f"{url} gave other bytes than its sha256 promises. Try again.")
            _unpack(partial, archive, destination)
            partial.unlink()
    except OSError as error:
        raise UserError(f"{destination} can't be written: {error.strerror or error}.") from error


def _missing_folders(archive: Archive, destination: Path) -> list[str]:
    for folder in (destination / name for name in archive.folders):
        marker = folder / _MARKER
        if folder.exists() and not (marker.is_file() and marker.read_text() == archive.name):
            raise UserError(
                f"{folder} holds other data than {archive.name}, and versions must not mix. "
                "Move it away, or choose another folder."
            )
    return [name for name in archive.folders if not (destination / name).exists()]


def _require_space(archives: Sequence[Archive], destination: Path) -> None:
    # PNGs hardly compress, and each archive is deleted once it is unpacked.
    sizes = [archive.size for archive in archives]
    fetched = sum(path.stat().st_size for path in destination.glob(".*.part"))
    needed = 1.05 * sum(sizes) + max(sizes, default=0) - fetched
    free = shutil.disk_usage(destination).free
    if free < needed:
        raise UserError(
            f"{destination} has {free / 1e9:.1f} GB free, and this needs {needed / 1e9:.1f} GB. "
            "Free some space, or choose fewer --splits."
        )


def _fetch(url: str, partial: Path, size: int, timeout_s: float, retry_wait_s: float) -> None:
    partial.touch()
    most, failures = partial.stat().st_size, 0
    with tqdm(desc=url.rpartition("/")[2], total=size, unit="B", unit_scale=True) as bar:
        while partial.stat().st_size < size:
            cause = _append(url, partial, size, timeout_s, bar)
            # Only attempts that get no further count, so a long download survives many cuts.
            failures = 0 if partial.stat().st_size > most else failures + 1
            most = max(most, partial.stat().st_size)
            if failures == 4:
                raise UserError(f"{url} can't be fetched ({cause}). Run this again to go on.")
            time.sleep(retry_wait_s * failures)


def _append(url: str, partial: Path, size: int, timeout_s: float, bar: "tqdm[Never]") -> str:
    """Fetch until the connection ends, and say how it did."""
    start = partial.stat().st_size
    try:
        request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
        response = urllib.request.urlopen(request, timeout=timeout_s)
    except (OSError, ValueError, http.client.HTTPException) as error:
        return str(error)
    with response, partial.open("r+b") as file:
        resumes = response.headers.get("Content-Range", "").startswith(f"bytes {start}-")
        file.truncate(file.seek(start if resumes else 0))
        bar.update(file.tell() - bar.n)
        while file.tell() < size:
            try:
                chunk = response.read1(min(_CHUNK, size - file.tell()))
            except (OSError, http.client.HTTPException) as error:
                return str(error)
            if not chunk:
                break
            bar.update(file.write(chunk))
    return "the connection ended early"


def _unpack(path: Path, archive: Archive, destination: Path) -> None:
    def plain_files_only(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
        if not (member.isfile() or member.isdir()):
            raise tarfile.FilterError(f"{member.name} is a link or a device")
        return tarfile.data_filter(member, folder)

    prefix = f".unpacking-{archive.name}-"
    for left_by_a_kill in destination.glob(f"{prefix}*"):
        shutil.rmtree(left_by_a_kill)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=destination) as scratch:
        try:
            with tarfile.open(path) as tar:
                tar.extractall(scratch, filter=plain_files_only)
        except (tarfile.TarError, EOFError) as error:
            raise UserError(f"{archive.file_name} can't be unpacked safely: {error}.") from error
        staged = {}
        for name in _missing_folders(archive, destination):
            found = [*Path(scratch).glob(f"{name}/"), *Path(scratch).glob(f"*/{name}/")]
            if not found:
                raise UserError(f"{archive.file_name} has no folder {name}/. It is kept as {path}.")
            staged[name] = found[0]
        for name, folder in staged.items():
            (folder / _MARKER).write_text(archive.name)
            folder.rename(destination / name)
