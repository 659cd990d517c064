"""What a run folder says about a data set: its names, its ids and where it came from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mart.boxes import is_object
from mart.data import CocoDetection
from mart.metrics.records import Records
from mart.storage.results import SplitDescription
from mart.types import Target


class Split(ABC):
    """Images with their targets, each of which has its position as `index`."""

    class_names: Sequence[str | None]  # of the detector's labels 1, 2, ...; empty if unknown
    channels: int
    synthetic = False
    unlabelled = False
    warnings: Sequence[str] = ()  # what the data set said while it was built

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        """Give an image that is float or uint8."""

    @abstractmethod
    def file_name(self, index: int) -> str: ...

    @abstractmethod
    def own_id(self, index: int) -> int | str:
        """The id as the data spells it."""

    @abstractmethod
    def index_of(self, number: int) -> int:
        """The position of the image with this `image_number`."""

    @abstractmethod
    def categories(self, records: Records) -> dict[int, dict[str, Any]]:
        """The data's own `id` and `name`, by label."""

    @abstractmethod
    def describe(self) -> SplitDescription:
        """As `results.json` has it under `data`."""

    def object_labels(self) -> Tensor:
        """The labels of all objects, without the crowds and the difficult ones."""
        targets = (self[index][1] for index in range(len(self)))
        return torch.cat([target["labels"][is_object(target)] for target in targets])

    def lvis_lists(self, index: int) -> dict[str, list[Any]]:
        """What LVIS adds to an image's record, in the data's own category ids."""
        return {}

    def size(self, index: int) -> dict[str, int]:
        """The `width` and `height`, where they are known without reading the picture."""
        return {}

    def coco_results(self, records: Records) -> list[dict[str, Any]]:
        """List detections under the data's own ids. A class that it lacks has no place there."""
        categories = self.categories(records)
        ids = [self.own_id(self.index_of(number)) for number in records.image_ids.tolist()]
        rows = zip(
            np.repeat(np.arange(len(ids)), records.detection_counts).tolist(),
            records.detection_labels.tolist(),
            records.detection_boxes.tolist(),
            records.detection_scores.tolist(),
            strict=True,
        )
        return [
            {"image_id": ids[at], "category_id": categories[label]["id"], "bbox": box, "score": s}
            for at, label, box, s in rows
            if label in categories
        ]


class AnnotatedSplit(Split):
    """One of our own data sets, labelled for the detector."""

    def __init__(self, dataset: CocoDetection) -> None:
        self.dataset, self._source = dataset, dataset.annotations
        self.class_names, self.channels = dataset.class_names, dataset.channels
        self.synthetic, self.unlabelled = self._source.synthetic, dataset.unlabelled
        self.warnings = getattr(dataset, "warnings", ())  # a user's own class may have none

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        return smallest_form(self.dataset, index)

    def file_name(self, index: int) -> str:
        return str(self._source.file_names[index])

    def own_id(self, index: int) -> int | str:
        image_id: int | str = self._source.image_ids[index]
        return image_id

    def index_of(self, number: int) -> int:
        return int(np.searchsorted(self._source.image_numbers, number))

    def categories(self, records: Records) -> dict[int, dict[str, Any]]:
        by_label = self.dataset.categories_by_label
        return {label: {"id": each.id, "name": each.name} for label, each in by_label.items()}

    def object_labels(self) -> Tensor:
        counts = ~self._source.crowds & ~self._source.difficult
        return torch.from_numpy(self.dataset.box_labels()[counts])

    def lvis_lists(self, index: int) -> dict[str, list[Any]]:
        lists = self._source.lvis_lists[index] if self._source.lvis_lists else {}
        return {key: [self._source.categories[at].id for at in own] for key, own in lists.items()}

    def size(self, index: int) -> dict[str, int]:
        width, height = self._source.image_sizes[index].tolist()
        return {"width": width, "height": height} if width and height else {}

    def describe(self) -> SplitDescription:
        return SplitDescription(
            root=str(self.dataset.root),
            annotations=str(self._source.source),
            annotations_sha256=self._source.truth_sha256(),
            images=len(self),
            images_before_limit=self.dataset.images_before_limit,
            boxes=len(self._source.boxes),
            value_range=getattr(self.dataset, "value_range", None),
            synthetic=self.synthetic,
            unlabelled=self.unlabelled,
        )


def smallest_form(dataset: CocoDetection, index: int) -> tuple[Tensor, Target]:
    """Give an 8-bit image where that is the same picture as `dataset[index]`."""
    is_plain = type(dataset).__getitem__ is CocoDetection.__getitem__
    return dataset.stored(index) if is_plain else dataset[index]
