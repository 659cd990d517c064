"""Detections in another format than mart's are refused by name, and odd ones under attack not."""

import pytest
import torch
from torchvision.ops import box_convert
from torchvision.tv_tensors import BoundingBoxes

import mart
from mart import attacks
from mart.errors import UserError
from mart.evaluation.intervals import Bootstrap
from tests.tiny import CLASSES, Tiny, picture

SAMPLES = [picture(number) for number in range(21, 26)]
SIDES = torch.tensor([32, 24, 32, 24])
SLIPS = {
    "from 0 to 1": lambda boxes: boxes / SIDES,
    "run from 0 to 1": lambda boxes: box_convert(boxes / SIDES, "xyxy", "cxcywh"),
    "are xywh": lambda boxes: box_convert(boxes, "xyxy", "xywh"),
    "are cxcywh": lambda boxes: box_convert(boxes, "xyxy", "cxcywh"),
    "are yxyx": lambda boxes: boxes[:, [1, 0, 3, 2]],
    "canvas_size": lambda boxes: BoundingBoxes(2 * boxes, format="XYXY", canvas_size=(48, 64)),
}


@pytest.fixture(autouse=True)
def no_resamples(monkeypatch):
    monkeypatch.setattr("mart.evaluation.call.Bootstrap", lambda: Bootstrap(resamples=0))


def function(key, change):
    return lambda images: [each | {key: change(each[key])} for each in Tiny()(images).detections]


def module(key, change):
    class Changed(Tiny):
        def detect(self, found):
            detections = super().detect(found)
            return detections | {key: change(detections[key])}

    return Changed()


def evaluate(detector, data=SAMPLES, **options):
    chosen = {"square": attacks.square(queries=4)}
    return mart.evaluate(detector, data, chosen, class_names=CLASSES, **options).metrics


@pytest.mark.parametrize("kind", [function, module])
@pytest.mark.parametrize("cause", SLIPS)
def test_boxes_in_another_format_are_refused_before_any_attack(cause, kind, tmp_path):
    with pytest.raises(UserError, match=cause):
        evaluate(kind("boxes", SLIPS[cause]), output_dir=tmp_path)
    assert not list(tmp_path.rglob("*.png"))


def test_behind_a_defence_and_after_pictures_without_detections():
    empty = torch.zeros(3, 24, 32), {"boxes": torch.zeros(0, 4), "labels": []}
    with pytest.raises(UserError, match="are xywh"):
        detector = function("boxes", SLIPS["are xywh"])
        evaluate(detector, [empty] * 12 + SAMPLES, defense=mart.detectors.BitDepth(7))


def test_a_detector_that_finds_nothing_costs_few_passes():
    seen = []

    def blind(images):
        seen.extend(images)
        return [{"boxes": torch.zeros(0, 4), "scores": [], "labels": []} for _ in images]

    mart.evaluate(blind, [picture(number) for number in range(40)], class_names=CLASSES)
    assert len(seen) <= 40 + 10


def test_the_boxes_of_an_untrained_detector_are_no_other_format():
    def untrained(boxes):  # each ends before it starts
        return torch.tensor([[30.0, 22, 2, 1]]).expand_as(boxes)

    assert evaluate(function("boxes", untrained))["test_metrics/map"] == 0


@pytest.mark.parametrize("kind", [function, module])
@pytest.mark.parametrize("change", [lambda scores: 100 * scores, torch.logit])
def test_scores_outside_their_range_are_refused(change, kind):
    with pytest.raises(UserError, match="scores must be from 0 to 1"):
        evaluate(kind("scores", change))


def test_boxes_that_name_their_format_are_converted():
    def named(boxes):
        return BoundingBoxes(SLIPS["are xywh"](boxes), format="XYWH", canvas_size=(24, 32))

    plain = evaluate(function("boxes", lambda boxes: boxes))
    assert evaluate(function("boxes", named)) == pytest.approx(plain)


@pytest.mark.parametrize("cause", ["from 0 to 1", "are xywh"])
def test_such_boxes_under_attack_are_only_wrong_detections(cause):
    def detect(images):
        is_clean = any(torch.allclose(images[0], image.float()) for image, _ in SAMPLES)
        return function("boxes", (lambda boxes: boxes) if is_clean else SLIPS[cause])(images)

    figures = evaluate(detect)
    assert figures["test_metrics/square/map"] < figures["test_metrics/map"] / 2
