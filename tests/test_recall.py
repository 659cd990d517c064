"""A used folder or process never gives an old or a wrong figure."""

import json
import math
import multiprocessing
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mart
from mart import attacks
from mart.errors import UserError
from mart.evaluation.intervals import Bootstrap
from mart.evaluation.store.recall import FULL_PRECISION, agree
from mart.storage import journals
from tests.helpers import run
from tests.tiny import Tiny, picture

SAMPLES = [picture(number) for number in range(1, 5)]
PGD = {"pgd": attacks.pgd(steps=2)}


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("mart.evaluation.call.Bootstrap", lambda: Bootstrap(resamples=5))


def recalled(folder, model=None, **options):
    results = mart.evaluate(model or Tiny(), SAMPLES, PGD, output_dir=folder, **options)
    return results.content["recalled_outcomes"]


def shifted_by_the_environment(images):
    found = Tiny()(images).detections
    return [each | {"boxes": each["boxes"] + float(os.environ["SHIFT"])} for each in found]


def test_a_change_that_no_hash_sees_is_noticed(tmp_path, monkeypatch):
    def figures(shift):
        monkeypatch.setenv("SHIFT", shift)
        results = mart.evaluate(shifted_by_the_environment, SAMPLES, output_dir=tmp_path / "run")
        return results.metrics["test_metrics/map_50"], results.content["recalled_outcomes"]

    assert [figures(shift) for shift in "0060"] == [(1, 0), (1, 4), (0, 0), (1, 4)]


def cut_by_the_environment(images):
    found = Tiny()(images).detections
    for each in found:
        each["scores"][1:] /= 100
    least = float(os.environ["LEAST"])
    return [{key: each[key][each["scores"] > least] for key in each} for each in found]


def test_detections_of_a_low_score_count_too(tmp_path, monkeypatch):
    for least in ("0", "0.05"):
        monkeypatch.setenv("LEAST", least)
        used = mart.evaluate(cut_by_the_environment, SAMPLES, output_dir=tmp_path / "run")
        assert used.metrics == mart.evaluate(cut_by_the_environment, SAMPLES).metrics


def test_a_buffer_outside_the_state_dict_counts(tmp_path):
    class OnlyUnderAttack(Tiny):
        def __init__(self, weight):
            super().__init__()
            self.register_buffer("loss_weight", torch.tensor(weight), persistent=False)

        def loss(self, found, target):
            return self.loss_weight * super().loss(found, target)

    assert [recalled(tmp_path, OnlyUnderAttack(each)) for each in (1, 1, -1)] == [0, 8, 0]


def test_an_edit_of_mart_is_redone_and_a_new_release_is_not(tmp_path, monkeypatch):
    recalled(tmp_path)
    monkeypatch.setattr(journals, "_source_hash", lambda: "edited")
    assert recalled(tmp_path) == 0
    monkeypatch.setattr(journals, "_source_hash", lambda: "released")
    monkeypatch.setattr(journals, "__version__", "99.0.0")
    monkeypatch.setattr(
        attacks.builders, "GradientAttack", type("Renamed", (attacks.GradientAttack,), {})
    )
    results = mart.evaluate(Tiny(), SAMPLES, {"pgd": attacks.pgd(steps=2)}, output_dir=tmp_path)
    assert results.content["recalled_outcomes"] == 8


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda attack: attack, lambda attack: attacks.Cascade([attack])])
def test_an_attack_made_by_hand_is_recalled_only_as_it_was(wrap, tmp_path):
    def recalled_by_name(attack):
        results = mart.evaluate(Tiny(), SAMPLES[:1], {"own": wrap(attack)}, output_dir=tmp_path)
        return results.content["recalled"].keys()

    def by_hand(radius=8 / 255, **settings):
        return attacks.GradientAttack(threat=attacks.LinfBall(radius), steps=2, **settings)

    recalled_by_name(by_hand())
    assert recalled_by_name(by_hand()) == {"clean", "own"}
    assert recalled_by_name(by_hand(radius=4 / 255)) == {"clean"}
    assert recalled_by_name(by_hand(random_start=False)) == {"clean"}
    # Its key holds the names of its attributes, so a release that changes those attacks anew.
    of_another_release = by_hand()
    of_another_release.added_since = None
    assert recalled_by_name(of_another_release) == {"clean"}


