"""The mAP of a test set in which each image occurs any number of times.

An image's matches don't depend on the other images, and copies don't change the order of the
scores. So the detections are matched and sorted once, and a resample only counts.
"""

import numpy as np

from mart.metrics.matches import Matches
from mart.metrics.precision_recall import precision_curves, running_counts
from mart.metrics.records import Array, Records, rows_of_groups


class Reweighting:
    """Gives what scoring the copies would give, ties included.

    COCO ranks a class's detections by score, then by image, then as they came. A block is a run
    of one class, score and image, so an image's copies repeat each of its blocks as a whole.
    """

    def __init__(self, records: Records, matches: Matches) -> None:
        is_object = records.is_object
        labels, self._object_classes = np.unique(
            records.truth_labels[is_object], return_inverse=True
        )
        self._object_images, self.class_count = records.truth_images()[is_object], len(labels)

        counts = np.isin(records.detection_labels, labels) & ~matches.ignored.all(axis=0)
        classes = np.searchsorted(labels, records.detection_labels)
        keys = np.stack([records.detection_images(), -records.detection_scores, classes])
        order = np.flatnonzero(counts)[np.lexsort(keys[:, counts])]
        begins_block = np.diff(keys[:, order], prepend=-1).any(axis=0)
        starts, blocks = np.flatnonzero(begins_block), np.cumsum(begins_block) - 1
        self._block_sizes = np.diff(starts, append=len(order))
        self._block_images = records.detection_images()[order[starts]]
        self._first_blocks = np.searchsorted(classes[order[starts]], np.arange(len(labels)))

        # Most detections match nothing at any IoU, and only push the others down the ranking.
        matched = np.flatnonzero((matches.hits | matches.ignored)[:, order].any(axis=0))
        self._hits = matches.hits[:, order[matched]]
        self._ignored = matches.ignored[:, order[matched]]
        self._classes = classes[order[matched]]
        self._places_in_block = matched - starts[blocks[matched]]
        self._matched_blocks, self._matched_sizes = np.unique(blocks[matched], return_counts=True)

    def class_scores(self, copies: Array) -> Array:
        """Give AP and AP at IoU 0.5 (2, classes) with `copies[i]` of image i.

        The classes are those with objects, by label. One with none in these copies gets NaN.
        """
        scores = np.full((2, self.class_count), np.nan)
        objects = np.bincount(
            self._object_classes, copies[self._object_images], self.class_count
        ).astype(int)
        if not objects.any():
            return scores
        rows, ranks = self._ranked(copies)
        classes, hits = self._classes[rows], self._hits.take(rows, axis=1)
        ranks = ranks - running_counts(self._ignored.take(rows, axis=1), classes)
        by_threshold = precision_curves(classes, hits, ranks, objects)[..., ::-1].mean(axis=2)
        scores[:, objects > 0] = by_threshold.mean(axis=0), by_threshold[0]
        return scores

    def _ranked(self, copies: Array) -> tuple[Array, Array]:
        """Give the matched detections' copies in order, and each one's rank in its class."""
        block_copies = copies[self._block_images]
        before = np.concatenate([[0], np.cumsum(block_copies * self._block_sizes)])
        repeats = block_copies[self._matched_blocks]
        taken = np.repeat(np.arange(len(repeats)), repeats)
        copy_numbers = np.arange(len(taken)) - (np.cumsum(repeats) - repeats)[taken]
        blocks = self._matched_blocks[taken]
        starts = before[blocks] + copy_numbers * self._block_sizes[blocks]
        rows = rows_of_groups(self._matched_sizes, taken)
        places = np.repeat(starts, self._matched_sizes[taken]) + self._places_in_block[rows]
        return rows, 1 + places - before[self._first_blocks][self._classes[rows]]
