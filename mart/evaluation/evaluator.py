"""Score images clean and under each attack."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from mart.attacks import Attack
from mart.attacks.fitting import FittedAttack
from mart.attacks.footprint import require_room
from mart.attacks.search.batching import Batcher
from mart.attacks.search.requests import DetectionRequest, Search
from mart.detectors.verification import ordinary_picture, verify
from mart.distributed import gather_to_all, global_rank, world_size
from mart.evaluation.attack_clock import AttackClock
from mart.evaluation.fitting import CalibrationImages, EngineContext, fit_attack, needs_calibration
from mart.evaluation.guesses.box_format import require_pixel_boxes
from mart.evaluation.progress import EvaluationProgress
from mart.evaluation.scoreboard import ImageResult, Outcome, Scoreboard
from mart.evaluation.splits import Split
from mart.evaluation.store.folder import RunFolder
from mart.evaluation.store.journal import Journal
from mart.evaluation.training_data import TrainingSamples
from mart.evaluation.unlabelled import labelled
from mart.pixels import on_device, require_image
from mart.runtime.randomness import Draws, derive_seed, image_number
from mart.runtime.stopwatch import Stopwatch
from mart.storage.results import AttackDescription
from mart.types import CLEAN, Batch, Detector, Figures, Target


class Evaluator:
    """One pass over a split: `process` each batch, then `finish`. Make it on every rank.

    Making it probes the detector and fits the attacks, which may take long. Each image has its own
    seeds and searches, so no figure depends on batches, ranks or a kill, beyond the rounding of
    shared passes. Call it under autocast for half precision.

    Args:
        batch_size: The images that share a detector pass; see `Batcher`.
        split: All the images that will come. Without it, nothing is probed or fitted. A `folder`
            has its own.
        folder: Where a test keeps its journal, images and predictions.
        progress: The bar, which the caller opens and closes.
        on_step: Called after each gradient of an attack.
    """

    def __init__(
        self,
        detector: Detector,
        attacks: Mapping[str, Attack],
        scoreboard: Scoreboard,
        *,
        device: torch.device,
        seed: int = 0,
        batch_size: int | None = None,
        split: Split | None = None,
        folder: RunFolder | None = None,
        stopwatch: Stopwatch | None = None,
        progress: EvaluationProgress | None = None,
        on_step: Callable[[], None] | None = None,
    ) -> None:
        self._detector = detector
        self._scoreboard = scoreboard
        self._device = device
        self._seed = seed
        self._on_step = on_step
        self._progress = progress or EvaluationProgress(scoreboard.stage, attacks, 0, shown=False)
        self._folder = folder
        self._split = folder.split if folder else split
        self._parts = scoreboard.parts
        self._threshold = scoreboard.threshold
        self._stopwatch = stopwatch or Stopwatch()
        self._clock = AttackClock(self._stopwatch)
        self._recalled_fits: set[str] = set()  # on rank 0
        self._batcher = Batcher[Any](detector, device, batch_size, self._stopwatch)
        self._position = global_rank()  # in the split, of this rank's next image
        self._attacks = dict(attacks)
        self._journal: Journal | None = None

        wholes = self._parts.fitted_wholes
        given = [*attacks.values(), *wholes.values()]
        with self._progress.paused():
            self._check_detector(given)
        calibration = None
        if self._split and any(map(needs_calibration, given)):
            calibration = CalibrationImages(detector, self._split, self._batcher, self._load)
        with self._stopwatch.during("attack"), self._progress.paused():
            self._probe_result = calibration.probe_result if calibration else None
        if folder is not None:
            with self._stopwatch.during("saving"):
                self._journal = folder.open(detector, seed, device, calibration, self._redo)
        with self._stopwatch.during("attack"):
            fitted = {row: self._prepared(row, each, calibration) for row, each in wholes.items()}
            for row, whole in fitted.items():
                self._attacks |= {f"{row}/{path}": part for path, part in whole.parts().items()}
            for name, attack in self._attacks.items():
                self._attacks[name] = self._prepared(name, attack, calibration)
                self._progress.expect(name, self._attacks[name])

        scoreboard.probe_result = self._probe_result
        scoreboard.descriptions = self._describe(fitted)

    @property
    def batch_size(self) -> int:
        """As used: running out of memory lowers it."""
        return self._batcher.batch_size

    def process(self, batch: Batch, *, more_coming: bool = False) -> list[ImageResult]:
        """Take float or uint8 images, and give the results of those that are finished.

        With `more_coming`, images may stay unfinished, to share passes with later ones.
        """
        searches = []
        for image, target in zip(*batch, strict=True):
            searches.append(self._score(image, {"index": self._position, **target}))
            self._position += world_size()
        with self._stopwatch.during("attack" if self._attacks else "model"):
            return list(self._batcher.advance(searches, more_coming=more_coming).values())

    def finish(self) -> Figures:
        """Give every rank the flat figures, and complete the folder."""
        self.process(([], []))
        with self._stopwatch.during("metrics"), self._progress.paused():
            figures = self._scoreboard.close()
        if self._folder is not None:
            with self._stopwatch.during("saving"):
                self._folder.close(self._scoreboard, self._attack_again)
            self._scoreboard.attack_seconds = self._attack_seconds(self._folder)
        return figures

    def _attack_seconds(self, folder: RunFolder) -> dict[str, float]:
        """Give each row the time of its slowest rank, unless the journal saved it some work."""
        by_rank = gather_to_all(dict(self._clock.seconds))
        recalled = {*self._recalled_fits, *folder.recalled_by_name}
        seconds = {}
        for row, parts in self._parts.by_row(self._attacks).items():
            names = {row, *parts}
            if not names & recalled:
                seconds[row] = max(sum(own.get(name, 0.0) for name in names) for own in by_rank)
        return seconds

    def _describe(self, fitted: Mapping[str, Attack]) -> dict[str, AttackDescription]:
        """Describe each attack as it runs, and each row of parts. A view stands for its row."""
        described = {name: attack.describe() for name, attack in self._attacks.items()}
        for row, whole in {**self._parts.wholes, **fitted}.items():
            described[row] = whole.describe()
        for row, names in self._parts.by_row(self._attacks).items():
            described |= {name: described[row] for name in names if self._parts.is_view(name)}
        return described

    def _check_detector(self, attacks: Iterable[Attack]) -> None:
        """Refuse a detector whose figures would be wrong, before any long work."""
        if self._folder is not None:
            verify(self._detector, ordinary_picture(self._folder.split))
        for attack in attacks:
            attack.require_suitable(self._detector)
        if self._folder is not None:
            with self._stopwatch.during("model"):
                require_pixel_boxes(self._detector, self._folder.split, self._batcher, self._device)

    def _prepared(self, name: str, attack: Attack, calibration: CalibrationImages | None) -> Attack:
        """Give an attack as it runs in this test: adapted to the probe's result, and fitted."""
        if calibration is not None:
            attack = attack.adapted(calibration.probe_result)
            self._progress.expect(name, attack)
        if not isinstance(attack, FittedAttack):
            return attack
        files = self._folder.fit_files(name) if self._folder else None
        if calibration is not None and not attack.is_fitted:
            context = EngineContext(
                name=name,
                detector=self._detector,
                device=self._device,
                seed=self._seed,
                batch_size=self.batch_size,
                probe_result=calibration.probe_result,
                on_step=partial(self._count_gradient, name),
                on_query=partial(self._progress.step, name),
                calibration_set=calibration,
                checkpoints=files.checkpoints if files else None,
                training=self._training_set,
            )
            if files is not None and global_rank() == 0 and files.has_earlier_work:
                self._recalled_fits.add(name)
            # A fit on the training set has a bar of its own.
            bar = self._progress.paused() if attack.fits_on == "training" else nullcontext()
            with bar, self._clock.during(name):
                attack = fit_attack(attack, context, files)
        if files is not None and global_rank() == 0:
            files.write_artifacts(attack.artifacts())
        return attack

    def _count_gradient(self, name: str) -> None:
        self._progress.step(name)
        if self._on_step is not None:
            self._on_step()

    @cached_property
    def _training_set(self) -> TrainingSamples | None:
        if self._folder is None or self._folder.fitting is None:
            return None
        return TrainingSamples(
            self._folder.fitting,
            self._detector,
            self._device,
            seed=self._seed,
            threshold=self._threshold,
        )

    def _load(self, index: int) -> Search[tuple[Tensor, Target]]:
        """Give an image of the split on the device, with the truth that it is scored on."""
        assert self._split is not None
        stored, target = self._split[index]
        image = on_device(stored, self._device)
        require_image(image)
        if self._split.unlabelled:
            clean = yield from self._outcome(CLEAN, image, target)
            target = labelled(target, clean.detections, self._threshold)
        return image, target

    def _score(self, given: Tensor, target: Target) -> Search[ImageResult]:
        """Take one image through all attacks, other than those that the journal already has."""
        height, width = given.shape[-2:]
        require_room(self._attacks, width, height, self._device, self._parts)
        image = on_device(given, self._device)
        if given.dtype != torch.uint8:
            require_image(image)
        del given  # or a large image would be held twice
        with self._stopwatch.during("saving"):
            outcomes = self._journal.recall(image, target) if self._journal else {}
        for name in (CLEAN, *self._attacks):
            is_recalled = name in outcomes
            if not is_recalled:
                search = self._outcome(name, image, target)
                outcomes[name] = yield from self._clock.timed(name, search)
                if self._journal is not None:
                    with self._stopwatch.during("saving"):
                        self._journal.record(name, image, target, outcomes[name])
            self._progress.finish_outcome(name, outcomes[name].checks, recalled=is_recalled)
            if name in self._parts:  # so many pictures would fill the memory
                outcomes[name].attacked = None
            if name == CLEAN and self._split is not None and self._split.unlabelled:
                target = labelled(target, outcomes[CLEAN].detections, self._threshold)
            with self._stopwatch.during("metrics"):
                self._scoreboard.add(name, target, outcomes[name])
        result = ImageResult(image, target, outcomes)
        if self._folder is not None:
            with self._stopwatch.during("saving"):
                self._folder.consider(result)
        self._progress.finish_image()
        return result

    def _outcome(self, name: str, image: Tensor, target: Target) -> Search[Outcome]:
        """Attack an image, unless `name` is `clean`, and detect in it."""
        outcome = Outcome({})
        if name != CLEAN:
            run = yield from self._attacks[name].begin(
                self._detector,
                image,
                target,
                seed=self._seed,
                on_step=partial(self._count_gradient, name),
                on_query=partial(self._progress.step, name),
                probe_result=self._probe_result,
            )
            image = run.image
            outcome = Outcome({}, run.checks, run.progress, attacked=image)
        # A random detector is scored on draws that no attack has seen.
        draws = Draws(derive_seed(self._seed, "detect", image_number(target)), image.device)
        request = DetectionRequest(image, for_the_score=True, draws=draws)
        outcome.detections = yield request
        if request.redone:
            outcome.checks["float32_retries"] = outcome.checks.get("float32_retries", 0) + 1
        return outcome

    def _redo(self, name: str, index: int) -> Outcome:
        """Compute an outcome afresh, so that a stored journal can be checked against it."""

        def search() -> Search[Outcome]:
            image, target = yield from self._load(index)
            return (yield from self._outcome(name, image, target))

        return self._once_more(name, search())

    def _attack_again(self, name: str, image: Tensor, target: Target) -> Outcome:
        """The gallery needs the pixels of an image that came from the journal."""
        with self._stopwatch.during("attack"):
            return self._once_more(name, self._outcome(name, image, target))

    def _once_more(self, name: str, search: Search[Outcome]) -> Outcome:
        self._progress.expect_another_image(name)
        outcome: Outcome = self._batcher.run([search])[0]
        self._progress.finish_outcome(name, outcome.checks)
        return outcome
