"""Take over the journals of release 0.1.0, which named their folders in two other ways."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mart.attacks import Attack, GradientAttack
from mart.evaluation.store import journal
from mart.evaluation.store.journal import Entry
from mart.evaluation.store.recall import Recall, Stored, agree
from mart.storage.fingerprints import short_hash
from mart.types import CLEAN


@dataclass(kw_only=True)
class OldSettings:
    """What only the command line knows.

    Attributes:
        keyless: By attack name, and for `clean`, what named a journal whose entries have no key.
        were_the_same: Whether the config stored in a run folder has this run's settings for a name.
    """

    keyless: Mapping[str, Any]
    were_the_same: Callable[[Path, str], bool]


@dataclass(kw_only=True)
class OldJournals:
    """The `migration` of a `Recall`.

    Attributes:
        attacks: As they run on this detector.
        unchanged: The names that hold no code of the user's, and give what that release gave.
        keyless_weights: Gives the hash of the weights, or None if the first journals took this
            detector's defences for other than they are.
    """

    attacks: Mapping[str, Attack]
    unchanged: set[str]
    settings: OldSettings | None
    keyless_weights: Callable[[], str | None]

    def __call__(self, recall: Recall, source: Path, name: str) -> Stored | None:
        unmarked = [
            each for each in journal.journal_folders(source, name) if not journal.is_marked(each)
        ]
        if not unmarked:
            return None
        for folder in unmarked:  # that release kept one with keys, and maybe one without
            if entries := [entry for entry in journal.read_entries(folder) if entry.key]:
                return self._with_keys(recall, source, name, Stored(folder, entries))
        if self.settings is None or name not in self.unchanged:
            return None
        fingerprint = short_hash([self.keyless_weights(), self.settings.keyless[name]])
        if (folder := source / "journal" / name / fingerprint) in unmarked:
            return Stored(folder, _given_keys(recall, list(journal.read_entries(folder))))
        # It was stopped before the first image, but may have a plan or a fitted picture.
        is_empty = not any(any(journal.read_entries(each)) for each in unmarked)
        if is_empty and self.settings.were_the_same(source, name):
            return Stored(unmarked[0], [])
        return None

    def _with_keys(self, recall: Recall, source: Path, name: str, stored: Stored) -> Stored | None:
        """Its fingerprint held the names of our inner classes, so it can't be computed again."""
        if self.settings and name in self.unchanged and self.settings.were_the_same(source, name):
            return stored
        if name == CLEAN:
            return Stored(stored.folder, stored.entries, confirming_images=len(recall.split))
        return stored if _repeats_itself(recall, name, self.attacks[name], stored) else None


def _given_keys(recall: Recall, entries: list[Entry]) -> list[Entry]:
    """These count by their place in the annotation file, whose hash named their folder."""
    keyed = []
    for entry in entries:
        if entry.index is not None and 0 <= entry.index < len(recall.split):
            digest, key = recall.hashes(entry.index)
            if digest == entry.digest:
                keyed.append(replace(entry, key=key, index=None, digest=None))
    return keyed


def _repeats_itself(recall: Recall, name: str, attack: Attack, stored: Stored) -> bool:
    """Where no settings were stored, one image that took every step shows whether they differ."""
    if not isinstance(attack, GradientAttack):
        return False
    whole = [e for e in stored.entries if e.checks.get("gradients") == attack.needs.gradients]
    for index, entry in recall.with_indices(whole):
        now, then = recall.redo(name, index), entry.outcome()
        same_course = now.progress == then.progress and then.checks.items() <= now.checks.items()
        return same_course and agree(now.detections, then.detections, recall.tolerance)
    return False
