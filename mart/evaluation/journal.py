"""Record each test image as it is finished, so that a killed evaluation can go on."""

import json
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mart.checkpoints import tensors_sha256
from mart.distributed import gather_to_all, global_rank, world_size
from mart.evaluation.saved_images import SavedImages
from mart.evaluation.scoreboard import Outcome
from mart.files import copy_file, file_sha256
from mart.fingerprints import short_hash
from mart.isolation import image_number
from mart.types import Target

_WITH_THE_PIXELS = ("perturbable_mask", "patch_corners")
_TRUTH = ("boxes", "labels", "iscrowd", "depth_eps_m")


class Journal:
    """Lines of JSON in `journal/<name>/<fingerprint>/`, one file for each process.

    An entry counts only if the fingerprint, its key (the picture, its truth and its seed) and its
    saved files are all unchanged. Make it on every rank.

    Args:
        settings: By attack name, and for `clean`, all that the outcomes depend on but the images.
        earlier: The run that this one resumes, whose matching entries are taken over.
        first_settings: The same as release 0.1.0 spelled them. Its entries have no key, and
            count by their place in the annotation file, whose hash is among these settings.

    Attributes:
        digests, keys: Of this rank's images, by index: the hash of the pixels, and the key.
    """

    def __init__(
        self,
        images: SavedImages,
        settings: Mapping[str, Any],
        earlier: Path | None,
        first_settings: Mapping[str, Any] | None = None,
    ) -> None:
        self._images = images
        self._run = images.run_folder
        # The first of a name's folders is the one that is written.
        self._folders = {
            name: [
                Path("journal", name, short_hash(each[name]))
                for each in (settings, first_settings or {})
                if name in each
            ]
            for name in settings
        }
        self._file_name = f"rank{global_rank()}-{uuid.uuid4().hex[:8]}.jsonl"
        self.digests: dict[int, str] = {}
        self.keys: dict[int, str] = {}
        self.recalled = 0
        if global_rank() == 0:
            for name in self._folders:
                self._prepare(name, earlier)
        gather_to_all(None)  # the others wait for the folders
        self._entries: dict[tuple[str, str], list[str]] = {}
        for share in gather_to_all(self._read_share()):
            for name, key, line in share:
                self._entries.setdefault((name, key), []).append(line)

    def folder_of(self, name: str) -> Path:
        return self._run / self._folders[name][0]

    def recall(self, image: Tensor, target: Target) -> dict[str, Outcome]:
        index, known = target["index"], dict[str, Any](target)
        extras = {key: torch.as_tensor(known[key]) for key in _WITH_THE_PIXELS if key in known}
        digest = self.digests[index] = tensors_sha256({"image": image, **extras})
        truth = {key: torch.as_tensor(known[key]).tolist() for key in _TRUTH if key in known}
        key = self.keys[index] = short_hash([digest, truth, image_number(target)])
        outcomes = {}
        for name in self._folders:
            keyless = self._entries.pop((name, f"{index} {digest}"), [])
            entries = map(json.loads, self._entries.pop((name, key), []) + keyless)
            entry = next((each for each in entries if self._files_match(name, index, each)), None)
            if entry is None:
                continue
            detections = {
                "boxes": torch.tensor(entry["boxes"], dtype=torch.float64).reshape(-1, 4),
                "scores": torch.tensor(entry["scores"], dtype=torch.float64),
                "labels": torch.tensor(entry["labels"], dtype=torch.int64),
            }
            outcomes[name] = Outcome(detections, entry["checks"], entry["progress"])
            if "key" not in entry:
                self.record(name, image, target, outcomes[name])
        self.recalled += len(outcomes)
        return outcomes

    def record(self, name: str, image: Tensor, target: Target, outcome: Outcome) -> None:
        index = target["index"]
        if outcome.attacked is not None:
            self._images.save(name, index, outcome.attacked)
        entry = {
            "key": self.keys[index],
            "files": [file_sha256(path) for path in self._images.paths(name, index)],
            "checks": outcome.checks,
            "progress": outcome.progress,
            **{key: outcome.detections[key].tolist() for key in ("boxes", "scores", "labels")},
        }
        with (self.folder_of(name) / self._file_name).open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def _files_match(self, name: str, index: int, entry: dict[str, Any]) -> bool:
        paths = self._images.paths(name, index)
        return not paths or [p.is_file() and file_sha256(p) for p in paths] == entry["files"]

    def _prepare(self, name: str, earlier: Path | None) -> None:
        folders, exports = self._folders[name], Path("attacks", name)
        if not any((self._run / folder).is_dir() for folder in folders):
            # Whatever is here was made under other settings, and must not pass for this run's.
            for stale in (Path("journal", name), exports):
                shutil.rmtree(self._run / stale, ignore_errors=True)
            if earlier is not None and any((earlier / folder).is_dir() for folder in folders):
                for source in (exports, *folders):
                    for path in (earlier / source).rglob("*"):
                        if path.is_file() and path.suffix != ".partial":
                            copy_file(path, self._run / path.relative_to(earlier))
        (self._run / folders[0]).mkdir(parents=True, exist_ok=True)

    def _read_share(self) -> list[tuple[str, str, str]]:
        entries = []
        for name, folders in self._folders.items():
            paths = sorted(path for each in folders for path in (self._run / each).glob("*.jsonl"))
            for path in paths[global_rank() :: world_size()]:
                for line in path.read_text(errors="replace").splitlines():
                    try:
                        entry = json.loads(line)
                        key = entry.get("key") or f"{entry['index']} {entry['digest']}"
                    except (ValueError, KeyError, AttributeError):
                        continue  # cut off by a kill
                    entries.append((name, key, line))
        return entries
