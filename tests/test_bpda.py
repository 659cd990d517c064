"""Which detaches and roundings an attack's gradient passes, and which it doesn't."""

import pytest
import torch
from torch import nn

import mart
from mart import attacks
from mart.attacks.probe.bpda import WithBPDA
from mart.bpda import BPDA, no_bpda, stop_gradient, straight_through
from mart.detectors import BitDepth, Defended, Jpeg, small_faster_rcnn
from mart.detectors.adapters.true_gradients import true_gradients
from mart.runtime.freezing import frozen
from mart.runtime.randomness import seeded
from tests.tiny import Tiny, picture

CPU = torch.device("cpu")


def through_numpy(image):
    return torch.from_numpy(image.detach().numpy().round(1))


def gradient_through(change, height=6, width=8):
    image = torch.empty(3, height, width).uniform_(0.1, 0.9).requires_grad_()  # clear of any clamp
    with BPDA(image) as mode:
        total = (change(image) + 0 * image.sum()).sum()
    return torch.autograd.grad(total, image)[0], mode.replaced


@pytest.mark.parametrize("change", [torch.Tensor.detach, torch.round, BitDepth(3), Jpeg(75)])
def test_it_does_not_matter_whose_code_hides_the_gradient(change):
    gradient, replaced = gradient_through(change)
    assert replaced
    assert (gradient > 0).all()


@pytest.mark.parametrize(
    "change",
    [stop_gradient, no_bpda()(torch.round), lambda image: straight_through(image, 0 * image)],
)
def test_a_gradient_that_is_cut_on_purpose_stays_cut(change):
    gradient, replaced = gradient_through(change)
    assert not replaced
    assert not gradient.any()


def test_a_question_about_a_picture_does_not_use_up_its_gradient():
    def change(image):
        back = through_numpy(image)
        assert back.is_cpu and back.stride() and back.new_zeros(1) == 0
        return 2 * back

    assert (gradient_through(change)[0] > 1).all()


def test_a_table_as_long_as_a_square_picture_s_side_is_no_picture():
    assert gradient_through(lambda image: image[0, :, :2].detach().sum(), 8, 8)[1] == 0


@pytest.mark.parametrize(
    "change",
    [lambda image: image.flatten(0, 1).round(), lambda image: image.repeat(1, 1, 2).round()],
    ids=["rows", "wider"],
)
def test_a_square_picture_is_known_by_one_of_its_sides(change):
    assert gradient_through(change, 8, 8)[0].all()


@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize("objective", [attacks.Erode(), attacks.TrainingLoss()])
def test_an_ordinary_detector_has_nothing_to_replace(objective, fast_paths):
    torch.manual_seed(0)
    detector = small_faster_rcnn(num_classes=3, min_size=48, max_size=64, fast_paths=fast_paths)
    # With a hook there, the regions are pooled inside the pass and not in its backward half.
    detector.model.roi_heads.box_head.fc6.register_forward_hook(lambda *_: None)
    detector, (image, target) = Defended(detector, Jpeg(75)), picture(1)
    detector.examine(image)
    with_bpda, gradients = WithBPDA(detector), []
    for seen in detector, with_bpda:
        with frozen(detector), seeded(0, CPU):
            pixels = image.clone().requires_grad_()
            gradients += torch.autograd.grad(objective(seen, pixels, target), pixels)
    assert with_bpda.replaced == 0
    assert torch.equal(*gradients)


def test_a_defence_of_ours_can_be_unmasked():
    defended = Defended(Tiny(), BitDepth(4), gradient="unmasked")
    attack = attacks.fgsm(gradient="true")
    assert attack.run(defended, *picture(1)).checks["dead_gradients"] == 0


@pytest.mark.parametrize(("gradient", "kept"), [("auto", {"fgsm"}), ("unmasked", set())])
def test_a_journal_does_not_outlast_a_change_of_bpda(gradient, kept, tmp_path, monkeypatch):
    def recalled():
        defended = Defended(Tiny(), BitDepth(6), gradient=gradient)
        chosen = {
            "fgsm": attacks.fgsm(),
            "forced": attacks.fgsm(gradient="unmasked"),
            "square": attacks.square(queries=3),
        }
        results = mart.evaluate(defended, [picture(1)], chosen, output_dir=tmp_path)
        return results.content["recalled"].keys()

    recalled()
    monkeypatch.setattr("mart.evaluation.store.folder.BPDA_REVISION", 0)
    assert recalled() == {"clean", "square", *kept}


class Detaches(nn.Module):
    """Stands for a library's decoder."""

    __module__ = "transformers.decoder"

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    # A function's home is that of its globals.
    forward = eval("lambda self, x: self.inner(x).detach()", {"__name__": __module__})


def estimated(x):
    return x + (x.round() - x).detach()


class Estimates(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return estimated(self.inner(estimated(x)))


@pytest.mark.parametrize("place", ["nowhere", "layer", "around", "hooks", "inner hooks"])
def test_a_library_s_detaches_are_undone_and_a_user_s_are_kept(place):
    inner = Estimates(Detaches(nn.Identity())) if place == "layer" else nn.Identity()
    model = Estimates(Detaches(inner)) if place == "around" else Detaches(inner)
    if "hooks" in place:
        hooked = model if place == "hooks" else inner
        hooked.register_forward_pre_hook(lambda _, args: estimated(args[0]))
        hooked.register_forward_hook(lambda _, args, output: estimated(output))

    def hooks():
        return [[*each._forward_pre_hooks, *each._forward_hooks] for each in model.modules()]

    before, pixels = hooks(), torch.rand(4, requires_grad=True)
    with true_gradients(model.eval(), pixels, "transformers"):
        total = model(pixels).sum()
    assert torch.equal(torch.autograd.grad(total, pixels)[0], torch.ones(4))
    assert hooks() == before


class OnlyRenamed(Detaches):
    pass


class Extended(Detaches):
    def forward(self, x):
        return super().forward(estimated(x))


def with_a_wrapped_forward(inner):
    model = Detaches(inner)
    original = model.forward
    model.forward = lambda x: original(estimated(x))
    return model


def with_a_function_as_a_layer(_):
    return Detaches(estimated)


@pytest.mark.parametrize(
    "build", [OnlyRenamed, Extended, with_a_wrapped_forward, with_a_function_as_a_layer]
)
def test_the_two_are_told_apart_within_one_layer(build):
    model, pixels = build(nn.Identity()).eval(), torch.rand(4, requires_grad=True)
    with true_gradients(model, pixels, "transformers"):
        total = model(pixels).sum()
    assert torch.equal(torch.autograd.grad(total, pixels)[0], torch.ones(4))
