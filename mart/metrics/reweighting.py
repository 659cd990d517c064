"""The AP of a resampled test set, in which each image occurs any number of times.

An image's matches don't depend on the other images, and copies don't change the order of the
scores. So the detections are matched and sorted once, and a resample only counts.
"""

import numpy as np

from mart.metrics.matches import Matches
from mart.metrics.precision_recall import average_precisions, running_counts
from mart.metrics.records import Array, Records, rows_of_groups

_VALUES_AT_ONCE = 200_000  # in the arrays of the resamples that are counted together


class Reweighting:
    """Gives the APs that copying the images and scoring the copies would give, ties included.

    COCO ranks a class's detections by score, then by image, then in the order they came. A *block*
    is a run of detections with one class, score and image. The copies of an image therefore repeat
    each of its blocks as a whole, and a detection's rank follows from the sizes of the blocks.

    Attributes:
        class_count: The classes that have objects. Results list them by rising label.
        batch_size: How many resamples `class_scores` takes at a time without much memory.
    """

    def __init__(self, records: Records, matches: Matches) -> None:
        is_object = records.is_object
        labels, self._object_classes = np.unique(
            records.truth_labels[is_object], return_inverse=True
        )
        self._object_images = records.truth_images()[is_object]
        self.class_count = len(labels)

        counted = np.isin(records.detection_labels, labels) & ~matches.ignored.all(axis=0)
        classes = np.searchsorted(labels, records.detection_labels)
        keys = np.stack([records.detection_images(), -records.detection_scores, classes])
        order = np.flatnonzero(counted)[np.lexsort(keys[:, counted])]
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

        per_threshold = len(labels) + len(self._object_images) + len(matched)
        per_resample = 1 + len(records) + len(starts) + len(matches.hits) * per_threshold
        self.batch_size = max(_VALUES_AT_ONCE // per_resample, 1)

    def class_scores(self, copies: Array) -> Array:
        """Give (R, 2, classes): each class's AP, and its AP at an IoU of 0.5.

        `copies` (R, images) says how often each of R resamples holds each image. A class without
        an object in a resample gets NaN there.
        """
        resamples = len(copies)
        # The resamples are counted together, as if each had classes of its own.
        first_classes = self.class_count * np.arange(resamples)
        objects = np.bincount(
            (first_classes[:, None] + self._object_classes).ravel(),
            weights=copies[:, self._object_images].ravel(),
            minlength=resamples * self.class_count,
        ).astype(int)
        if not objects.any():
            return np.full((resamples, 2, self.class_count), np.nan)
        owners, rows, ranks = self._ranked(copies)
        classes = first_classes[owners] + self._classes[rows]
        ranks = ranks - running_counts(self._ignored.take(rows, axis=1), classes)
        by_threshold = average_precisions(classes, self._hits.take(rows, axis=1), ranks, objects)
        both = np.stack([by_threshold.mean(axis=0), by_threshold[0]])
        both[:, objects == 0] = np.nan
        return both.reshape(2, resamples, self.class_count).swapaxes(0, 1)

    def _ranked(self, copies: Array) -> tuple[Array, Array, Array]:
        """List the copies of the matched detections, by resample, class and rank.

        Returns:
            For each copy: its resample, the matched detection that it copies, and its rank from 1
            among all detections of its class.
        """
        block_copies = copies[:, self._block_images]
        detections_before = np.zeros((len(copies), len(self._block_sizes) + 1), dtype=int)
        np.cumsum(block_copies * self._block_sizes, axis=1, out=detections_before[:, 1:])

        # One entry for each copy of a block that holds a matched detection.
        repeats = block_copies[:, self._matched_blocks].ravel()
        taken = np.repeat(np.arange(len(repeats)), repeats)
        copy_numbers = np.arange(len(taken)) - (np.cumsum(repeats) - repeats)[taken]
        owners, taken = np.divmod(taken, max(len(self._matched_blocks), 1))
        blocks = self._matched_blocks[taken]
        starts = detections_before[owners, blocks] + copy_numbers * self._block_sizes[blocks]

        # One entry for each matched detection in those.
        rows, sizes = rows_of_groups(self._matched_sizes, taken), self._matched_sizes[taken]
        owners = np.repeat(owners, sizes)
        places = np.repeat(starts, sizes) + self._places_in_block[rows]
        class_starts = detections_before[:, self._first_blocks][owners, self._classes[rows]]
        return owners, rows, 1 + places - class_starts
