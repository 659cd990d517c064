"""What must hold for every model of every family."""

import copy
from importlib.util import find_spec

import pytest
import torch
from torch.overrides import TorchFunctionMode

from mart import attacks, evaluate
from mart.detectors import as_detector
from mart.detectors.adapters.any_module import Wrapped
from mart.detectors.adapters.torchvision.models import ARCHITECTURES
from mart.detectors.adapters.ultralytics.base import UltralyticsDetector
from mart.errors import UserError
from mart.runtime.freezing import frozen
from mart.runtime.randomness import Draws, drawing_by_image, seeded
from mart.types import candidates_through_proposals
from tests import families
from tests.families import assert_same_detections, pictures
from tests.helpers import CHECKOUT, pixels
from tests.tiny import Tiny

CPU = torch.device("cpu")
WITHOUT_NMS = ["yolov10n without NMS", "yolo26n without NMS"]
WITHOUT_NMS += ["yolo26n-seg without NMS", "yolo26n-pose without NMS"]
RCNN = "fasterrcnn_mobilenet_v3_large_320_fpn"
EXPORTED_YOLOS = ["yolov8n as ONNX", "yolov8n as ONNX with NMS", "yolo26n as ONNX without NMS"]
EXPORTED = [f"{name} as ONNX" for name in (RCNN, "ssdlite320_mobilenet_v3_large")]
# The first is attacked by the gradient of its detections, and the second has none.
FUNCTIONS = [f"{RCNN} as a function", f"{RCNN} as a function through NumPy"]
MODELS = [*ARCHITECTURES, *families.YOLOS, *WITHOUT_NMS, *families.TRANSFORMERS]
MODELS += [*families.RT_DETRS, *EXPORTED, *EXPORTED_YOLOS, *FUNCTIONS]
# One for each way through the adapters.
QUICK = ["ssdlite320_mobilenet_v3_large", RCNN, "yolov8n", "yolo26n without NMS", "detr"]
QUICK += ["yolov8n-rtdetr", "conditional_detr", "rt_detr", EXPORTED[0]]
QUICK += [*EXPORTED_YOLOS, *FUNCTIONS]
TRUTH = {
    "boxes": torch.tensor([[8.0, 8, 48, 40], [50, 20, 90, 60]]),
    "labels": torch.tensor([1, 3]),
}
NO_TRUTH = {key: values[:0] for key, values in TRUTH.items()}


def marked(name):
    marks = [] if name in QUICK else [pytest.mark.slow]
    return pytest.param(name, marks=marks + [pytest.mark.exports] * (name in EXPORTED_YOLOS))


@pytest.fixture(scope="module", params=map(marked, MODELS))
def case(request, tmp_path_factory):
    """The user's model as a detector, and what its own library finds on `pictures()`."""
    (name, _, how), folder = request.param.partition(" "), tmp_path_factory.mktemp("model")
    if name in families.TRANSFORMERS:
        model, processor = families.transformers_model(name)
        processor.save_pretrained(folder)
        model.name_or_path = str(folder)
        return as_detector(model), families.transformers_detections(model, processor, pictures())
    if name in families.RT_DETRS:
        model = families.yolo_model(name).half().float()
        path = families.save_as_its_trainer(model, folder / "best.pt")
        return as_detector(model), families.rt_detr_predictor(path, pictures())
    if name in families.YOLOS:
        model = families.yolo_model(name).half().float()
        model.end2end = "without NMS" in how
        path = families.save_as_its_trainer(model, folder / "best.pt")
        settings = {"nms": not model.end2end} if "NMS" in how else {}
        if "ONNX" in how:
            model = path = families.export_yolo(path, conf=0.001, **settings)
        return as_detector(model), families.yolo_predictor(path, pictures(), **settings)
    network = families.torchvision_model(name)
    with torch.no_grad():
        found = [{k: each[k][each["labels"] > 0] for k in each} for each in network(pictures())]
    if "ONNX" in how:
        return as_detector(families.export_torchvision(network, folder / "model.onnx")), found
    if how:
        return as_function(network, through_numpy="NumPy" in how), found
    return as_detector(network), found


def as_function(network, *, through_numpy):
    """It changes the network's results, since a function that only calls it is seen through."""

    def detect(images):
        leave = (lambda x: x.numpy(force=True)) if through_numpy else torch.clone
        return [{key: leave(each[key]) for key in each} for each in network(images)]

    detector = as_detector(detect)
    assert detector.look_for_gradient(pictures(1)[0])
    assert isinstance(detector, Wrapped)
    assert detector.follows_detections != through_numpy
    return detector


@pytest.fixture
def differentiable(case):
    if "candidates" not in case[0].gives:
        pytest.skip("it gives detections alone")
    return case[0]


@pytest.fixture
def with_weights(differentiable):
    if isinstance(differentiable, Wrapped):
        pytest.skip("a function shows no weights to convert or to train")
    return differentiable


def test_detections_are_those_of_its_own_library_in_a_batch_and_alone(case):
    detector, expected = case
    with torch.no_grad():
        output = detector(pictures())
        assert_same_detections(output.detections, expected)
        assert_same_detections(detector(pictures()[1:]).detections, expected[1:])
    assert output.overflowed.tolist() == [False, False]


