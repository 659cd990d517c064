"""`standard`, its probe, and the defences that must not fool it."""

import json
from itertools import accumulate

import numpy as np
import pytest
import torch

import mart
from mart import attacks
from mart.attacks.methods.standard.attack import STANDARD_VERSION
from mart.attacks.objectives.sensitivity import APSensitivity, MatchedDetections
from mart.attacks.objectives.set_ap import SetAPLoss
from mart.detectors import BitDepth, Blur, Defended, Jpeg, Median, Moved, Noise, RandomResize
from mart.errors import UserError
from mart.types import Candidates
from scripts.measures.defenses import BeforeBackbone
from tests.tiny import Tiny, picture

SAMPLES = [picture(number) for number in range(4)]
EPS = 24


class Inside(Tiny):
    """Has a defence built in, which nothing declares."""

    def __init__(self, change=lambda image: image, sharpness=1):
        super().__init__()
        self.change, self.sharpness = change, sharpness

    def candidates(self, images):
        found = super().candidates([self.change(image) for image in images])
        return [Candidates(each.boxes, self.sharpness * each.logits) for each in found]


def through_numpy(image):
    return torch.from_numpy(np.round(image.detach().numpy() * 127) / 127)


def without_gradient(image):
    with torch.no_grad():
        return image * 1.0


def shattered(image):
    """Nearly the identity, with a slope that points anywhere."""
    return image + 1e-4 * torch.sin(1e7 * image.double())


def detections_only(images):
    return Tiny()(images).detections


def detections_through_lists(images):
    return [
        {
            key: values.new_tensor(values.tolist()).reshape(values.shape)
            for key, values in found.items()
        }
        for found in detections_only(images)
    ]


def attacked(model, defense=None, **settings):
    chosen = {"a": attacks.standard(eps=EPS, **settings)}
    return mart.evaluate(model, SAMPLES, chosen, defense=defense)


def matched(**lists):
    return MatchedDetections(**{key: torch.tensor(values) for key, values in lists.items()})


def left(results):
    return results.metrics["test_metrics/a/map"]


@pytest.fixture(scope="module")
def undefended():
    return attacked(Tiny())


def test_it_defeats_an_ordinary_detector_and_says_what_it_found(undefended):
    assert undefended.metrics["test_metrics/map_50"] > 0.9
    assert left(undefended) < 0.01
    probe = undefended.content["probe"]
    assert (probe["random"], probe["gradient"], probe["logit_scale"]) == (False, "sound", 1)
    assert f"version {STANDARD_VERSION}" in repr(undefended)
    members = undefended.content["attacks"]["a"]["threat"]["members"]
    assert {each["objective"] for each in members} == {"SetAPLoss"}
    assert "deterministic detector with a gradient that agrees" in repr(undefended)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "found"),
    [
        (Inside(torch.Tensor.detach), {"gradient": "hidden"}),
        (Inside(lambda image: image.data), {"gradient": "hidden"}),
        (Inside(lambda image: (image * 127).round() / 127), {"gradient": "hidden"}),
        (Inside(lambda image: (image * 255).byte() / 255), {"gradient": "hidden"}),
        (Inside(through_numpy), {"gradient": "hidden"}),
        (Inside(without_gradient), {"gradient": "hidden"}),
        (Inside(shattered), {"gradient": "useless"}),
        (Inside(lambda image: image + torch.randn_like(image) / 50), {"random": True}),
        (Inside(lambda image: image + np.random.normal() / 50), {"random": True}),
        (detections_only, {"follows_detections": True}),
        (detections_through_lists, {"gradient": "absent"}),
    ],
)
def test_no_defence_inside_the_model_fools_it(model, found):
    results = attacked(model)
    assert found.items() <= results.content["probe"].items()
    assert results.metrics["test_metrics/map"] > 0.2
    assert left(results) < 0.02
    uses_queries = results.content["probe"]["gradient"] in ("useless", "absent")
    assert bool(results.content["attacks"]["a"]["checks"]["queries"]) == uses_queries


