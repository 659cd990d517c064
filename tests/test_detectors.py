"""The adapters and their fast paths against stock torchvision."""

import copy

import pytest
import torch
from torch import nn
from torchvision.ops import MultiScaleRoIAlign

from mart import attacks
from mart.detectors import faster_rcnn, fcos, hugging_face, retinanet
from mart.detectors.adapters.torchvision.two_stage import FasterRCNNDetector
from mart.detectors.defenses.defended import Defended
from mart.detectors.fast.rcnn.roi_pooling import pool_regions
from mart.metrics import MeanAveragePrecision
from tests.helpers import run


def losses_and_gradients(call, model, images, targets):
    images = [image.clone().requires_grad_() for image in images]
    torch.manual_seed(0)
    losses = call(images, [{key: t[key] for key in ("boxes", "labels")} for t in targets])
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return losses, torch.autograd.grad(sum(losses.values()), [*images, *weights])


def assert_like_stock(detector, images, targets):
    stock = copy.deepcopy(detector.model).to(memory_format=torch.contiguous_format).train()
    expected, expected_gradients = losses_and_gradients(stock, stock, images, targets)
    losses, gradients = losses_and_gradients(
        lambda *b: detector(*b).losses, detector, images, targets
    )
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-5)
    for gradient, reference in zip(gradients, expected_gradients, strict=True):
        # Rounding may flip a ReLU here and there, so the whole tensor is compared.
        assert (gradient - reference).norm() <= 5e-3 * reference.norm() + 1e-9
    with torch.no_grad():
        for found, reference in zip(detector(images).detections, stock.eval()(images), strict=True):
            reference = {key: value[reference["labels"] > 0] for key, value in reference.items()}
            assert len(found["scores"])
            torch.testing.assert_close(found["scores"], reference["scores"], rtol=1e-4, atol=1e-4)
            # Scores that nearly tie may swap places.
            assert torch.cdist(found["boxes"], reference["boxes"], p=1).amin(dim=1).max() < 0.05


@pytest.mark.parametrize("fast_paths", [True, False])
def test_a_trained_faster_rcnn_equals_stock(fast_paths, detector, dataset):
    (first, target), (second, _) = dataset[0], dataset[1]
    no_boxes = {"boxes": torch.empty(0, 4), "labels": torch.empty(0, dtype=torch.int64)}
    adapter = FasterRCNNDetector(detector.model, fast_paths=fast_paths)
    # A little noise breaks the ties of flat colours, which rounding would decide.
    torch.manual_seed(0)
    images = [each.lerp(torch.rand_like(each), 0.05) for each in (first, second[:, :70, :120])]
    assert_like_stock(adapter, images, [target, no_boxes])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "side"),
    # Only large feature maps are convolved by tiles.
    [(faster_rcnn, 72), (faster_rcnn, 336), (retinanet, 72), (fcos, 72)],
)
def test_the_resnet_50_detectors_equal_stock(build, side, dataset):
    torch.manual_seed(1)
    detector = build(num_classes=3, min_size=side, max_size=side * 4 // 3, detections_per_image=5)
    for name, buffer in detector.named_buffers():  # norms that really do something
        buffer.add_(torch.rand_like(buffer) * (0.2 if name.endswith(("var", "weight")) else 0.02))
    for name, weight in detector.named_parameters():  # and scores that don't tie
        if name.endswith("cls_logits.weight"):
            nn.init.normal_(weight, std=0.1)
    detector.model.score_thresh = 0.0
    if side > 72:  # among thousands of proposals, some tie, and their order decides the sampling
        detector.model.rpn._pre_nms_top_n = {"training": 20, "testing": 20}
    image, target = dataset[0]
    # On flat colours, rounding decides which pixel wins a max pooling and gets its gradient.
    assert_like_stock(detector, [image.lerp(torch.rand_like(image), 0.5)], [target])


def test_a_detector_that_the_fast_paths_do_not_know_runs_unchanged(detector, dataset):
    detector.model.backbone.body.layer1[0].relu = nn.LeakyReLU(0.1)
    detector.model.rpn.head.conv[0][1] = nn.Tanh()
    detector.model.roi_heads.box_roi_pool.sampling_ratio = 0
    assert_like_stock(detector, *([part] for part in dataset[0]))


def test_roi_pooling_equals_stock_also_at_the_edges():
    torch.manual_seed(0)
    features = {str(n): torch.randn(2, 5, 64 >> n, 80 >> n, requires_grad=True) for n in range(3)}
    corners = torch.rand(2, 60, 2) * 400 - 60
    regions = list(torch.cat([corners, corners + torch.rand(2, 60, 2) ** 3 * 400], dim=2))
    pooler, sizes = MultiScaleRoIAlign(list(features), 7, 2), [(256, 320)] * 2
    both = pool_regions(pooler, features, regions, sizes), pooler(features, regions, sizes)
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(each.square().sum(), list(features.values())) for each in both]
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-3)


