"""The journals of release 0.1.0, whose fingerprints are not today's.

Two commits had that number, and neither left a mark in a journal's folder.

- Entries of 1b3845a have keys. Its fingerprint held the names of mart's inner classes, so it can't
  be computed again. The config beside the journal tells what it was made under, or else one image
  that is attacked again does.
- Entries of 55b2a18 have none. Its fingerprint was a hash of plain settings, which is made again.

Every attack that has a version or a revision has changed its pixels since, so none of its
journals is right. Journals of release 0.2.0 have today's format and fingerprints.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from mart.storage.journals import Entry, is_marked, journal_folders, read_entries
from mart.storage.migrations.entries import index_and_digest, is_provisional
from mart.types import CLEAN


class PresentTest(Protocol):
    """What must be known of the test that would go on from an old journal."""

    @property
    def image_count(self) -> int: ...

    def digest_and_key(self, index: int) -> tuple[str, str]: ...

    def is_stock(self, name: str) -> bool:
        """Whether only mart's own adapter and attack decide a name's results, as they were set.

        An attack that uses BPDA doesn't count, since that has learned to pass mart's own defences.
        """

    def has_version(self, name: str) -> bool:
        """Whether it is, or holds, an attack with a version or a revision."""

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
    if test.has_version(name):
        return None
    folders = [folder for folder in journal_folders(run, name) if not is_marked(folder)]
    for folder in folders:  # at most one has keys
        entries = [entry for entry in read_entries(folder) if not is_provisional(entry.key)]
        if not entries:
            continue
        if command is not None and test.is_stock(name) and command.were_the_same(run, name):
            return MigratedJournal(folder, entries)
        if name == CLEAN:
            return MigratedJournal(folder, entries, settings_are_known=False)
        return MigratedJournal(folder, entries) if test.repeats(name, entries) else None

    if not folders or command is None or not test.is_stock(name):
        return None
    if test.has_plain_defenses():  # 55b2a18 took every defence for a plain one
        keyless = run / "journal" / name / command.keyless_fingerprint(name, test.weights_sha256())
        if keyless in folders:
            return MigratedJournal(keyless, _with_keys(read_entries(keyless), test))
    # It was stopped before the first image, but may have a fitted picture.
    is_empty = not any(any(read_entries(folder)) for folder in folders)
    if is_empty and command.were_the_same(run, name):
        return MigratedJournal(folders[0], [])
    return None


def needs_its_config(run: Path, names: Iterable[str]) -> bool:
    """Whether a journal in a run folder can only be judged by the config that lies beside it."""
    return not all(is_marked(folder) for name in names for folder in journal_folders(run, name))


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
