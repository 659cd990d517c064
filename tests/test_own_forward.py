"""The model's own `forward` is the truth, whatever has been done to the model."""

import copy
import random
import warnings
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.detection import roi_heads
from torchvision.ops import boxes as box_ops

import mart
from mart import attacks
from mart.attacks.probe.bpda import WithBPDA
from mart.detectors import ClassMap, Defended, as_detector
from mart.detectors.adapters.any_module import Wrapped
from mart.detectors.adapters.torchvision.two_stage import FasterRCNNDetector
from mart.detectors.verification import ordinary_picture, verify
from mart.errors import MartWarning, UserError
from mart.runtime.freezing import frozen
from mart.runtime.randomness import seeded
from mart.types import candidates_through_proposals
from tests import altered, families
from tests.altered import BY_PARTS, FAMILIES, adapter_of, blur, model_of, on_floats, own_detections
from tests.families import assert_same_detections, pictures
from tests.test_conformance import TRUTH

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore::mart.errors.MartWarning")


def assert_detects_as_the_model(family, detector, images):
    with torch.no_grad():
        found = detector(images).detections
    for ours, own in zip(found, own_detections(family, detector.model, images), strict=True):
        if len(ours["scores"]) or len(own["scores"]):
            assert_same_detections([ours], [own])


def random_part(model, draw):
    """Each depth is as likely as another, or nearly every part would be a layer of the backbone."""
    part = model
    for _ in range(draw.choice([0, 1, 1, 2, 2, 3, 4, 9])):
        part = draw.choice([*part.children()] or [part])
    return part


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("family", FAMILIES)
def test_an_altered_model_detects_as_it_does_by_itself(family, seed):
    draw, model = random.Random(f"{family} {seed}"), model_of(family)
    detector, acts = adapter_of(family, model), [draw.random() < 0.5]
    chosen = [altered.ALTERATIONS[seed % len(altered.ALTERATIONS)]]
    chosen += draw.sample(altered.ALTERATIONS, draw.randrange(2))
    with ExitStack() as undo:
        for alter in chosen:
            alter(random_part(model, draw), lambda x: x * 0.9 if acts[0] else x, undo)
        if draw.random() < 0.5:
            detector = adapter_of(family, model)
        verify(detector, pictures()[0])
        acts[0] = True  # for some, only on other pictures than the one that was tried
        assert_detects_as_the_model(family, detector, pictures(3)[1:])
        image = pictures()[1].requires_grad_()
        with frozen(detector):
            (found,) = candidates_through_proposals(detector, [image])
            losses = detector([image], [TRUTH], detect=False).losses
        for value in found.scores.sum(), sum(losses.values()):
            (gradient,) = torch.autograd.grad(value, image)
            assert gradient.isfinite().all()
            assert gradient.any()


def set_on(path, **settings):
    def alter(model):
        for name, value in settings.items():
            setattr(model.get_submodule(path), name, value)

    return alter


def replace_method(path, name):
    def alter(model):
        part = model.get_submodule(path)
        part = part.box_coder if name.startswith("decode") else part
        altered.with_replaced_method(part, lambda x: x * 0.9, None, name)

    return alter


