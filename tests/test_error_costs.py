"""The costs of the errors rest on the same detections as the reported `map_50`."""

from functools import partial

import pytest
import torch

from mart.evaluation.scoreboard import Outcome, Scoreboard
from mart.metrics import MeanAveragePrecision
from mart.types import CLEAN


def test_an_object_found_beyond_cocos_limit_and_within_the_detectors_is_not_missed():
    true, false = [0.0, 0, 10, 10], [50.0, 50, 60, 60]
    detections = {
        "boxes": torch.tensor([false] * 124 + [true]),
        "scores": torch.linspace(0.9, 0.6, 125),
        "labels": torch.ones(125, dtype=torch.int64),
    }
    target = {"boxes": torch.tensor([true]), "labels": torch.tensor([1]), "image_id": 1}
    board = Scoreboard("test", [], partial(MeanAveragePrecision, max_detections=300))
    board.add(CLEAN, target, Outcome(detections=detections))
    figures = board.close()
    assert figures["test_metrics/map_50"] == pytest.approx(1 / 125)
    assert figures["test_metrics/errors/background"] == pytest.approx(124 / 125)
    assert figures["test_metrics/errors/missed"] == 0
