"""The interval of a difference between two recipes, over seeds and images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from mart.metrics.bootstrap import Resampled, draw_resamples
from mart.report.compare.estimates import Side, difference
from mart.report.compare.groups import Group
from mart.report.compare.runs import Run
from mart.report.compare.seeds import interval_of_the_mean, seed_margin
from mart.storage.results import Scores

IMAGES, TRIALS = 60, 500
(COPIES,) = draw_resamples(IMAGES, 200, seed=0, batch_size=200)
# Standard deviations: of a seed's luck on all images, and of its luck on each image.
LUCK = {"on all images": (0.02, 0.02), "on single images": (0.0, 0.15), "both": (0.014, 0.11)}


@dataclass
class SimulatedRun(Run):
    scores: np.ndarray  # of each image, whose mean is the figure
    test_data = ("the same images",)
    false_rows = frozenset()

    @property
    def weights_sha256(self):
        return str(id(self))

    def resampled(self, key):
        return Resampled(self.scores.mean(), COPIES @ self.scores / IMAGES)


def share_that_leaves_out_zero(luck, *, seeds, deviations):
    rng = np.random.default_rng(0)
    on_all, on_each = LUCK[luck]
    between_seeds = np.hypot(on_all, on_each / np.sqrt(IMAGES))

    def recipe(by_image):
        runs = []
        for _ in range(seeds):
            scores = by_image + rng.normal(0, on_all) + rng.normal(0, on_each, IMAGES)
            metrics = {"test_metrics/map": scores.mean()}
            results = Scores(metrics=metrics, figures=[], warnings=[], false_figures=[])
            runs.append(SimulatedRun("", Path(), results, scores))
        return Side(Group("", runs), "clean")

    count = 0
    for _ in range(TRIALS):
        by_image = rng.normal(0.4, 0.15, IMAGES)
        found = difference(recipe(by_image + deviations * between_seeds), recipe(by_image), "map")
        count += not found.low <= 0 <= found.high
    return count / TRIALS


@pytest.mark.parametrize("luck", LUCK)
def test_equal_recipes_seldom_seem_to_differ(luck):
    assert share_that_leaves_out_zero(luck, seeds=3, deviations=0) <= 0.07


@pytest.mark.parametrize("luck", LUCK)
def test_a_difference_of_four_deviations_mostly_shows(luck):
    assert share_that_leaves_out_zero(luck, seeds=3, deviations=4) > 0.5


def test_the_images_alone_would_take_a_seeds_luck_for_a_difference():
    assert share_that_leaves_out_zero("on all images", seeds=1, deviations=0) > 0.5


def test_the_margin_is_students_and_welchs():
    rng = np.random.default_rng(0)
    for _ in range(20):
        first, second = (rng.normal(0, rng.random(), rng.integers(2, 7)) for _ in range(2))
        low, high = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
        assert seed_margin(first.tolist(), second.tolist()) == pytest.approx((high - low) / 2)
        low, high = stats.ttest_1samp(first, 0).confidence_interval()
        assert seed_margin(first.tolist(), [0.3]) == pytest.approx((high - low) / 2)
    assert seed_margin([0.1], [0.2]) == seed_margin([0.1, 0.1], [0.2, 0.2]) == 0


def test_only_a_share_ends_at_one():
    figures, lows, highs = [0.1, 0.9], [0.05, 0.85], [0.15, 0.95]
    assert interval_of_the_mean("map", figures, lows, highs) == (0, 1)
    assert interval_of_the_mean("false_per_image", figures, lows, highs)[1] > 5