@pytest.mark.slow
def test_recall_false_computes_all_anew(evaluate, tmp_path, capsys):
    assert [recalled(tmp_path / "call", recall=each) for each in (True, False, True)] == [0, 0, 8]
    first = run(tmp_path / "first", *evaluate, "attack=fgsm", "recall=false")
    assert first["recalled"] == {}
    capsys.readouterr()
    again = run(tmp_path / "again", f"resume={tmp_path}/first")
    assert again["recalled"] == {"clean": 3, "fgsm": 3}
    assert "journal" in capsys.readouterr().out
    anew = run(tmp_path / "anew", f"resume={tmp_path}/again", "recall=false")
    assert (anew["recalled"], anew["metrics"]) == ({}, first["metrics"])


def test_a_damaged_entry_is_done_again(tmp_path):
    expected, rng = mart.evaluate(Tiny(), SAMPLES, PGD, output_dir=tmp_path), random.Random(0)
    for _ in range(6):
        file = rng.choice(sorted(tmp_path.glob("journal/*/*/*.jsonl")))
        first, *rest = file.read_text().splitlines()
        entry = json.loads(first)
        entry[rng.choice(sorted(entry))] = rng.choice([None, 3, [["x"]], [0.5] * 999 + [{}]])
        file.write_text("\n".join([json.dumps(entry), *rest]))
        results = mart.evaluate(Tiny(), SAMPLES, PGD, output_dir=tmp_path)
        assert (results.metrics, results.content["recalled_outcomes"]) == (expected.metrics, 7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "value"), [("checks", "x"), ("checks", None), ("labels", 10**30), ("scores", math.nan)]
)
def test_an_entry_with_an_impossible_value_is_done_again(key, value, tmp_path):
    recalled(tmp_path)
    (file,) = tmp_path.glob("journal/pgd/*/*.jsonl")
    first, *rest = file.read_text().splitlines()
    entry = json.loads(first)
    place = "gradients" if key == "checks" else 0
    entry[key][place] = value
    if value is None:
        del entry[key][place]
    file.write_text("\n".join([json.dumps(entry), *rest]))
    assert recalled(tmp_path) == 7


def test_readings_agree_in_any_order_and_not_when_moved():
    boxes = torch.arange(40.0).reshape(10, 4)
    found = {"boxes": boxes, "scores": torch.ones(10), "labels": torch.ones(10).long()}
    nothing = {key: value[:0] for key, value in found.items()}
    assert agree(found, found | {"boxes": boxes.flip(0) + 1e-3}, FULL_PRECISION)
    assert agree(nothing, nothing, FULL_PRECISION)
    assert not agree(found, nothing, FULL_PRECISION)
    for key in found:
        assert not agree(found, found | {key: found[key] + 1}, FULL_PRECISION)


class WithBatchNorm(Tiny):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm2d(3)

    def candidates(self, images):
        return super().candidates([self.norm(image[None].float())[0] for image in images])


def test_two_threads_take_turns(tmp_path):
    model = WithBatchNorm().train()
    expected = mart.evaluate(model, SAMPLES, PGD).metrics
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: mart.evaluate(model, SAMPLES, PGD).metrics, range(6)))
        in_one_folder = sorted(pool.map(recalled, [tmp_path] * 2, [model] * 2))
    assert found == [expected] * 6
    assert in_one_folder == [0, 8]
    assert model.norm.num_batches_tracked == 0
    assert model.norm.training and model.weight.requires_grad


def evaluate_in_a_child(_):
    return mart.evaluate(Tiny(), SAMPLES).metrics


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_to_spawn():
    evaluate_in_a_child(None)
    with (
        multiprocessing.get_context("fork").Pool(1) as pool,
        pytest.raises(UserError, match="spawn"),
    ):
        pool.apply_async(evaluate_in_a_child, [None]).get(timeout=120)
