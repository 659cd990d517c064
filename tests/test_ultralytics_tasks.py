"""ultralytics' segmentation, pose and RT-DETR models, and those that mart refuses."""

import copy
from functools import cache
from itertools import product

import pytest
import torch
from torchvision.ops import box_convert

import mart
from mart import as_detector, load_detector
from mart.detectors.adapters.ultralytics.masks import with_a_mask
from mart.errors import MartWarning, UserError
from tests import families
from tests.families import assert_same_detections, pictures, save_as_its_trainer
from tests.helpers import refusal, run
from tests.test_conformance import NO_TRUTH, TRUTH
from tests.test_weights import Trap

ultralytics = pytest.importorskip("ultralytics")
RT_DETR = "yolov8n-rtdetr"


@cache
def _built(name):
    return families.yolo_model(name).half().float()


def model_of(name):
    return copy.deepcopy(_built(name))


def needing_no_rounding(name):
    """A picture that a YOLO pads, or one that RT-DETR squeezes into the same 8-bit values."""
    if name == RT_DETR:
        return [pictures(1, (96, 96))[0].repeat_interleave(2, dim=2)]
    return pictures(1, (96, 51))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form"),
    [
        *product(["yolo26n-seg", "yolo26n-pose"], ["final", "fused", "fused without NMS"]),
        *product([RT_DETR], ["final", "fused"]),
    ],
)
def test_a_file_detects_as_its_predictor_does(name, form, tmp_path):
    model, images = model_of(name), needing_no_rounding(name)
    model.end2end = "without NMS" in form
    if "fused" in form:
        model.fuse(verbose=False)
    path = save_as_its_trainer(model, tmp_path / "best.pt")
    expected = families.yolo_predictor(path, images)
    for detector in (load_detector(path), as_detector(ultralytics.YOLO(path)).eval()):
        assert detector.class_names == families.NAMES
        assert_same_detections(detector(images).detections, expected)


def test_a_pose_model_with_one_class_and_other_keypoints(tmp_path):
    model = families.yolo_model("yolo11n-pose", classes=1, kpt_shape=[4, 2])
    path = save_as_its_trainer(model, tmp_path / "best.pt")
    expected = families.yolo_predictor(path, pictures())
    assert_same_detections(load_detector(path)(pictures()).detections, expected)


@pytest.mark.slow
def test_an_rt_detr_keeps_the_queries_and_layers_that_it_was_cut_down_to(tmp_path):
    model, images = model_of(RT_DETR), needing_no_rounding(RT_DETR)
    whole = as_detector(model).fingerprint()
    model.model[-1].num_queries, model.model[-1].decoder.eval_idx = 20, 1
    path = save_as_its_trainer(model, tmp_path / "best.pt")
    assert_same_detections(
        load_detector(path)(images).detections, families.yolo_predictor(path, images)
    )
    assert as_detector(model).fingerprint() != whole


def test_the_masks_that_count_as_empty_are_those_of_its_library():
    from ultralytics.utils.ops import process_mask

    torch.manual_seed(0)
    corners = torch.rand(500, 2) * 80 - 8
    boxes = torch.cat([corners, corners + torch.rand(500, 2) * 12], dim=1)
    prototypes, weights, order = torch.randn(4, 12, 16), torch.randn(500, 4), torch.arange(500)
    masks = process_mask(prototypes, weights, boxes, (48, 64), upsample=True)
    *_, kept = with_a_mask(torch.cat([boxes, weights], dim=1), order, order, prototypes, 4)
    assert 100 < len(kept) < 400
    assert torch.equal(kept, order[masks.flatten(1).any(dim=1)])


@pytest.mark.parametrize("name", ["yolov8n-seg", "yolo26n-seg", "yolo26n-pose", RT_DETR])
def test_a_model_with_a_hook_runs_as_it_is_and_keeps_its_losses(name):
    model, (image,) = model_of(name), pictures(1)
    model.end2end = "26" in name
    expected = as_detector(model)([1 - image], [TRUTH])
    model.register_forward_pre_hook(lambda _model, given: (1 - given[0],))
    detector = as_detector(model)
    with pytest.warns(MartWarning, match="runs as it is"):
        detector.verify(image)
    found = detector([image], [TRUTH])
    assert_same_detections(found.detections, expected.detections)
    torch.testing.assert_close(found.losses, expected.losses, rtol=1e-3, atol=1e-4)
    (candidates,) = detector.candidates([image.requires_grad_()])
    assert torch.autograd.grad(candidates.logits.sum(), image)[0].any()


