"""Record each test image as it is finished, so that a killed evaluation can go on."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mart.callbacks.saved_images import SavedImages
from mart.checkpoints import tensors_sha256
from mart.distributed import gather_to_all, global_rank, world_size
from mart.files import copy_file, file_sha256
from mart.models import Outcome
from mart.types import Target


class Journal:
    """Lines of JSON in `journal/<name>/<fingerprint>/`, one file for each process.

    An entry counts only if its fingerprint (weights, annotations, settings), its image's pixels and
    its saved files are all unchanged. Make it on every rank.

    Args:
        settings: By attack name, and for `clean`, all that the outcomes depend on but the pixels.
        earlier: The run that this one resumes, whose matching entries are taken over.
    """

    def __init__(
        self, images: SavedImages, settings: Mapping[str, Any], earlier: Path | None
    ) -> None:
        self._images = images
        self._run = images.run_folder
        self._folders = {
            name: Path("journal", name, _fingerprint(values)) for name, values in settings.items()
        }
        self._file_name = f"rank{global_rank()}-{uuid.uuid4().hex[:8]}.jsonl"
        self.digests: dict[int, str] = {}  # of this rank's images, by index
        self.recalled = 0
        if global_rank() == 0:
            for name in self._folders:
                self._prepare(name, earlier)
        gather_to_all(None)  # the others wait for the folders
        self._entries = {
            key: line for own in gather_to_all(self._read_share()) for key, line in own.items()
        }

    def recall(self, image: Tensor, target: Target) -> dict[str, Outcome]:
        index = target["index"]
        extras = {key: target[key] for key in target.keys() & {"perturbable_mask", "patch_corners"}}
        self.digests[index] = tensors_sha256({"image": image, **extras})
        outcomes = {}
        for name in self._folders:
            line = self._entries.pop((name, index, self.digests[index]), None)
            if line is not None and self._files_match(name, index, entry := json.loads(line)):
                detections = {
                    "boxes": torch.tensor(entry["boxes"]).reshape(-1, 4),
                    "scores": torch.tensor(entry["scores"]),
                    "labels": torch.tensor(entry["labels"], dtype=torch.int64),
                }
                outcomes[name] = Outcome(detections, entry["checks"], entry["progress"])
        self.recalled += len(outcomes)
        return outcomes

    def record(self, name: str, image: Tensor, target: Target, outcome: Outcome) -> None:
        index = target["index"]
        if outcome.attacked is not None:
            self._images.save(name, index, outcome.attacked)
        entry = {
            "index": index,
            "digest": self.digests[index],
            "files": [file_sha256(path) for path in self._images.paths(name, index)],
            "checks": outcome.checks,
            "progress": outcome.progress,
            **{key: outcome.detections[key].tolist() for key in ("boxes", "scores", "labels")},
        }
        with (self._run / self._folders[name] / self._file_name).open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def _files_match(self, name: str, index: int, entry: dict[str, Any]) -> bool:
        paths = self._images.paths(name, index)
        return not paths or [p.is_file() and file_sha256(p) for p in paths] == entry["files"]

    def _prepare(self, name: str, earlier: Path | None) -> None:
        folder, exports = self._folders[name], Path("attacks", name)
        if (self._run / folder).is_dir():
            return
        # Whatever is here was made under other settings, and must not pass for this run's.
        for stale in (folder.parent, exports):
            shutil.rmtree(self._run / stale, ignore_errors=True)
        (self._run / folder).mkdir(parents=True)
        if earlier is not None and (earlier / folder).is_dir():
            for path in (*(earlier / exports).rglob("*"), *(earlier / folder).iterdir()):
                if path.is_file() and path.suffix != ".partial":
                    copy_file(path, self._run / path.relative_to(earlier))

    def _read_share(self) -> dict[tuple[str, int, str], str]:
        entries = {}
        for name, folder in self._folders.items():
            for path in sorted((self._run / folder).glob("*.jsonl"))[global_rank() :: world_size()]:
                for line in path.read_text(errors="replace").splitlines():
                    try:
                        entry = json.loads(line)
                        entries[name, entry["index"], entry["digest"]] = line
                    except (ValueError, KeyError, TypeError):
                        continue  # cut off by a kill
        return entries


def _fingerprint(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
