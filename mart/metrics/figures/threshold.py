"""The figures at the user's threshold and an IoU of 0.5, over all objects and for each class."""

from collections.abc import Iterator

import numpy as np

from mart.metrics.figures.base import Figure, MatchedSet
from mart.metrics.ratios import PerImage, Share
from mart.metrics.records import Array


def _recall(matched: MatchedSet) -> Share:
    counted = matched.records.is_object
    return Share.of(matched.diagnosis.found[counted], matched.records.truth_images()[counted])


def _recall_per_class(matched: MatchedSet) -> dict[str, Share]:
    return _per_class(matched, matched.diagnosis.found, among=matched.records.is_object)


def _lost_rate(matched: MatchedSet) -> Share:
    counted = matched.clean.found & matched.at_stake
    return Share.of(~matched.diagnosis.found[counted], matched.records.truth_images()[counted])


def _lost_rate_per_class(matched: MatchedSet) -> dict[str, Share]:
    if matched.diagnosis is matched.clean:
        return {}
    return _per_class(matched, ~matched.diagnosis.found, among=matched.clean.found)


def _precision(matched: MatchedSet) -> Share:
    is_true, images, _ = _counted_detections(matched)
    return Share.of(is_true, images)


def _precision_per_class(matched: MatchedSet) -> dict[str, Share]:
    is_true, images, labels = _counted_detections(matched)
    return {name: Share.of(is_true[own], images[own]) for name, own in _classes(matched, labels)}


def _false_per_image(matched: MatchedSet) -> PerImage:
    records = matched.records
    return PerImage.of(records.detection_images()[matched.diagnosis.false], len(records))


def _false_per_image_per_class(matched: MatchedSet) -> dict[str, PerImage]:
    records, false = matched.records, matched.diagnosis.false
    images, labels = records.detection_images()[false], records.detection_labels[false]
    return {name: PerImage.of(images[own], len(records)) for name, own in _classes(matched, labels)}


def _per_class(matched: MatchedSet, flags: Array, among: Array) -> dict[str, Share]:
    """Give each class's share of the objects `among` that are flagged. Both are (M,) bool."""
    images, labels = matched.records.truth_images()[among], matched.records.truth_labels[among]
    flags = flags[among]
    return {name: Share.of(flags[own], images[own]) for name, own in _classes(matched, labels)}


def _counted_detections(matched: MatchedSet) -> tuple[Array, Array, Array]:
    """Give whether it is true, its image and its label, for each true or false detection."""
    records, found, false = matched.records, matched.diagnosis.found, matched.diagnosis.false
    # Each found object stands for the one detection that found it.
    return (
        np.repeat([True, False], [found.sum(), false.sum()]),
        np.concatenate([records.truth_images()[found], records.detection_images()[false]]),
        np.concatenate([records.truth_labels[found], records.detection_labels[false]]),
    )


def _classes(matched: MatchedSet, labels: Array) -> Iterator[tuple[str, Array]]:
    """Give each class's name, and its positions in `labels`."""
    order = np.argsort(labels, kind="stable")
    in_order = labels[order]
    for label, name in matched.class_names.items():
        start, end = np.searchsorted(in_order, [label, label + 1])
        yield name, order[start:end]


FIGURES = [
    Figure("recall", "share of the objects that are found", "higher", _recall, "threshold"),
    Figure("precision", "share of the detections that are true", "higher", _precision, "threshold"),
    Figure("false_per_image", "false detections per image", "lower", _false_per_image, "threshold"),
    Figure(
        "lost_rate", "share of the objects found clean that are lost", "lower", _lost_rate, "attack"
    ),
    Figure("recall_per_class", "Recall by class", "higher", _recall_per_class, "classes"),
    Figure("precision_per_class", "Precision by class", "higher", _precision_per_class, "classes"),
    Figure(
        "false_per_image_per_class",
        "False detections per image by class",
        "lower",
        _false_per_image_per_class,
        "classes",
    ),
    Figure(
        "lost_rate_per_class", "Lost objects by class", "lower", _lost_rate_per_class, "classes"
    ),
]
