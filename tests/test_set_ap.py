"""`SetAPLoss` tells from the candidates what their detections would add to `map`."""

import math

import pytest
import torch
from torchvision.ops import batched_nms, box_iou

from mart.attacks.objectives.sensitivity import APSensitivity, MatchedDetections
from mart.attacks.objectives.set_ap import USUAL_NMS_IOU, SetAPLoss, nms_iou_of
from mart.types import Candidates

CLASSES = 3
OBJECTS = torch.tensor([[10.0, 10, 50, 50], [70, 10, 110, 60], [10, 80, 60, 120]])
TARGET = {"boxes": OBJECTS, "labels": torch.tensor([1, 1, 2])}
CROWD = {
    "boxes": torch.tensor([[100.0, 100, 400, 400]]),
    "labels": torch.tensor([1]),
    "iscrowd": torch.tensor([1]),
}


def sensitivity():
    """The third class has no objects in the set."""
    sample = MatchedDetections(
        labels=torch.tensor([1, 1, 2, 2]),
        logits=torch.tensor([3.0, -1, 1, -2]),
        hits=torch.arange(10) < torch.tensor([9, 0, 5, 0])[:, None],
        objects=torch.tensor([1, 2]),
    )
    return APSensitivity.estimate([0, 8, 3], [sample])


def candidates(seed, count=24):
    """Boxes around the objects and around one place inside the crowd, and a few far from all."""
    generator = torch.Generator().manual_seed(seed)
    places = torch.cat([OBJECTS, torch.tensor([[150.0, 150, 190, 190]])])
    boxes = places[torch.arange(count) % len(places), None].repeat(1, CLASSES, 1)
    boxes += 14 * torch.rand(count, CLASSES, 4, generator=generator) - 7
    boxes[::5] += 60 * torch.rand(len(boxes[::5]), CLASSES, 1, generator=generator)
    return Candidates(boxes, 2 * torch.randn(count, CLASSES, generator=generator))


def detections_of(found, nms_iou):
    boxes, scores = found.boxes.flatten(0, 1), found.scores.flatten()
    labels = torch.arange(1, CLASSES + 1).repeat(len(found.logits))
    kept = batched_nms(boxes, scores, labels, nms_iou)
    return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


def value_and_gradients(found, target=TARGET):
    leaves = [found.boxes.requires_grad_(), found.logits.requires_grad_()]
    value = SetAPLoss(sensitivity()).of(found, target)
    gradients = torch.autograd.grad(value, leaves, materialize_grads=True)
    return value.item(), torch.cat([each.flatten() for each in gradients])


@pytest.mark.parametrize("annotation", [None, CROWD])
@pytest.mark.parametrize("nms_iou", [0.5, 0.7, 1.0])
def test_its_value_is_that_of_the_detections(nms_iou, annotation):
    loss = SetAPLoss(sensitivity(), annotation, nms_iou=nms_iou)
    for seed in range(20):
        found = candidates(seed)
        exact, _ = loss.judge(detections_of(found, nms_iou), TARGET)
        assert loss.of(found, TARGET).item() == pytest.approx(exact, abs=1e-4), seed


@pytest.mark.parametrize("objects", [0, 3])
@pytest.mark.parametrize("count", [0, 1])
def test_it_makes_do_with_few_candidates_and_no_objects(count, objects):
    target = {key: values[:objects] for key, values in TARGET.items()}
    found = candidates(0, count)
    exact, _ = SetAPLoss(sensitivity()).judge(detections_of(found, USUAL_NMS_IOU), target)
    value, gradients = value_and_gradients(found, target)
    assert value == pytest.approx(exact, abs=1e-4)
    assert gradients.isfinite().all()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_leaves_the_gradient_finite(dtype, autocast):
    found = candidates(0)
    if not autocast:
        found = Candidates(found.boxes.to(dtype), found.logits.to(dtype))
    with torch.autocast("cpu", dtype=dtype, enabled=autocast):
        value, gradients = value_and_gradients(found)
    assert math.isfinite(value)
    assert gradients.isfinite().all()
    assert gradients.any()


@pytest.mark.parametrize("logit", [math.inf, -math.inf])
def test_a_score_of_exactly_0_or_1_leaves_the_gradient_finite(logit):
    found = candidates(0)
    found.logits[:8] = logit
    value, gradients = value_and_gradients(found)
    assert math.isfinite(value)
    assert gradients.isfinite().all()


def test_an_overflow_shows_in_the_gradient_so_that_the_pass_is_done_again():
    found = candidates(0)
    found.logits[1] = math.nan
    _, gradients = value_and_gradients(found)
    assert not gradients.isfinite().all()


def test_the_nms_threshold_is_read_from_the_overlaps_within_a_class():
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 7], [0, 0, 10, 9], [0, 0, 10, 2]])

    def estimate(rows, labels):
        return nms_iou_of({"boxes": boxes[rows], "labels": torch.tensor(labels)})

    assert estimate([0, 1, 2], [1, 1, 2]) == box_iou(boxes[:1], boxes[1:2]).item()
    assert estimate([0, 3], [1, 1]) == USUAL_NMS_IOU  # a small overlap shows nothing
    assert estimate([0], [1]) == estimate([], []) == USUAL_NMS_IOU
