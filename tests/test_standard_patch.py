"""The patch itself: its views, its controls and its fit. test_fit_data.py runs it in the engine."""

import math

import pytest
import torch
from PIL import Image

import mart
from mart.attacks import BudgetError, Scene, standard_patch, universal_patch
from mart.attacks.aim import Aim
from mart.attacks.methods.standard_patch.views import VIEWS
from mart.attacks.threats.stickers import RESOLUTION, Stickers
from mart.errors import UserError
from mart.evaluation.store.fit_files import CheckpointFolder
from mart.pixels import to_levels
from mart.report.checks import reasons_against
from mart.report.results import read_results
from mart.runtime.randomness import seeded
from tests.helpers import files_in, pixels
from tests.tiny import Tiny, picture

AIM = Aim(0.5, ["red", "green"])
BLACK = torch.zeros(3, 200, 300)
TARGET = {
    "boxes": torch.tensor([[10.0, 20, 130, 180], [200, 60, 260, 140]]),  # diagonals 200 and 100
    "labels": torch.tensor([1, 2]),
    "image_id": 1,
}


def from_file(tmp_path, image, **settings):
    image.save(tmp_path / "patch.png")
    return standard_patch(file=tmp_path / "patch.png", **settings).aimed(AIM)


def shown(attack, target=TARGET, seed=0):
    return attack.run(Tiny(), BLACK, target, seed=seed).image


def test_a_sticker_has_its_size_on_the_middle_of_each_object_of_the_classes(tmp_path):
    attack = from_file(tmp_path, Image.new("RGB", (9, 9), "white"), classes="Green", size=0.3)
    sides = []
    for seed in range(40):
        white = shown(attack, seed=seed)[0] > 0.35
        rows, columns = white.nonzero().float().T + 0.5
        assert abs(columns.mean() - 230) < 3.5 and abs(rows.mean() - 100) < 3.5
        sides.append(math.sqrt(len(rows)))
    assert 26.5 < min(sides) < 28 and 32 < max(sides) < 33.5


def test_crowds_bear_no_sticker(tmp_path):
    attack = from_file(tmp_path, Image.new("RGB", (9, 9), "white"))
    image = shown(attack, {**TARGET, "iscrowd": torch.tensor([1, 0])})
    assert not image[..., :150].any() and image[..., 150:].any()


def test_the_controls_have_the_patchs_views_and_each_view_is_another(tmp_path):
    # The grey control is 127.5, so a picture of 128 can only differ by rounding.
    attack = from_file(tmp_path, Image.new("RGB", (RESOLUTION, RESOLUTION), (128, 128, 128)))
    controls = {name: each.parts() for name, each in attack.controls().items()}
    seen = []
    for name, view in attack.parts().items():
        own = to_levels(shown(view)).int()
        grey, random = (to_levels(shown(controls[key][name])).int() for key in ("grey", "random"))
        assert (own - grey).abs().max() <= 1
        assert not random[:, (own.sum(dim=0) > 0).logical_not()].gt(20).any()
        assert (own - random).abs().max() > 60
        assert all((own - other).abs().max() > 60 for other in seen)
        seen.append(own)
    assert len(seen) == attack.describe().patch.views > 1


def test_an_oblong_picture_with_a_hole_keeps_its_shape_and_so_do_its_controls(tmp_path):
    image = Image.new("RGBA", (64, 32), "white")
    image.paste((0, 0, 0, 0), (24, 8, 40, 24))
    attack = from_file(tmp_path, image, classes=[1], size=0.4)
    square = from_file(tmp_path, Image.new("RGB", (9, 9), "white"), classes=[1], size=0.4)
    whole = (shown(square)[0] > 0.2).sum()
    for each in (attack, attack.controls()["grey"]):
        share = (shown(each)[0] > 0.2).sum() / whole
        assert share == pytest.approx(1 / 2 - 1 / 16, abs=0.03)


def test_a_fine_pattern_is_shrunk_to_its_mean(tmp_path):
    board = (torch.arange(300)[:, None] + torch.arange(300)) % 2 * 255
    fine = from_file(tmp_path, Image.fromarray(board.byte().numpy()), size=0.07)
    grey = shown(fine.controls()["grey"])
    assert (shown(fine) - grey).abs().max() < 0.16  # the light clips black or white a little


