"""What the test stage leaves in the run folder."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pytorch_lightning import Callback, Trainer

from mart.callbacks.journal import Journal
from mart.callbacks.saved_images import SavedImages
from mart.checkpoints import tensors_sha256
from mart.data import CocoDetection
from mart.distributed import gather_states, global_rank
from mart.files import write_json
from mart.metrics import Records
from mart.models import LitModular
from mart.types import CLEAN


@dataclass(kw_only=True, eq=False)
class Exports(Callback):
    """Gives the model its journal, and writes the prediction files at the end.

    Attributes:
        settings: By attack name, and for `clean`, what the outcomes depend on besides the weights.
        earlier: The run that this one resumes.
        pixels_sha256, recalled: Afterwards, on rank 0: a hash of the test images as they were
            read, and how many outcomes came from the journal.
    """

    images: SavedImages
    settings: dict[str, Any]
    earlier: Path | None
    pixels_sha256: str = field(default="", init=False)
    recalled: int = field(default=0, init=False)

    def on_test_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        with pl_module.stopwatch.during("saving"):
            weights = tensors_sha256(pl_module.detector.state_dict())
            settings = {name: [weights, values] for name, values in self.settings.items()}
            pl_module.journal = self._journal = Journal(self.images, settings, self.earlier)

    def on_test_end(self, trainer: Trainer, pl_module: LitModular) -> None:
        ranks = gather_states((self._journal.digests, self._journal.recalled), rank=0)
        if global_rank() != 0 or ranks is None:
            return
        digests = dict(sorted(item for own, _ in ranks for item in own.items()))
        self.pixels_sha256 = hashlib.sha256("".join(digests.values()).encode()).hexdigest()
        self.recalled = sum(count for _, count in ranks)
        with pl_module.stopwatch.during("saving"):
            for name, records in pl_module.scoreboards["test"].records.items():
                path = (
                    "test_prediction.json" if name == CLEAN else f"attacks/{name}/prediction.json"
                )
                write_json(
                    self.images.run_folder / path, coco_results(records, self.images.dataset)
                )
                self.images.write_annotations(name, list(digests))


def coco_results(records: Records, dataset: CocoDetection) -> list[dict[str, Any]]:
    """List detections under the annotation file's own ids; a class it lacks has no place there."""
    source, categories = dataset.annotations, dataset.categories_by_label
    indices = np.searchsorted(source.image_numbers, records.image_ids)
    ids = [source.image_ids[index] for index in indices]
    rows = zip(
        np.repeat(np.arange(len(ids)), records.detection_counts).tolist(),
        records.detection_labels.tolist(),
        records.detection_boxes.tolist(),
        records.detection_scores.tolist(),
        strict=True,
    )
    return [
        {"image_id": ids[image], "category_id": categories[label].id, "bbox": box, "score": score}
        for image, label, box, score in rows
        if label in categories
    ]
