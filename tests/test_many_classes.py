"""The intervals' AP visits the true detections, so that its cost doesn't grow with the classes."""

import tracemalloc

import numpy as np
import pytest

from mart.metrics.precision_recall import average_precisions, precision_curves


def matched(rng, objects, detections):
    """Give the arguments of `precision_curves`, for random hits that find no object twice."""
    classes = np.sort(rng.integers(len(objects), size=detections))
    places = np.arange(detections) - np.searchsorted(classes, classes)
    hits = rng.random((10, detections)) < rng.random((10, 1))
    for label, count in enumerate(objects):
        own = hits[:, classes == label]
        hits[:, classes == label] = own & (own.cumsum(axis=1) <= count)
    ranks = 1 + places + np.cumsum(rng.integers(2, size=detections)) * rng.integers(2, size=(10, 1))
    return classes, hits, ranks, objects


@pytest.mark.parametrize("most_objects", [2, 12, 101, 400])
@pytest.mark.parametrize("detections", [0, 7, 3000])
def test_they_are_the_means_of_the_curves(most_objects, detections):
    rng = np.random.default_rng(most_objects)
    objects = np.append(rng.integers(most_objects, size=8), [0, 100])
    arguments = matched(rng, objects, detections)
    found = average_precisions(*arguments)
    expected = precision_curves(*arguments).mean(axis=2)
    np.testing.assert_allclose(found[:, objects > 0], expected, rtol=0, atol=1e-14)
    assert not found[:, objects == 0].any()


def test_a_perfect_class_scores_exactly_one():
    for count in range(1, 300):
        ranks, hits = 1 + np.arange(count)[None], np.ones((1, count), dtype=bool)
        assert average_precisions(np.zeros(count, dtype=int), hits, ranks, np.array([count])) == 1


def test_fifteen_times_the_classes_fill_less_than_twice_the_memory():
    """The size of the arrays stands for the time, which a test can't measure."""

    def peak(classes):
        arguments = matched(np.random.default_rng(0), np.full(classes, 12000 // classes), 12000)
        tracemalloc.start()
        average_precisions(*arguments)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(1200) < 2 * peak(80)
