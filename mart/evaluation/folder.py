"""What a test keeps in its run folder: the journal, images, examples and predictions."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mart.attacks import UniversalAttack
from mart.attacks.findings import Findings
from mart.attacks.passes import Driver
from mart.attacks.probe import examine_defenses
from mart.attacks.requests import detections_of
from mart.attacks.survey import Plans
from mart.checkpoints import tensors_sha256
from mart.console import progress_bar
from mart.distributed import from_rank_zero, gather_to_all, global_rank
from mart.errors import warn
from mart.evaluation.chosen import ChosenAttack
from mart.evaluation.gallery import AttackAgain, Gallery
from mart.evaluation.journal import Journal
from mart.evaluation.kept_rounds import KeptRounds
from mart.evaluation.saved_images import SavedImages
from mart.evaluation.scoreboard import ImageResult, Scoreboard
from mart.evaluation.set_survey import SetSurvey
from mart.evaluation.splits import Split
from mart.files import write_bytes, write_json, write_json_list
from mart.fingerprints import fingerprints
from mart.isolation import seeded
from mart.pixels import on_device
from mart.types import CLEAN, Batch
from mart.version import __version__

_WRITTEN_AT_ONCE = 50  # images


@dataclass
class FittingData:
    """The images that universal attacks are fitted on."""

    batches: Callable[[int], Iterator[Batch]]  # gives that many
    identity: Any  # plain values that change when the batches do
    shows_progress: bool = True


@dataclass(kw_only=True, eq=False)
class RunFolder:
    """An `Evaluator` opens it, shows it each result and closes it. Make it on every rank.

    Attributes:
        earlier: The run that this one resumes.
        first_settings: By attack name, and for `clean`, what named a journal in release 0.1.0.
        pixels_sha256, recalled: Once closed: a hash of the test images as they were read, and how
            many outcomes came from the journal.
    """

    path: Path
    split: Split
    attacks: Mapping[str, ChosenAttack]
    earlier: Path | None = None
    fitting: FittingData | None = None
    first_settings: Mapping[str, Any] | None = None
    pixels_sha256: str = ""
    recalled: int = 0

    def open(
        self, detector: Any, seed: int, device: torch.device, survey: SetSurvey | None
    ) -> Journal:
        counts = {name: chosen.save_images for name, chosen in self.attacks.items()}
        self._images = SavedImages(self.path, self.split, counts)
        settings, first_settings = from_rank_zero(self._settings(detector, seed, device))
        for name, chosen in self.attacks.items():
            if survey is not None and chosen.attack.heeds_findings:
                settings[name].append(survey.findings.essentials())
            if survey is not None and isinstance(chosen.attack, Plans):
                settings[name].append(survey.identity)
        # This removes what was made under other settings, a universal attack's picture too.
        self._journal = Journal(self._images, settings, self.earlier, first_settings)
        self._gallery = Gallery(self.path, self.split, self.attacks)
        return self._journal

    def fit_universal_attacks(
        self, detector: Any, seed: int, device: torch.device, findings: Findings | None
    ) -> None:
        for name, chosen in self.attacks.items():
            if not isinstance(attack := chosen.attack, UniversalAttack):
                continue
            # One rank fits, so that the picture doesn't depend on how many there are.
            if global_rank() == 0:
                path = self.path / "attacks" / name / "picture.png"
                if attack.picture is None and path.is_file():
                    attack.load(path)
                elif attack.picture is None:
                    self._fit(name, attack, detector, seed, device, findings)
                write_bytes(path, attack.to_png())
            attack.picture = from_rank_zero(attack.picture)

    def stored_plan(self, name: str) -> list[Any]:
        path = self._journal.folder_of(name) / "plan.json"
        is_stored = global_rank() == 0 and path.is_file()
        plan: list[Any] = from_rank_zero(json.loads(path.read_bytes()) if is_stored else [])
        return plan

    def store_plan(self, name: str, plan: list[Any]) -> None:
        if global_rank() == 0:
            write_json(self._journal.folder_of(name) / "plan.json", plan)

    def kept_rounds(self, name: str) -> KeptRounds:
        return KeptRounds(self._journal.folder_of(name) / "rounds")

    def consider(self, result: ImageResult) -> None:
        self._gallery.consider(result, self._journal.keys[result.target["index"]])

    def close(self, scoreboard: Scoreboard, attack_again: AttackAgain) -> None:
        self._gallery.close(attack_again)
        ranks = gather_to_all((self._journal.digests, self._journal.recalled))
        for name in self.attacks if global_rank() == 0 else ():
            self.kept_rounds(name).clear()
        digests = dict(sorted(item for own, _ in ranks for item in own.items()))
        self.pixels_sha256 = hashlib.sha256("".join(digests.values()).encode()).hexdigest()
        self.recalled = sum(count for _, count in ranks)
        for name, records in scoreboard.records.items():  # which only rank 0 has
            file = "test_prediction.json" if name == CLEAN else f"attacks/{name}/prediction.json"
            shares = np.array_split(np.arange(len(records)), len(records) // _WRITTEN_AT_ONCE + 1)
            parts = (self.split.coco_results(records.select(share)) for share in shares)
            write_json_list(self.path / file, parts)
            self._images.write_annotations(name, records)
            self._images.remove_others(name)

    def _settings(
        self, detector: Any, seed: int, device: torch.device
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """What each journal's entries depend on but the images: today, and in release 0.1.0."""
        attacks = {name: chosen.attack for name, chosen in self.attacks.items()}

        def use() -> None:
            stored, target = self.split[0]
            image = on_device(stored, device)
            with seeded(0, device):
                Driver[Any](detector, device).run([detections_of(image)])
            for attack in attacks.values():
                attack.rehearse(detector, image, target)

        hashes, with_users_code = fingerprints({CLEAN: detector, **attacks}, use)
        half = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        shared = [__version__, hashes[CLEAN], seed, device.type, str(half), self.split.unlabelled]
        settings = {name: [shared, own] for name, own in hashes.items()}
        for name, chosen in self.attacks.items():
            if chosen.needs_fitting and self.fitting is not None:
                settings[name].append(self.fitting.identity)
        # That release didn't notice an edit of the user's code, so those entries can't be trusted.
        if not self.first_settings or CLEAN in with_users_code:
            return settings, {}
        # It also took every defence for a fixed one without a gradient.
        defenses = examine_defenses(detector, on_device(self.split[0][0], device))
        if any(each["random"] or each["gradient"] != "straight_through" for each in defenses):
            return settings, {}
        weights = tensors_sha256(detector.state_dict())
        trusted = self.first_settings.keys() - with_users_code
        return settings, {name: [weights, self.first_settings[name]] for name in trusted}

    def _fit(
        self,
        name: str,
        attack: UniversalAttack,
        detector: Any,
        seed: int,
        device: torch.device,
        findings: Findings | None,
    ) -> None:
        assert self.fitting is not None
        batches, shown = self.fitting.batches(attack.steps), self.fitting.shows_progress
        with progress_bar(f"Fitting {name}", attack.steps, "step", shown=shown) as bar:
            effort = attack.fit(
                detector, batches, device=device, seed=seed, on_step=bar.update, findings=findings
            )
        if effort.dead_gradients:
            warn(
                f"{name}: the gradient was zero or not finite in {effort.dead_gradients} of "
                f"{attack.steps} fitting steps, so the attack may be too weak."
            )
