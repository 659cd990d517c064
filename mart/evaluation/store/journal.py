"""Record each test image as it is finished, so that a killed evaluation can go on.

`mart.storage.journals` has the format of the files.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from mart.distributed import gather_to_all, global_rank, world_size
from mart.evaluation.scoreboard import Outcome
from mart.evaluation.store.saved_images import SavedImages
from mart.runtime.randomness import image_number
from mart.storage.checkpoints import tensors_sha256
from mart.storage.files import file_sha256
from mart.storage.fingerprints import short_hash
from mart.storage.journals import Entry, entries_in, entry_files, new_file_name, parse_entries
from mart.types import CLEAN, RULE_KEYS, Target

# The keys of a target that an image's digest covers, and those that only its key does.
_WITH_THE_PIXELS = ("perturbable_mask", "patch_corners")
_TRUTH = ("boxes", "labels", "iscrowd", "depth_eps_m", *RULE_KEYS)
# An attack's entry that lacks one of these is damaged.
_ATTACK_CHECKS = {
    *("linf_levels", "l2_levels", "changed_share", "depth_m"),
    *("gradients", "dead_gradients", "empty_mask"),
}


class Journal:
    """One rank's view of the journals of a test. Make it on every rank, once the folders are there.

    An entry counts only if its key and its saved images are unchanged. Every rank holds all the
    entries, since an image may have gone to another rank in the run that wrote them.

    Args:
        folders: The journal of each attack, and of `clean`.

    Attributes:
        digests, keys: What `digest_and_key` gives for this rank's images, by index.
        recalled: By name, how many of this rank's images came from the journal.
    """

    def __init__(self, images: SavedImages, folders: Mapping[str, Path]) -> None:
        self.folders = folders
        self.digests: dict[int, str] = {}
        self.keys: dict[int, str] = {}
        self.recalled = Counter[str]()
        self._images = images
        self._file_name = new_file_name()
        # By name and key. Lines take less memory than their entries.
        self._lines: dict[tuple[str, str], list[str]] = {}
        for share in gather_to_all(list(self._read_share())):
            for name, key, line in share:
                self._lines.setdefault((name, key), []).append(line)

    def recall(self, image: Tensor, target: Target) -> dict[str, Outcome]:
        """Give the image's stored outcomes by name. Call it before any `record` of that image."""
        index = target["index"]
        self.digests[index], self.keys[index] = digest_and_key(image, target)
        outcomes = {}
        for name in self.folders:
            for entry in parse_entries(self._lines.pop((name, self.keys[index]), [])):
                is_whole = name == CLEAN or entry.checks.keys() >= _ATTACK_CHECKS
                if is_whole and self._files_match(name, index, entry):
                    outcomes[name] = outcome_of(entry)
                    break
        self.recalled.update(list(outcomes))
        return outcomes

    def record(self, name: str, image: Tensor, target: Target, outcome: Outcome) -> None:
        """Save the attacked image, if it is one to be saved, and then its entry."""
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
        if not paths:
            return True
        return all(map(Path.is_file, paths)) and list(map(file_sha256, paths)) == entry.files

    def _read_share(self) -> Iterator[tuple[str, str, str]]:
        """Give the name, key and line of each entry in this rank's share of the files."""
        for name, folder in self.folders.items():
            for file in entry_files(folder)[global_rank() :: world_size()]:
                for entry in entries_in(file):
                    yield name, entry.key, entry.line()


def digest_and_key(image: Tensor, target: Target) -> tuple[str, str]:
    """Give the hash of a float picture, and that of the picture with its truth and its seed."""
    regions = {key: torch.as_tensor(v) for key, v in target.items() if key in _WITH_THE_PIXELS}
    digest = tensors_sha256({"image": image, **regions})
    truth = {key: torch.as_tensor(v).tolist() for key, v in target.items() if key in _TRUTH}
    return digest, short_hash([digest, truth, image_number(target)])


def outcome_of(entry: Entry) -> Outcome:
    detections = {
        "boxes": torch.tensor(entry.boxes, dtype=torch.float64).reshape(-1, 4),
        "scores": torch.tensor(entry.scores, dtype=torch.float64),
        "labels": torch.tensor(entry.labels, dtype=torch.int64),
    }
    return Outcome(detections, entry.checks, entry.progress)
