"""What keeps a figure from being false: the budget, the journal's key and the self-checks."""

import csv

import pytest
import torch

import mart
from mart import attacks
from mart.types import DetectorOutput
from tests.tiny import CELL, Tiny, picture


def pictures():
    return [picture(number) for number in (1, 2, 3)]


def moving_one_value(levels, eps):
    """An attack whose threat model rounds wrongly."""

    class Careless(attacks.LinfBall):
        def quantize(self, variable, scene):
            moved = (255 * scene.colours).round()
            moved[1, 5, 7] += levels
            return moved / 255

    return attacks.GradientAttack(threat=Careless(eps / 255), steps=1)


@pytest.mark.parametrize(("levels", "eps"), [(5, 4), (-5, 4), (3, 2.6)])
def test_one_value_beyond_the_budget_ends_the_test(levels, eps, tmp_path):
    chosen = {"careless": moving_one_value(levels, eps)}
    with pytest.raises(attacks.BudgetError, match=f"moved by {abs(levels)} levels; eps is {eps}"):
        mart.evaluate(Tiny(), pictures(), chosen, output_dir=tmp_path / "run")
    assert not (tmp_path / "run/results.json").exists()


def test_the_whole_budget_may_be_used():
    results = mart.evaluate(Tiny(), pictures(), {"exact": moving_one_value(4, eps=4)})
    assert results.content["attacks"]["exact"]["checks"]["max_linf_levels"] == 4


@pytest.mark.parametrize(
    ("key", "change"),
    [("labels", lambda labels: labels.flip(0)), ("boxes", lambda boxes: boxes.flip(0))],
    ids=["labels", "boxes"],
)
def test_a_picture_whose_truth_has_changed_is_attacked_again(key, change, tmp_path):
    def evaluated(folder):
        chosen = {"pgd": attacks.pgd(steps=3)}
        return mart.evaluate(Tiny(), data, chosen, output_dir=tmp_path / folder)

    data = pictures()
    evaluated("used")
    target = data[-1][1]
    target[key] = change(target[key])
    again, fresh = evaluated("used"), evaluated("fresh")
    assert again.content["recalled"] == {"clean": 2, "pgd": 2}
    assert again.content["attacks"]["pgd"] == fresh.content["attacks"]["pgd"]
    assert again.metrics == fresh.metrics


def weaker_attacks():
    return {
        "fgsm": attacks.fgsm(eps=16),
        "square": attacks.square(eps=16, queries=60),
        "noise": attacks.noise(eps=16),
    }


def test_an_attack_that_a_weaker_one_beats_is_called_into_doubt():
    stuck = attacks.pgd(eps=16, steps=3, step_size=0.5, random_start=False)
    results = mart.evaluate(Tiny(), pictures(), {"stuck": stuck, **weaker_attacks()})

    def maps(name):
        weaker, own = (results.metrics[f"test_metrics/{each}/map"] for each in (name, "stuck"))
        return f"(map {weaker:.3f} against {own:.3f})"

    for words in (
        f"fgsm leaves less than stuck {maps('fgsm')}, in a single step",
        f"square leaves less than stuck {maps('square')}, without this detector's gradients",
        f"noise does as much harm as stuck {maps('noise')}",
    ):
        assert any(words in warning for warning in results.warnings), results.warnings


def test_an_attack_that_beats_the_weaker_ones_raises_no_doubt():
    results = mart.evaluate(
        Tiny(), pictures(), {"standard": attacks.standard(eps=16), **weaker_attacks()}
    )
    assert not [warning for warning in results.warnings if "standard" in warning]


def test_an_attack_that_does_less_with_a_larger_budget_is_called_into_doubt():
    chosen = {
        "pgd_eps8": attacks.pgd(eps=8, steps=3),
        "pgd_eps16": attacks.pgd(eps=16, steps=3, step_size=0.5, random_start=False),
    }
    (warning,) = mart.evaluate(Tiny(), pictures(), chosen).warnings
    assert warning.startswith("pgd_eps16 does less harm than pgd_eps8 with a larger budget")


def test_a_larger_budget_with_fewer_steps_may_do_less():
    chosen = {
        "pgd_eps8_steps3": attacks.pgd(eps=8, steps=3),
        "pgd_eps16_steps2": attacks.pgd(eps=16, steps=2, step_size=0.5, random_start=False),
    }
    results = mart.evaluate(Tiny(), pictures(), chosen)
    assert {each["family"] for each in results.content["attacks"].values()} == {"pgd"}
    assert not results.warnings


BOXES = torch.tensor([[left, 0, left + CELL, CELL] for left in range(0, 8 * CELL, CELL)]).float()


class Fickle(torch.nn.Module):
    """Of eight objects it finds 0 to 3 in a plain picture, and 1 to 5 in any other."""

    def forward(self, images):
        found = [BOXES[:4] if each.min() == each.max() else BOXES[1:6] for each in images]
        return DetectorOutput(
            detections=[
                {
                    "boxes": boxes,
                    "scores": torch.full((len(boxes),), 0.9),
                    "labels": torch.ones(len(boxes), dtype=torch.int64),
                }
                for boxes in found
            ]
        )


def test_only_an_object_that_was_found_can_be_lost(tmp_path):
    target = {"boxes": BOXES, "labels": torch.ones(8, dtype=torch.int64)}
    data = [(torch.full((3, CELL, 8 * CELL), 100, dtype=torch.uint8), target)]
    folder = tmp_path / "run"
    results = mart.evaluate(Fickle(), data, {"noise": attacks.noise()}, output_dir=folder)
    counts = results.content["diagnosis"]["counts"]["noise"]
    assert counts == {"found": 5, "missed": 3, "false": 0, "lost": 1}
    assert results.metrics["test_metrics/noise/lost_rate"] == 0.25
    assert results.metrics["test_metrics/lost_rate"] == 0
    (row,) = csv.DictReader((folder / "images.csv").read_text().splitlines())
    assert (row["noise/missed"], row["noise/lost"]) == ("3", "1")
