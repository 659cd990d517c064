"""An attack that is made on a surrogate."""

import pytest
import torch

import mart
from mart import attacks
from mart.attacks.methods.transfer import _View
from mart.errors import UserError
from mart.types import Candidates
from tests.helpers import run
from tests.tiny import CLASSES, Tiny, picture

SAMPLES = [picture(number) for number in range(4)]


class Swapped(Tiny):
    """The same eyes, with its classes in the other order."""

    def candidates(self, images):
        return [Candidates(each.boxes, each.logits.flip(1)) for each in super().candidates(images)]


def test_it_beats_noise_and_never_asks_the_target():
    calls = []

    def target(images):
        calls.extend(images)
        return Tiny()(images).detections

    attack = attacks.transfer(surrogate=Tiny(), eps=16, steps=12)
    assert attack.run(mart.as_detector(target), *SAMPLES[0]).checks["gradients"] == 12
    assert not calls
    metrics = mart.evaluate(target, SAMPLES, {"a": attack, "noise": attacks.noise(eps=16)}).metrics
    assert metrics["test_metrics/a/map"] < metrics["test_metrics/noise/map"] / 2


@pytest.mark.parametrize("names", [CLASSES[::-1], ["x", "y"], None])
def test_the_surrogates_classes_need_not_be_the_targets(names):
    target = mart.as_detector(Tiny(), class_names=CLASSES)

    def made_on(model, class_names):
        surrogate = mart.as_detector(model, class_names=class_names)
        return attacks.transfer(surrogate=surrogate, steps=4).run(target, *SAMPLES[0]).image

    assert torch.equal(made_on(Swapped(), names), made_on(Tiny(), CLASSES))


class WithoutCandidates(torch.nn.Module):
    """Has training losses. Its detections pass through NumPy, and so carry no gradient."""

    def __init__(self):
        super().__init__()
        self.tiny = Tiny()

    def forward(self, images, targets=None, *, detect=True):
        output = self.tiny(images, targets, detect=detect)
        for found in output.detections:
            found.update({key: torch.tensor(found[key].numpy()) for key in found})
        return output


def test_a_surrogate_needs_only_its_losses_to_have_a_gradient():
    attack = attacks.transfer(surrogate=WithoutCandidates(), steps=4)
    checks = mart.evaluate(Tiny(), SAMPLES[:1], {"a": attack}).content["attacks"]["a"]["checks"]
    assert (checks["gradients"], checks["dead_gradient_images"]) == (4, [])


def test_a_view_moves_the_boxes_with_the_pixels():
    colours = torch.zeros(3, 40, 60)
    colours[:, 10:20, 12:30] = 1
    target = {"boxes": torch.tensor([[12.0, 10, 30, 20]]), "labels": torch.tensor([1])}
    view = _View(zoom=1.5, across=0.1, down=0.125)
    rows, columns = torch.where(view.of(colours)[0] > 0.5)
    seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert view.target(target, colours)["boxes"].tolist() == [seen] == [[9, 10, 36, 25]]


def test_a_torchvision_model_serves_as_it_is(detector, dataset):
    chosen = {"a": attacks.transfer(surrogate=detector.model, steps=2)}
    results = mart.evaluate(Tiny(), [dataset[0]], chosen)
    assert results.content["attacks"]["a"]["checks"]["gradients"] == 2
    assert chosen["a"].surrogate is detector.model


def test_a_surrogate_that_finds_nothing_is_reported():
    attack = attacks.transfer(surrogate=lambda images: [None for _ in images], steps=2)
    results = mart.evaluate(Tiny(), SAMPLES[:2], {"a": attack})
    assert results.content["attacks"]["a"]["checks"]["dead_gradient_images"] == [0, 1]


def one_fixed_box(images):
    return [{"boxes": [[0, 0, 8, 8]], "scores": [0.9], "labels": [1]} for _ in images]


@pytest.mark.parametrize("surrogate", ["runs/other", one_fixed_box])
def test_a_surrogate_without_gradients_is_refused(surrogate):
    with pytest.raises(UserError, match="load_detector"):
        mart.evaluate(Tiny(), SAMPLES, {"a": attacks.transfer(surrogate=surrogate)})


@pytest.mark.slow
def test_the_command_opens_a_run_folder_and_pins_its_path(evaluate, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(trained.parent)
    chosen = "attack=transfer", "attack.transfer.steps=2", "attack.transfer.surrogate=trained"
    results = run(tmp_path / "a", *evaluate, *chosen)
    assert results["attacks"]["transfer"]["checks"]["max_linf_levels"] == 4
    assert f"surrogate: {trained}\n" in (tmp_path / "a/.hydra/config.yaml").read_text()