@pytest.mark.parametrize("name", ["yolov8n-seg", "yolov8n-pose"])
def test_the_loss_is_that_of_the_detection_model_with_the_same_weights(name):
    model, plain = model_of(name), model_of("yolov8n")
    plain.load_state_dict(model.state_dict(), strict=False)
    found, expected = (as_detector(each)(pictures(), [TRUTH, NO_TRUTH]) for each in (model, plain))
    torch.testing.assert_close(found.losses, expected.losses)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.slow
def test_an_rt_detr_trains_with_the_gradients_of_its_own_loss(hooked):
    ours, theirs, images = model_of(RT_DETR).train(), model_of(RT_DETR), pictures(2, (96, 96))
    theirs.nc = 3  # as its trainer sets it
    if hooked:
        ours.register_forward_hook(lambda *_: None)
    boxes = box_convert(TRUTH["boxes"], "xyxy", "cxcywh") / 96
    batch = {"batch_idx": torch.zeros(2), "cls": TRUTH["labels"] - 1, "bboxes": boxes}
    torch.manual_seed(0)
    theirs.train()({"img": torch.stack(images), **batch})[0].backward()
    torch.manual_seed(0)
    sum(as_detector(ours)(images, [TRUTH, NO_TRUTH], detect=False).losses.values()).backward()
    found, expected = (
        torch.cat([each.grad.flatten() for each in side.parameters() if each.grad is not None])
        for side in (ours, theirs)
    )
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("name", ["yolov8n-seg", RT_DETR])
@pytest.mark.slow
def test_a_model_that_has_predicted_is_evaluated_as_a_stock_model(name, tmp_path):
    yolo = ultralytics.YOLO(save_as_its_trainer(model_of(name), tmp_path / "best.pt"))
    with torch.inference_mode():
        yolo.model(torch.zeros(1, 3, 96, 96))
    data = [(pictures(1, (96, 96))[0], TRUTH)]
    mart.evaluate(yolo, data, {"pgd": mart.attacks.pgd(steps=1)}, output_dir=tmp_path / "run")
    assert "as it is" not in (tmp_path / "run" / "results.json").read_text()


def test_the_trainer_s_average_of_a_model_is_that_model():
    from ultralytics.utils.torch_utils import ModelEMA

    average = ModelEMA(model_of("yolov8n"))
    assert as_detector(average).network is average.ema


def test_an_rt_detr_keeps_exact_boxes_in_half_precision():
    detector, (image,) = as_detector(model_of(RT_DETR)), pictures(1)
    with torch.autocast("cpu", torch.bfloat16):
        encoded = detector.encode([image])
    assert encoded.raw.boxes.dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize(("name", "spoilt"), [("seg", "masks"), ("pose", "keypoints")])
def test_the_command_attacks_the_boxes_and_refuses_to_train(name, spoilt, demo, tmp_path, capsys):
    path = save_as_its_trainer(model_of(f"yolov8n-{name}"), tmp_path / "best.pt")
    given = [each for each in demo if not each.startswith("model.")] + [f"weights={path}"]
    said = refusal(capsys, tmp_path / "no", *given, "trainer.max_steps=1")
    assert f"spoil its {spoilt}. Add fit=false" in said
    attack = "attack=pgd", "attack.pgd.steps=1", "defense=jpeg"
    classes = "model.class_map={vehicle:[vehicle,kite]}"
    results = run(tmp_path / "run", *given, "fit=false", *attack, classes)
    assert "test_metrics/pgd/map" in results["metrics"]
    assert capsys.readouterr().out.count("`yolo val`") == 1


@pytest.mark.slow
def test_an_rt_detr_fine_tunes_to_other_classes(demo, tmp_path, capsys):
    model = model_of(RT_DETR)
    model.names, model.model[-1].num_queries = {0: "cat", 1: "dog", 2: "kite"}, 30
    path = save_as_its_trainer(model, tmp_path / "best.pt")
    data = [each for each in demo if not each.startswith("model.")]
    results = run(tmp_path / "run", *data, f"weights={path}", "trainer.max_steps=2", "attack=[]")
    assert results["model"]["nms"] is False
    said = capsys.readouterr().out
    assert "the head is new" in said
    assert "yolo val" not in said
    trained = load_detector(tmp_path / "run")
    assert (trained.class_names, trained.detection_limit) == (["pedestrian", "vehicle"], 30)


