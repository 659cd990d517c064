"""What every detection metric does: collect on each rank, then score once."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mart.boxes import possible_areas
from mart.distributed import gather_states
from mart.metrics.batches import batch_states, concatenate
from mart.metrics.records import Records
from mart.runtime.compat import Metric
from mart.types import Detections, Target

# Figures by key. A nested mapping, such as `map_per_class`, has one for each of its own keys.
Scores: TypeAlias = dict[str, float | dict[str, float]]

# Each state's dtype once gathered, and its shape when it has no rows. Checkpoints store the
# states under these names, which are those of `Records` and two flags that `_to_records` resolves.
_STATES: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
    "image_ids": (torch.int64, (0,)),
    "has_id": (torch.bool, (0,)),
    "detection_counts": (torch.int64, (0,)),
    "detection_boxes": (torch.float64, (0, 4)),
    "detection_scores": (torch.float64, (0,)),
    "detection_labels": (torch.int64, (0,)),
    "detection_excused": (torch.bool, (0,)),
    "truth_counts": (torch.int64, (0,)),
    "truth_boxes": (torch.float64, (0, 4)),
    "truth_is_xywh": (torch.bool, (0,)),
    "truth_labels": (torch.int64, (0,)),
    "truth_crowds": (torch.bool, (0,)),
    "truth_difficult": (torch.bool, (0,)),
    "truth_areas": (torch.float64, (0,)),
}


class DetectionMetric(Metric):
    """Keeps detections and truth; a subclass says how to `score` them.

    Args:
        class_names: Names by label, for the per-class figures. Each of them always gets a figure.
            Without names, every label that occurs does, under its number.
        process_group: The ranks to gather from; all by default.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    def __init__(
        self,
        *,
        class_names: Mapping[int, str] | None = None,
        process_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(process_group=process_group)
        self.class_names = None if class_names is None else dict(class_names)
        for name in _STATES:
            self.add_state(name, default=[], dist_reduce_fx="cat")

    @abstractmethod
    def score(self, records: Records) -> Scores:
        """Give nested figures as floats, NaN where undefined."""

    def update(self, preds: Sequence[Detections], targets: Sequence[Target]) -> None:
        """Keep a copy of each image's tensors. Nothing is read back from the device.

        Args:
            preds: Per image, `boxes` (N, 4) xyxy, `scores` (N,) and `labels` (N,).
            targets: Per image, `boxes` (M, 4) xyxy and `labels` (M,). Optionally `iscrowd` (M,);
                `area` (M,); `bbox` (M, 4), the same boxes as the annotation file's xywh; and
                `image_id`, with which an image counts once however often it comes. VOC's
                `difficult` (M,), and LVIS's `neg_category_ids` and `not_exhaustive_category_ids`
                as lists of labels, bring those data sets' rules.
        """
        if len(preds) != len(targets):
            raise ValueError(f"There are {len(preds)} predictions for {len(targets)} targets.")
        if preds:
            self.add_local_states(batch_states(preds, targets))

    def compact(self) -> None:
        """Join the updates so far into a few tensors, at a constant cost for each on average.

        Small tensors that live long each pin a freed block of the heap, often an image's worth.
        """
        # As in a binary counter, the last two parts are joined while they are equally large.
        ids = self.image_ids
        while len(ids) > 1 and len(ids[-2]) <= len(ids[-1]):
            for name in _STATES:
                parts = getattr(self, name)
                parts[-2:] = [concatenate(parts[-2:])]

    def compute(self) -> dict[str, Tensor | dict[str, Tensor]]:
        """Give the figures as float64 tensors, the same on every rank."""
        return _as_tensors(self.share_score(self.gather()))

    def sync(self, *_arguments: object, **_options: object) -> None:
        """Do nothing: torchmetrics' own sync aborts on uneven shards, so `gather` replaces it."""

    def local_states(self) -> dict[str, Tensor]:
        """This rank's states on the CPU, one tensor each."""
        states = {}
        for name, (dtype, empty_shape) in _STATES.items():
            parts = [part.cpu() for part in getattr(self, name)]
            states[name] = torch.cat(parts) if parts else torch.empty(empty_shape, dtype=dtype)
        return states

    def add_local_states(self, states: Mapping[str, Tensor]) -> None:
        """Take back what `local_states` gave."""
        for name in _STATES:
            getattr(self, name).append(states[name])

    def gather(self) -> Records | None:
        """Give the group's first rank all images, once each and by id; None to the others."""
        first_rank = 0
        if self.process_group is not None:
            first_rank = torch.distributed.get_global_rank(self.process_group, 0)
        ranks = gather_states(self.local_states(), rank=first_rank, group=self.process_group)
        return None if ranks is None else _to_records(ranks)

    def share_score(self, records: Records | None) -> Scores:
        """Score on the rank that holds the records, and give every rank the result."""
        outcome: Scores | str | None = None
        if records is not None:
            try:
                _require_finite(records)
                outcome = self.score(records)
            except ValueError as error:
                outcome = str(error)  # raised on every rank below, or the others would wait
        outcomes = gather_states(outcome, group=self.process_group)
        assert outcomes is not None
        if isinstance(outcomes[0], str):
            raise ValueError(outcomes[0])
        return dict(outcomes[0])

    def by_class_name(self, values: Mapping[int, float]) -> dict[str, float]:
        """Key per-label values by class name, with NaN for the classes that have none."""
        names = self.class_names or {label: str(label) for label in values}
        if len(set(names.values())) < len(names):
            raise ValueError(f"Two labels share a name in class_names={names}.")
        return {name: values.get(label, float("nan")) for label, name in names.items()}


def _to_records(ranks: list[dict[str, Tensor]]) -> Records:
    """Join the ranks' states, turn the boxes into xywh, and keep each image with an id once."""
    arrays = {
        name: torch.cat([states.pop(name).to(dtype) for states in ranks]).numpy()
        for name, (dtype, _) in _STATES.items()
    }
    has_id, is_xywh = arrays.pop("has_id"), arrays.pop("truth_is_xywh")
    found, true, areas = arrays["detection_boxes"], arrays["truth_boxes"], arrays["truth_areas"]
    found[:, 2:] -= found[:, :2]
    true[~is_xywh, 2:] -= true[~is_xywh, :2]
    arrays["truth_areas"] = possible_areas(areas, true)

    # Score ties are broken by image order, so it must not depend on the sharding.
    named = np.flatnonzero(has_id)
    _, first = np.unique(arrays["image_ids"][named], return_index=True)
    return Records(**arrays).select(np.concatenate([named[first], np.flatnonzero(~has_id)]))


def _require_finite(records: Records) -> None:
    for values, counts, kind in (
        (records.detection_boxes, records.detection_counts, "detected box"),
        (records.detection_scores[:, None], records.detection_counts, "score"),
        (records.truth_boxes, records.truth_counts, "true box"),
    ):
        if not np.isfinite(values).all():
            row = np.argmin(np.isfinite(values).all(axis=1))
            image_id = np.repeat(records.image_ids, counts)[row]
            raise ValueError(f"Image {image_id} has a {kind} that is not finite: {values[row]}.")


def _as_tensors(scores: Mapping[str, object]) -> dict[str, Any]:
    """Keep the nesting, however deep a subclass has made it."""
    tensors: dict[str, Any] = {}
    for key, value in scores.items():
        if isinstance(value, Mapping):
            tensors[key] = _as_tensors(value)
        else:
            tensors[key] = torch.tensor(value, dtype=torch.float64)
    return tensors
