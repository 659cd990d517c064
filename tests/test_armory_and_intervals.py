import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mart.metrics import MeanAveragePrecision, bootstrap_intervals
from mart.metrics.average_precision import map_and_map_50
from mart.metrics.bootstrap import resampled_scores
from mart.metrics.figures.armory import armory_figures
from mart.metrics.matches import match
from tests.test_average_precision import B, found, truth


def records(preds, targets):
    metric = MeanAveragePrecision()
    metric.update(preds, targets)
    return metric.gather()


def test_armorys_own_example():
    target = truth(
        [0.1, 0.1, 0.7, 0.7], [0.3, 0.3, 0.4, 0.4], [0.05, 0.05, 0.15, 0.15], labels=[2, 7, 6]
    )
    boxes = [0.12, 0.09, 0.68, 0.7], [0.5, 0.4, 0.9, 0.9], [0.05, 0.05, 0.15, 0.15]
    pred = found(*zip(boxes, [0.8] * 3, [2, 9, 3], strict=True))
    assert armory_figures(records([pred], [target])) == pytest.approx(
        {
            "armory_map": 1 / 5,  # one right class among the five in truth or detections
            "true_positive_rate": 1 / 3,
            "misclassification_rate": 1 / 3,
            "disappearance_rate": 1 / 3,
            "hallucinations_per_image": 1,
        }
    )


def test_armory_gives_no_second_choice_and_rounds():
    target = truth(B, [12.0, 10, 52, 50])
    figures = armory_figures(records([found((B, 0.9), (B, 0.8))], [target]))
    assert figures["armory_map"] == 0.55  # 6 of 11 points


def test_images_without_truth_only_count_for_hallucinations():
    figures = armory_figures(
        records([found((B, 0.9)), found((B, 0.9), (B, 0.5))], [truth(B), truth()])
    )
    assert (figures["true_positive_rate"], figures["hallucinations_per_image"]) == (1, 0.5)


def test_intervals_are_seeded_paired_and_as_wide_as_the_binomial():
    hits = [index < 20 for index in range(40)]
    targets = [truth(B, image_id=index) for index in range(40)]
    clean = records([found((B, 0.9)) if hit else found() for hit in hits], targets)
    attacks = {"harmless": clean, "total": records([found()] * 40, targets)}
    intervals = bootstrap_intervals(clean, attacks, resamples=600, seed=1)
    half_width = 1.96 * np.sqrt(0.25 / 40)  # here mAP is the share of images that were found
    assert intervals["map"] == pytest.approx([0.5 - half_width, 0.5 + half_width], abs=0.035)
    assert intervals["harmless/map_drop"] == [0, 0]
    assert intervals["total/map_50_drop"] == intervals["map_50"]
    again = [bootstrap_intervals(clean, {}, resamples=20, seed=seed) for seed in (1, 1, 2)]
    assert again[0] == again[1] != again[2]


def random_records(seed, images):
    """Boxes on a coarse grid with few scores, so that matches, ties and crowds are all common."""
    rng = np.random.default_rng(seed)

    def things(most):
        count = rng.integers(most + 1)
        corners = rng.integers(0, 2, (count, 2)) * 30 + rng.integers(0, 5, (count, 2))
        boxes = torch.tensor(np.hstack([corners, corners + 20.0]))
        return count, {"boxes": boxes, "labels": torch.tensor(rng.integers(1, 4, count))}

    preds, targets = [], []
    for _ in range(images):
        count, pred = things(14)
        preds.append(pred | {"scores": torch.tensor(rng.integers(1, 5, count) / 4)})
        count, target = things(5)
        targets.append(target | {"iscrowd": torch.tensor(rng.random(count) < 0.2)})
    return records(preds, targets)


@given(st.integers(0, 10**6), st.sampled_from([1, 2, 5, 30, 230]), st.sampled_from([2, 100]))
@settings(max_examples=40)
def test_a_resample_scores_as_its_copied_images_do(seed, images, limit):
    own = random_records(seed, images)
    draws = np.random.default_rng(seed).integers(images, size=(4, images))
    copied = [map_and_map_50(own.select(np.sort(each)), limit) for each in draws]
    counted = resampled_scores(own, match(own, limit), 4, seed)
    np.testing.assert_allclose(counted, copied, atol=1e-12, rtol=0)
