"""What a test keeps in its run folder: the journal, images, examples and predictions."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mart.attacks.declared import journal_settings
from mart.attacks.fitting import FittedAttack
from mart.attacks.probe.following import may_use_bpda
from mart.attacks.search.batching import Batcher
from mart.attacks.search.requests import detections_of
from mart.bpda import BPDA_REVISION
from mart.detectors.registry import family_libraries
from mart.distributed import from_rank_zero, gather_to_all, global_rank
from mart.evaluation.chosen import ChosenAttack, data_to_fit_on
from mart.evaluation.fitting import CalibrationImages, needs_calibration
from mart.evaluation.parts import Parts, with_fitted_wholes
from mart.evaluation.scoreboard import ImageResult, Outcome, Scoreboard
from mart.evaluation.splits import Split
from mart.evaluation.store.fit_files import FitFiles
from mart.evaluation.store.gallery import AttackAgain, Gallery
from mart.evaluation.store.journal import Journal
from mart.evaluation.store.recall import CurrentTest, Recall
from mart.evaluation.store.run_files import own_pictures
from mart.evaluation.store.saved_images import SavedImages
from mart.evaluation.training_data import FittingData
from mart.metrics.diagnosis import DEFAULT_THRESHOLD
from mart.metrics.records import Records
from mart.pixels import on_device
from mart.runtime.randomness import seeded
from mart.storage.files import write_json_list
from mart.storage.fingerprints import fingerprints, short_hash
from mart.storage.migrations.journals import CommandSettings
from mart.storage.results import AttackDescription
from mart.types import CLEAN, Detector

_WRITTEN_AT_ONCE = 50  # images


@dataclass(kw_only=True, eq=False)
class RunFolder:
    """An `Evaluator` opens it, shows it each result and closes it. Make it on every rank.

    Attributes:
        threshold: The score from which a detection counts.
        earlier: The run that this one resumes.
        recall: Whether to go on from stored journals.
        fitting: The training images, if an attack is to be fitted on them.
        command: The settings of the command line, for the migration of stored journals.
        pixels_sha256: Once closed, a hash of the test images as they were read.
        recalled_by_name: Once closed, how many images of each attack came from the journal.
    """

    path: Path
    split: Split
    attacks: Mapping[str, ChosenAttack]
    threshold: float = DEFAULT_THRESHOLD
    earlier: Path | None = None
    recall: bool = True
    fitting: FittingData | None = None
    command: CommandSettings | None = None
    pixels_sha256: str = ""
    recalled_by_name: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        counts = {name: chosen.save_images for name, chosen in self.attacks.items()}
        self._images = SavedImages(self.path, self.split, counts)
        self.parts = Parts(self.attacks)
        # The journal of an attack that is fitted as a whole has its state, and no entries.
        self._journaled = with_fitted_wholes(self.attacks)

    @property
    def recalled(self) -> int:
        return sum(self.recalled_by_name.values())

    def outputs(self) -> dict[str, list[Path]]:
        """By the name of each attack, the attacked images and artifacts that are to be saved."""
        outputs = {}
        for name, attack in self._journaled.items():
            artifacts = attack.artifacts() if isinstance(attack, FittedAttack) else {}
            paths = [self.path / "attacks" / name / file for file in artifacts]
            outputs[name] = [*self._images.all_paths(name), *paths]
        return outputs

    def open(
        self,
        detector: Detector,
        seed: int,
        device: torch.device,
        calibration: CalibrationImages | None,
        redo: Callable[[str, int], Outcome],
    ) -> Journal:
        """Set the journals up, with all that can be recalled. Call after `RunRecord.take_folder`.

        Args:
            redo: Computes the outcome of an attack, or of `clean`, on the image of an index.
        """
        folders, with_users_code = self._name_journals(detector, seed, device, calibration)
        if global_rank() == 0:
            test = CurrentTest(
                split=self.split,
                device=device,
                detector=detector,
                attacks=self._journaled,
                probe_result=calibration.probe_result if calibration else None,
                with_users_code=with_users_code,
                redo=redo,
            )
            recall = Recall(
                run=self.path,
                folders=folders,
                test=test,
                command=self.command,
                unknown_to_first_release={
                    *self.parts.fitted_wholes,
                    *filter(self._aim_of, self._journaled),
                },
                fitted_as={
                    name: chosen.part.row
                    for name, chosen in self.attacks.items()
                    if chosen.part and data_to_fit_on(chosen.part.whole)
                },
            )
            recall.prepare(resumed=self.earlier, anew=not self.recall)
        gather_to_all(None)  # the others wait for the folders
        self._journal = Journal(self._images, {n: self.path / each for n, each in folders.items()})
        # A control's folder lies in that of its attack, whose examples it would seem to hold.
        shown = [name for name, chosen in self.attacks.items() if chosen.control_of is None]
        threats = {name: self._describe(name) for name in shown}
        rows = self.parts.by_row(shown)
        self._gallery = Gallery(self.path, self.split, rows, self.threshold, threats)
        return self._journal

    def fit_files(self, name: str) -> FitFiles:
        """Where a fitted attack keeps its files, once the folder is open."""
        return FitFiles(self._journal.folders[name], self.path / "attacks" / name)

    def consider(self, result: ImageResult) -> None:
        """Offer a finished image to the gallery."""
        self._gallery.consider(result, self._journal.keys[result.target["index"]])

    def close(self, scoreboard: Scoreboard, attack_again: AttackAgain) -> None:
        """Write what needs all images: the gallery, the predictions and the annotations."""
        self._gallery.close(attack_again)
        digests: dict[int, str] = {}
        recalled = Counter[str]()
        for own_digests, counts in gather_to_all((self._journal.digests, self._journal.recalled)):
            digests |= own_digests
            recalled += counts
        in_order = "".join(digests[index] for index in sorted(digests))
        self.pixels_sha256 = hashlib.sha256(in_order.encode()).hexdigest()
        self.recalled_by_name = dict(recalled)
        if global_rank() != 0:
            return
        for name in self._journaled:
            self.fit_files(name).checkpoints.clear()
        for name, records in scoreboard.records.items():
            self._write_predictions(name, records)
            # These are of images that have left the data, or that are no longer to be saved.
            for path in {*own_pictures(self.path, name)} - {*self._images.all_paths(name)}:
                path.unlink()
            self._images.write_annotations(name, records)

    def _write_predictions(self, name: str, records: Records) -> None:
        file = "test_prediction.json" if name == CLEAN else f"attacks/{name}/prediction.json"
        shares = np.array_split(np.arange(len(records)), len(records) // _WRITTEN_AT_ONCE + 1)
        lists = (self.split.coco_results(records.select(share)) for share in shares)
        write_json_list(self.path / file, lists)

    def _name_journals(
        self,
        detector: Detector,
        seed: int,
        device: torch.device,
        calibration: CalibrationImages | None,
    ) -> tuple[dict[str, Path], set[str]]:
        """Give each name's journal folder, and the names that depend on code of the user's.

        A folder is named by a hash of all that its entries depend on, apart from their images.
        Stored journals are found by that hash, so any change to these lists orphans them.
        """
        hashes, with_users_code = self._fingerprints(detector, device)
        half = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        shared = [hashes[CLEAN], seed, device.type, str(half), self.split.unlabelled]
        settings: dict[str, list[object]] = {name: [shared, own] for name, own in hashes.items()}
        for name, attack in self._journaled.items():
            # Only the first rank's settings count, so no other reads the training images for them.
            if data_to_fit_on(attack) == "training" and self.fitting and global_rank() == 0:
                settings[name].append(self.fitting.identity)
            if self._aim_of(name):
                settings[name].append(self._aim_of(name))
        settings = from_rank_zero(settings)  # a hash of the user's objects may differ by process
        for name, attack in self._journaled.items():
            if calibration is not None and needs_calibration(attack):
                settings[name].append(calibration.probe_result.essentials())
                if may_use_bpda(attack, calibration.probe_result):
                    settings[name].append({"bpda": BPDA_REVISION})
            if calibration is not None and data_to_fit_on(attack) == "calibration":
                settings[name].append(calibration.identity)
        parts_by_row = self.parts.by_row(self.attacks)
        for row in self.parts.fitted_wholes:
            for name in parts_by_row[row]:  # they are made of what the fit gives
                settings[name].append(settings[row])
        folders = {name: Path("journal", name, short_hash(own)) for name, own in settings.items()}
        return folders, with_users_code

    def _aim_of(self, name: str) -> dict[str, object]:
        """The threshold and the labels, as far as an attack's pixels depend on them.

        So a test at another threshold goes on from all other journals.
        """
        attack, aim = self._journaled[name], dict[str, object]()
        # The truth of unlabelled images follows the threshold.
        is_unlabelled = self.split.unlabelled
        if data_to_fit_on(attack) == "training" and self.fitting is not None:
            is_unlabelled |= self.fitting.split.unlabelled
        # Releases that had no other threshold left it out of their keys.
        if (attack.needs.threshold or is_unlabelled) and self.threshold != DEFAULT_THRESHOLD:
            aim["threshold"] = self.threshold
        labels = self._describe(name).labels
        if labels:
            aim["labels"] = labels
        return aim

    def _describe(self, name: str) -> AttackDescription:
        """A view of a patch is described by the whole."""
        is_view = self.parts.is_view(name)
        return (self.parts.whole_of(name) if is_view else self._journaled[name]).describe()

    def _fingerprints(
        self, detector: Detector, device: torch.device
    ) -> tuple[dict[str, str], set[str]]:
        """Hash the detector, under `clean`, and each attack."""
        attacks = self._journaled

        def use() -> None:
            stored, target = self.split[0]
            image = on_device(stored, device)
            with seeded(0, device):
                Batcher[Any](detector, device).run([detections_of(image)])
            for attack in attacks.values():
                attack.dry_run(detector, image, target)

        declared = {name: journal_settings(attack) for name, attack in attacks.items()}
        return fingerprints({CLEAN: detector, **declared}, use, family_libraries())