@pytest.mark.parametrize("form", ["bare", "defence", "class map"])
def test_evaluate_mentions_yolo_val_once_and_not_as_a_warning(form, tmp_path, capsys):
    detector = as_detector(model_of("yolov8n"))
    if form == "defence":
        detector = mart.detectors.Defended(detector, mart.detectors.BitDepth(4))
    elif form == "class map":
        detector = mart.detectors.ClassMap(detector, {"glider": "kite"})
    mart.evaluate(detector, [(pictures(1)[0], TRUTH)], output_dir=tmp_path / "run")
    assert capsys.readouterr().out.count("`yolo val`") == 1
    assert "yolo val" not in (tmp_path / "run" / "results.json").read_text()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("yolo11n-obb", "OBB. Its boxes are oriented"),
        ("yolo26n-obb", "OBB26. Its boxes are oriented"),
        ("yolo11n-cls", "Classify. It finds no boxes"),
        ("yolov8n-worldv2", "WorldDetect. Its classes come from prompts"),
        ("yoloe-11n-seg", "YOLOESegment. Its classes come from prompts"),
    ],
)
def test_other_tasks_are_refused_with_the_cause(name, cause, tmp_path):
    yolo = ultralytics.YOLO(f"{name}.yaml")
    with pytest.raises(UserError, match=cause):
        as_detector(yolo)
    with pytest.raises(UserError, match=cause):
        load_detector(save_as_its_trainer(yolo.model, tmp_path / "best.pt"))


def test_the_function_that_the_refusal_of_oriented_boxes_advises_works(tmp_path):
    path = save_as_its_trainer(families.yolo_model("yolo11n-obb"), tmp_path / "best.pt")
    yolo = ultralytics.YOLO(path)

    def detect(images):
        found = [each.obb for each in yolo.predict(torch.stack(images), conf=0.001, verbose=False)]
        return [{"boxes": x.xyxy, "scores": x.conf, "labels": x.cls + 1} for x in found]

    (image,) = pictures(1)
    (found,) = as_detector(detect)([image]).detections
    truth = {key: found[key][:1].clone() for key in ("boxes", "labels")}
    results = mart.evaluate(detect, [(image, truth)], class_names=families.NAMES)
    assert results.metrics["test_metrics/map"] == pytest.approx(1)


def test_a_yolo_with_four_channels_is_refused(tmp_path):
    model = ultralytics.nn.tasks.DetectionModel("yolov8n.yaml", ch=4, verbose=False)
    with pytest.raises(UserError, match="4 channels"):
        as_detector(model)
    with pytest.raises(UserError, match="4 channels"):
        load_detector(save_as_its_trainer(model, tmp_path / "best.pt"))


@pytest.mark.parametrize(
    ("name", "arguments", "named"),
    [
        (RT_DETR, ["nc", 256, 300, 4, 8, 6, 1024, 0.0, None, -1, 10**9], "for denoising"),
        (RT_DETR, ["nc", 256, 300, 4, 8, 2], "eval_idx is 5"),
        (RT_DETR, ["nc", 256, 300, [1] * 1000], "layer RTDETRDecoder"),
        pytest.param(RT_DETR, ["nc", 8, 300, 1, 1, 10**7, 8], "tensors", marks=pytest.mark.slow),
        ("yolov8n-pose", ["nc", ["a", 10**6]], "layer Pose"),
        ("yolov8n-pose", ["nc", [10**6, 3]], "asks for a tensor"),
        ("yolov8n-seg", ["nc", 10**6, 256], "asks for a tensor"),
    ],
)
def test_a_head_that_asks_for_too_much_is_refused(name, arguments, named, tmp_path):
    model = model_of(name)
    model.yaml["head"][-1][3] = arguments
    with pytest.raises(UserError, match=named):
        load_detector(save_as_its_trainer(model, tmp_path / "best.pt"))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["yolov9e-seg", "rtdetr-resnet101"])
def test_the_models_with_the_most_layers_are_within_the_limits(arch):
    assert mart.detectors.yolo(arch=arch).class_count == 80


def test_a_build_that_goes_on_and_on_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("mart.detectors.adapters.dry_build.MOST_OPERATIONS", 10_000)
    model = model_of(RT_DETR)
    model.yaml["head"][-1][3] = ["nc", 2, 300, 10**6, 1]  # it loops over the sampling points
    with pytest.raises(UserError, match="10,000 operations"):
        load_detector(save_as_its_trainer(model, tmp_path / "best.pt"))


@pytest.mark.parametrize("name", ["yolov8n-seg", "yolov8n-pose", RT_DETR])
@pytest.mark.parametrize("place", ["pickle", "argument"])
def test_a_file_runs_no_code(name, place, tmp_path):
    model, sprung = model_of(name), tmp_path / "sprung"
    if place == "pickle":
        model.model[-1].trap = Trap(sprung)
    else:
        model.yaml["head"][-1][3][1:] = [f"__import__('os').mkdir({str(sprung)!r})"]
    torch.save({"model": model}, tmp_path / "best.pt")
    with pytest.raises(UserError):
        load_detector(tmp_path / "best.pt")
    assert not sprung.exists()
