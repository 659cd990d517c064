"""A list of `steps`, `queries` or `max_gradients` runs each, as a list of `eps` does."""

import sys

import pytest

from tests.helpers import refusal, run

OWN_ATTACKS = """
from mart import attacks

def counted(steps: int):
    return attacks.pgd(steps=steps)

def by_default(steps=1):
    return attacks.pgd(steps=steps)

def scheduled(steps):
    return attacks.pgd(steps=sum(steps))
"""


def rows(results, *keys):
    return {
        name: (each["family"], *(each["settings"].get(key) for key in keys))
        for name, each in results["attacks"].items()
    }


@pytest.mark.slow
def test_each_effort_runs_at_each_budget_with_one_control_a_budget(evaluate, tmp_path):
    lists = "attack.pgd.eps=[1.5,2]", "attack.pgd.steps=[1,2]"
    results = run(tmp_path, *evaluate, "attack=[pgd,noise]", *lists)
    assert rows(results, "eps", "steps") == {
        "pgd_eps1.5_steps1": ("pgd", 1.5, 1),
        "pgd_eps1.5_steps2": ("pgd", 1.5, 2),
        "pgd_eps2_steps1": ("pgd", 2, 1),
        "pgd_eps2_steps2": ("pgd", 2, 2),
        "noise_eps1.5": ("noise", 1.5, None),
        "noise_eps2": ("noise", 2, None),
    }
    assert (tmp_path / "attacks/pgd_eps1.5_steps2/prediction.json").is_file()


@pytest.mark.slow
def test_queries_and_gradients_run_each_and_no_limit_keeps_the_plain_name(evaluate, tmp_path):
    lists = "attack.square.queries=[2,3]", "attack.standard.max_gradients=[6,null]"
    one_image = "datamodule.test_dataset.limit=1"
    results = run(tmp_path, *evaluate, one_image, "attack=[square,standard]", *lists)
    assert rows(results, "queries", "max_gradients") == {
        "square_queries2": ("square", 2, None),
        "square_queries3": ("square", 3, None),
        "standard_max_gradients6": ("standard", None, 6),
        "standard": ("standard", None, None),
    }


@pytest.mark.slow
def test_an_own_attack_runs_each_only_if_it_declares_a_number(evaluate, tmp_path, monkeypatch):
    (tmp_path / "own_efforts.py").write_text(OWN_ATTACKS)
    monkeypatch.syspath_prepend(tmp_path)
    own = [
        f"+attack.{name}={{_target_:own_efforts.{name},steps:[1,2]}}"
        for name in ("counted", "by_default", "scheduled")
    ]
    results = run(tmp_path / "run", *evaluate, "datamodule.test_dataset.limit=1", *own)
    del sys.modules["own_efforts"]
    assert rows(results, "steps") == {
        "counted_steps1": ("counted", 1),
        "counted_steps2": ("counted", 2),
        "by_default_steps1": ("by_default", 1),
        "by_default_steps2": ("by_default", 2),
        "scheduled": ("scheduled", [1, 2]),
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("attack=pgd attack.pgd.steps=[]", "attack.pgd.steps=[] names nothing to run"),
        ("attack=pgd attack.pgd.steps=[2,2]", "two attacks named pgd_steps2"),
        ("attack=pgd attack.pgd.steps=[2,-1]", "attack.pgd.steps=-1"),
        ("val_attack=pgd val_attack.pgd.steps=[2,2]", "val_attack has two attacks named pgd_st"),
        ("train_attack=pgd train_attack.pgd.steps=[1,2]", "not pgd_steps1, pgd_steps2. To train"),
        ("experiment=harden attack=standard attack.standard.max_gradients=[6,9]", "must judge"),
    ],
)
def test_a_list_that_cannot_run_is_refused(overrides, message, demo, tmp_path, capsys):
    if "harden" in overrides:
        demo = ["datamodule=carla"]
    assert message in refusal(capsys, tmp_path, *demo, *overrides.split())
