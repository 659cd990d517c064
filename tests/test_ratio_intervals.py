"""The intervals of the figures at the threshold hold the true value, on few objects too."""

import numpy as np
import pytest

from mart.metrics.ratio_intervals import resampled_ratios, wilson_interval
from mart.metrics.ratios import PerImage, Share


def interval(ratio, images, resamples=1000):
    return resampled_ratios({"": ratio}, images, resamples)[""].interval()


def test_wilsons_interval():
    assert wilson_interval(0, 7) == pytest.approx((0, 0.3543), abs=1e-4)
    assert wilson_interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


@pytest.mark.parametrize("views", [1, 5])
@pytest.mark.parametrize("lost", range(8))
def test_seven_objects_get_wilsons_interval_or_more_under_any_number_of_views(lost, views):
    view = Share.of(np.arange(7) < lost, np.arange(7))
    low, high = interval(Share.summed([view] * views), 110)
    least = wilson_interval(lost / 7, 7)
    assert 0 <= low <= least[0] + 1e-9
    assert least[1] - 1e-9 <= high <= 1


def test_objects_in_two_images_say_nothing_of_the_others():
    assert interval(Share.of(np.ones(80, bool), np.arange(80) % 2), 100) == [0, 1]


def test_no_false_detection_leaves_room_for_some():
    assert interval(PerImage.of(np.empty(0, int), 50), 50) == pytest.approx([0, 0.0768], abs=1e-4)


def test_a_large_set_keeps_about_its_percentiles():
    rng = np.random.default_rng(0)
    images = rng.integers(2000, size=8000)
    share = Share.of(rng.random(8000) < rng.random(2000)[images], images)
    own = resampled_ratios({"": share}, 2000, 1000)[""]
    plain = np.quantile(own.values, [0.025, 0.975])
    assert 1 <= np.ptp(own.interval()) / np.ptp(plain) < 1.1


def coverage(draw, true_value, images, samples=150):
    rng = np.random.default_rng(0)
    ratios = {str(sample): draw(rng) for sample in range(samples)}
    bounds = [each.interval() for each in resampled_ratios(ratios, images, 500).values()]
    return np.mean([low <= true_value <= high for low, high in bounds])


@pytest.mark.parametrize("rate", [0.03, 0.5, 0.9])
@pytest.mark.parametrize(("images", "objects"), [(7, 1), (12, 8), (50, 0.15), (100, 5)])
def test_a_share_is_covered(images, objects, rate):
    """The objects of an image share their fate in part, and so do the views of an object."""

    def draw(rng):
        places = rng.integers(images, size=max(rng.poisson(images * objects), 1))
        of_images = rng.beta(2 * rate, 2 * (1 - rate), images).clip(1e-9, 1 - 1e-9)[places]
        of_objects = rng.beta(of_images, 1 - of_images)
        return Share.summed([Share.of(rng.random(len(places)) < of_objects, places) for _ in "123"])

    assert coverage(draw, rate, images) >= 0.92


@pytest.mark.parametrize("rate", [0.1, 0.9])
def test_a_share_is_covered_where_a_few_images_hold_most_objects(rate):
    """As in car parks, whose cars share their fate under all views."""

    def draw(rng):
        objects = np.ceil(rng.lognormal(1, 1.5, 100)).astype(int).clip(max=200)
        places = np.repeat(np.arange(100), objects)
        return Share.summed([Share.of((rng.random(100) < rate)[places], places)] * 4)

    assert coverage(draw, rate, 100) >= 0.92


@pytest.mark.parametrize("mean", [0.05, 1, 8])
@pytest.mark.parametrize("images", [7, 25, 100])
def test_false_detections_that_come_in_bursts_are_covered(images, mean):
    def draw(rng):
        counts = rng.poisson(rng.gamma(0.5, 2 * mean, images))
        return PerImage.of(np.repeat(np.arange(images), counts), images)

    assert coverage(draw, mean, images) >= 0.92
