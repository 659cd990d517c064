"""Record each test image as it is finished, so that a killed evaluation can go on."""

import hashlib
import json
import math
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from mart.distributed import gather_to_all, global_rank, world_size
from mart.evaluation.scoreboard import Outcome
from mart.evaluation.store.fit_files import STATE_FILES
from mart.evaluation.store.saved_images import SavedImages
from mart.runtime.isolation import image_number
from mart.storage.checkpoints import tensors_sha256
from mart.storage.files import file_sha256, json_object, write_json
from mart.storage.fingerprints import short_hash
from mart.types import CLEAN, RULE_KEYS, Target
from mart.version import __version__

_WITH_THE_PIXELS = ("perturbable_mask", "patch_corners")
_TRUTH = ("boxes", "labels", "iscrowd", "depth_eps_m", *RULE_KEYS)
_ATTACK_CHECKS = {
    *("linf_levels", "l2_levels", "changed_share", "depth_m"),
    *("gradients", "dead_gradients", "empty_mask"),
}
_FINGERPRINT = "[0-9a-f]" * 16
_MARK = "made_by.json"
# The parts of mart that decide which pixels are made, and what is detected in them.
_DECIDING_SOURCES = (
    "attacks/**/*.py",
    "detectors/**/*.py",
    "boxes.py",
    "pixels.py",
    "bpda.py",
)


