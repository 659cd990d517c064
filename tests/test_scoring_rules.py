"""A perfect detector scores 1, whatever rules its data comes with."""

import pytest
import torch

import mart
from mart import attacks
from mart.errors import MartWarning
from mart.metrics.average_precision import detection_limit_for


def finder(boxes, labels=None, scores=None):
    """A detector that always gives these boxes."""

    def detect(images):
        found = {
            "boxes": torch.as_tensor(boxes).float().reshape(-1, 4),
            "scores": torch.tensor(scores or [0.9] * len(boxes)),
            "labels": torch.tensor(labels or [1] * len(boxes)),
        }
        return [found for _ in images]

    return detect


def crowded(count=300):
    corners = 5.0 * torch.cartesian_prod(torch.arange(20), torch.arange(20))[:count]
    boxes = torch.cat([corners, corners + 4], dim=1)
    target = {"boxes": boxes, "labels": torch.ones(count, dtype=torch.int64)}
    return boxes, [(torch.full((3, 100, 100), level), target) for level in (0.25, 0.5)]


def test_the_limit_stays_cocos_up_to_100_objects():
    assert [detection_limit_for(n) for n in (0, 93, 100, 101, 300)] == [100, 100, 100, 300, 600]


def test_300_objects_are_all_scored_clean_and_attacked(tmp_path):
    boxes, samples = crowded()
    results = mart.evaluate(finder(boxes), samples, {"noise": attacks.noise()}, output_dir=tmp_path)
    for key in ("map", "noise/map", "mar_small"):
        assert results.metrics[f"test_metrics/{key}"] == pytest.approx(1)
    assert results.metrics["test_metrics/errors/missed"] == 0
    assert (tmp_path / "images.csv").read_text().splitlines()[1].endswith(",300,300,0,0,300,0,0,0")


def test_a_detector_with_a_limit_of_its_own_keeps_its_own_figure():
    boxes, samples = crowded()
    with pytest.warns(MartWarning, match="gives at most 100 detections"):
        results = mart.evaluate(finder(boxes[:100]), samples)
    assert results.metrics["test_metrics/map"] == pytest.approx(34 / 101)