UNUSUAL = {
    "reflection": set_on("backbone.body.layer1.0.conv1", padding_mode="reflect"),
    "reflection in the stem": set_on("backbone.body.conv1", padding_mode="reflect"),
    "reflection in the RPN": set_on("rpn.head.conv.0.0", padding_mode="reflect"),
    "no ReLU": set_on("backbone.body.layer2.0", relu=nn.Sequential()),
    "no norm": set_on("backbone.body.layer2.0", bn1=nn.Sequential()),
    "a last layer": lambda model: model.backbone.body.layer3.append(nn.MaxPool2d(3, 1, 1)),
    "levels with a gap": set_on(
        "roi_heads.box_roi_pool", featmap_names=["0", "2"], canonical_scale=24
    ),
    "postprocess": replace_method("transform", "postprocess"),
    "normalize": replace_method("transform", "normalize"),
    "batch_images": replace_method("transform", "batch_images"),
    "filter_proposals": replace_method("rpn", "filter_proposals"),
    "the coder": replace_method("roi_heads", "decode_single"),
    "eager_outputs": replace_method("", "eager_outputs"),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_layer_or_method_is_heeded_without_a_trial(name):
    detector = as_detector(model_of("faster_rcnn"))
    UNUSUAL[name](detector.model)
    assert_detects_as_the_model("faster_rcnn", detector, pictures())


def test_a_replaced_function_of_the_library_is_heeded(monkeypatch):
    detector, stock = as_detector(model_of("faster_rcnn")), box_ops.batched_nms
    monkeypatch.setattr(box_ops, "batched_nms", lambda *given: stock(*given)[::2])
    assert_detects_as_the_model("faster_rcnn", detector, pictures())
    monkeypatch.setattr(roi_heads, "fastrcnn_loss", lambda x, *_: (x.sum() * 0, x.sum() * 0))
    assert detector.train()(pictures(1), [TRUTH]).losses["loss_classifier"] == 0


def test_what_only_the_trial_shows_switches_to_the_model_s_forward():
    model = model_of("yolov8n")
    model.model[-1].dfl.conv.weight.data *= 0.5
    detector = as_detector(model, class_names=families.NAMES)
    with pytest.warns(MartWarning, match="other detections .* runs as it is"):
        verify(Defended(ClassMap(detector, {"toy": "kite"}), blur), pictures()[0])
    assert "as_it_is" in detector.settings()
    assert_detects_as_the_model("yolov8n", detector, pictures())


@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize(("size", "multiple"), [((40, 200), 32), ((48, 200), 128)])
def test_roi_scales_are_those_that_the_model_keeps(size, multiple, fast_paths):
    model = model_of("faster_rcnn")
    model.transform.min_size, model.transform.max_size = (128,), 192
    model.transform.size_divisible = multiple
    detector = FasterRCNNDetector(copy.deepcopy(model), fast_paths=fast_paths)
    with torch.no_grad():
        for images in pictures(1), pictures(1, size):
            assert_same_detections(detector(images).detections, model(images))


def test_a_strip_at_the_start_of_the_data_does_not_decide_the_roi_scales():
    model, images = model_of("faster_rcnn"), [*pictures(1, (40, 200)), *pictures(1)]
    verify(as_detector(model), ordinary_picture([(image, TRUTH) for image in images]))
    assert model.roi_heads.box_roi_pool.scales == [1 / 4, 1 / 8, 1 / 16]


def blur_in_eval_mode(model):
    def hook(part, args):
        return args if part.training else (on_floats(blur, args[0]), *args[1:])

    model.register_forward_pre_hook(hook)


def attack_outputs(detector, image):
    """What attacks read, and its gradient."""
    image = image.clone().requires_grad_()
    with frozen(detector), seeded(0, CPU):
        (found,) = candidates_through_proposals(detector, [image])
        losses = detector([image], [TRUTH], detect=False).losses
    values = found.scores.sum() + found.boxes.mean(), sum(losses.values())
    return [*values, *(torch.autograd.grad(value, image)[0] for value in values)]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["model", "no_grad", "inference_mode", "adapter"])
@pytest.mark.parametrize("family", BY_PARTS)
def test_attacks_see_a_blur_in_the_model_as_they_see_one_in_front_of_it(family, place):
    detector = as_detector(model := model_of(family))
    blur_in_eval_mode(detector if place == "adapter" else model)
    if place in ("no_grad", "inference_mode"):
        model.forward = getattr(torch, place)()(model.forward)
    in_front = Defended(as_detector(model_of(family)), blur, gradient="true")
    found, expected = (attack_outputs(each, pictures()[0]) for each in (detector, in_front))
    for ours, reference in zip(found, expected, strict=True):
        assert (ours - reference).norm() < 0.02 * reference.norm()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: Defended(inner, torch.nn.Identity()),
        lambda inner: ClassMap(inner, {"a": ["a"]}),
    ],
)
def test_attacks_see_a_blur_on_a_wrapper_of_ours(wrap):
    def wrapped():
        detector = as_detector(model_of("faster_rcnn"))
        detector.name_classes([chr(ord("a") + n) for n in range(detector.class_count)])
        return wrap(detector)

    blur_in_eval_mode(hooked := wrapped())
    in_front = Defended(wrapped(), blur, gradient="true")
    found, expected = (attack_outputs(each, pictures()[0]) for each in (hooked, in_front))
    for ours, reference in zip(found, expected, strict=True):
        assert (ours - reference).norm() < 0.02 * reference.norm()


