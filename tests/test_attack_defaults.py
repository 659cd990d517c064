"""With no setting but a budget, an attack is as strong as the detector asks for."""

import numpy as np
import pytest
import torch
from PIL import Image

import mart
from mart import attacks
from mart.assembly.attacks import build_attacks
from mart.attacks.methods.standard.schedule import schedule
from mart.attacks.probe.result import ProbeResult
from mart.detectors import Defended, Jpeg, Median, Noise, RandomResize
from mart.errors import UserError
from mart.pixels import to_levels
from tests.helpers import run
from tests.test_adaptive import SAMPLES, Inside, through_numpy
from tests.tiny import Tiny, picture

pytestmark = pytest.mark.filterwarnings("ignore::mart.errors.MartWarning")
CPU = torch.device("cpu")


def rounded(image):
    return (image * 63).round() / 63


def maps(results):
    names = results.content["attacks"]
    return {name: results.metrics[f"test_metrics/{name}/map"] for name in names}


def threat_of(results, name="a"):
    return results.content["attacks"][name]["threat"]


GRADIENT_ATTACKS = {
    "fgsm": lambda **own: attacks.fgsm(eps=24, **own),
    "pgd": lambda **own: attacks.pgd(eps=24, **own),
    "pgd_l2": lambda **own: attacks.pgd_l2(eps=600, steps=5, **own),
    "mask": lambda **own: attacks.mask(steps=5, objective="fabricate", **own),
    "patch": lambda **own: attacks.patch(size=0.9, steps=10, **own),
    "cascade": lambda **own: attacks.Cascade([attacks.pgd(eps=24, steps=3, **own)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GRADIENT_ATTACKS)
def test_a_gradient_attack_sees_through_a_model_that_rounds(name):
    build = GRADIENT_ATTACKS[name]
    twin = Inside(lambda image: image + (rounded(image) - image).detach())
    knowing = maps(mart.evaluate(twin, SAMPLES, {"a": build(gradient="true")}))["a"]
    results = mart.evaluate(Inside(rounded), SAMPLES, {"a": build(), "b": build(gradient="true")})
    assert maps(results)["a"] == pytest.approx(knowing, abs=0.01)
    assert threat_of(results)["gradient"] == "unmasked"
    checks = [results.content["attacks"][each]["checks"] for each in "ab"]
    assert [len(each["dead_gradient_images"]) for each in checks] == [0, len(SAMPLES)]


def test_a_rounding_too_coarse_for_the_probes_step_is_seen_through(monkeypatch):
    # The queries only take time here.
    monkeypatch.setattr("mart.attacks.methods.standard.schedule._QUERIES", 10)
    model = Inside(lambda image: (image * 3).round() / 3)
    chosen = {"a": attacks.pgd(eps=24), "b": attacks.standard(eps=24, max_gradients=5)}
    results = mart.evaluate(model, SAMPLES[:1], chosen).content
    assert (results["probe"]["gradient"], results["probe"]["cut_off"]) == ("useless", True)
    assert not any(each["checks"]["dead_gradient_images"] for each in results["attacks"].values())


def test_a_jump_near_the_clean_image_does_not_make_a_gradient_useless():
    class Jumps(Tiny):
        def candidates(self, images):
            found = super().candidates(images)
            for each, image in zip(found, images, strict=True):
                if not any(torch.equal(image, clean) for clean, _ in SAMPLES):
                    each.logits = each.logits - 0.3
            return found

    probe = mart.evaluate(Jumps(), SAMPLES, {"a": attacks.fgsm()}).content["probe"]
    assert (probe["gradient"], probe["step_levels"]) == ("sound", 4)


@pytest.mark.parametrize("change", [rounded, through_numpy])
def test_without_a_probe_a_dead_gradient_is_unmasked(change):
    model, (image, target) = Inside(change), SAMPLES[0]
    (direct,) = attacks.fgsm()(model, [image], [target])
    training = attacks.TrainingAttack(attacks.fgsm())
    (trained_on,) = training(model, [image], [target], seed=0, step=0)
    (transferred,) = attacks.transfer(surrogate=model, steps=4)(Tiny(), [image], [target])
    for attacked in (direct, trained_on, transferred):
        assert (attacked != image).float().mean() > 0.5
    assert model.weight.requires_grad


def test_the_gradient_that_the_user_gives_a_defence_holds():
    chosen = {"a": attacks.fgsm()}
    results = mart.evaluate(Defended(Tiny(), rounded, gradient="true"), SAMPLES, chosen)
    assert results.content["attacks"]["a"]["checks"]["max_linf_levels"] == 0


@pytest.mark.parametrize("build", [attacks.universal_patch, attacks.universal_perturbation])
def test_a_universal_attack_is_fitted_through_a_rounding_and_over_draws(build):
    def fit(model, **own):
        batches = (([image], [target]) for image, target in SAMPLES)
        return build(steps=2, resolution=8, **own).fit(model, batches, device=CPU)

    assert fit(Inside(rounded)).dead_gradients == 0
    assert fit(Inside(rounded), gradient="true").dead_gradients == 2
    passes = []

    def noisy(image):
        passes.append(image.requires_grad)
        return image + torch.randn_like(image) / 50

    fit(Inside(noisy), draws=1)
    once = sum(passes)
    fit(Inside(noisy))
    assert sum(passes) - once == once + 2 * 3


@pytest.mark.parametrize(
    "model",
    [Defended(Tiny(), RandomResize()), Inside(lambda image: image + torch.randn_like(image) / 20)],
)
def test_a_random_detector_gets_four_draws_unless_the_user_sets_them(model):
    results = mart.evaluate(model, SAMPLES, {"a": attacks.fgsm(), "b": attacks.fgsm(draws=1)})
    assert [threat_of(results, name)["draws"] for name in "ab"] == [4, 1]
    spent = [results.content["attacks"][name]["checks"]["gradients"] for name in "ab"]
    assert spent == [4 * len(SAMPLES), len(SAMPLES)]


def test_the_draws_that_a_direct_call_asks_for_differ():
    model = Inside(lambda image: image + torch.randn_like(image) / 20)
    assert len(set(attacks.fgsm(draws=3).run(model, *SAMPLES[0]).progress)) == 3


@pytest.mark.slow
def test_pgd_scales_saturated_scores_back(detector, dataset):
    for weight in detector.model.roi_heads.box_predictor.cls_score.parameters():
        weight.data *= 30
    chosen = {"a": attacks.pgd(steps=4), "b": attacks.pgd(steps=4, gradient="true")}
    results = mart.evaluate(detector, dataset, chosen)
    assert threat_of(results)["logit_scale"] == results.content["probe"]["logit_scale"] > 1
    assert maps(results)["a"] < maps(results)["b"]


def test_an_ordinary_detector_changes_no_attack():
    ordinary = ProbeResult(random=False, gradient="sound")
    for attack in (attacks.pgd(), attacks.standard(max_gradients=10), attacks.universal_patch()):
        assert attack.adapted(ordinary) is attack
    fixed = attacks.Cascade([attacks.pgd(draws=1, gradient="true")])
    assert fixed.adapted(ProbeResult(random=True, gradient="hidden")) is fixed


def test_a_users_objective_reads_the_unmasked_detector_as_its_own():
    def objective(detector, image, target):
        assert detector.network.sharpness == 1
        assert detector([image]).detections
        return attacks.Erode()(detector, image, target)

    chosen = {"a": attacks.pgd(eps=24, objective=objective)}
    assert maps(mart.evaluate(Inside(rounded), SAMPLES, chosen))["a"] < 0.02


@pytest.mark.parametrize("random", [False, True])
@pytest.mark.parametrize("declared", [False, True])
def test_every_cap_is_kept_and_reaches_the_defended_detector(random, declared):
    defenses = [{"name": "any", "gradient": "true", "random": random}] * declared
    probe_result = ProbeResult(random=random, gradient="sound", defenses=defenses)
    whole = schedule(probe_result, None)
    for cap in range(1, 260):
        rounds = schedule(probe_result, cap)
        spent = sum(each.gradients for each in rounds)
        assert 0.85 * cap <= spent <= cap or rounds == whole
        assert all(each.steps for each in rounds)
        assert 5 * sum(each.steps for each in rounds if each.undefended) <= cap
        if probe_result.is_defended and cap >= len(whole):
            assert len(rounds) == len(whole)


@pytest.mark.slow
@pytest.mark.parametrize("defense", [Jpeg(75), Median(3), Noise(8), lambda colours: 1 - colours])
def test_a_capped_standard_behind_a_defence_is_no_weaker_than_as_many_plain_steps(defense):
    model = Tiny() if hasattr(defense, "__dataclass_fields__") else Inside(defense)
    chosen = {"a": attacks.standard(eps=12, max_gradients=10), "b": attacks.pgd(eps=12, draws=1)}
    results = mart.evaluate(model, [picture(n) for n in range(8)], chosen, defense=defense)
    rounds = [each["gradients"] for each in threat_of(results)["members"]]
    assert sum(rounds) == 10
    assert len(rounds) == 1 + len(attacks.standard().describe().members)  # one is undefended
    assert maps(results)["a"] <= maps(results)["b"] + 0.02


def budgets(**given):
    config = {
        name: {"_target_": f"mart.attacks.{name}", **settings} for name, settings in given.items()
    }
    described = {
        name: each.attack.describe()
        for name, each in build_attacks("attack", {"attack": config}).items()
    }
    return {name: (own.kind, own.eps) for name, own in described.items() if own.control}


@pytest.mark.parametrize(
    ("given", "controls"),
    [
        ({}, {"noise": ("L-inf", 8)}),
        ({"pgd": {"eps": 2}, "standard": {"eps": 2}}, {"noise": ("L-inf", 2)}),
        ({"pgd": {"eps": 2}, "noise": {"eps": 4}}, {"noise": ("L-inf", 4)}),
        ({"pgd": {"eps": 2, "masked": True}}, {"noise": ("L-inf in the mask", 2)}),
        ({"pgd_l2": {}}, {"noise": ("L2", 255)}),
        ({"pgd": {"eps": [1, 2.5]}}, {"noise_eps1": ("L-inf", 1), "noise_eps2.5": ("L-inf", 2.5)}),
        ({"pgd_l2": {}, "square": {"eps": 4}}, {"noise_l2": ("L2", 255), "noise": ("L-inf", 4)}),
        ({"pgd_l2": {}, "pgd": {}, "noise": {"norm": "l2"}}, {"noise": ("L2", 255)}),
        (
            {"universal_patch": {"placement": "objects", "size": 0.5}, "random_patch": {}},
            {"noise": ("L-inf", 8), "random_patch": ("patch objects 0.5", None)},
        ),
        (
            {"patch": {"size": 0.5}, "random_patch": {"size": 0.1}},
            {"noise": ("L-inf", 8), "random_patch": ("patch auto 0.1", None)},
        ),
    ],
)
def test_a_control_takes_the_budgets_of_the_attacks(given, controls):
    assert budgets(**{"noise": {}} | given) == controls


@pytest.mark.slow
def test_the_control_follows_on_the_command_line_and_in_python(evaluate, tmp_path):
    chosen = "attack=[fgsm,noise,patch,random_patch]", "attack.fgsm.eps=2", "attack.patch.steps=1"
    place = "attack.patch.placement=center", "attack.patch.size=0.1"
    ran = run(tmp_path, *evaluate, *chosen, *place)["attacks"]
    assert ran["noise"]["settings"]["eps"] == ran["noise"]["checks"]["max_linf_levels"] == 2
    assert ran["random_patch"]["threat"]["kind"] == "patch center 0.1"
    results = mart.evaluate(Tiny(), SAMPLES, {"a": attacks.fgsm(eps=3), "b": attacks.noise()})
    assert results.content["attacks"]["b"]["checks"]["max_linf_levels"] == 3


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_patch_is_not_painted_where_its_file_is_transparent(mode, tmp_path):
    levels = np.zeros((12, 12, 4), np.uint8)
    levels[3:9], levels[:, 3:9] = 255, 255  # a white cross, whose corners hide black
    Image.fromarray(levels).convert(mode).save(tmp_path / "cross.png")
    image, target = SAMPLES[0]

    def attacked(file, size):
        return attacks.universal_patch(size=size, file=file).run(Tiny(), image, target).image

    expected = image.clone()
    expected[:, 6:18, 10:22][:, torch.from_numpy(levels[..., 3] > 0)] = 1
    assert torch.equal(to_levels(attacked(tmp_path / "cross.png", 0.5)), to_levels(expected))
    assert (to_levels(attacked(tmp_path / "cross.png", 0.9)) >= to_levels(image)).all()
    chosen = {"a": attacks.universal_patch(size=0.5, file=tmp_path / "cross.png")}
    mart.evaluate(Tiny(), SAMPLES[:1], chosen, output_dir=tmp_path / "run")
    again = attacked(tmp_path / "run/attacks/a/picture.png", 0.5)
    assert torch.equal(to_levels(again), to_levels(expected))


def test_a_perturbation_file_over_the_budget_is_refused_with_the_budget_it_needs(tmp_path):
    levels = np.full((4, 4, 3), 128, np.uint8)
    levels[1, 2] = 112
    Image.fromarray(levels).save(path := tmp_path / "tile.png")
    with pytest.raises(UserError, match=r"tile\.png.*Set eps=16\."):
        attacks.universal_perturbation(eps=8, file=path)
    run = attacks.universal_perturbation(eps=16, file=path).run(Tiny(), *SAMPLES[0])
    assert run.checks["linf_levels"] == 16
    fitted = attacks.universal_perturbation(eps=2.6, steps=0)
    fitted.fit(Tiny(), iter([]), device=CPU)
    path.write_bytes(fitted.to_png())
    assert attacks.universal_perturbation(eps=2.6, file=path).picture.equal(fitted.picture)


@pytest.mark.parametrize(("mode", "cause"), [("I;16", "8 bits"), ("RGBA", "transparent")])
def test_a_patch_file_that_would_show_nothing_is_refused(mode, cause, tmp_path):
    Image.new(mode, (4, 4)).save(tmp_path / "patch.png")
    with pytest.raises(UserError, match=cause):
        attacks.universal_patch(file=tmp_path / "patch.png")