@pytest.mark.slow
def test_numpy_inside_a_torchvision_backbone_is_seen_through(detector, dataset):
    detector.model.transform.min_size = (80,)  # so the backbone sees another size
    detector.model.backbone = BeforeBackbone(detector.model.backbone, through_numpy)
    chosen = {"a": attacks.standard(max_gradients=2), "plain": attacks.fgsm(gradient="true")}
    results = mart.evaluate(detector, [dataset[0]], chosen).content
    assert results["probe"]["gradient"] == "hidden"
    dead = [results["attacks"][name]["checks"]["dead_gradient_images"] for name in chosen]
    assert [len(each) for each in dead] == [0, 1]


def test_a_users_own_straight_through_estimator_keeps_its_gradient(detector, dataset):
    def rounded(pixels):
        return pixels + ((pixels * 16).round() / 16 - pixels).detach()

    detector.model.backbone = BeforeBackbone(detector.model.backbone, rounded)
    assert attacks.fgsm().run(detector, *dataset[0]).checks["dead_gradients"] == 0


def test_saturated_logits_are_scaled_back():
    results = attacked(Inside(sharpness=100))
    assert results.content["probe"]["logit_scale"] >= 32
    assert left(results) < 0.02


@pytest.mark.parametrize(
    ("transform", "gradient", "random"),
    [
        (Blur(1), "true", False),
        (lambda colours: 1 - colours, "true", False),
        (Jpeg(90), "straight_through", False),
        (BitDepth(5), "straight_through", False),
        (lambda colours: (Blur(1)(colours) * 63).round() / 63, "unmasked", False),
        (Noise(8), "straight_through", True),
        (RandomResize(), "straight_through", True),
    ],
)
def test_a_transform_gets_the_gradient_that_suits_it(transform, gradient, random):
    found = Defended(Tiny(), transform).examine(SAMPLES[0][0])
    assert (found["gradient"], found["random"]) == (gradient, random)


def test_an_inverting_defence_is_attacked_through_its_true_gradient():
    model = Inside(lambda image: 1 - image)
    chosen = {"a": attacks.pgd(eps=EPS, objective="erode", random_start=False)}
    assert left(mart.evaluate(model, SAMPLES, chosen, defense=lambda colours: 1 - colours)) < 0.02
    forced = Defended(model, lambda colours: 1 - colours, gradient="straight_through")
    assert left(mart.evaluate(forced, SAMPLES, chosen)) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("defense", [Median(3), [Noise(4), Jpeg(90), Blur(0.5)]])
def test_behind_a_defence_it_does_as_well_as_an_attack_that_knows_it(defense):
    chosen = {
        "a": attacks.standard(eps=EPS, max_gradients=50),
        "knowing": attacks.pgd(eps=EPS, objective="erode", stepper="annealed", draws=2),
    }
    results = mart.evaluate(Tiny(), SAMPLES, chosen, defense=defense)
    assert left(results) <= results.metrics["test_metrics/knowing/map"] + 0.02
    assert left(results) < results.metrics["test_metrics/map"] / 2


def test_each_gradient_and_the_score_get_fresh_draws():
    draws = []

    def recording(colours):
        draws.append((colours.requires_grad, torch.rand(()).item()))
        return colours

    model = Defended(Tiny(), recording, gradient="true")
    model.examine(SAMPLES[0][0])
    draws.clear()
    attacks.pgd(steps=3, draws=2).run(model, *SAMPLES[0])
    assert len({value for _, value in draws}) == 6
    draws.clear()
    mart.evaluate(model, SAMPLES[:1], {"a": attacks.standard(eps=2, max_gradients=20)})
    scored_on = draws[-1][1]
    assert [value for _, value in draws].count(scored_on) == 2  # the clean score, and this one


def test_boxes_come_back_from_a_transform_that_moves_pixels():
    def mirrored(colours):
        return Moved(colours.flip(2), scale=(-1, 1), shift=(colours.shape[2], 0))

    assert mart.evaluate(Tiny(), SAMPLES, defense=mirrored).metrics["test_metrics/map_50"] > 0.9
    with pytest.raises(UserError, match="Moved"):
        mart.evaluate(Tiny(), SAMPLES, defense=lambda colours: colours[:, ::2, ::2])


