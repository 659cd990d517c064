"""Which iterate `standard` keeps, when it stops, and what tells its versions apart."""

from types import SimpleNamespace

import pytest
import torch

import mart
from mart import attacks
from mart.attacks import LinfBall
from mart.attacks.methods.gradient import GradientAttack
from mart.attacks.methods.standard.attack import Standard
from mart.attacks.methods.transfer import Transfer
from mart.attacks.probe.result import RANDOM_DRAWS, ProbeResult
from mart.report.__main__ import main as report
from mart.storage.files import write_json
from mart.types import DetectorOutput
from tests.helpers import results_of
from tests.test_traces import OnlyLosses, Wavy
from tests.tiny import Tiny, picture

ROUNDS = [each.gradients for each in attacks.standard().describe().members]


def test_the_best_iterate_is_kept_from_the_middle_of_a_round():
    image, target = picture(0)
    looked_at = []

    def level_of(changed):
        return 255 * (changed - image).mean()

    def peaks_at_three_levels(detector, changed, target):
        # Its gradient leads on upwards, as a smooth form's may.
        level = level_of(changed)
        return -(level.detach() - 3).abs() + level - level.detach()

    def detector(images):
        (level,) = (round(level_of(each).item()) for each in images)
        looked_at.append(level)
        scores = torch.full((2,), 0.5 + abs(level - 3) / 10)
        return DetectorOutput(detections=[{**target, "scores": scores}])

    attack = GradientAttack(
        threat=LinfBall(8 / 255),
        objective=peaks_at_three_levels,
        steps=6,
        step_size=1 / 255,
        random_start=False,
        keep="damage",
        check_every=None,
        gradient="true",
    )
    assert level_of(attack.run(detector, image, target).image).item() == pytest.approx(3, abs=0.01)
    assert looked_at[-2:] == [6, 3]
    assert 5 not in looked_at


def test_a_single_round_on_losses_wastes_no_gradient():
    seen = []

    class Watched(OnlyLosses):
        def forward(self, images, targets=None, *, detect=True):
            seen.extend(each.detach() for each in images)
            return super().forward(images, targets, detect=detect)

    attack = attacks.standard(eps=8, max_gradients=ROUNDS[0])
    result = attack.run(mart.as_detector(Watched()), *picture(1)).image
    assert not torch.equal(result, seen[-1])  # which the last gradient was taken at


def bright(number):
    """No change within the budget hides this red cell."""
    image, target = picture(number)
    left, top, right, bottom = target["boxes"][0].int().tolist()
    image[0, top:bottom, left:right], image[2, top:bottom, left:right] = 1, 0
    return image, target


class WithoutFalseDetections(Tiny):
    """So no image is defeated by itself. Its boxes don't move either."""

    def candidates(self, images):
        found = super().candidates(images)
        for each in found:
            each.boxes = (each.boxes.detach() / 8).round() * 8
        return found

    def detect(self, found):
        detections = super().detect(found)
        return {key: each[detections["scores"] > 0.999] for key, each in detections.items()}


@pytest.mark.parametrize("holds_out", [False, True])
def test_in_a_defeated_set_only_an_image_that_holds_out_goes_on(holds_out):
    def advanced(sample, map_left):
        attack = attacks.standard(eps=8)
        attack.fit_on(
            SimpleNamespace(
                detector=detector,
                probe_result=ProbeResult(random=False, gradient="sound"),
                calibration_set=SimpleNamespace(class_counts=[0, 1, 1], map=lambda _: [map_left]),
                checkpoints=None,
            )
        )
        return attack.run(detector, *sample).checks["gradients"]

    def sample_that_is(found, objects=1):
        one = torch.tensor([1])
        hits = torch.full((1, 10), found)
        return {"labels": one, "logits": torch.ones(1), "hits": hits, "objects": one[:objects]}

    detector = mart.as_detector(WithoutFalseDetections())
    sample = bright(1) if holds_out else picture(1)
    assert advanced(sample, sample_that_is(found=True)) == sum(ROUNDS)
    assert advanced(sample, sample_that_is(found=False)) == (
        sum(ROUNDS) if holds_out else ROUNDS[0]
    )
    # A calibration set without objects doesn't show that the set is defeated.
    assert advanced(sample, sample_that_is(found=False, objects=0)) == sum(ROUNDS)


