"""A data set as the engine sees it.

The engine works with the detector's labels, and with the position of each image. A `Split` leads
back from those to the data's own file names and ids, under which a run folder stores its results.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from mart.boxes import is_object
from mart.data import CocoDetection
from mart.data.checks.overlap import Picture
from mart.metrics.records import Records
from mart.pixels import on_device, to_levels
from mart.storage.checkpoints import tensors_sha256
from mart.storage.files import file_sha256
from mart.storage.fingerprints import short_hash
from mart.storage.results import SplitDescription
from mart.types import Target


class CocoCategory(TypedDict):
    id: int | str
    name: str


class CocoResult(TypedDict):
    """One detection in COCO's format for results. The box is xywh, in pixels."""

    image_id: int | str
    category_id: int | str
    bbox: list[float]
    score: float


class Objects(NamedTuple):
    """The objects of all images in their order, without the crowds and the difficult ones."""

    boxes: Tensor  # (M, 4) as xyxy
    labels: Tensor  # (M,)
    counts: list[int]  # by image


class Digest(NamedTuple):
    """Two hashes of one image."""

    colours: str  # as 8-bit levels, and so the same in whichever form the data gives them
    sample: str  # with its depth, and every tensor of its target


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
        """Give an image (C, H, W), as uint8 or as floats from 0 to 1, and its target."""

    @abstractmethod
    def file_name(self, index: int) -> str: ...

    @abstractmethod
    def own_id(self, index: int) -> int | str:
        """The id as the data spells it."""

    @abstractmethod
    def index_of(self, number: int) -> int:
        """The position of the image with this `image_number`."""

    @abstractmethod
    def categories(self, records: Records) -> dict[int, CocoCategory]:
        """The data's own `id` and `name`, by label."""

    @abstractmethod
    def describe(self) -> SplitDescription:
        """As `results.json` has it under `data`."""

    def objects(self) -> Objects:
        return objects_of(self[index][1] for index in range(len(self)))

    def files(self) -> list[Picture]:
        """Where each picture is stored; empty if that is not known."""
        return []

    @cached_property
    def digests(self) -> list[Digest]:
        """Those of each image. It takes a pass over the data."""
        return [_digest(*self[index]) for index in range(len(self))]

    def content_hash(self) -> str:
        """A hash that changes when a picture or its truth does."""
        return short_hash([each.sample for each in self.digests])

    def lvis_lists(self, index: int) -> Mapping[str, Sequence[int | str]]:
        """What LVIS adds to an image's record, in the data's own category ids."""
        return {}

    def size(self, index: int) -> dict[str, int]:
        """The `width` and `height`, where they are known without reading the picture."""
        return {}

    def coco_results(self, records: Records) -> list[CocoResult]:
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
            CocoResult(image_id=ids[at], category_id=categories[label]["id"], bbox=box, score=score)
            for at, label, box, score in rows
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
        # 8-bit images are smaller, but a subclass may give other pictures than those stored.
        return self.dataset.stored(index) if self.is_as_stored else self.dataset[index]

    @property
    def is_as_stored(self) -> bool:
        return type(self.dataset).__getitem__ is CocoDetection.__getitem__

    def file_name(self, index: int) -> str:
        return str(self._source.file_names[index])

    def own_id(self, index: int) -> int | str:
        image_id: int | str = self._source.image_ids[index]
        return image_id

    def index_of(self, number: int) -> int:
        return int(np.searchsorted(self._source.image_numbers, number))

    def categories(self, records: Records) -> dict[int, CocoCategory]:
        by_label = self.dataset.categories_by_label
        return {label: {"id": each.id, "name": each.name} for label, each in by_label.items()}

    def objects(self) -> Objects:
        if not isinstance(self.dataset, CocoDetection):
            return super().objects()
        is_counted = ~self._source.crowds & ~self._source.difficult
        bbox = torch.from_numpy(self._source.boxes[is_counted])
        counted_before = np.concatenate([[0], np.cumsum(is_counted)])
        return Objects(
            boxes=torch.cat([bbox[:, :2], bbox[:, :2] + bbox[:, 2:]], dim=1).float(),
            labels=torch.from_numpy(self.dataset.box_labels()[is_counted]),
            counts=np.diff(counted_before[self._source.first_box]).tolist(),
        )

    def files(self) -> list[Picture]:
        if not isinstance(self.dataset, CocoDetection):  # a user's own class need not have any
            return []
        path, frame = self.dataset.picture_path, self._source.frame
        return [Picture(path(index), frame(index)) for index in range(len(self))]

    def content_hash(self) -> str:
        if not self.is_as_stored or self.channels > 3:
            return super().content_hash()
        # Hashing the files of a large set is far quicker than decoding them.
        files = [(file_sha256(path), frame) for path, frame in self.files()]
        labels = tensors_sha256({"labels": torch.from_numpy(self.dataset.box_labels())})
        return short_hash([files, self.dataset.value_range, self._source.truth_sha256(), labels])

    def lvis_lists(self, index: int) -> Mapping[str, Sequence[int | str]]:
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


def objects_of(targets: Iterable[Target]) -> Objects:
    boxes, labels = [], []
    for target in targets:
        is_counted = is_object(target)
        boxes.append(target["boxes"].reshape(-1, 4)[is_counted].float())
        labels.append(target["labels"][is_counted])
    return Objects(torch.cat(boxes), torch.cat(labels), [len(own) for own in labels])


def _digest(stored: Tensor, target: Target) -> Digest:
    image = on_device(stored, torch.device("cpu"))
    truth = {key: value for key, value in target.items() if isinstance(value, Tensor)}
    return Digest(
        colours=tensors_sha256({"colours": to_levels(image[:3])}),
        sample=tensors_sha256({"image": image, **truth}),
    )