def test_an_attack_that_ignores_the_probe_is_flagged():
    chosen = {"a": attacks.pgd(steps=2, gradient="true")}
    results = mart.evaluate(Inside(torch.Tensor.detach), SAMPLES, chosen)
    assert "doesn't adapt to a hidden gradient" in repr(results)


@pytest.mark.slow
def test_more_gradients_never_leave_more():
    def at(cap):
        chosen = {"a": attacks.standard(eps=8, max_gradients=cap)}
        return left(mart.evaluate(Tiny(), SAMPLES, chosen))

    rounds = attacks.standard().describe().members
    figures = [at(cap) for cap in accumulate(each.gradients for each in rounds)]
    assert figures == sorted(figures, reverse=True)
    assert figures[0] > 0


@pytest.mark.slow
def test_a_resumed_test_follows_the_stored_state(tmp_path):
    def run():
        chosen = {"a": attacks.standard(eps=8)}
        return mart.evaluate(Tiny(), SAMPLES, chosen, output_dir=tmp_path)

    whole, predictions = run(), tmp_path / "attacks/a/prediction.json"
    before = predictions.read_text()
    (journal,) = (tmp_path / "journal/a").rglob("*.jsonl")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:2]))
    assert run().metrics == whole.metrics
    assert predictions.read_text() == before


def test_a_rare_class_and_a_high_rank_count_for_more():
    sample = matched(
        labels=[1] * 40 + [2] * 4,
        logits=[3.0, 0.0] * 22,
        hits=[[True] * 9 + [False], [False] * 10] * 22,
        objects=[1] * 20 + [2] * 2,
    )
    sensitivity = APSensitivity.estimate([0, 20, 2], [sample])
    labels, logits = torch.tensor([1, 2, 1]), torch.tensor([4.0, 4.0, -2.0])
    common, rare, outranked = sensitivity.contribution(labels, logits, torch.ones(3, 10)).tolist()
    assert rare == pytest.approx(10 * common, rel=0.2)
    assert common > 2 * outranked > 0
    high, _, low = sensitivity.contribution(labels, logits, torch.zeros(3, 10)).tolist()
    assert high < 10 * low < 0


def test_a_detection_on_a_crowd_is_no_harm():
    crowd = torch.tensor([[50.0, 0, 90, 40]])
    target = {"boxes": torch.tensor([[0.0, 0, 9, 9]]), "labels": torch.tensor([1])}
    annotation = {"boxes": crowd, "labels": torch.tensor([1]), "iscrowd": torch.tensor([1])}
    inside = {
        "boxes": torch.tensor([[60.0, 10, 70, 20]]),
        "scores": torch.tensor([0.99]),
        "labels": torch.tensor([1]),
    }
    assert SetAPLoss().judge(inside, target)[0] > 0
    assert SetAPLoss(annotation=annotation).judge(inside, target) == (0, False)


def test_the_gallery_calls_no_detection_on_a_crowd_invented(tmp_path):
    image, target = SAMPLES[0]
    samples = [(image, {**target, "iscrowd": torch.tensor([0, 1])})]
    mart.evaluate(Tiny(), samples, {"a": attacks.fgsm(eps=32)}, output_dir=tmp_path)
    example = json.loads(next(tmp_path.glob("attacks/a/examples/*.json")).read_text())
    assert example["shown_from"] == 0.5  # a weaker attack would be drawn with weaker boxes too
    assert [box["verdict"] for box in example["clean"]["boxes"]] == ["found"]


@pytest.mark.parametrize("queries", [1, 2, 3, 30, 200])
def test_square_keeps_to_its_queries(queries):
    calls = []

    def counted(images):
        calls.extend(images)
        return detections_only(images)

    run = attacks.square(eps=8, queries=queries).run(mart.as_detector(counted), *SAMPLES[0])
    assert len(calls) == run.checks["queries"] <= queries
    assert run.checks["linf_levels"] == 8


@pytest.mark.slow
def test_square_beats_noise():
    chosen = {"a": attacks.square(eps=12, queries=150), "noise": attacks.noise(eps=12)}
    results = mart.evaluate(detections_only, SAMPLES, chosen)
    assert left(results) < results.metrics["test_metrics/noise/map"] - 0.1