def test_a_small_set_takes_no_other_path_than_a_large_one(tmp_path, monkeypatch):
    """Its images all run ahead, but each ends as it would have outside the calibration set."""

    def outcome(folder):
        data = [picture(number, width=24, height=16) for number in range(4, 8)]
        results = mart.evaluate(
            Wavy(), data, {"a": attacks.standard(eps=12)}, output_dir=folder, resamples=0
        )
        checks = results.content["attacks"]["a"]["checks"]
        return checks, (folder / "attacks/a/prediction.json").read_text()

    def fit_and_forget(attack, context):
        fit_on(attack, context)
        assert len(attack._started) == 4
        attack._started, attack._plan.checkpoints = {}, None

    inside, fit_on = outcome(tmp_path / "inside"), Standard.fit_on
    monkeypatch.setattr(Standard, "fit_on", fit_and_forget)
    assert outcome(tmp_path / "outside") == inside


def test_it_needs_what_the_probe_has_called_for():
    attack = attacks.standard()

    def needs(**found):
        adapted = attack.adapted(ProbeResult(**{"random": False, "gradient": "sound", **found}))
        return adapted.needs.gradients, bool(adapted.needs.queries)

    assert needs(random=True) == (RANDOM_DRAWS * sum(ROUNDS), False)
    assert needs(gradient="useless") == (sum(ROUNDS), True)
    assert needs(gradient="absent") == (0, True)
    assert needs() == (attack.needs.gradients, False) == (sum(ROUNDS), False)


def raise_the_versions(monkeypatch):
    monkeypatch.setattr("mart.attacks.methods.standard.attack.STANDARD_VERSION", 99)
    for module in ("builders", "methods.transfer"):
        monkeypatch.setattr(f"mart.attacks.{module}.TRANSFER_REVISION", 50)


def versioned():
    ball, surrogate = LinfBall(8 / 255), mart.as_detector(Tiny())
    chosen = {
        "standard": attacks.standard(eps=8, max_gradients=1),
        "transfer": attacks.transfer(surrogate=surrogate, eps=8, steps=1),
        "own_standard": Standard(ball, max_gradients=1),
        "own_transfer": Transfer(threat=ball, surrogate=surrogate, steps=1),
    }
    cascades = {f"with_{name}": attacks.Cascade([each]) for name, each in chosen.items()}
    return {**chosen, **cascades, "fgsm": attacks.fgsm(eps=8)}


def test_no_journal_of_another_version_is_recalled(tmp_path, monkeypatch):
    def recalled():
        results = mart.evaluate(Tiny(), [picture(1)], versioned(), output_dir=tmp_path, resamples=0)
        return results.content["recalled"].keys()

    assert not recalled()
    assert recalled() == {"clean", *versioned()}
    raise_the_versions(monkeypatch)
    assert recalled() == {"clean", "fgsm"}


def test_a_comparison_keeps_the_revisions_apart(tmp_path, capsys):
    chosen = {name: versioned()[name] for name in ("transfer", "with_standard")}
    for name in ("old", "new"):
        mart.evaluate(Tiny(), [picture(1)], chosen, output_dir=tmp_path / name, resamples=0)
    stored = results_of(tmp_path / "old")
    revisions = {name: stored["attacks"][name]["threat"].pop("revision") for name in chosen}
    write_json(tmp_path / "old/results.json", stored)

    capsys.readouterr()
    folders = [str(tmp_path / name) for name in ("old", "new")]
    assert report([*folders, "--format=csv", "--metrics=map"]) == 0
    shown = "".join(capsys.readouterr())
    for name, revision in revisions.items():
        assert f"{name} (L-inf eps 8) map" in shown
        assert f"{name} (L-inf eps 8, revision {revision}) map" in shown
    assert "differ in their revision of transfer: old against new" in shown