def test_a_pixel_beside_the_stickers_is_refused():
    stickers, scene = Stickers(size=0.2), Scene(BLACK, TARGET)
    with seeded(0, BLACK.device):
        stickers.draw_view(scene)
    attacked = stickers.quantize(torch.ones(3, 8, 8), scene)
    stickers.verify(attacked, scene)
    attacked[0, 100, 110] = 1 / 255  # on the object, and 40 px from its middle
    with pytest.raises(BudgetError, match="1 pixels"):
        stickers.verify(attacked, scene)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 0}, "size=0 is no patch"),
        ({"size": 20}, "size=20 must be a number, from 0 to 1"),
        ({"max_gradients": 0}, "max_gradients=0"),
        ({"width_cm": 0}, "width_cm=0"),
        ({"width_cm": 1000}, "width_cm=1000"),
        ({"classes": []}, "names no class"),
        ({"file": "absent.png"}, "absent.png can't be read"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        standard_patch(**settings)


def test_a_direct_call_without_a_picture_says_how_to_get_one():
    with pytest.raises(UserError, match="fit_data="):
        shown(standard_patch())


def fitted(folder, **options):
    attack = standard_patch(classes=[1], size=0.4, max_gradients=41)
    val, train = [picture(n) for n in range(6)], [picture(n) for n in range(100, 110)]
    results = mart.evaluate(
        Tiny(), val, {"patch": attack}, fit_data=train, resamples=0, output_dir=folder, **options
    )
    return results, torch.tensor(pixels(folder / "attacks/patch/picture.png")).float() / 255


@pytest.mark.slow
def test_the_fit_beats_its_controls_with_a_smooth_picture_in_any_batch(tmp_path):
    results, patch = fitted(tmp_path / "one")
    lost = {
        row: results.metrics[f"test_metrics/patch/{row}lost_rate"]
        for row in ("", "grey/", "random/")
    }
    assert lost[""] == 1 and max(lost["grey/"], lost["random/"]) < 0.7
    assert results.content["attacks"]["patch"]["threat"]["patch"]["gradients"] == 41
    assert patch.diff(dim=0).abs().mean() < 0.11  # a random picture has 0.33
    assert torch.equal(fitted(tmp_path / "shared", batch_size=4)[1], patch)
    assert not torch.equal(fitted(tmp_path / "seed", seed=1)[1], patch)


def briefly_fitted(folder, model, attack=None, changed=lambda image, target: (image, target)):
    """Give the results, and the reasons for which the run calls the patch's figure false."""
    attack = attack or standard_patch(classes=[1], size=0.4, max_gradients=5)
    val, train = ([changed(*picture(n)) for n in numbers] for numbers in ((0, 1), (100, 101, 102)))
    results = mart.evaluate(
        model, val, {"a": attack}, fit_data=train, resamples=0, output_dir=folder
    )
    return results, reasons_against(read_results(folder), "test_metrics/a/lost_rate")


class TopRowOnly(Tiny):
    """Sees only the top row of each cell, which no small sticker reaches."""

    def __init__(self):
        super().__init__()
        with torch.no_grad():
            self.weight[:, :, 0] = self.weight.sum(dim=2)
            self.weight[:, :, 1:] = 0


@pytest.mark.slow
def test_a_recalled_fit_keeps_the_mark_of_its_dead_gradients(monkeypatch, tmp_path):
    for _ in range(2):
        attack = standard_patch(classes=[1], size=0.27, max_gradients=5)
        _, reasons = briefly_fitted(tmp_path, TopRowOnly(), attack)
        assert any("of the 5 gradients of its fit were zero" in each for each in reasons)
        monkeypatch.setattr(type(attack), "fit_on", lambda *_: pytest.fail("fitted again"))


class OnlyDetections(torch.nn.Module):
    """Finds so little that a grey square hides it. Its scores have a gradient."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(Tiny().weight.detach())

    def forward(self, images):
        found = []
        for each in Tiny.candidates(self, images):
            kept = each.scores[:, 0] > 0.4
            scores = each.scores[kept, 0]
            labels = torch.ones_like(scores).long()
            found.append({"boxes": each.boxes[kept, 0], "scores": scores, "labels": labels})
        return found


@pytest.mark.parametrize(
    "attack",
    [
        standard_patch(classes=[1], size=0.7, max_gradients=5),
        universal_patch(placement="objects", size=1, steps=2),
        universal_patch(placement="objects", size=1, steps=2, objective="outrank"),
    ],
)
def test_no_gradient_is_dead_where_the_objects_are_hidden_already(attack, tmp_path):
    results, reasons = briefly_fitted(tmp_path, OnlyDetections(), attack)
    assert results.content["probe"]["follows_detections"]
    assert results.metrics["test_metrics/a/lost_rate"] == 1
    assert "dead_in_fit" not in results.content["attacks"]["a"]["threat"]
    assert not reasons


@pytest.mark.slow
def test_a_damaged_checkpoint_starts_the_fit_again(monkeypatch, tmp_path):
    monkeypatch.setattr(CheckpointFolder, "clear", lambda _: None)  # as a kill leaves it
    briefly_fitted(tmp_path, Tiny())
    whole, (path,) = files_in(tmp_path / "attacks"), tmp_path.glob("journal/a/*/rounds")
    checkpoints = CheckpointFolder(path)
    state = checkpoints.read("fit")
    lacking = {key: value for key, value in state.items() if key != "exp_avg_2"}
    for damaged in lacking, state | {"layer_0": state["layer_0"][:, :1]}:
        checkpoints.write("fit", damaged)
        (path.parent / "state.npz").unlink()
        briefly_fitted(tmp_path, Tiny())
        assert files_in(tmp_path / "attacks") == whole


class WithDepth(Tiny):
    def candidates(self, images):
        return super().candidates([each[:3] for each in images])


def test_depth_stays_and_images_without_objects_are_passed_over(tmp_path):
    def changed(image, target):
        if target["image_id"] % 2:
            target |= {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long()}
        return torch.cat([image, torch.full_like(image[:1], 0.123)]), target

    results, _ = briefly_fitted(tmp_path, WithDepth(), changed=changed)
    assert results.content["counts"]["test_metrics/a/lost_rate"][1] == VIEWS
    assert "dead_in_fit" not in results.content["attacks"]["a"]["threat"]

    attack = standard_patch(file=tmp_path / "attacks/a/picture.png")
    (image, target), empty = changed(*picture(0)), changed(*picture(1))
    attacked = attack.run(WithDepth(), image, target).image
    assert torch.equal(attacked[3], image[3]) and not torch.equal(attacked, image)
    assert torch.equal(attack.run(WithDepth(), *empty).image, empty[0])