class StayInFloat64(TorchFunctionMode):
    """Deformable DETR casts to float32 on the way, which would swallow a tiny step."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        narrows = func is torch.Tensor.to and args[-1] is torch.float32
        if narrows and args[0].dtype == torch.float64:
            return args[0]
        return func(*args, **(kwargs or {}))


def test_the_gradient_agrees_with_finite_differences(with_weights):
    detector, image = copy.deepcopy(with_weights).double(), pictures(1, (60, 100))[0].double()

    def value(picture):
        with frozen(detector), StayInFloat64():
            (found,) = candidates_through_proposals(detector, [picture])
        return (found.scores * (1 + found.boxes.sum(dim=2) / 100)).sum()

    (gradient,) = torch.autograd.grad(value(image.requires_grad_()), image)
    # A step along the gradient would miss a part that it lacks, so the steps are random.
    for step in 1e-9 * torch.randn(2, *image.shape, generator=torch.manual_seed(0)).double():
        with torch.no_grad():
            measured = (value(image + step) - value(image - step)) / 2
        assert abs(measured - (gradient * step).sum()) < 1e-2 * gradient.norm() * 1e-9


def test_each_image_gets_the_losses_that_it_would_get_alone(differentiable):
    images, targets = pictures(), [TRUTH, NO_TRUTH]
    with torch.no_grad(), drawing_by_image([Draws(0, CPU), Draws(1, CPU)]):
        together = differentiable.losses_per_image(images, targets)
    for seed, shared in enumerate(together):
        with torch.no_grad(), seeded(seed, CPU):
            alone = differentiable([images[seed]], [targets[seed]], detect=False).losses
        torch.testing.assert_close(shared, alone, rtol=1e-3, atol=1e-4)


def every_attack():
    """Each at its shortest, and with objectives that read the detector in each way."""
    middle = {"placement": "center"}
    without_gradients = {
        "noise": {},
        "random_patch": middle,
        "square": {"queries": 3},
        "standard": {"max_gradients": 3},
        "transfer": {"surrogate": Tiny(), "steps": 1},
        "corruptions": {"kinds": "contrast", "severities": 1},
    }
    with_gradients = {
        "fgsm": {},
        "pgd": {"steps": 1, "objective": "erode"},
        "pgd_l2": {"steps": 1, "objective": "vanish"},
        "apgd": {"steps": 1, "objective": "mislabel"},
        "mask": {"steps": 1, "objective": "fabricate"},
        "patch": {"steps": 1, **middle},
        "armory_patch": {"steps": 1, **middle},
        "universal_patch": {"steps": 1, **middle},
        "universal_perturbation": {"steps": 1},
    }
    return without_gradients, with_gradients


def test_no_attack_is_left_out():
    shipped = {path.stem for path in (CHECKOUT / "configs" / "attack").glob("*.yaml")}
    assert shipped == {"standard_patch", *(name for kind in every_attack() for name in kind)}


def test_a_standard_patch_is_fitted_or_refused(case, monkeypatch, tmp_path):
    monkeypatch.setattr("mart.attacks.methods.standard_patch.views.VIEWS", 1)
    detector, (first, second) = case[0], pictures(2)
    attack = {"patch": attacks.standard_patch(max_gradients=2)}
    options = {"fit_data": [(second, TRUTH)], "resamples": 0, "output_dir": tmp_path}
    if "candidates" not in detector.gives:
        with pytest.raises(UserError, match="file="):
            evaluate(detector, [(first, TRUTH)], attack, **options)
        return
    results = evaluate(detector, [(first, TRUTH)], attack, **options)
    assert not any("zero or not finite" in warning for warning in results.warnings)
    assert pixels(tmp_path / "attacks/patch/picture.png").std() > 1


def test_attacks_run_or_are_refused_and_leave_the_model_as_it_was(case, monkeypatch):
    # What `standard` spends on a detector without gradients.
    monkeypatch.setattr("mart.attacks.methods.standard.schedule._QUERIES", 3)
    (image,), detector = pictures(1), case[0]
    detector = copy.deepcopy(detector).train() if "losses" in detector.gives else detector.train()
    before = detector.fingerprint()
    attributes = [set(vars(part)) for part in detector.modules()]
    without_gradients, with_gradients = every_attack()
    for name, settings in (without_gradients | with_gradients).items():
        attack = getattr(attacks, name)(**settings)
        if name in with_gradients and "candidates" not in detector.gives:
            with pytest.raises(UserError, match="attack=square"):
                attack.require_suitable(detector)
            continue
        if name == "corruptions" and not find_spec("imagecorruptions"):
            continue
        if name.startswith("universal"):
            assert not attack.fit(detector, iter([([image], [TRUTH])]), device=CPU).dead_gradients
        result = attack.run(detector, image, TRUTH)
        assert result.image.isfinite().all()
        # `mislabel` has nothing to follow where random weights find no object.
        assert not result.checks["dead_gradients"] or name == "apgd", name
    assert detector.fingerprint() == before
    assert attributes == [set(vars(part)) for part in detector.modules()]
    assert all(part.training for part in detector.modules())
    assert all(weight.grad is None for weight in detector.parameters())


def test_training_follows_the_loss(with_weights):
    detector = copy.deepcopy(with_weights).train()
    images = [pictures()[0], pictures(1, (80, 70))[0]]

    def loss():
        with seeded(0, CPU):
            output = detector(images, [TRUTH, NO_TRUTH])
        assert len(output.detections[1]["boxes"]) <= detector.detection_limit
        return sum(output.losses.values())

    (first := loss()).backward()
    learning = [weight for weight in detector.parameters() if weight.grad is not None]
    if detector.uses_every_weight:
        assert len(learning) == sum(weight.requires_grad for weight in detector.parameters())
    assert 0 < torch.nn.utils.clip_grad_norm_(learning, 1) < torch.inf
    # Their targets move with their boxes, so other tests compare their gradients instead.
    if not isinstance(detector, UltralyticsDetector):
        torch.optim.SGD(learning, lr=1e-4).step()
        assert loss() < first
