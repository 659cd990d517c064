"""Decide which stored journals a test may go on from, and bring them into its folder.

No hash sees everything that a model depends on, such as the environment or an ONNX session. So a
journal counts only after the detector has given its stored detections again.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn

from mart.attacks import Attack, GradientAttack
from mart.attacks.declared import declared_settings
from mart.attacks.probe.following import may_use_bpda
from mart.attacks.probe.probing import examine_defenses
from mart.attacks.probe.result import ProbeResult
from mart.detectors.verification import runs_as_it_is
from mart.evaluation.scoreboard import Outcome
from mart.evaluation.splits import Split
from mart.evaluation.store import run_files
from mart.evaluation.store.fit_files import state_sha256
from mart.evaluation.store.journal import digest_and_key, outcome_of
from mart.pixels import on_device
from mart.runtime.console import say
from mart.storage import journals
from mart.storage.checkpoints import tensors_sha256
from mart.storage.files import copy_file, write_bytes
from mart.storage.journals import Entry
from mart.storage.migrations.journals import CommandSettings, migrate_journal
from mart.types import CLEAN, Detections, Detector

_CONFIRMING_IMAGES = 2


@dataclass(frozen=True)
class Tolerance:
    """How far rounding may move the detections of one picture.

    Attributes:
        score, box: The largest change of a score, and of a box's edge in pixels.
        unmatched: The share of detections that may come or go, as NMS decides otherwise.
        by_score: Weigh each detection by its score in that share, since many low ones come and go.
        limit: The most detections that the detector gives. Rounding may choose the last of them.
    """

    score: float
    box: float
    unmatched: float
    by_score: bool = False
    limit: int | None = None


FULL_PRECISION = Tolerance(score=1e-4, box=0.05, unmatched=0.02)
# Half precision, and a GPU's TF32.
COARSE_ROUNDING = Tolerance(score=0.02, box=1.0, unmatched=0.2, by_score=True)


@dataclass(kw_only=True)
class CurrentTest:
    """The test that is about to start, which stored entries are held against.

    It implements `mart.storage.migrations.journals.PresentTest`.

    Attributes:
        attacks: As they were given, before the probe adapted them.
        with_users_code: The names, `clean` among them, whose results depend on the user's code.
        redo: Computes the outcome of a name on the image of an index, as the test would.
    """

    split: Split
    device: torch.device
    detector: Detector
    attacks: Mapping[str, Attack]
    probe_result: ProbeResult | None
    with_users_code: set[str]
    redo: Callable[[str, int], Outcome]
    _hashes: dict[int, tuple[str, str]] = field(default_factory=dict)
    _detections: dict[int, Detections] = field(default_factory=dict)

    @property
    def image_count(self) -> int:
        return len(self.split)

    def digest_and_key(self, index: int) -> tuple[str, str]:
        if index not in self._hashes:
            image, target = self.split[index]
            self._hashes[index] = digest_and_key(on_device(image, self.device), target)
        return self._hashes[index]

    def with_indices(self, entries: list[Entry]) -> Iterator[tuple[int, Entry]]:
        """Give those entries whose images are in the split, reading no more images than needed."""
        by_key = {entry.key: entry for entry in entries}
        for index in range(len(self.split)):
            if not by_key:
                return
            _, key = self.digest_and_key(index)
            if key in by_key:
                yield index, by_key.pop(key)

    def detects_again(self, index: int, clean: Entry) -> bool:
        if index not in self._detections:
            self._detections[index] = self.redo(CLEAN, index).detections
        return agree(outcome_of(clean).detections, self._detections[index], self._tolerance)

    def repeats(self, name: str, entries: list[Entry]) -> bool:
        """Attack one image again, and compare. Only one that took every step shows all settings."""
        attack = self._adapted(name)
        if not isinstance(attack, GradientAttack):
            return False
        whole = [e for e in entries if e.checks.get("gradients") == attack.needs.gradients]
        for index, entry in self.with_indices(whole):
            now, then = self.redo(name, index), outcome_of(entry)
            same_course = (
                now.progress == then.progress and then.checks.items() <= now.checks.items()
            )
            return same_course and agree(now.detections, then.detections, self._tolerance)
        return False

    def is_stock(self, name: str) -> bool:
        if self.with_users_code & {CLEAN, name} or runs_as_it_is(self.detector):
            return False
        if name == CLEAN or self.probe_result is None:
            return True
        attack = self.attacks[name]
        return self._adapted(name) is attack and not may_use_bpda(attack, self.probe_result)

    def has_version(self, name: str) -> bool:
        if name == CLEAN:
            return False
        attack = self.attacks[name]
        described = attack.describe()
        is_revised = "revision" in (declared_settings(attack) or {})
        return bool(described.version or described.revision or is_revised)

    def has_plain_defenses(self) -> bool:
        defenses = examine_defenses(self.detector, on_device(self.split[0][0], self.device))
        return all(not d["random"] and d["gradient"] == "straight_through" for d in defenses)

    def weights_sha256(self) -> str:
        weights = self.detector.state_dict() if isinstance(self.detector, nn.Module) else {}
        return tensors_sha256(weights)

    @property
    def _tolerance(self) -> Tolerance:
        is_exact = self.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
        tolerance = FULL_PRECISION if is_exact else COARSE_ROUNDING
        return replace(tolerance, limit=getattr(self.detector, "detection_limit", None))

    def _adapted(self, name: str) -> Attack:
        if self.probe_result is None:
            return self.attacks[name]
        return self.attacks[name].adapted(self.probe_result)


@dataclass
class _Stored:
    """One name's journal in some run folder.

    Attributes:
        confirming_images: For `clean`, how many of its images the detector must detect again.
    """

    folder: Path
    entries: list[Entry]
    confirming_images: int = _CONFIRMING_IMAGES


@dataclass(kw_only=True)
class Recall:
    """Gathers the journals for a test in the run folder `run`. Use it on one rank.

    Attributes:
        folders: The journal of each attack and of `clean`, relative to a run folder.
        command: None for a test that is started from Python.
        unknown_to_first_release: The names for which no journal of that release can be right.
        fitted_as: For each part of an attack that is yet to be fitted, the name of the whole.
    """

    run: Path
    folders: Mapping[str, Path]
    test: CurrentTest
    command: CommandSettings | None = None
    unknown_to_first_release: set[str] = field(default_factory=set)
    fitted_as: Mapping[str, str] = field(default_factory=dict)

    def prepare(self, *, resumed: Path | None, anew: bool) -> None:
        """Leave in the run's folder what this test can use, from wherever it is, and no more.

        Args:
            resumed: The folder of the run that this one resumes.
            anew: Use nothing that is stored.
        """
        own = {name: self.run / folder for name, folder in self.folders.items()}
        usable = {name for name, folder in own.items() if journals.is_reusable(folder)}
        if anew or CLEAN not in usable or not self._is_confirmed(self.run):
            usable = set()
        for part, whole in self.fitted_as.items():
            if whole not in usable or state_sha256(own[whole]) is None:
                usable.discard(part)
        self._set_aside(run_files.own_names(self.run) - usable)
        for name in own.keys() - usable:
            journals.mark(own[name])
        if anew:
            return

        sources = run_files.earlier_folders(self.run)
        if resumed is not None and not resumed.samefile(self.run):
            sources += [resumed, *run_files.earlier_folders(resumed)]
        wanted = [name for name, folder in own.items() if not journals.has_entries(folder)]
        for source in sources:
            has_more = any(journals.journal_folders(source, name) for name in wanted)
            if has_more and self._is_confirmed(source):
                wanted = [name for name in wanted if not self._take_over(source, name)]

    def _stored(self, source: Path, name: str) -> _Stored | None:
        folder = source / self.folders[name]
        if journals.is_reusable(folder):
            return _Stored(folder, list(journals.read_entries(folder)))
        if name in self.unknown_to_first_release:
            return None
        migrated = migrate_journal(source, name, self.test, self.command)
        if migrated is None:
            return None
        if migrated.settings_are_known:
            return _Stored(migrated.folder, migrated.entries)
        return _Stored(migrated.folder, migrated.entries, self.test.image_count)

    def _is_confirmed(self, source: Path) -> bool:
        """Whether the detector gives the clean detections again that a run folder has."""
        clean = self._stored(source, CLEAN)
        if clean is None:
            return False
        # Finding nothing again would say little.
        telling = [entry for entry in clean.entries if entry.scores] or clean.entries
        for index, entry in islice(self.test.with_indices(telling), clean.confirming_images):
            if not self.test.detects_again(index, entry):
                say(
                    f"The detector finds other things in {self.test.split.file_name(index)} than "
                    f"the journal in {source} has, so that journal is not used."
                )
                return False
        return True

    def _has_our_fit(self, source: Path, name: str) -> bool:
        """Whether a name's entries in another run folder go with the fit that this run has.

        Two fits with the same settings may differ, since rounding grows over their steps.
        """
        folder = self.folders[self.fitted_as.get(name, name)]
        ours = state_sha256(self.run / folder)
        if ours is None:  # an attack brings its fit along, but a part doesn't
            return name not in self.fitted_as
        return ours == state_sha256(source / folder)

    def _set_aside(self, names: set[str]) -> None:
        stale = [path for name in sorted(names) for path in run_files.own_files(self.run, name)]
        if stale:  # with the clean entries, by which it can be confirmed if it is wanted again
            run_files.set_aside(self.run, stale, copied=journals.journal_files(self.run, CLEAN))

    def _take_over(self, source: Path, name: str) -> bool:
        """Copy a name's journal and its images from another run folder, if that has any."""
        stored = self._stored(source, name)
        if stored is None or not self._has_our_fit(source, name):
            return False
        folder = self.run / self.folders[name]
        copies = {}
        for path in run_files.reusable_files(source, name):
            copies[path] = self.run / path.relative_to(source)
        for path in journals.state_files(stored.folder):
            copies[path] = folder / path.relative_to(stored.folder)
        # A stranger's folder may link to any file of the user's.
        copies = {path: target for path, target in copies.items() if _lies_in(source, path)}
        if stored.entries:
            lines = "".join(entry.line() for entry in stored.entries)
            write_bytes(folder / journals.new_file_name(), lines.encode())
        for path, target in copies.items():
            if not target.exists():
                copy_file(path, target)
        return bool(stored.entries or copies)


def _lies_in(folder: Path, file: Path) -> bool:
    return file.is_file() and file.resolve().is_relative_to(folder.resolve())


def agree(first: Detections, second: Detections, tolerance: Tolerance) -> bool:
    """Whether two sets of detections in one picture differ by no more than rounding."""
    boxes, scores, labels = (
        [each[key].detach().cpu().double() for each in (first, second)]
        for key in ("boxes", "scores", "labels")
    )
    pairs = (  # (N, M): whether the first's n is the second's m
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
