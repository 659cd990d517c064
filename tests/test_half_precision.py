"""A model whose weights are not in float32 gets its figure, and is left as it was."""

import copy

import pytest
import torch
from torch import nn

import mart
from mart.errors import UserError
from tests import families
from tests.families import NAMES, pictures

HALVES = [torch.float16, torch.bfloat16]
FGSM = mart.attacks.fgsm(eps=2)
RCNN = "fasterrcnn_mobilenet_v3_large_320_fpn"


def build(name, folder):
    if name == "yolov8n":
        return families.yolo_model(name)
    if name not in families.TRANSFORMERS:
        return families.torchvision_model(name)
    model, processor = families.transformers_model(name)
    processor.save_pretrained(folder)
    model.name_or_path = str(folder)
    return model


def own_truth(model):
    """Give a picture whose objects are the model's three best detections."""
    with torch.no_grad():
        (found,) = mart.as_detector(model)(pictures(1)).detections
    kept = (found["boxes"][:, 2:] > found["boxes"][:, :2] + 1).all(dim=1)
    return [(pictures(1)[0], {key: found[key][kept][:3] for key in ("boxes", "labels")})]


def figures(model, data, **settings):
    attacks = {"pgd": mart.attacks.pgd(eps=8, steps=2)}
    metrics = mart.evaluate(model, data, attacks, class_names=NAMES, **settings).metrics
    return metrics["test_metrics/map"], metrics["test_metrics/pgd/map"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("detr", torch.float16),
        ("rt_detr", torch.bfloat16),
        ("yolov8n", torch.float16),
        (RCNN, torch.bfloat16),
    ],
)
def test_a_model_has_the_figures_of_its_weights_and_keeps_its_precision(name, dtype, tmp_path):
    model = build(name, tmp_path).to(dtype)
    before = copy.deepcopy(model.state_dict())
    widened = copy.deepcopy(model).float()
    data = own_truth(widened)
    assert figures(model, data) == figures(widened, data)
    ours, expected = (FGSM.run(mart.as_detector(each), *data[0]).image for each in (model, widened))
    assert torch.equal(ours, expected)
    assert (ours != data[0][0]).float().mean() > 0.9
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_folder_has_the_detections_of_its_weights(dtype, tmp_path):
    model, processor = families.transformers_model("rt_detr")
    for part in (model.to(dtype), processor):
        part.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.dtype == dtype
    expected = families.transformers_detections(model.float(), processor, pictures())
    for detector in (mart.detectors.transformers_model(repo=str(tmp_path)), loaded):
        with torch.no_grad():
            found = mart.as_detector(detector).eval()(pictures()).detections
        families.assert_same_detections(found, expected)


def test_a_hook_may_convert_the_picture_for_the_weights(tmp_path):
    model = build("detr", tmp_path).half()
    expected = own_truth(model)[0][1]
    model.register_forward_pre_hook(
        lambda _, args, given: (args, given | {"pixel_values": given["pixel_values"].half()}),
        with_kwargs=True,
    )
    torch.testing.assert_close(own_truth(model)[0][1], expected, rtol=0, atol=0.1)


def test_a_replaced_forward_is_refused_since_a_copy_would_call_the_original(tmp_path):
    model = build("detr", tmp_path).half()
    stock = model.forward
    model.forward = lambda **given: stock(**given)
    with pytest.raises(UserError, match=r"a replaced forward.*model\.float\(\)"):
        mart.as_detector(model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["detr", "yolov8n", RCNN])
def test_a_model_in_float64_has_the_same_figures(name, tmp_path):
    model = build(name, tmp_path)
    data = own_truth(model)
    assert figures(copy.deepcopy(model).double(), data) == figures(model, data)


class Redness(nn.Module):
    """Finds one box, the more surely the redder the picture is."""

    def __init__(self, converts):
        super().__init__()
        self.converts = converts
        self.layer = nn.Conv2d(3, 1, 1)
        self.layer.weight.data = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1)
        self.layer.bias.data.zero_()

    def forward(self, images):
        if self.converts:
            images = [image.to(self.layer.weight) for image in images]
        scores = [self.layer(image).mean()[None] for image in images]
        box = torch.tensor([[8.0, 8, 40, 40]])
        return [{"boxes": box, "scores": each, "labels": torch.tensor([1])} for each in scores]


@pytest.mark.parametrize("dtype", [*HALVES, torch.float64])
@pytest.mark.parametrize("converts", [False, True])
def test_a_module_of_the_user_s_runs_in_its_own_precision(converts, dtype):
    truth = {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])}
    detector = mart.as_detector(Redness(converts).to(dtype), class_names=["red"])
    image = torch.full((3, 64, 64), 128 / 255)
    attacked = mart.attacks.pgd(eps=8, steps=4).run(detector, image, truth).image
    (found,) = detector([attacked]).detections
    assert found["scores"].item() == pytest.approx(120 / 255, abs=0.004)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("converts", [False, True])
def test_a_function_gets_the_gradient_of_a_model_in_half_precision(converts, dtype):
    model = Redness(converts).to(dtype)
    truth = {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])}
    detector = mart.as_detector(lambda images: model([each.flip(2) for each in images]))
    image = torch.full((3, 64, 64), 128 / 255)
    attacked = mart.attacks.pgd(eps=8, steps=4).run(detector, image, truth).image
    (found,) = detector([attacked]).detections
    assert found["scores"].item() == pytest.approx(120 / 255, abs=0.004)


def test_a_wrapper_around_a_model_in_half_precision_has_its_figures(tmp_path):
    model = build("detr", tmp_path).half()
    data = own_truth(model)
    assert figures(nn.DataParallel(model), data) == figures(model, data)
