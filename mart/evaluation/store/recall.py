"""Decide which stored journals a test may go on from, and bring them into its folder.

No hash sees everything that a model depends on, such as the environment or an ONNX session. So a
journal counts only after the detector has given its stored detections again.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from mart.evaluation.scoreboard import Outcome
from mart.evaluation.splits import Split
from mart.evaluation.store import journal, run_files
from mart.evaluation.store.fit_files import STATE_FILES
from mart.evaluation.store.journal import Entry
from mart.pixels import on_device
from mart.runtime.console import say
from mart.storage.files import copy_file, write_bytes
from mart.types import CLEAN, Detections

_CONFIRMING_IMAGES = 2


@dataclass(frozen=True)
class Tolerance:
    """What rounding may do: to a score, to a box in pixels, and to the outcome of an NMS."""

    score: float
    box: float
    unmatched: float  # as a share of all detections
    by_score: bool = False  # each weighs its score, since many of the low ones come and go
    limit: int | None = None  # the detector's, at which rounding may choose the last detection


FULL_PRECISION = Tolerance(score=1e-4, box=0.05, unmatched=0.02)
# Half precision, and a GPU's TF32.
COARSE_ROUNDING = Tolerance(score=0.02, box=1.0, unmatched=0.2, by_score=True)


@dataclass
class Stored:
    """The entries of one attack in an earlier folder."""

    folder: Path
    entries: list[Entry]
    confirming_images: int = _CONFIRMING_IMAGES  # for the clean ones


@dataclass(kw_only=True)
class Recall:
    """Use it on one rank.

    Attributes:
        folders: By attack name, and for `clean`, the journal's folder inside a run's.
        redo: Computes the outcome of a name on the image of an index, as the test would.
        migration: Gives a name's entries in a folder of an older release, if they are still right.
    """

    run: Path
    folders: Mapping[str, Path]
    split: Split
    device: torch.device
    tolerance: Tolerance
    redo: Callable[[str, int], Outcome]
    migration: "Callable[[Recall, Path, str], Stored | None]"
    _hashes: dict[int, tuple[str, str]] = field(default_factory=dict)
    _detections: dict[int, Detections] = field(default_factory=dict)

    def prepare(self, *, resumed: Path | None, anew: bool) -> None:
        """Leave in the run's folder what this test can use, from wherever it is, and no more.

        Args:
            resumed: Another run's folder.
            anew: Use nothing.
        """
        current = {
            name for name, each in self.folders.items() if journal.is_reusable(self.run / each)
        }
        if anew or CLEAN not in current or not self._is_confirmed(self.run):
            current = set()
        self._set_aside(run_files.own_names(self.run) - current)
        for name in self.folders.keys() - current:
            journal.mark(self.run / self.folders[name])
        wanted = [n for n, each in self.folders.items() if not journal.has_entries(self.run / each)]
        sources = run_files.earlier_folders(self.run)
        if resumed is not None and not resumed.samefile(self.run):
            sources += [resumed, *run_files.earlier_folders(resumed)]
        for source in () if anew else sources:
            has_more = any(journal.journal_folders(source, name) for name in wanted)
            if has_more and self._is_confirmed(source):
                wanted = [name for name in wanted if not self._take_over(source, name)]

    def hashes(self, index: int) -> tuple[str, str]:
        """An image's digest and key."""
        if index not in self._hashes:
            image, target = self.split[index]
            self._hashes[index] = journal.digest_and_key(on_device(image, self.device), target)
        return self._hashes[index]

    def with_indices(self, entries: list[Entry]) -> Iterator[tuple[int, Entry]]:
        """Give those entries whose images are in the split."""
        by_key = {entry.key: entry for entry in entries}
        for index in range(len(self.split)):
            if not by_key:
                return
            if (entry := by_key.pop(self.hashes(index)[1], None)) is not None:
                yield index, entry

    def _stored(self, source: Path, name: str) -> Stored | None:
        if journal.is_reusable(folder := source / self.folders[name]):
            return Stored(folder, list(journal.read_entries(folder)))
        return self.migration(self, source, name)

    def _is_confirmed(self, source: Path) -> bool:
        if (clean := self._stored(source, CLEAN)) is None:
            return False
        # Finding nothing again would say little.
        telling = [entry for entry in clean.entries if entry.scores] or clean.entries
        for count, (index, entry) in enumerate(self.with_indices(telling), start=1):
            if index not in self._detections:
                self._detections[index] = self.redo(CLEAN, index).detections
            if not agree(entry.outcome().detections, self._detections[index], self.tolerance):
                say(
                    f"The detector finds other things in {self.split.file_name(index)} than the "
                    f"journal in {source} has, so that journal is not used."
                )
                return False
            if count == clean.confirming_images:
                break
        return True

    def _set_aside(self, names: set[str]) -> None:
        stale = [path for name in sorted(names) for path in run_files.own_files(self.run, name)]
        if stale:  # with the clean entries, by which it can be confirmed if it is wanted again
            run_files.set_aside(self.run, stale, copied=run_files.journal_files(self.run, CLEAN))

    def _take_over(self, source: Path, name: str) -> bool:
        if (stored := self._stored(source, name)) is None:
            return False
        folder = self.run / self.folders[name]
        copies = {
            p: self.run / p.relative_to(source) for p in run_files.reusable_files(source, name)
        }
        states = [stored.folder / name for name in STATE_FILES]
        for path in (*states, *stored.folder.glob("rounds/*.npz")):
            copies[path] = folder / path.relative_to(stored.folder)
        # A stranger's folder may link to any file of the user's.
        copies = {path: target for path, target in copies.items() if _lies_in(source, path)}
        if not (stored.entries or copies):
            return False
        if stored.entries:
            lines = "".join(entry.line() for entry in stored.entries)
            write_bytes(folder / journal.new_file_name(), lines.encode())
        for path, target in copies.items():
            if not target.exists():
                copy_file(path, target)
        return True


def _lies_in(folder: Path, file: Path) -> bool:
    return file.is_file() and file.resolve().is_relative_to(folder.resolve())


def agree(first: Detections, second: Detections, tolerance: Tolerance) -> bool:
    """Whether two readings of one picture differ by no more than rounding."""
    boxes, scores, labels = (
        [each[key].detach().cpu().double() for each in (first, second)]
        for key in ("boxes", "scores", "labels")
    )
    pairs = (
        (torch.cdist(boxes[0], boxes[1], p=torch.inf) <= tolerance.box)
        & ((scores[0][:, None] - scores[1]).abs() <= tolerance.score)
        & (labels[0][:, None] == labels[1])
    )
    weights = torch.cat([_weights(each, tolerance) for each in scores])
    is_matched = torch.cat([pairs.any(dim=1), pairs.any(dim=0)])
    return bool(weights[~is_matched].sum() <= tolerance.unmatched * weights.sum())


def _weights(scores: Tensor, tolerance: Tolerance) -> Tensor:
    weights = scores.abs() if tolerance.by_score else torch.ones_like(scores)
    if len(scores) == tolerance.limit and len(scores) > 1:
        weights[scores.argmin()] = 0
    return weights
