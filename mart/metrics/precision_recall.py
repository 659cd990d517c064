"""COCO's average precision, from detections that are already matched.

hotcoco gives the reported mAP, but it matches every box anew. The bootstrap and the attack
`standard` score thousands of variants of one test set, and so they count the same curves here.
"""

import numpy as np

from mart.metrics.records import Array

RECALLS = np.linspace(0, 1, 101)


def map_of_hits(labels: Array, scores: Array, hits: Array, object_labels: Array) -> float:
    """Give the mAP of a set of images, or 0 if it has no objects.

    Args:
        labels, scores: (N,) for all detections. Only the order of the scores matters.
        hits: (N, T) bool, whether each detection is true at each of T IoU thresholds.
        object_labels: (M,) for all objects.
    """
    known, objects = np.unique(object_labels, return_counts=True)
    counted = np.flatnonzero(np.isin(labels, known))
    if not counted.size:
        return 0.0
    order = counted[np.lexsort([-scores[counted], labels[counted]])]
    classes = np.searchsorted(known, labels[order])
    ranks = 1 + np.arange(len(order)) - np.searchsorted(classes, classes)
    return float(precision_curves(classes, hits[order].T, ranks, objects).mean())


def precision_curves(classes: Array, hits: Array, ranks: Array, objects: Array) -> Array:
    """Give the interpolated precision at the recalls 0, 0.01, ... 1, whose mean is the AP.

    The precision at a recall is the best that the detector reaches at that recall or a higher one.

    Args:
        classes: (N,), each detection's position in `objects`. The detections are sorted by this,
            and then by falling score. Those that are never true may be left out.
        hits: (T, N) bool, whether it is true at each of T IoU thresholds.
        ranks: (N,) or (T, N), its rank from 1 among all detections of its class that count.
        objects: (K,), each class's count of objects.

    Returns:
        (T, classes that have objects, 101).
    """
    found = running_counts(hits, classes)[hits]
    # Each class has a place for the precision at 0, 1, ... up to all of its objects found.
    offsets = np.cumsum(objects + 1) - objects - 1
    table = np.zeros((len(hits), objects.sum() + len(objects)))
    starts = offsets[classes] + table.shape[1] * np.arange(len(hits))[:, None]
    table.put(starts[hits] + found, found / np.broadcast_to(ranks, hits.shape)[hits])

    has_objects = objects > 0
    places = offsets[has_objects, None] + _finds_needed(objects[has_objects])
    up_to_next_recall = np.maximum.reduceat(table, places.ravel(), axis=1)
    from_highest_recall = up_to_next_recall.reshape(-1, *places.shape)[..., ::-1]
    return np.maximum.accumulate(from_highest_recall, axis=2)[..., ::-1]


def average_precisions(classes: Array, hits: Array, ranks: Array, objects: Array) -> Array:
    """Give (T, K), the means of `precision_curves`, with 0 for a class that has no objects.

    It visits the true detections and not each class's 101 recalls, so that many classes cost no
    more than few. The arguments are those of `precision_curves`, with `ranks` as (T, N).
    """
    places = np.flatnonzero(hits)
    thresholds = np.repeat(np.arange(len(hits)), np.count_nonzero(hits, axis=1))
    hit_classes = classes[places - thresholds * len(classes)]
    curves = thresholds * len(objects) + hit_classes
    finds = np.bincount(curves, minlength=len(hits) * len(objects))
    found_before = np.arange(len(curves)) - np.repeat(np.cumsum(finds) - finds, finds)

    # Complex numbers compare by their real part first, so the maximum starts anew with each curve.
    keyed = np.empty(len(curves), dtype=complex)
    keyed.real, keyed.imag = -curves, (found_before + 1) / ranks.take(places)
    best_from_here = np.maximum.accumulate(keyed[::-1])[::-1].imag

    first_finds = np.cumsum(objects) - objects
    recalls = _recalls_gained(objects)[first_finds[hit_classes] + found_before]
    sums = np.bincount(curves, weights=best_from_here * recalls, minlength=len(finds))
    return sums.reshape(len(hits), len(objects)) / len(RECALLS)


def running_counts(flags: Array, classes: Array) -> Array:
    """Count each row's flags (T, N) up to each column, afresh where the sorted `classes` change."""
    totals = np.cumsum(flags, axis=1, dtype=np.int32)
    starts = np.flatnonzero(np.diff(classes, prepend=-1))
    earlier = totals[:, starts] - flags[:, starts]
    return totals - np.repeat(earlier, np.diff(starts, append=len(classes)), axis=1)


def _recalls_gained(objects: Array) -> Array:
    """Give, for the first to the last find of each class in turn, the recalls that it reaches."""
    found = 1 + np.arange(objects.sum()) - np.repeat(np.cumsum(objects) - objects, objects)
    reached = np.searchsorted(RECALLS, found / np.repeat(objects, objects), side="right")
    return np.where(found == 1, reached, np.diff(reached, prepend=0))


def _finds_needed(objects: Array) -> Array:
    """Give (K, 101): the fewest finds that reach each recall, compared in floats as COCO does."""
    nearest = np.rint(RECALLS * objects[:, None]).astype(int)
    return nearest + (nearest / objects[:, None] < RECALLS)
