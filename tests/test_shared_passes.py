"""Faster R-CNN's lean heads against torchvision's in float64, and batches against single images."""

import copy
import random

import pytest
import torch
from torch import nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor
from torchvision.models.detection.rpn import RPNHead

from mart.detectors import small_faster_rcnn
from mart.detectors.adapters.torchvision.one_stage import OneStageDetector
from mart.detectors.adapters.torchvision.two_stage import FasterRCNNDetector
from mart.detectors.fast.rcnn.suppression import Unsuppressed
from mart.runtime.freezing import frozen
from mart.runtime.randomness import Draws, drawing_by_image, seeded

CPU = torch.device("cpu")
CLOSE = {"rtol": 1e-5, "atol": 1e-6, "check_dtype": False}  # torchvision keeps a few float32 values


def random_model(seed):
    """Each seed has other quotas and thresholds; some have more classes, or the heads of v2."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    classes = 30 if seed % 3 == 1 else 3
    model = small_faster_rcnn(num_classes=classes, min_size=48, max_size=80).model
    rpn, heads = model.rpn, model.roi_heads
    per_level = [(40, 10), (10, 40), (20, 20)][seed % 3]
    rpn._pre_nms_top_n = dict(zip(("training", "testing"), per_level, strict=True))
    rpn._post_nms_top_n = {stage: draw.choice([15, 200]) for stage in ("training", "testing")}
    rpn.score_thresh, rpn.fg_bg_sampler.batch_size_per_image = draw.choice([0, 0.5]), 16
    heads.proposal_matcher.low_threshold = draw.choice([0.2, 0.5])
    heads.fg_bg_sampler.batch_size_per_image = draw.choice([8, 64])
    heads.box_roi_pool.canonical_scale = 64  # so that every level gets regions
    if seed % 4 == 3:
        rpn.head = RPNHead(64, 3, conv_depth=2)
        heads.box_head = FastRCNNConvFCHead((64, 7, 7), [8], [32])
        heads.box_predictor = FastRCNNPredictor(32, classes)
    for layer in rpn.head.cls_logits, rpn.head.bbox_pred, heads.box_predictor.cls_score:
        nn.init.normal_(layer.weight, std=0.3)
    return model.double()


def random_batch(seed, sizes):
    torch.manual_seed(seed)
    images = [torch.rand(3, *size, dtype=torch.float64, requires_grad=True) for size in sizes]
    targets = []
    for count in (3, 0, 1)[: len(sizes)]:
        corners = torch.rand(count, 2) * 15
        boxes = torch.cat([corners, corners + 5 + torch.rand(count, 2) * 20], dim=1)
        targets.append({"boxes": boxes.double(), "labels": torch.randint(1, 3, (count,))})
    return images, targets


def with_gradients(losses, leaves):
    return losses, torch.autograd.grad(sum(losses.values()), leaves)


@pytest.mark.parametrize("seed", range(6))
def test_losses_gradients_and_detections_equal_stock(seed):
    model, (images, targets) = random_model(seed), random_batch(seed, [(40, 60), (50, 45)])
    leaves = [*images, *(weight for weight in model.parameters() if weight.requires_grad)]
    with seeded(seed, CPU):
        expected = with_gradients(model(images, targets), leaves)
    with seeded(seed, CPU):
        output = FasterRCNNDetector(model)(images, targets)
    torch.testing.assert_close(with_gradients(output.losses, leaves), expected, **CLOSE)
    assert all(len(found["scores"]) for found in output.detections)
    torch.testing.assert_close(list(output.detections), model.eval()(images), **CLOSE)
    assert not output.overflowed.any()


@pytest.mark.parametrize("method", ["candidates", "candidates_through_proposals"])
@pytest.mark.parametrize("seed", [0, 3])
def test_candidates_and_the_gradient_of_a_few_equal_those_of_stock_heads(method, seed):
    model, (images, _) = random_model(seed), random_batch(seed, [(40, 60), (50, 45)])
    results = []
    for fast_paths in True, False:
        with frozen(detector := FasterRCNNDetector(model, fast_paths=fast_paths)):
            found = getattr(detector, method)(images)
            few = sum(each.logits[::4].sum() + each.boxes[1::7].sum() for each in found)
            results.append(([vars(each) for each in found], torch.autograd.grad(few, images)))
    torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize(("seed", "fast_paths"), [(0, True), (1, True), (3, True), (0, False)])
def test_each_image_of_a_batch_gets_what_it_would_alone(seed, fast_paths):
    detector = FasterRCNNDetector(random_model(seed), fast_paths=fast_paths).train(seed == 0)
    images, targets = random_batch(seed, [(40, 60)] * 3)
    with drawing_by_image([Draws(index, CPU) for index in range(3)]):
        losses = detector.losses_per_image(images, targets)
    gradients = torch.autograd.grad(sum(sum(each.values()) for each in losses), images)
    detections, candidates = detector(images).detections, detector.candidates(images)
    for index, (image, target) in enumerate(zip(images, targets, strict=True)):
        with seeded(index, CPU):
            alone = with_gradients(detector([image], [target], detect=False).losses, [image])
        torch.testing.assert_close((losses[index], [gradients[index]]), alone)
        torch.testing.assert_close(detections[index], detector([image]).detections[0])
        torch.testing.assert_close(vars(candidates[index]), vars(detector.candidates([image])[0]))


@pytest.mark.parametrize("kind", [RetinaNet, FCOS])
def test_a_one_stage_detector_gives_each_image_its_losses_from_one_pass(kind):
    backbone, passes = random_model(0).backbone, []
    anchors = AnchorGenerator(((4,), (8,), (16,), (32,)), ((1.0,),) * 4)
    model = kind(backbone, 3, min_size=48, max_size=80, anchor_generator=anchors)
    model.head.register_forward_hook(lambda *_: passes.append(1))
    detector, (images, targets) = OneStageDetector(model.double()), random_batch(0, [(40, 60)] * 3)
    targets = [{**target, "boxes": target["boxes"].float()} for target in targets]
    losses = detector.losses_per_image(images, targets)
    assert len(passes) == 1
    gradients = torch.autograd.grad(sum(sum(each.values()) for each in losses), images)
    for image, target, own, gradient in zip(images, targets, losses, gradients, strict=True):
        alone = with_gradients(detector([image], [target], detect=False).losses, [image])
        torch.testing.assert_close((own, [gradient]), alone)


def test_remembered_matches_follow_the_boxes_and_the_image_s_size():
    detector, ((image,), (target,)) = (
        FasterRCNNDetector(random_model(0)),
        random_batch(0, [(40, 60)]),
    )

    def losses(picture, truth):
        with seeded(0, CPU):
            return detector([picture], [truth], detect=False).losses

    with frozen(detector):
        losses(image, target)
        torch.testing.assert_close(losses(image, target), losses(image, copy.deepcopy(target)))
        target["boxes"] += 9
        for picture in image, image[:, :38, :57], image.transpose(1, 2):
            fresh = losses(picture, copy.deepcopy(target))
            torch.testing.assert_close(losses(picture, target), fresh)


@pytest.mark.parametrize("fast_paths", [True, False])
def test_an_overflow_is_reported_for_its_image(fast_paths):
    detector = FasterRCNNDetector(random_model(0), fast_paths=fast_paths)
    (sound, other), _ = random_batch(0, [(40, 60)] * 2)
    output = detector([sound, other * torch.inf])
    assert output.overflowed.tolist() == [False, True]
    assert [len(found["scores"]) > 0 for found in output.detections] == [True, False]
    assert detector([other * torch.inf]).overflowed.tolist() == [True]
    nn.init.constant_(detector.model.roi_heads.box_head.fc7.bias, torch.inf)
    assert detector([sound]).overflowed.tolist() == [True]


def test_training_s_detections_wait_to_be_read_and_keep_no_graph(monkeypatch):
    detector, batch = FasterRCNNDetector(random_model(0)), random_batch(0, [(40, 60)] * 2)
    expected, finished, finish = detector(batch[0]).detections, [], Unsuppressed.detections
    monkeypatch.setattr(
        Unsuppressed, "detections", lambda each: finished.append(each) or finish(each)
    )
    detections = detector(*batch).detections
    assert (len(detections), finished) == (2, [])
    with torch.no_grad():  # as the optimizer's next step does
        detector.model.roi_heads.box_predictor.cls_score.weight.zero_()
    torch.testing.assert_close(list(detections), expected)
    held = [value for each in finished for value in vars(each).values() if torch.is_tensor(value)]
    assert not any(value.requires_grad for value in held)
    assert sum(value.untyped_storage().nbytes() for value in held) < 50_000


def test_hooks_and_replaced_methods_still_run():
    model, (images, _), ran = random_model(0), random_batch(0, [(40, 60)]), []
    heads = model.roi_heads
    parts = model.transform, model.rpn.anchor_generator, heads.box_roi_pool, heads.box_head.fc6
    for part in parts:
        part.register_forward_hook(lambda module, *_: ran.append(module))
    FasterRCNNDetector(model)(images)
    assert ran == list(parts)
    stock = model.rpn.filter_proposals
    model.rpn.filter_proposals = lambda *given: ([stock(*given)[0][0][:2]], None)
    assert len(FasterRCNNDetector(model).candidates(images)[0].logits) == 2