@pytest.mark.parametrize("family", ["faster_rcnn", "yolov8n"])
def test_a_hook_that_goes_through_numpy_can_be_unmasked(family):
    def through_numpy(pixels):
        return torch.from_numpy(pixels.detach().numpy().round(1))

    detector, image = as_detector(model_of(family)), pictures()[0].requires_grad_()
    detector.model.register_forward_pre_hook(lambda _, args: on_floats(through_numpy, args))
    with frozen(detector):
        (found,) = WithBPDA(detector).candidates([image])
    assert torch.autograd.grad(found.scores.sum(), image)[0].any()


def test_a_yolo_with_its_own_predict_is_refused(tmp_path):
    class Blurring(pytest.importorskip("ultralytics").YOLO):
        def predict(self, source, *args, **kwargs):
            return super().predict(blur(source), *args, **kwargs)

    path = families.save_as_its_trainer(model_of("yolov8n"), tmp_path / "best.pt")
    with pytest.raises(UserError, match="has its own predict"):
        as_detector(Blurring(path))


def flip_and_back(model):
    stock = model.forward

    def forward(images):
        found = stock([image.flip(2) for image in images])
        for each, image in zip(found, images, strict=True):
            left, top, right, bottom = each["boxes"].unbind(1)
            width = image.shape[2]
            each["boxes"] = torch.stack([width - right, top, width - left, bottom], dim=1)
        return found

    model.forward = forward


def swap_labels(model):
    def hook(_part, _args, output):
        return [each | {"labels": 3 - each["labels"]} for each in output[0]], output[1]

    model.roi_heads.register_forward_hook(hook)


def blur_by_subclass(model):
    class Blurring(type(model)):
        def forward(self, images, targets=None):
            return super().forward([blur(image) for image in images], targets)

    model.__class__ = Blurring


