"""Before the first image: probe the detector, and fit the attacks that need it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mart.attacks.base import Attack
from mart.attacks.fitting import Advance, CalibrationSet, Checkpoints, FittedAttack, Result
from mart.attacks.probe.probing import LONGER_STEP, PROBED_IMAGES, agreed, probe
from mart.attacks.probe.result import ProbeResult
from mart.attacks.scene import Scene
from mart.attacks.search.batching import Batcher
from mart.attacks.search.requests import Search
from mart.boxes import learnable_target
from mart.distributed import from_rank_zero, gather_to_all, global_rank, world_size
from mart.errors import UserError
from mart.evaluation.splits import Split
from mart.evaluation.store.fit_files import FitFiles
from mart.evaluation.training_data import TrainingSamples
from mart.runtime.console import progress_bar
from mart.runtime.randomness import image_number
from mart.storage.checkpoints import tensors_sha256
from mart.storage.fingerprints import short_hash
from mart.types import Batch, Detector, Target

_CALIBRATION_IMAGES = 24


class CalibrationImages:
    """Implements `CalibrationSet` by evenly spaced images of a split. Use it on every rank.

    Args:
        load: Gives an image of the split on the device, with the truth that it is scored on.
    """

    def __init__(
        self,
        detector: Detector,
        split: Split,
        batcher: Batcher[Any],
        load: Callable[[int], Search[tuple[Tensor, Target]]],
    ) -> None:
        self._detector, self._split, self._batcher, self._load = detector, split, batcher, load
        count = min(len(split), _CALIBRATION_IMAGES)
        indices = np.linspace(0, len(split), count, endpoint=False, dtype=int)
        self._indices: list[int] = indices.tolist()

    def map(self, search: Callable[[Tensor, Target], Search[Result]]) -> list[Result]:
        own = [index for index in self._indices if index % world_size() == global_rank()]
        results = self._batcher.run([self._search_at(index, search) for index in own])
        by_index: dict[int, Result] = {}
        for share in gather_to_all(dict(zip(own, results, strict=True))):
            by_index |= share
        return [by_index[index] for index in self._indices]

    @cached_property
    def class_counts(self) -> list[int]:
        """Without labels, they are estimated from the clean detections in these images."""

        def labels_of(image: Tensor, target: Target) -> Search[list[int]]:
            yield from ()
            return learnable_target(target, image)["labels"].tolist()

        if not self._split.unlabelled:
            return torch.bincount(self._split.objects().labels).tolist()
        labels = torch.tensor([label for own in self.map(labels_of) for label in own]).long()
        return (labels.bincount() * len(self._split) // len(self._indices)).tolist()

    @cached_property
    def identity(self) -> str:
        """A hash of all that an attack can learn here, for the journal's key."""

        def contents(image: Tensor, target: Target) -> Search[tuple[str, int]]:
            yield from ()
            truth = {key: value for key, value in target.items() if isinstance(value, Tensor)}
            return tensors_sha256({"image": image, **truth}), image_number(target)

        return short_hash([self.class_counts, self.map(contents)])

    @cached_property
    def probe_result(self) -> ProbeResult:
        """One rank probes the first few of these images, so that all ranks act alike."""
        found = vars(self._probe()) if global_rank() == 0 else None
        return ProbeResult(**from_rank_zero(found))

    def _probe(self) -> ProbeResult:
        def examine(index: int, step_levels: int) -> Search[ProbeResult]:
            image, target = yield from self._load(index)
            return (yield from probe(self._detector, Scene(image, target), step_levels))

        indices: list[int] = []
        results: list[ProbeResult] = []
        for index in self._indices:
            (result,) = self._batcher.run([examine(index, 1)])
            if result.is_untried:
                continue
            indices.append(index)
            results.append(result)
            # An ordinary detector pays for one image only.
            is_ordinary = results[0].gradient in ("sound", "absent") and not results[0].random
            if is_ordinary or len(results) == PROBED_IMAGES:
                break
        if not results:
            return result
        if agreed(results).gradient != "useless":
            return agreed(results)
        # A longer step counts only if it works on every image, or luck would have two chances.
        retries = self._batcher.run([examine(index, LONGER_STEP) for index in indices])
        if any(each.gradient == "useless" for each in retries):
            return agreed(results)
        return agreed(retries)

    def _search_at(
        self, index: int, search: Callable[[Tensor, Target], Search[Result]]
    ) -> Search[Result]:
        image, target = yield from self._load(index)
        return (yield from search(image, target))


@dataclass(kw_only=True)
class EngineContext:
    """Implements `mart.attacks.fitting.FitContext` for one attack."""

    name: str
    detector: Detector
    device: torch.device
    seed: int
    batch_size: int
    probe_result: ProbeResult
    on_step: Callable[[], None] | None
    calibration_set: CalibrationSet
    checkpoints: Checkpoints | None
    training: TrainingSamples | None
    on_query: Callable[[], None] | None = None

    @property
    def training_set(self) -> TrainingSamples:
        if self.training is None:
            raise UserError(f"{self.name} must be fitted on training images, and there are none.")
        return self.training

    def training_batches(self, count: int) -> Iterator[Batch]:
        return self.training_set.batches(count)

    @contextmanager
    def progress(self, total: int, done: int = 0, unit: str = "step") -> Iterator[Advance]:
        shown = self.training is None or self.training.data.shows_progress
        with progress_bar(f"Fitting {self.name}", total, unit, shown=shown, initial=done) as bar:

            def advance(count: int = 1) -> None:
                bar.update(count)

            yield advance


def needs_calibration(attack: Attack) -> bool:
    """Whether the attack's pixels depend on the probe, or on a fit that is still to come."""
    return attack.needs.probe or (isinstance(attack, FittedAttack) and not attack.is_fitted)


def fit_attack(given: FittedAttack, context: EngineContext, files: FitFiles | None) -> FittedAttack:
    """Give a fitted copy, from the stored state if there is one. Call it on every rank."""
    attack, is_first_rank = copy.copy(given), global_rank() == 0
    stored = from_rank_zero(files.read_state() if files and is_first_rank else None)
    if stored:
        with suppress(KeyError, ValueError):  # the state is damaged, and is made again
            attack.load_state_dict(stored)

    if attack.fits_on == "calibration":
        if not attack.is_fitted:
            attack.fit_on(context)
    else:
        _fit_on_first_rank(attack, context)
        attack.load_state_dict(from_rank_zero(attack.state_dict() if is_first_rank else None))

    if files and is_first_rank:
        files.write_state(attack.state_dict())
    return attack


def _fit_on_first_rank(attack: FittedAttack, context: EngineContext) -> None:
    """One rank fits, so that the state doesn't depend on how many there are. The others wait."""
    if global_rank() == 0 and not attack.is_fitted:
        try:
            attack.fit_on(context)
        except UserError as error:
            from_rank_zero(str(error))  # so that they end with it too, and not on a lost connection
            raise
    refusal = from_rank_zero(None)
    if refusal is not None:
        raise UserError(refusal)
