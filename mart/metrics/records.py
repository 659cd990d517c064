"""The detections and truth of many images, as flat arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Records:
    """Rows are grouped by image, in the order of `image_ids`. Boxes are float64 xywh, as COCO's."""

    image_ids: Array
    detection_counts: Array
    detection_boxes: Array
    detection_scores: Array
    detection_labels: Array
    truth_counts: Array
    truth_boxes: Array
    truth_labels: Array
    truth_crowds: Array
    truth_areas: Array

    def __len__(self) -> int:
        return len(self.image_ids)

    def select(self, positions: Array) -> Self:
        """Take the images at these positions, in this order. A repeat counts as a new image."""
        detections = rows_of_groups(self.detection_counts, positions)
        truths = rows_of_groups(self.truth_counts, positions)
        return type(self)(
            image_ids=self.image_ids[positions],
            detection_counts=self.detection_counts[positions],
            detection_boxes=self.detection_boxes[detections],
            detection_scores=self.detection_scores[detections],
            detection_labels=self.detection_labels[detections],
            truth_counts=self.truth_counts[positions],
            truth_boxes=self.truth_boxes[truths],
            truth_labels=self.truth_labels[truths],
            truth_crowds=self.truth_crowds[truths],
            truth_areas=self.truth_areas[truths],
        )

    def with_detections(self, kept: Array) -> Self:
        """Keep the detections where `kept` is true, and all images."""
        return replace(
            self,
            detection_counts=np.bincount(self.detection_images()[kept], minlength=len(self)),
            detection_boxes=self.detection_boxes[kept],
            detection_scores=self.detection_scores[kept],
            detection_labels=self.detection_labels[kept],
        )

    def image_slices(self) -> Iterator[tuple[slice, slice]]:
        """Give each image's detection rows and truth rows."""
        return zip(_slices(self.detection_counts), _slices(self.truth_counts), strict=True)

    def detection_images(self) -> Array:
        """Give the position of each detection's image."""
        return np.repeat(np.arange(len(self)), self.detection_counts)

    def truth_images(self) -> Array:
        return np.repeat(np.arange(len(self)), self.truth_counts)

    def most_objects(self) -> int:
        """The boxes of the fullest image."""
        return int(self.truth_counts.max(initial=0))

    def labels(self) -> Array:
        return np.union1d(self.detection_labels, self.truth_labels)


def xywh_to_xyxy(boxes: Array) -> Array:
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1)


def _slices(counts: Array) -> list[slice]:
    ends = np.cumsum(counts)
    return [slice(end - count, end) for end, count in zip(ends, counts, strict=True)]


def rows_of_groups(counts: Array, positions: Array) -> Array:
    """Give the rows of the groups at `positions`, where groups of `counts` rows lie end to end."""
    starts = np.cumsum(counts) - counts
    taken = counts[positions]
    new_starts = np.cumsum(taken) - taken
    return np.repeat(starts[positions] - new_starts, taken) + np.arange(taken.sum())
