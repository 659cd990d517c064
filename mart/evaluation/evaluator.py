"""Score images clean and under each attack."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from mart.attacks import Attack
from mart.attacks.fitting import Plans
from mart.attacks.footprint import require_room
from mart.attacks.search.batching import Batcher
from mart.attacks.search.best_iterate import as_truth
from mart.attacks.search.requests import DetectionRequest, Search
from mart.detectors.verification import ordinary_picture, verify
from mart.distributed import global_rank, world_size
from mart.evaluation.fit_context import SplitContext
from mart.evaluation.guesses.box_format import require_pixel_boxes
from mart.evaluation.parts import is_part
from mart.evaluation.scoreboard import ImageResult, Outcome, Scoreboard
from mart.evaluation.splits import Split
from mart.evaluation.store.folder import RunFolder
from mart.pixels import on_device, require_image
from mart.runtime.isolation import Draws, derive_seed, image_number
from mart.runtime.stopwatch import Stopwatch
from mart.types import CLEAN, RULE_KEYS, Batch, Figures, Target

_TRUTH_KEYS = ("bbox", "area", "iscrowd", *RULE_KEYS)


class OutcomeStore(Protocol):
    """Keeps finished test images, so that an interrupted run need not attack them again."""

    def recall(self, image: Tensor, target: Target) -> dict[str, Outcome]: ...

    def record(self, name: str, image: Tensor, target: Target, outcome: Outcome) -> None: ...


class Evaluator:
    """One pass over a split: `process` each batch, then `finish`. Make it on every rank.

    Each image has its own seeds and searches, so no figure depends on batches, ranks or a kill,
    beyond the rounding of shared passes. Call it under autocast for half precision.

    Args:
        batch_size: The images that share a detector pass; see `Batcher`.
        split: All the images that will come. With it, the detector is probed, and an attack may
            study the set first. A `folder` has its own.
        folder: Where a test keeps its journal, images and predictions.
        on_step: Called after each gradient of an attack.
    """

    def __init__(
        self,
        detector: Any,
        attacks: Mapping[str, Attack],
        scoreboard: Scoreboard,
        *,
        device: torch.device,
        seed: int = 0,
        batch_size: int | None = None,
        split: Split | None = None,
        folder: RunFolder | None = None,
        stopwatch: Stopwatch | None = None,
        on_step: Callable[[], None] | None = None,
    ) -> None:
        if folder is not None:
            verify(detector, ordinary_picture(folder.split))
        for attack in attacks.values():
            attack.require_suitable(detector)
        self._detector, self._attacks, self._scoreboard = detector, attacks, scoreboard
        self._device, self._seed, self._on_step = device, seed, on_step
        self._stopwatch = stopwatch or Stopwatch()
        self._batcher = Batcher[Any](detector, device, batch_size, self._stopwatch)
        self._position = global_rank()
        self._folder = folder
        self._split = folder.split if folder else split
        self.journal: OutcomeStore | None = None
        if folder is not None:
            with self._stopwatch.during("model"):
                require_pixel_boxes(detector, folder.split, self._batcher, device)
        context = None
        with self._stopwatch.during("attack"):
            if self._split and any(attack.needs.probe for attack in attacks.values()):
                context = SplitContext(detector, self._split, self._batcher, self._load, on_step)
            self._probe_result = scoreboard.probe_result = context.probe_result if context else None
        if folder is not None:
            with self._stopwatch.during("saving"):
                self.journal = folder.open(detector, seed, device, context, self._redo)
            with self._stopwatch.during("attack"):
                folder.fit_universal_attacks(detector, seed, device, self._probe_result)
        with self._stopwatch.during("attack"):
            self._attacks = {name: self._planned(name, context) for name in attacks}
        scoreboard.descriptions = {name: each.describe() for name, each in self._attacks.items()}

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
        with self._stopwatch.during("metrics"):
            figures = self._scoreboard.close()
        if self._folder is not None:
            with self._stopwatch.during("saving"):
                self._folder.close(self._scoreboard, self._attack_again)
        return figures

    def _planned(self, name: str, context: SplitContext | None) -> Attack:
        attack = self._attacks[name]
        if context is None:
            return attack
        attack = attack.adapted(context.probe_result)  # so that its description says what it took
        if not isinstance(attack, Plans):
            return attack
        plan = self._folder.stored_plan(name) if self._folder else []
        kept = self._folder.kept_rounds(name) if self._folder else None
        attack = attack.planned(context, plan, self._detector, self._seed, kept)
        if self._folder is not None:
            self._folder.store_plan(name, plan)
        return attack

    def _load(self, index: int) -> Search[tuple[Tensor, Target]]:
        assert self._split is not None
        stored, target = self._split[index]
        image = on_device(stored, self._device)
        require_image(image)
        if self._split.unlabelled:
            target = _labelled(target, (yield from self._outcome(CLEAN, image, target)))
        return image, target

    def _score(self, given: Tensor, target: Target) -> Search[ImageResult]:
        require_room(self._attacks, given.shape[-1], given.shape[-2], self._device)
        image = on_device(given, self._device)
        if given.dtype != torch.uint8:
            require_image(image)
        del given
        with self._stopwatch.during("saving"):
            outcomes = self.journal.recall(image, target) if self.journal else {}
        for name in (CLEAN, *self._attacks):
            if name not in outcomes:
                outcomes[name] = yield from self._outcome(name, image, target)
                if self.journal:
                    with self._stopwatch.during("saving"):
                        self.journal.record(name, image, target, outcomes[name])
            if is_part(name):  # so many pictures would fill the memory
                outcomes[name].attacked = None
            if name == CLEAN and self._split is not None and self._split.unlabelled:
                target = _labelled(target, outcomes[CLEAN])
            with self._stopwatch.during("metrics"):
                self._scoreboard.add(name, target, outcomes[name])
        result = ImageResult(image, target, outcomes)
        if self._folder is not None:
            with self._stopwatch.during("saving"):
                self._folder.consider(result)
        return result

    def _outcome(self, name: str, image: Tensor, target: Target) -> Search[Outcome]:
        outcome = Outcome({})
        if name != CLEAN:
            run = yield from self._attacks[name].begin(
                self._detector,
                image,
                target,
                seed=self._seed,
                on_step=self._on_step,
                probe_result=self._probe_result,
            )
            image, outcome = run.image, Outcome({}, run.checks, run.progress, run.image)
        # A random detector is scored on draws that no attack has seen.
        draws = Draws(derive_seed(self._seed, "detect", image_number(target)), image.device)
        request = DetectionRequest(image, for_the_score=True, draws=draws)
        outcome.detections = yield request
        if request.redone:
            outcome.checks["float32_retries"] = outcome.checks.get("float32_retries", 0) + 1
        return outcome

    def _redo(self, name: str, index: int) -> Outcome:
        def search() -> Search[Outcome]:
            return (yield from self._outcome(name, *(yield from self._load(index))))

        outcome: Outcome = self._batcher.run([search()])[0]
        return outcome

    def _attack_again(self, name: str, image: Tensor, target: Target) -> Outcome:
        with self._stopwatch.during("attack"):
            outcome: Outcome = self._batcher.run([self._outcome(name, image, target)])[0]
        return outcome


def _labelled(target: Target, clean: Outcome) -> Target:
    """Let the confident clean detections stand in for the truth."""
    rest: Any = {key: value for key, value in target.items() if key not in _TRUTH_KEYS}
    labelled: Target = rest | as_truth(clean.detections)
    return labelled
