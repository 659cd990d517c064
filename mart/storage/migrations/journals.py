"""The journals of release 0.1.0, whose fingerprints are not today's.

Two commits had that number, and neither left a mark in a journal's folder.

- Entries of 1b3845a have keys. Its fingerprint held the names of mart's inner classes, so it can't
  be computed again. The config beside the journal tells what it was made under, or else one image
  that is attacked again does.
- Entries of 55b2a18 have none. Its fingerprint was a hash of plain settings, which is made again.

Journals of release 0.2.0 have today's format and fingerprints.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from mart.storage.journals import Entry, is_marked, journal_folders, read_entries
from mart.storage.migrations.entries import index_and_digest, is_provisional
from mart.types import CLEAN


class Probed(Protocol):
    """The parts of a `ProbeResult` that release 0.1.0 did not act on."""

    @property
    def gradient(self) -> str: ...

    @property
    def step_levels(self) -> int: ...

    @property
    def cut_off(self) -> bool: ...

    @property
    def is_defended(self) -> bool: ...


class PresentTest(Protocol):
    """What must be known of the test that would go on from an old journal."""

    @property
    def image_count(self) -> int: ...

    @property
    def probe_result(self) -> Probed | None: ...

    def declared_settings(self, name: str) -> Mapping[str, object] | None:
        """Those of an attack's builder, or None if it was made by hand."""

    def digest_and_key(self, index: int) -> tuple[str, str]: ...

    def is_stock(self, name: str) -> bool:
        """Whether only mart's own adapter and attack decide a name's results, as they were set.

        An attack that uses BPDA doesn't count, since that has learned to pass mart's own defences.
        """

    def has_plain_defenses(self) -> bool:
        """Whether no defence is random, and each passes its gradient straight through."""

    def weights_sha256(self) -> str: ...

    def repeats(self, name: str, entries: list[Entry]) -> bool:
        """Whether attacking one of these images again gives its entry again."""


class CommandSettings(Protocol):
    """What only the command line knows. `migrations.commands` implements it."""

    def keyless_fingerprint(self, name: str, weights_sha256: str) -> str: ...

    def were_the_same(self, run: Path, name: str) -> bool:
        """Whether the config in a run folder has this command's settings for a name."""


@dataclass
class MigratedJournal:
    """Entries in today's format, and the folder that has the attack's other files.

    Attributes:
        settings_are_known: False if nothing shows that the detector was set up as it is now.
    """

    folder: Path
    entries: list[Entry]
    settings_are_known: bool = True


def migrate_journal(
    run: Path, name: str, test: PresentTest, command: CommandSettings | None
) -> MigratedJournal | None:
    """Give a name's journal of release 0.1.0 in a run folder, if it is right for this test."""
    folders = [folder for folder in journal_folders(run, name) if not is_marked(folder)]
    for folder in folders:  # at most one has keys
        entries = [entry for entry in read_entries(folder) if not is_provisional(entry.key)]
        if not entries:
            continue
        if command is not None and _is_unchanged(name, test) and command.were_the_same(run, name):
            return MigratedJournal(folder, entries)
        if name == CLEAN:
            return MigratedJournal(folder, entries, settings_are_known=False)
        return MigratedJournal(folder, entries) if test.repeats(name, entries) else None

    if not folders or command is None or not _is_unchanged(name, test):
        return None
    # 55b2a18 had only older versions of `standard`, and took every defence for a plain one.
    if not _is_standard(name, test) and test.has_plain_defenses():
        keyless = run / "journal" / name / command.keyless_fingerprint(name, test.weights_sha256())
        if keyless in folders:
            return MigratedJournal(keyless, _with_keys(read_entries(keyless), test))
    # It was stopped before the first image, but may have a plan or a fitted picture.
    is_empty = not any(any(read_entries(folder)) for folder in folders)
    if is_empty and command.were_the_same(run, name):
        return MigratedJournal(folders[0], [])
    return None


def needs_its_config(run: Path, names: Iterable[str]) -> bool:
    """Whether a journal in a run folder can only be judged by the config that lies beside it."""
    return not all(is_marked(folder) for name in names for folder in journal_folders(run, name))


def _is_standard(name: str, test: PresentTest) -> bool:
    settings = None if name == CLEAN else test.declared_settings(name)
    return settings is not None and settings["builder"] == "standard"


def _is_unchanged(name: str, test: PresentTest) -> bool:
    """Whether release 0.1.0, given this test's settings, made the same pixels and detections."""
    if not test.is_stock(name):
        return False
    if name != CLEAN and "revision" in (test.declared_settings(name) or {}):
        return False  # its pixels have changed since
    probe = test.probe_result
    if name == CLEAN or probe is None:
        return True
    settings = test.declared_settings(name)
    if settings is not None and not _is_standard(name, test):
        return True
    # It is `standard`, or may hold one. That has since learned to follow more kinds of gradient,
    # and to spend a limited number of them otherwise on a defended detector.
    may_be_limited = settings is None or settings["max_gradients"] is not None
    follows_more = probe.step_levels > 1 or (probe.cut_off and probe.gradient != "hidden")
    return not (follows_more or (probe.is_defended and may_be_limited))


def _with_keys(entries: Iterable[Entry], test: PresentTest) -> list[Entry]:
    """An index is a place in the annotation file, whose hash is part of the fingerprint."""
    keyed = []
    for entry in entries:
        place = index_and_digest(entry.key)
        if place is None or place[0] >= test.image_count:
            continue
        digest, key = test.digest_and_key(place[0])
        if digest == place[1]:
            keyed.append(replace(entry, key=key))
    return keyed
