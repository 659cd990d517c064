"""`standard` keeps the rounds that it has finished on its calibration set."""

import os

import pytest
import torch

import mart
from mart import attacks
from mart.attacks.base import AttackStats
from mart.detectors import Jpeg, Noise
from tests.tiny import Tiny, picture

FIRST_ROUND = attacks.standard().describe().members[0].gradients
CAP = 2 * FIRST_ROUND + 2  # which makes three rounds
# On three images, Ctrl-C comes here in the second round.
MIDWAY = 3 * FIRST_ROUND + 2


class Tinted(Tiny):
    """Changes with the environment, where no hash looks."""

    def candidates(self, images):
        tint = torch.tensor([float(os.environ.get("TINT", "0")), 0, 0])[:, None, None]
        return super().candidates([image + tint for image in images])


@pytest.fixture
def evaluate_until(monkeypatch):
    """Gives a test's results and the gradients it took, or None if Ctrl-C came at `last`."""
    count = AttackStats.count

    def evaluate(folder, last=None, *, images=3, defense=None, cap=CAP):
        gradients = []

        def counted(stats, value, *, dead):
            gradients.append(value)
            if len(gradients) == last:
                raise KeyboardInterrupt
            count(stats, value, dead=dead)

        monkeypatch.setattr(AttackStats, "count", counted)
        data = [picture(number) for number in range(images)]
        chosen = {"a": attacks.standard(eps=4, max_gradients=cap)}
        try:
            results = mart.evaluate(Tinted(), data, chosen, defense=defense, output_dir=folder)
        except KeyboardInterrupt:
            return None
        prediction = (folder / "attacks/a/prediction.json").read_text()
        return (results.metrics, results.content["attacks"], prediction), len(gradients)

    return evaluate


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "last", "kept"),
    [
        ({}, MIDWAY, 3 * FIRST_ROUND),
        ({"defense": Noise(4), "cap": 5}, 11, 9),
        ({"images": 25, "defense": Jpeg(), "cap": 5}, 50, 48),
    ],
)
def test_an_interrupted_calibration_goes_on_to_the_same_result(
    settings, last, kept, evaluate_until, tmp_path
):
    whole, all_gradients = evaluate_until(tmp_path / "whole", **settings)
    assert evaluate_until(tmp_path / "cut", last, **settings) is None
    resumed, gradients = evaluate_until(tmp_path / "cut", **settings)
    assert resumed == whole
    assert gradients <= all_gradients - kept
    assert not list(tmp_path.rglob("rounds"))


def test_a_damaged_round_and_those_of_a_changed_model_run_again(
    evaluate_until, tmp_path, monkeypatch
):
    assert evaluate_until(tmp_path / "cut", MIDWAY) is None
    damaged = min(tmp_path.rglob("*-1.npz"))
    damaged.write_bytes(damaged.read_bytes()[:1000])
    monkeypatch.setenv("TINT", "0.02")
    assert evaluate_until(tmp_path / "cut") == evaluate_until(tmp_path / "whole")
