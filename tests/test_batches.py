"""Images that share the detector's passes get what they would get alone."""

import pytest
import torch

import mart
from mart import attacks
from mart.detectors import Defended
from mart.errors import UserError
from mart.evaluation.evaluator import Evaluator
from mart.evaluation.scoreboard import Scoreboard
from mart.metrics import MeanAveragePrecision
from mart.models.loss_scale import LossScale
from tests.helpers import run
from tests.tiny import Tiny, picture

CPU = torch.device("cpu")
MIXED = [picture(number, width=(32, 32, 40)[number % 3]) for number in range(11)]
ATTACKS = {
    "pgd": attacks.pgd(steps=3, restarts=2),
    "standard": attacks.standard(eps=24),
    "patch": attacks.patch(steps=3, size=0.5),
}


class Counting(Tiny):
    def __init__(self, fits=8):
        super().__init__()
        self.passes, self.fits = [], fits

    def candidates(self, images):
        if len(images) > self.fits:
            raise torch.OutOfMemoryError
        self.passes.append([tuple(image.shape) for image in images])
        return super().candidates(images)


class Shaky(Tiny):
    """Draws at random for the whole batch, as a defence inside a user's model may."""

    def candidates(self, images):
        return super().candidates([image + torch.randn_like(image) / 50 for image in images])


def outcomes(model, batch_size, chosen=ATTACKS, samples=MIXED):
    board = Scoreboard("test", chosen, MeanAveragePrecision)
    evaluator = Evaluator(mart.as_detector(model), chosen, board, device=CPU, batch_size=batch_size)
    results = []
    for number, (image, target) in enumerate(samples, start=1):
        results += evaluator.process(([image], [target]), more_coming=number < len(samples))
    return {
        (result.target["index"], name): {k: v for k, v in vars(each).items() if v is not None}
        for result in results
        for name, each in result.outcomes.items()
    }


def noisy(model):
    return Defended(model, lambda colours: colours + torch.randn_like(colours) / 50)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [Tiny, Shaky, lambda: noisy(Tiny())], ids=["plain", "own", "noise"]
)
def test_batch_8_equals_batch_1(make):
    torch.testing.assert_close(outcomes(make(), 8), outcomes(make(), 1))


def test_only_images_of_one_size_share_a_pass_and_a_defeated_one_gives_its_place():
    alone, shared, chosen = Counting(), Counting(), {"standard": attacks.standard(eps=11)}
    spent = {each["checks"].get("gradients") for each in outcomes(alone, 1, chosen).values()}
    assert len(spent - {None}) > 1  # some stopped early
    outcomes(noisy(shared), 4, chosen)
    assert all(len({*shapes}) == 1 for shapes in shared.passes)
    assert max(map(len, shared.passes)) > 2
    assert sum(map(len, shared.passes)) > 1.3 * len(shared.passes)


@pytest.mark.slow
def test_faster_rcnn_gets_the_same_detections_and_first_gradients(detector, dataset):
    samples = [dataset[index] for index in range(3)]
    samples.append((samples[0][0][:, :80], {**samples[0][1], "image_id": 99, "index": 3}))
    chosen = {"fgsm": attacks.fgsm(), "erode": attacks.fgsm(objective="erode")}
    shared, alone = (outcomes(noisy(detector), size, chosen, samples) for size in (8, 1))
    for key, outcome in alone.items():
        if key[1] == "clean":
            torch.testing.assert_close(shared[key], outcome, rtol=1e-4, atol=1e-3)
        else:
            assert shared[key]["progress"] == pytest.approx(outcome["progress"], rel=1e-4)
            assert (shared[key]["attacked"] != outcome["attacked"]).float().mean() < 0.005


@pytest.mark.slow
def test_two_ranks_with_shared_passes_give_the_same_figures(evaluate, on_val_images, tmp_path):
    common = *evaluate, *on_val_images(7), "attack=noise"
    alone = run(tmp_path / "alone", *common)
    spread = run(tmp_path / "spread", *common, "trainer=ddp_sim", "datamodule.eval_batch_size=8")
    assert [each["numerics"]["eval_batch_size"] for each in (alone, spread)] == [1, 8]
    assert spread["metrics"] == pytest.approx(alone["metrics"], abs=1e-6)
    assert spread["attacks"] == alone["attacks"]


@pytest.mark.slow
def test_running_out_of_memory_halves_the_batch(capsys):
    torch.testing.assert_close(outcomes(Counting(fits=2), 8), outcomes(Tiny(), 1))
    assert "don't fit the device" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"single image.*model\.min_size"):
        outcomes(Counting(fits=0), 8)


def test_an_overflow_while_scoring_is_redone_in_float32_and_counted():
    class Overflowing(Tiny):
        def candidates(self, images):
            return super().candidates([image * (torch.ones(1, 1) @ big / big) for image in images])

    big, expected = torch.full((1, 1), 1e5), outcomes(Tiny(), 1, {})
    with torch.autocast("cpu", torch.float16):
        redone = outcomes(Overflowing(), 4, {})
    for key, outcome in expected.items():
        torch.testing.assert_close(redone[key]["detections"], outcome["detections"])
        assert redone[key]["checks"] == {"float32_retries": 1}


def test_skipped_steps_are_counted():
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=64)
    optimizer, scale = torch.optim.SGD([weight], lr=0.1), LossScale(scaler, CPU, skipped=1)
    for factor in 1, torch.inf, 1, torch.inf:
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        scale.observe()
    assert scale.read() == {"training/loss_scale": 16, "training/skipped_steps": 3}