def test_roi_pooling_has_the_right_gradient_for_the_regions():
    ramp = torch.arange(64.0).expand(1, 1, 64, 64)  # each pixel holds its x
    boxes = torch.tensor([[20.0, 30, 90, 120]], requires_grad=True)
    pool_regions(
        MultiScaleRoIAlign(["0"], 7, 2), {"0": ramp}, [boxes], [(256, 256)]
    ).mean().backward()
    # The mean is the box's centre, in pixels of a quarter the size.
    torch.testing.assert_close(boxes.grad, torch.tensor([[1 / 8, 0, 1 / 8, 0]]))


@pytest.mark.parametrize("fast_paths", [True, False])
def test_the_gradient_through_proposals_is_the_true_one(fast_paths, detector, dataset):
    adapter = Defended(FasterRCNNDetector(detector.model, fast_paths=fast_paths), lambda same: same)
    image = dataset[0][0].lerp(torch.rand(dataset[0][0].shape, generator=torch.manual_seed(0)), 0.1)

    def left_edge(method, picture):
        return method([picture])[0].boxes[0, 0, 0]

    leaf = image.clone().requires_grad_()
    methods = adapter.candidates, adapter.candidates_through_proposals
    edges = [left_edge(method, leaf) for method in methods]
    torch.testing.assert_close(*edges)
    fixed, through = (torch.autograd.grad(edge, leaf)[0] for edge in edges)
    step = 1e-3 * (through - fixed) / (through - fixed).norm()
    ahead, behind = (left_edge(adapter.candidates, image + sign * step) for sign in (1, -1))
    measured = (ahead - behind).item() / 2
    errors = [abs((gradient * step).sum().item() - measured) for gradient in (fixed, through)]
    assert errors[1] < 0.2 * errors[0]


def test_losses_and_detections_share_one_backbone_pass(detector, dataset):
    passes = []
    detector.model.backbone.register_forward_hook(lambda *_: passes.append(1))
    output = detector(*([part] for part in dataset[0]))
    assert (len(passes), len(output.losses), len(output.detections)) == (1, 4, 1)


@pytest.mark.slow
def test_a_bf16_attack_does_as_much_harm(detector, scenes):
    from mart.data import CocoDetection

    val = scenes / "carla_over_obj_det" / "val"
    data = CocoDetection(val / "rgb", val / "kwcoco_annotations.json")
    left = []
    for halved in (False, True):
        metric = MeanAveragePrecision()
        for image, target in data:
            with torch.autocast("cpu", torch.bfloat16, enabled=halved):
                attacked = (
                    attacks.standard(eps=16, max_gradients=10).run(detector, image, target).image
                )
            metric.update(detector([attacked]).detections, [target])
        left.append(metric.compute()["map_50"].item())
    assert left[1] == pytest.approx(left[0], abs=0.01)


@pytest.fixture
def tiny_detr(tmp_path):
    transformers = pytest.importorskip("transformers")
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
    config = transformers.DetrConfig(
        backbone_config=backbone,
        **{"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 8},
        **{"encoder_ffn_dim": 16, "decoder_ffn_dim": 16},
        id2label={0: "N/A", 1: "Vehicle", 2: "kite", 3: "pedestrian"},
    )
    transformers.DetrForObjectDetection(config).save_pretrained(tmp_path / "detr")
    return tmp_path / "detr"


@pytest.mark.slow
def test_detr_matches_classes_by_name_trains_and_resumes(tiny_detr, demo, tmp_path):
    assert hugging_face(repo=str(tiny_detr)).class_names == [None, "Vehicle", "kite", "pedestrian"]
    chosen = (
        "model=hf_detr",
        f"model.repo={tiny_detr}",
        "trainer.max_steps=2",
        "attack=[fgsm,standard]",
    )
    first = run(tmp_path / "a", *demo, *chosen, "attack.standard.max_gradients=1")
    assert first["class_names"] == [None, "Vehicle", "kite", "pedestrian"]
    assert {"training/loss_giou", "test_metrics/fgsm/map_per_class/vehicle"} <= first[
        "metrics"
    ].keys()
    assert first["attacks"]["standard"]["checks"]["max_linf_levels"] == 8
    assert (
        run(tmp_path / "b", f"resume={tmp_path}/a")["weights"]["sha256"]
        == first["weights"]["sha256"]
    )
