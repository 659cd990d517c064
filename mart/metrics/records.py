"""The detections and truth of many images, as flat arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from mart.boxes import difficult_overlaps
from mart.types import Target

Array = NDArray[Any]


@dataclass(frozen=True)
class Records:
    """What a metric has gathered: I images, with N detections and M rows of truth in all.

    Rows are grouped by image, in the order of `image_ids`. Boxes are float64 xywh, as COCO's.

    Attributes:
        image_ids: (I,).
        detection_counts, truth_counts: (I,), how many rows each image has.
        detection_boxes, detection_scores, detection_labels: (N, 4), (N,) and (N,).
        detection_excused: (N,) bool. By LVIS's rules, it is ignored where it would be false.
        truth_boxes, truth_labels: (M, 4) and (M,).
        truth_crowds: (M,) bool. It is a region of many objects, in which nothing is false.
        truth_difficult: (M,) bool. By VOC's rules, it counts neither as found nor as missed.
        truth_areas: (M,) in pixels, which decide between small, medium and large.
    """

    image_ids: Array
    detection_counts: Array
    detection_boxes: Array
    detection_scores: Array
    detection_labels: Array
    detection_excused: Array
    truth_counts: Array
    truth_boxes: Array
    truth_labels: Array
    truth_crowds: Array
    truth_difficult: Array
    truth_areas: Array

    def __len__(self) -> int:
        return len(self.image_ids)

    @property
    def is_object(self) -> Array:
        """For each row of the truth, whether a detector must find it."""
        return np.asarray(~self.truth_crowds & ~self.truth_difficult)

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
            detection_excused=self.detection_excused[detections],
            truth_counts=self.truth_counts[positions],
            truth_boxes=self.truth_boxes[truths],
            truth_labels=self.truth_labels[truths],
            truth_crowds=self.truth_crowds[truths],
            truth_difficult=self.truth_difficult[truths],
            truth_areas=self.truth_areas[truths],
        )

    def with_detections(self, kept: Array) -> Self:
        """Keep the detections where `kept` is true, and all images."""
        return replace(
            self,
            detection_counts=self.detections_by_image(kept),
            detection_boxes=self.detection_boxes[kept],
            detection_scores=self.detection_scores[kept],
            detection_labels=self.detection_labels[kept],
            detection_excused=self.detection_excused[kept],
        )

    def difficult_overlaps(self) -> Array:
        """Give each detection's IoU with its best object, or 0 unless that one is difficult."""
        overlaps = np.zeros(len(self.detection_labels))
        for found, true in self.image_slices():
            if self.truth_difficult[true].any():
                truth: Target = {
                    "boxes": torch.from_numpy(xywh_to_xyxy(self.truth_boxes[true])),
                    "labels": torch.from_numpy(self.truth_labels[true]),
                    "difficult": torch.from_numpy(self.truth_difficult[true]),
                }
                boxes = torch.from_numpy(xywh_to_xyxy(self.detection_boxes[found]))
                labels = torch.from_numpy(self.detection_labels[found])
                overlaps[found] = difficult_overlaps(boxes, labels, truth).numpy()
        return overlaps

    def without_difficult(self) -> Self:
        """Leave out the difficult objects, and the detections on them at an IoU of 0.5."""
        if not self.truth_difficult.any():
            return self
        kept = ~self.truth_difficult
        return replace(
            self.with_detections(self.difficult_overlaps() < 0.5),
            truth_counts=self.truths_by_image(kept),
            truth_boxes=self.truth_boxes[kept],
            truth_labels=self.truth_labels[kept],
            truth_crowds=self.truth_crowds[kept],
            truth_difficult=self.truth_difficult[kept],
            truth_areas=self.truth_areas[kept],
        )

    def image_slices(self) -> Iterator[tuple[slice, slice]]:
        """Give each image's detection rows and truth rows."""
        return zip(_slices(self.detection_counts), _slices(self.truth_counts), strict=True)

    def detection_images(self) -> Array:
        """Give the position of each detection's image."""
        return np.repeat(np.arange(len(self)), self.detection_counts)

    def truth_images(self) -> Array:
        """Give the position of each true box's image."""
        return np.repeat(np.arange(len(self)), self.truth_counts)

    def detections_by_image(self, flags: Array) -> Array:
        """Give (I,): how many of each image's detections are flagged in `flags` (N,)."""
        return np.bincount(self.detection_images()[flags], minlength=len(self))

    def truths_by_image(self, flags: Array) -> Array:
        """Give (I,): how many of each image's rows of truth are flagged in `flags` (M,)."""
        return np.bincount(self.truth_images()[flags], minlength=len(self))

    def most_objects(self) -> int:
        """Count the true boxes of the fullest image."""
        return int(self.truth_counts.max(initial=0))

    def labels(self) -> Array:
        """Give every label of the detections or the truth once, in rising order."""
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
