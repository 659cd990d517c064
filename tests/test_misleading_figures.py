"""Inputs on which a true figure or picture could lead its reader astray."""

import numpy as np
import pytest
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator

import mart
from mart import attacks
from mart.detectors import Defended, LocalGradientSmoothing
from mart.errors import MartWarning
from mart.evaluation.score_floor import find_score_floor
from mart.evaluation.store.harm import Sighting, harm_done
from mart.metrics.average_precision import coco_evaluation
from mart.metrics.diagnosis import error_costs
from mart.report.examples import load_examples
from mart.storage.results import ScoreFloor
from tests.test_armory_and_intervals import records
from tests.test_average_precision import found, truth
from tests.tiny import CLASSES, Tiny, picture

A, B, NOWHERE = ([x, 0.0, x + 40, 40] for x in (0.0, 100.0, 300.0))
NEAR_B = [120.0, 0, 160, 40]  # an IoU of 1/3
WEAK_BOXES = {
    "on nothing": [(NOWHERE, 0.002, 2)],
    "on its object": [(B, 0.002, 2)],
    "beside its object": [(NEAR_B, 0.002, 2)],
    "on another class": [(A, 0.002, 2)],
    "of another class": [(B, 0.002, 1)],
    "below false ones": [(NOWHERE, 0.004, 2), (NOWHERE, 0.003, 2), (B, 0.002, 2)],
}


@pytest.mark.parametrize("weak", WEAK_BOXES)
def test_a_weak_box_doesnt_hide_that_a_class_is_missed(weak):
    targets = [truth(A, B, labels=[1, 2])] * 20
    others = [found((A, 0.9))] * 19
    assert error_costs(records([found((A, 0.9)), *others], targets))["missed"] == 0.5
    costs = error_costs(records([found((A, 0.9), *WEAK_BOXES[weak]), *others], targets))
    assert costs.pop("missed") == pytest.approx(0.5, abs=0.06)
    assert max(costs.values()) < 0.06


def test_an_ordinary_class_costs_what_tide_says():
    rng = np.random.default_rng(0)
    choices = [(B, 2), (NEAR_B, 2), (B, 1), (A, 1), (A, 1), (NOWHERE, 1)]
    preds = [
        found(*[(box, rng.random(), label) for box, label in choices if rng.random() < 0.4])
        for _ in range(60)
    ]
    own = records(preds, [truth(A, B, labels=[1, 2])] * 60)
    evaluation = coco_evaluation(own, [100])
    evaluation.evaluate()
    assert error_costs(own)["missed"] == evaluation.tide_errors()["delta_ap"]["Miss"] > 0


class Filtered(Tiny):
    """As an export with NMS, it has a threshold inside that no setting shows."""

    def detect(self, found):
        detections = super().detect(found)
        return {key: values[detections["scores"] > 0.25] for key, values in detections.items()}


def test_a_floor_that_no_setting_shows_is_seen_in_the_detections():
    data = [picture(number) for number in range(8)]
    chosen = {"pgd": attacks.pgd(eps=12, steps=3)}
    seen = mart.evaluate(Filtered(), data, chosen, class_names=CLASSES).content["score_floor"]
    assert seen["source"] == "detections"
    assert 0.25 <= seen["score"] < 0.35
    assert mart.evaluate(Tiny(), data, chosen, class_names=CLASSES).content["score_floor"] is None


def floor(setting, lowest, threshold=0.5, wrap=torch.nn.Sequential, misses_objects=True):
    backbone = torch.nn.Conv2d(3, 1, 1)
    backbone.out_channels = 1
    model = FasterRCNN(
        backbone, 2, rpn_anchor_generator=AnchorGenerator(), box_score_thresh=setting
    )
    seen = records([found(*[(A, lowest)] * 5)], [truth(A)])
    return find_score_floor(wrap(model), [seen], threshold, misses_objects=misses_objects)


def test_a_detector_that_is_sure_of_its_boxes_has_no_floor():
    def defended(model):
        return Defended(mart.as_detector(model), LocalGradientSmoothing())

    assert floor(0.05, lowest=0.93, wrap=mart.as_detector) is None
    assert floor(0.05, lowest=0.93, wrap=defended) is None
    assert floor(0.05, lowest=0.93, misses_objects=False) is None
    assert floor(0.05, lowest=0.93).score == 0.93  # the wrapper may have dropped the missed one
    assert floor(0.05, lowest=0.26, misses_objects=False).score == 0.26


def test_a_floor_among_the_settings():
    assert floor(0.05, lowest=0.06) is None
    assert floor(0.4, lowest=0.9) == ScoreFloor(score=0.4, source="settings")
    assert floor(0.4, lowest=0.203) == ScoreFloor(score=0.2, source="detections")
    with pytest.warns(MartWarning, match="threshold=0.35 lies below .* 0.7"):
        assert floor(0.7, lowest=0.9, threshold=0.35).score == 0.7


def harm(before, after, labels=(), threshold=0.5):
    target = truth(A, B, labels=[1, 2])
    clean, attacked = (Sighting.of(found(*each), target, threshold) for each in (before, after))
    return harm_done(clean, attacked, target, labels)


def test_harm_at_the_threshold_comes_first_and_other_harm_is_shown_where_it_lies():
    both = [(A, 0.9), (B, 0.4, 2)]
    harms = [
        harm([(A, 0.51)], [(A, 0.49)]),
        harm(both, [*both, (NOWHERE, 0.6)]),
        harm(both, [(A, 0.9), (B, 0.1, 2)]),
        harm(both, [*both, (NOWHERE, 0.2)]),
        harm(both, both),
    ]
    assert harms == sorted(harms, reverse=True)
    assert [each.shown_from for each in harms] == [0.5, 0.5, 0.4, 0.2, 0.5]
    assert harm(both, [(A, 0.6), (B, 0.4, 2)]).shown_from == 0.61


def test_only_the_objects_that_an_attack_aims_at_count_as_lost():
    both = [(A, 0.9), (B, 0.9, 2)]
    assert harm(both, both[:1], labels=[2]).amount > 1 > harm(both, both[1:], labels=[2]).amount


@pytest.mark.slow
def test_the_examples_show_the_harm_at_any_threshold(tmp_path):
    """The second run takes its pictures from the first, and must draw its own boxes on them."""
    data = [picture(number) for number in range(3)]
    for threshold in (0.5, 0.999):
        chosen = {"pgd": attacks.pgd(eps=12, steps=5)}
        results = mart.evaluate(
            Tiny(), data, chosen, class_names=CLASSES, threshold=threshold, output_dir=tmp_path
        )
        examples = load_examples(tmp_path, "pgd")
        assert (examples[0].shown_from == threshold) == (threshold == 0.5)
        for example in examples:
            before, after = (
                [box.verdict for box in panel.boxes] for panel in (example.clean, example.attacked)
            )
            assert before != after
    assert results.content["recalled"]["pgd"] == 3
    assert results.content["counts"]["test_metrics/recall"] == [0, 6]