@pytest.fixture
def val(scenes):
    folder = scenes / "carla_over_obj_det" / "val"
    data = mart.data.CocoDetection(folder / "rgb", folder / "kwcoco_annotations.json")
    return [data[index] for index in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("alter", [blur_by_subclass, flip_and_back, swap_labels])
def test_the_figure_is_the_model_s_own_and_attacks_lower_it(alter, detector, val):
    model = detector.model.eval()
    if alter is swap_labels:
        val = [(image, target | {"labels": 3 - target["labels"]}) for image, target in val]
    stock = mart.evaluate(detector, val)
    alter(model)
    chosen = {name: attacks.pgd(eps=16, steps=3, objective=name) for name in ("loss", "erode")}
    results = mart.evaluate(detector, val, chosen)
    own = mart.evaluate(Wrapped(model), val, class_names=["a", "b"])
    clean = results.metrics["test_metrics/map"]
    assert clean == own.metrics["test_metrics/map"] != stock.metrics["test_metrics/map"]
    assert all(results.metrics[f"test_metrics/{name}/map"] < clean / 2 for name in chosen)
    assert any("runs as it is" in each for each in results.warnings)
    assert not any("runs as it is" in each for each in stock.warnings)


@pytest.mark.parametrize("family", BY_PARTS)
def test_training_follows_the_model_s_own_forward(family):
    results = []
    for is_inside in True, False:
        detector = as_detector(model_of(family)).train()
        images = pictures()
        if is_inside:
            altered.with_subclass(detector.model, lambda x: blur(x) if x.ndim > 2 else x, None)
        with seeded(0, CPU):
            output = detector(images if is_inside else list(map(blur, images)), [TRUTH] * 2)
        assert all(part.training for part in detector.modules())
        sum(output.losses.values()).backward()
        gradients = [p.grad.flatten() for p in detector.parameters() if p.grad is not None]
        results.append((output.losses, torch.cat(gradients)))
    (losses, gradient), (expected_losses, expected) = results
    torch.testing.assert_close(losses, expected_losses, rtol=1e-3, atol=1e-4)
    assert (gradient - expected).norm() < 0.02 * expected.norm()


def test_a_yolo_s_own_loss_gets_the_further_outputs_of_its_head():
    model = model_of("yolov8n")
    model.model[-1].register_forward_hook(lambda _head, _args, raw: raw | {"own": torch.ones(3)})
    model.init_criterion = lambda: lambda raw, _batch: (raw["own"],)
    losses = as_detector(model).train()(pictures(1), [TRUTH], detect=False).losses
    assert list(losses.values()) == [1, 1, 1]


@pytest.mark.parametrize("family", ["faster_rcnn", "yolo26n"])
def test_running_as_it_is_leaves_the_model_as_it_was(family):
    model = model_of(family).train()
    altered.with_hook(model, lambda x: x * 0.9, None)
    detector = as_detector(model)

    def described():
        parts = model.modules()
        state = [(sorted(vars(p)), p.training, len(p._forward_pre_hooks)) for p in parts]
        return detector.fingerprint(), state

    before = described()
    with torch.autocast("cpu", torch.bfloat16):
        verify(detector, pictures()[0])
        result = attacks.standard(max_gradients=2).run(detector, pictures()[0], TRUTH)
        assert detector(pictures()).detections[0]["boxes"].dtype == torch.float32
    assert not result.checks["dead_gradients"]
    assert described() == before


def test_a_transformers_model_s_forward_may_take_fewer_arguments():
    model = model_of("detr")
    detector, stock = adapter_of("detr", model), model.forward
    model.forward = lambda pixel_values, pixel_mask=None: stock(blur(pixel_values), pixel_mask)
    assert_detects_as_the_model("detr", detector, pictures())
    assert all(each.any() for each in attack_outputs(detector, pictures()[0]))


def test_a_forward_with_other_outputs_is_refused():
    model = model_of("faster_rcnn")
    model.register_forward_hook(lambda _model, _args, found: [each["boxes"] for each in found])
    with pytest.raises(UserError, match="doesn't give torchvision's detections"):
        mart.evaluate(model, [(pictures()[0], TRUTH)])


class Operators(TorchDispatchMode):
    """Lists the operators that run. A hook could not, as it would alter the model."""

    def __init__(self):
        super().__init__()
        self.names, self.passes = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__.partition(".")[0])
        self.passes += func.__name__.startswith("conv") and args[0].shape[1] == 3
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", BY_PARTS)
def test_a_stock_model_passes_the_check_in_two_passes(family):
    detector = as_detector(model_of(family))
    before, draws = detector.fingerprint(), torch.get_rng_state()
    with warnings.catch_warnings(), Operators() as operators:
        warnings.simplefilter("error", MartWarning)
        verify(detector, torch.zeros(3, 64, 96, dtype=torch.uint8))
    assert operators.passes == 2
    assert "as_it_is" not in detector.settings()
    assert detector.fingerprint() == before
    assert torch.equal(torch.get_rng_state(), draws)


def test_the_checks_of_a_run_cost_a_stock_model_at_most_ten_passes(detector, val):
    with Operators() as operators:
        results = mart.evaluate(detector.model, val, class_names=["pedestrian", "vehicle"])
    assert len(val) < operators.passes <= len(val) + 10
    assert not any("runs as it is" in each for each in results.warnings)


def test_a_stock_model_takes_the_fast_paths_and_an_altered_one_does_not():
    model = model_of("faster_rcnn")

    class OnlyBuilt(type(model)):
        def __init__(self):
            pass

        def __repr__(self):
            return "a detector"

    model.__class__ = OnlyBuilt
    detector = as_detector(model)
    verify(detector, pictures()[0])

    def operators_of_a_pass():
        with torch.no_grad(), Operators() as operators:
            detector(pictures(1))
        return operators.names

    ours, stock = {"_embedding_bag_forward_only"}, {"roi_align"}
    assert operators_of_a_pass() & (ours | stock) == ours
    with model.roi_heads.register_forward_hook(lambda *_: None):
        assert operators_of_a_pass() & (ours | stock) == stock
    assert operators_of_a_pass() & (ours | stock) == ours
