"""What a test keeps in its run folder: the journal, images, examples and predictions."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mart.attacks.declared import declared_settings
from mart.attacks.probe.probing import examine_defenses
from mart.attacks.search.batching import Batcher
from mart.attacks.search.requests import detections_of
from mart.detectors.registry import family_libraries
from mart.detectors.verification import runs_as_it_is
from mart.distributed import from_rank_zero, gather_to_all, global_rank
from mart.evaluation.chosen import ChosenAttack
from mart.evaluation.fitting import CalibrationImages, FittingData, needs_calibration
from mart.evaluation.parts import Parts
from mart.evaluation.scoreboard import ImageResult, Outcome, Scoreboard
from mart.evaluation.splits import Split
from mart.evaluation.store.fit_files import FitFiles
from mart.evaluation.store.gallery import AttackAgain, Gallery
from mart.evaluation.store.journal import Journal
from mart.evaluation.store.old_journals import OldJournals, OldSettings
from mart.evaluation.store.recall import COARSE_ROUNDING, FULL_PRECISION, Recall
from mart.evaluation.store.run_files import own_pictures
from mart.evaluation.store.saved_images import SavedImages
from mart.pixels import on_device
from mart.runtime.isolation import seeded
from mart.storage.checkpoints import tensors_sha256
from mart.storage.files import write_json_list
from mart.storage.fingerprints import fingerprints, short_hash
from mart.types import CLEAN

_WRITTEN_AT_ONCE = 50  # images


@dataclass(kw_only=True, eq=False)
class RunFolder:
    """An `Evaluator` opens it, shows it each result and closes it. Make it on every rank.

    Attributes:
        earlier: The run that this one resumes.
        recall: Whether to go on from stored journals.
        fitting: The training images, if an attack is to be fitted on them.
        pixels_sha256: Once closed, a hash of the test images as they were read.
        recalled_by_name: Once closed, how many images of each attack came from the journal.
    """

    path: Path
    split: Split
    attacks: Mapping[str, ChosenAttack]
    earlier: Path | None = None
    recall: bool = True
    fitting: FittingData | None = None
    old_settings: OldSettings | None = None
    pixels_sha256: str = ""
    recalled_by_name: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        counts = {name: chosen.save_images for name, chosen in self.attacks.items()}
        self._images = SavedImages(self.path, self.split, counts)
        self.parts = Parts(self.attacks)

    @property
    def recalled(self) -> int:
        return sum(self.recalled_by_name.values())

    def pictures(self) -> dict[str, list[Path]]:
        """By the name of each attack, the attacked images that are to be saved."""
        return {name: self._images.all_paths(name) for name in self.attacks}

    def open(
        self,
        detector: Any,
        seed: int,
        device: torch.device,
        calibration: CalibrationImages | None,
        redo: Callable[[str, int], Outcome],
    ) -> Journal:
        """Call once `set_results_aside` has made room.

        Args:
            redo: Computes the outcome of an attack, or of `clean`, on the image of an index.
        """
        settings, with_users_code = self._settings(detector, seed, device)
        settings = from_rank_zero(settings)
        for name, chosen in self.attacks.items():
            if calibration is not None and needs_calibration(chosen.attack):
                settings[name].append(calibration.probe_result.essentials())
            if calibration is not None and chosen.fits_on == "calibration":
                settings[name].append(calibration.identity)
        folders = {name: Path("journal", name, short_hash(own)) for name, own in settings.items()}
        if global_rank() == 0:
            is_exact = device.type == "cpu" and not torch.is_autocast_enabled(device.type)
            tolerance = FULL_PRECISION if is_exact else COARSE_ROUNDING
            Recall(
                run=self.path,
                folders=folders,
                split=self.split,
                device=device,
                tolerance=replace(tolerance, limit=getattr(detector, "detection_limit", None)),
                redo=redo,
                migration=self._old_journals(detector, device, calibration, with_users_code),
            ).prepare(resumed=self.earlier, anew=not self.recall)
        gather_to_all(None)  # the others wait for the folders
        self._journal = Journal(self._images, {n: self.path / each for n, each in folders.items()})
        self._gallery = Gallery(self.path, self.split, self.parts.by_row(self.attacks))
        return self._journal

    def fit_files(self, name: str) -> FitFiles:
        """Where a fitted attack keeps its files, once the folder is open."""
        return FitFiles(self._journal.folders[name], self.path / "attacks" / name)

    def consider(self, result: ImageResult) -> None:
        self._gallery.consider(result, self._journal.keys[result.target["index"]])

    def close(self, scoreboard: Scoreboard, attack_again: AttackAgain) -> None:
        self._gallery.close(attack_again)
        ranks = gather_to_all((self._journal.digests, self._journal.recalled))
        for name in self.attacks if global_rank() == 0 else ():
            self.fit_files(name).checkpoints.clear()
        digests = dict(sorted(item for own, _ in ranks for item in own.items()))
        self.pixels_sha256 = hashlib.sha256("".join(digests.values()).encode()).hexdigest()
        self.recalled_by_name = dict(sum((Counter(counts) for _, counts in ranks), Counter()))
        for name, records in scoreboard.records.items():  # which only rank 0 has
            file = "test_prediction.json" if name == CLEAN else f"attacks/{name}/prediction.json"
            shares = np.array_split(np.arange(len(records)), len(records) // _WRITTEN_AT_ONCE + 1)
            parts = (self.split.coco_results(records.select(share)) for share in shares)
            write_json_list(self.path / file, parts)
            # These are of images that have left the data, or that are no longer to be saved.
            for path in {*own_pictures(self.path, name)} - {*self._images.all_paths(name)}:
                path.unlink()
            self._images.write_annotations(name, records)

    def _settings(
        self, detector: Any, seed: int, device: torch.device
    ) -> tuple[dict[str, Any], set[str]]:
        """Give what each journal depends on but the images, and the names with the user's code."""
        attacks = {name: chosen.attack for name, chosen in self.attacks.items()}

        def use() -> None:
            stored, target = self.split[0]
            image = on_device(stored, device)
            with seeded(0, device):
                Batcher[Any](detector, device).run([detections_of(image)])
            for attack in attacks.values():
                attack.dry_run(detector, image, target)

        # By their public settings, which outlast a change of our own classes.
        declared = {name: declared_settings(attack) or attack for name, attack in attacks.items()}
        hashes, with_users_code = fingerprints(
            {CLEAN: detector, **declared}, use, family_libraries()
        )
        half = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        shared = [hashes[CLEAN], seed, device.type, str(half), self.split.unlabelled]
        settings: dict[str, list[object]] = {name: [shared, own] for name, own in hashes.items()}
        for name, chosen in self.attacks.items():
            if chosen.fits_on == "training" and self.fitting is not None:
                settings[name].append(self.fitting.identity)
        return settings, with_users_code

    def _old_journals(
        self,
        detector: Any,
        device: torch.device,
        calibration: CalibrationImages | None,
        users: set[str],
    ) -> OldJournals:
        """`users` are the names that hold code of the user's."""

        @cache
        def keyless_weights() -> str | None:
            defenses = examine_defenses(detector, on_device(self.split[0][0], device))
            if any(each["random"] or each["gradient"] != "straight_through" for each in defenses):
                return None
            return tensors_sha256(detector.state_dict())

        given = {name: chosen.attack for name, chosen in self.attacks.items()}
        attacks = {
            n: each.adapted(calibration.probe_result) if calibration else each
            for n, each in given.items()
        }
        unchanged = {CLEAN, *(name for name in given if attacks[name] is given[name])} - users
        return OldJournals(
            attacks=attacks,
            unchanged=unchanged if CLEAN in unchanged and not runs_as_it_is(detector) else set(),
            settings=self.old_settings,
            keyless_weights=keyless_weights,
        )
