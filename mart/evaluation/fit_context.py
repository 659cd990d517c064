"""Probe the detector, and let attacks study a split before they start on it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mart.attacks.probe.probing import LONGER_STEP, PROBED_IMAGES, agreed, probe
from mart.attacks.probe.result import ProbeResult
from mart.attacks.scene import Scene
from mart.attacks.search.batching import Batcher
from mart.attacks.search.requests import Search
from mart.boxes import learnable_target
from mart.distributed import from_rank_zero, gather_to_all, global_rank, world_size
from mart.evaluation.splits import Split
from mart.runtime.isolation import image_number
from mart.storage.checkpoints import tensors_sha256
from mart.storage.fingerprints import short_hash
from mart.types import Target

_PILOT_IMAGES = 24


class SplitContext:
    """Implements `mart.attacks.fitting.FitContext`. Use it on every rank.

    Args:
        load: Gives an image of the split on the device, with the truth that it is scored on.
    """

    def __init__(
        self,
        detector: Any,
        split: Split,
        batcher: Batcher[Any],
        load: Callable[[int], Search[tuple[Tensor, Target]]],
        on_step: Callable[[], None] | None = None,
    ) -> None:
        self.on_step = on_step
        self._detector, self._split, self._batcher, self._load = detector, split, batcher, load
        count = min(len(split), _PILOT_IMAGES)
        self.pilots_all = count == len(split)
        self._sample: list[int] = np.linspace(0, len(split), count, False, dtype=int).tolist()

    @cached_property
    def probe_result(self) -> ProbeResult:
        return ProbeResult(**from_rank_zero(vars(self._probe()) if global_rank() == 0 else None))

    def _probe(self) -> ProbeResult:
        def examine(index: int, step_levels: int) -> Search[ProbeResult]:
            scene = Scene(*(yield from self._load(index)))
            return (yield from probe(self._detector, scene, step_levels))

        found, indices = list[ProbeResult](), self._sample[:PROBED_IMAGES]
        for index in indices:
            found += self._batcher.run([examine(index, 1)])
            if found[0].gradient in ("sound", "absent") and not found[0].random:
                break  # an ordinary detector pays for one image only
        if agreed(found).gradient != "useless":
            return agreed(found)
        # Every image must agree to a second opinion, or luck would have two chances.
        again = self._batcher.run([examine(index, LONGER_STEP) for index in indices])
        return agreed(found if any(each.gradient == "useless" for each in again) else again)

    def class_counts(self) -> list[int]:
        return self._class_counts

    @cached_property
    def _class_counts(self) -> list[int]:
        def labels(image: Tensor, target: Target) -> Search[list[int]]:
            yield from ()
            return learnable_target(target, image)["labels"].tolist()

        if not self._split.unlabelled:
            return torch.bincount(self._split.object_labels()).tolist()
        sampled = torch.tensor([each for own in self.pilot(labels) for each in own]).long()
        return (sampled.bincount() * len(self._split) // len(self._sample)).tolist()

    @cached_property
    def identity(self) -> str:
        """Changes whenever an attack's plan may."""

        def contents(image: Tensor, target: Target) -> Search[list[Any]]:
            yield from ()
            truth = {key: value for key, value in target.items() if isinstance(value, Tensor)}
            return [tensors_sha256({"image": image, **truth}), image_number(target)]

        return short_hash([self.class_counts(), self.pilot(contents)])

    def pilot(self, search: Callable[[Tensor, Target], Search[Any]]) -> list[Any]:
        def whole(index: int) -> Search[Any]:
            return (yield from search(*(yield from self._load(index))))

        own = [index for index in self._sample if index % world_size() == global_rank()]
        results = dict(zip(own, self._batcher.run(map(whole, own)), strict=True))
        results = {index: each for rank in gather_to_all(results) for index, each in rank.items()}
        return [results[index] for index in self._sample]
