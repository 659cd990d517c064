"""The callbacks of release 0.1.0 for a test. Each sets a part of `LitModular.run_folder`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer

from mart.data import CocoDetection
from mart.datamodules import DetectionDataModule
from mart.evaluation.chosen import ChosenAttack
from mart.evaluation.folder import FittingData, RunFolder
from mart.evaluation.saved_images import SavedImages
from mart.evaluation.splits import AnnotatedSplit, Split
from mart.metrics import Records
from mart.models import LitModular


@dataclass(kw_only=True, eq=False)
class Exports(Callback):
    images: SavedImages
    settings: dict[str, Any]
    earlier: Path | None
    pixels_sha256: str = ""
    recalled: int = 0

    def on_test_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        folder = _folder_of(pl_module, self.images.run_folder, self.images.split)
        folder.earlier, folder.first_settings = self.earlier, self.settings
        for name, chosen in folder.attacks.items():
            chosen.save_images = self.images.counts.get(name, 0)

    def on_test_end(self, trainer: Trainer, pl_module: LitModular) -> None:
        if folder := pl_module.run_folder:
            self.pixels_sha256, self.recalled = folder.pixels_sha256, folder.recalled


@dataclass(eq=False)
class Examples(Callback):
    run_folder: Path
    dataset: CocoDetection

    def on_test_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        _folder_of(pl_module, self.run_folder, AnnotatedSplit(self.dataset))


@dataclass(eq=False)
class UniversalFitting(Callback):
    run_folder: Path
    data: DetectionDataModule
    show_progress: bool

    def on_test_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        folder = _folder_of(pl_module, self.run_folder, AnnotatedSplit(self.data.datasets["test"]))
        if "train" in self.data.datasets:
            folder.fitting = FittingData(*self.data.for_fitting(), self.show_progress)


def coco_results(records: Records, dataset: CocoDetection) -> list[dict[str, Any]]:
    return AnnotatedSplit(dataset).coco_results(records)


def _folder_of(model: LitModular, path: Path, split: Split) -> RunFolder:
    if model.run_folder is None:
        attacks = {
            name: ChosenAttack(attack=attack, family=name, settings={}, save_images=0)
            for name, attack in model.attacks["test"].items()
        }
        model.run_folder = RunFolder(path=path, split=split, attacks=attacks)
    return model.run_folder