class Entry(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One finished image. The first journals had an `index` and a `digest` in place of the key."""

    key: str | None = None
    index: int | None = None
    digest: str | None = None
    files: list[str]  # the hashes of its saved images
    checks: dict[str, int | float]
    progress: list[float]
    boxes: list[tuple[float, float, float, float]]
    scores: list[float]
    labels: list[Annotated[int, msgspec.Meta(gt=-(2**62), lt=2**62)]]

    def __post_init__(self) -> None:
        if not len(self.boxes) == len(self.scores) == len(self.labels):
            raise ValueError("Each box needs a score and a label.")
        if not all(map(math.isfinite, self.scores)):
            raise ValueError("A score is not finite.")

    def outcome(self) -> Outcome:
        detections = {
            "boxes": torch.tensor(self.boxes, dtype=torch.float64).reshape(-1, 4),
            "scores": torch.tensor(self.scores, dtype=torch.float64),
            "labels": torch.tensor(self.labels, dtype=torch.int64),
        }
        return Outcome(detections, self.checks, self.progress)

    def line(self) -> str:
        return json.dumps(msgspec.to_builtins(self)) + "\n"  # which, unlike msgspec, keeps a NaN


class Journal:
    """Lines of JSON in `journal/<name>/<fingerprint>/`, one file for each process.

    An entry counts only if the fingerprint, its key (the picture, its truth and its seed) and its
    saved files are all unchanged. Make it on every rank, once the folders are there.

    Args:
        folders: By attack name, and for `clean`.

    Attributes:
        digests, keys: Of this rank's images, by index: the hash of the pixels, and the key.
        recalled: By name, how many of this rank's images came from the journal.
    """

    def __init__(self, images: SavedImages, folders: Mapping[str, Path]) -> None:
        self._images, self.folders = images, folders
        self._file_name = new_file_name()
        self.digests: dict[int, str] = {}
        self.keys: dict[int, str] = {}
        self.recalled = Counter[str]()
        self._lines: dict[tuple[str, str | None], list[str]] = {}  # smaller than their entries
        for share in gather_to_all(list(self._read_share())):
            for name, key, line in share:
                self._lines.setdefault((name, key), []).append(line)

    def recall(self, image: Tensor, target: Target) -> dict[str, Outcome]:
        index = target["index"]
        self.digests[index], self.keys[index] = digest_and_key(image, target)
        outcomes = {}
        for name in self.folders:
            for entry in _parsed(self._lines.pop((name, self.keys[index]), [])):
                is_whole = name == CLEAN or entry.checks.keys() >= _ATTACK_CHECKS
                if name not in outcomes and is_whole and self._files_match(name, index, entry):
                    outcomes[name] = entry.outcome()
        self.recalled.update(list(outcomes))
        return outcomes

    def record(self, name: str, image: Tensor, target: Target, outcome: Outcome) -> None:
        index = target["index"]
        if outcome.attacked is not None:
            self._images.save(name, index, outcome.attacked)
        entry = Entry(
            key=self.keys[index],
            files=[file_sha256(path) for path in self._images.paths(name, index)],
            checks=outcome.checks,
            progress=outcome.progress,
            boxes=outcome.detections["boxes"].tolist(),
            scores=outcome.detections["scores"].tolist(),
            labels=outcome.detections["labels"].tolist(),
        )
        with (self.folders[name] / self._file_name).open("a") as file:
            file.write(entry.line())

    def _files_match(self, name: str, index: int, entry: Entry) -> bool:
        paths = self._images.paths(name, index)
        return not paths or [p.is_file() and file_sha256(p) for p in paths] == entry.files

    def _read_share(self) -> Iterator[tuple[str, str | None, str]]:
        for name, folder in self.folders.items():
            for path in _entry_files(folder)[global_rank() :: world_size()]:
                for entry in _parsed(path.read_text(errors="replace").splitlines()):
                    yield name, entry.key, entry.line()


def digest_and_key(image: Tensor, target: Target) -> tuple[str, str]:
    """Give the hash of a float picture, and that of the picture with its truth and its seed."""
    known = dict[str, Any](target)
    extras = {key: torch.as_tensor(known[key]) for key in _WITH_THE_PIXELS if key in known}
    digest = tensors_sha256({"image": image, **extras})
    truth = {key: torch.as_tensor(known[key]).tolist() for key in _TRUTH if key in known}
    return digest, short_hash([digest, truth, image_number(target)])


def new_file_name() -> str:
    return f"rank{global_rank()}-{uuid.uuid4().hex[:8]}.jsonl"


def read_entries(folder: Path) -> Iterator[Entry]:
    for path in _entry_files(folder):
        yield from _parsed(path.read_text(errors="replace").splitlines())


def has_entries(folder: Path) -> bool:
    return any(path.stat().st_size for path in _entry_files(folder))


def journal_folders(run: Path, name: str) -> list[Path]:
    """Those that hold anything of ours, whatever their fingerprint."""
    return sorted(filter(_is_journal, (run / "journal" / name).glob(_FINGERPRINT)))


def journaled_names(run: Path) -> set[str]:
    folders = filter(_is_journal, (run / "journal").glob(f"*/**/{_FINGERPRINT}"))
    return {folder.parent.relative_to(run / "journal").as_posix() for folder in folders}


def mark(folder: Path) -> None:
    """Note which mart writes into this journal."""
    write_json(folder / _MARK, {"version": __version__, "source": _source_hash()})


def is_marked(folder: Path) -> bool:
    """Release 0.1.0 left no mark."""
    return (folder / _MARK).is_file()


def is_reusable(folder: Path) -> bool:
    """A release declares a change of pixels in its attacks' versions. An edit declares nothing."""
    made_by = json_object(folder / _MARK)
    is_edited = made_by.get("version") == __version__ and made_by.get("source") != _source_hash()
    return bool(made_by) and not is_edited


@cache
def _source_hash() -> str:
    package = Path(__file__).parents[2]
    files = sorted(path for pattern in _DECIDING_SOURCES for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def _is_journal(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    is_empty = not any(folder.iterdir())  # as release 0.1.0 left it while it fitted a patch
    has_state = any((folder / name).is_file() for name in STATE_FILES)
    return is_empty or has_state or is_marked(folder) or bool(_entry_files(folder))


def _entry_files(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.glob("rank*.jsonl")))


def _parsed(lines: Iterable[str]) -> Iterator[Entry]:
    for line in lines:
        try:
            yield msgspec.convert(json.loads(line), Entry)
        except (ValueError, RecursionError, msgspec.ValidationError):
            continue  # cut off by a kill, or damaged: that image is done again
