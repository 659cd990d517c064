"""The journal's files, in which a test records each image as it is finished.

A run folder has a journal for each attack, and one for `clean`:

    journal/<name>/<fingerprint>/
        made_by.json        the version and the sources of the mart that writes here
        rank<R>-<id>.jsonl  one `Entry` a line, and one file for each process
        state.npz           the state of an attack that is fitted
        artifacts.json      the names of the files that it has written into attacks/<name>/
        rounds/             what such an attack has finished of its fitting, until the test ends

The fingerprint is a hash of all that the results depend on, apart from the images.
"""

import hashlib
import json
import math
import uuid
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Annotated

import msgspec

from mart.distributed import global_rank
from mart.storage.attack_records import ImageChecks
from mart.storage.files import json_object, write_json
from mart.storage.migrations.entries import migrate_entry
from mart.storage.migrations.fitted_state import OLDER_STATE_FILES
from mart.version import __version__

STATE_FILE = "state.npz"
ROUNDS_FOLDER = "rounds"

_FINGERPRINT = "[0-9a-f]" * 16
_MARK = "made_by.json"
_ARTIFACTS = "artifacts.json"
_ENTRIES = "rank*.jsonl"
_ATTACK_STATE = (f"{ROUNDS_FOLDER}/*.npz", STATE_FILE, _ARTIFACTS, *OLDER_STATE_FILES)
# The parts of mart that decide which pixels are made, and what is detected in them.
_DECIDING_SOURCES = (
    "attacks/**/*.py",
    "detectors/**/*.py",
    "metrics/**/*.py",
    "boxes.py",
    "pixels.py",
    "bpda.py",
)


class Entry(msgspec.Struct, kw_only=True):
    """One finished image, clean or under one attack.

    Attributes:
        key: A hash of the picture, its truth and its seed.
        files: The SHA-256 of each attacked image that was saved of it.
        checks: What was measured of the perturbation, and what the attack spent.
        progress: The attack's objective, step by step.
        boxes, scores, labels: The detections, with boxes as xyxy in pixels.
    """

    key: str
    files: list[str]
    checks: ImageChecks
    progress: list[float]
    boxes: list[tuple[float, float, float, float]]
    scores: list[float]
    labels: list[Annotated[int, msgspec.Meta(gt=-(2**62), lt=2**62)]]

    def __post_init__(self) -> None:
        if not len(self.boxes) == len(self.scores) == len(self.labels):
            raise ValueError("Each box needs a score and a label.")
        if not all(map(math.isfinite, self.scores)):
            raise ValueError("A score is not finite.")

    def line(self) -> str:
        return json.dumps(msgspec.to_builtins(self)) + "\n"  # which, unlike msgspec, keeps a NaN


def parse_entries(lines: Iterable[str]) -> Iterator[Entry]:
    for line in lines:
        try:
            yield msgspec.convert(migrate_entry(json.loads(line)), Entry)
        except (ValueError, RecursionError, msgspec.ValidationError):
            continue  # cut off by a kill, or damaged: that image is done again


def entries_in(file: Path) -> Iterator[Entry]:
    return parse_entries(file.read_text(errors="replace").splitlines())


def read_entries(folder: Path) -> Iterator[Entry]:
    for file in entry_files(folder):
        yield from entries_in(file)


def has_entries(folder: Path) -> bool:
    return any(file.stat().st_size for file in entry_files(folder))


def entry_files(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.glob(_ENTRIES)))


def new_file_name() -> str:
    return f"rank{global_rank()}-{uuid.uuid4().hex[:8]}.jsonl"


def state_files(folder: Path) -> list[Path]:
    """What a fitted attack keeps in its journal, so that it need not be fitted again."""
    return [path for pattern in _ATTACK_STATE for path in sorted(folder.glob(pattern))]


def list_artifacts(folder: Path, names: Iterable[str]) -> None:
    """Note in a journal which files beside the attack's images are mart's."""
    write_json(folder / _ARTIFACTS, {"names": list(names)})


def is_artifact(folder: Path, file_name: str) -> bool:
    names = json_object(folder / _ARTIFACTS).get("names")
    return isinstance(names, list) and file_name in names


def journal_files(run: Path, name: str) -> list[Path]:
    """Every file of a name's journals. Each mark comes last, since it tells whose the rest is."""
    files = []
    for folder in journal_folders(run, name):
        files += [*state_files(folder), *entry_files(folder), *folder.glob(_MARK)]
    return files


def journal_folders(run: Path, name: str) -> list[Path]:
    """A name's journals in a run folder, whatever their fingerprint."""
    return sorted(filter(_is_journal, (run / "journal" / name).glob(_FINGERPRINT)))


def journaled_names(run: Path) -> set[str]:
    folders = filter(_is_journal, (run / "journal").glob(f"*/**/{_FINGERPRINT}"))
    return {folder.parent.relative_to(run / "journal").as_posix() for folder in folders}


def mark(folder: Path) -> None:
    """Note which mart writes into this journal."""
    write_json(folder / _MARK, {"version": __version__, "source": _source_hash()})


def is_marked(folder: Path) -> bool:
    return (folder / _MARK).is_file()


def is_reusable(folder: Path) -> bool:
    """Whether the mart that wrote a journal makes the same pixels under the same fingerprint.

    Another version of mart does, since an attack whose pixels change gets a new version, which is
    part of the fingerprint. The same version with other sources was edited, and nothing is known.
    """
    made_by = json_object(folder / _MARK)
    is_edited = made_by.get("version") == __version__ and made_by.get("source") != _source_hash()
    return bool(made_by) and not is_edited


@cache
def _source_hash() -> str:
    package = Path(__file__).parents[1]
    files = sorted(path for pattern in _DECIDING_SOURCES for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def _is_journal(folder: Path) -> bool:
    """Whether it is mart's, and not a folder of the user's with such a name."""
    if not folder.is_dir():
        return False
    is_empty = not any(folder.iterdir())  # a kill came before its first file
    return is_empty or is_marked(folder) or bool(state_files(folder) or entry_files(folder))
