"""What release 0.1.0 computed and stored. The files in `released/` were written by it."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from mart import attacks
from mart.__main__ import main
from mart.detectors import small_faster_rcnn
from mart.pixels import to_levels
from mart.report.__main__ import main as report
from tests.helpers import results_of, run
from tests.tiny import Tiny, picture, write_pictures

RELEASED = Path(__file__).parent / "released"
ATTACKS = {
    "fgsm": lambda: attacks.pgd(steps=1, random_start=False, keep="last"),
    "pgd": attacks.pgd,
    "pgd with restarts": lambda: attacks.pgd(steps=3, restarts=2, labels="detections"),
    "pgd that keeps the damage": lambda: attacks.pgd(steps=7, restarts=2, keep="damage"),
    "apgd": lambda: attacks.pgd(steps=50, stepper="apgd"),
    "patch": lambda: attacks.patch(size=0.5, steps=20),
    "standard 1": lambda: attacks.standard(eps=4, version=1),
    "standard 2": lambda: attacks.standard(eps=4, version=2),
    "standard 2 that defeats": lambda: attacks.standard(eps=32, version=2),
}


def trace(name):
    result = ATTACKS[name]().run(Tiny(), *picture(1), seed=3)
    pixels = hashlib.sha256(to_levels(result.image).numpy().tobytes()).hexdigest()[:16]
    return {"pixels": pixels, "objective": result.progress}


@pytest.mark.parametrize("name", ATTACKS)
def test_an_attack_takes_its_released_steps(name):
    found, expected = trace(name), json.loads((RELEASED / "traces.json").read_text())[name]
    assert found["objective"] == pytest.approx(expected["objective"], rel=1e-4, abs=1e-6)
    assert found["pixels"] == expected["pixels"]


def patterned_weights():
    """The stored run's weights, which follow from whole numbers and so need no file."""
    weights = small_faster_rcnn(num_classes=3).model.state_dict()
    for key, value in weights.items():
        pattern = (torch.arange(value.numel()) * 7919 % 31 - 15).reshape(value.shape) / 1024
        weights[key] = pattern + (value.ndim == 1 and key.endswith(("weight", "running_var")))
    return weights


@pytest.fixture
def released_run(tmp_path):
    folder = shutil.copytree(RELEASED / "run", tmp_path / "released")
    write_pictures(tmp_path / "pictures", [1, 2])
    config = folder / ".hydra" / "config.yaml"
    config.write_text(config.read_text().replace("FOLDER", str(tmp_path)))
    stored = json.loads((RELEASED / "checkpoint.json").read_text())
    (folder / "checkpoints").mkdir()
    content = {**stored, "config": config.read_text(), "state_dict": patterned_weights()}
    torch.save(content, folder / "checkpoints" / "last.ckpt")
    return folder


def test_a_released_run_resumes_from_its_journal(released_run, tmp_path):
    stored = results_of(released_run)
    resumed = run(tmp_path / "resumed", f"resume={released_run}", "fit=false")
    assert resumed["recalled_outcomes"] == 2 * 3
    for part in ("metrics", "intervals"):
        assert stored[part].items() <= resumed[part].items()
    assert resumed["weights"]["sha256"] == stored["weights"]["sha256"]
    for name, attack in stored["attacks"].items():
        assert attack["checks"].items() <= resumed["attacks"][name]["checks"].items()
        assert attack["progress"] == resumed["attacks"][name]["progress"]
    for path in released_run.glob("attacks/*/*/*"):
        assert (tmp_path / "resumed" / path.relative_to(released_run)).is_file()
    assert run(tmp_path / "again", f"resume={tmp_path}/resumed")["recalled_outcomes"] == 2 * 3


def test_a_released_runs_report_rebuilds(released_run):
    assert report([str(released_run)]) == 0
    page = (released_run / "report.html").read_text()
    for words in ("L-inf eps 8", "patch auto 0.25", "The most damaged images"):
        assert words in page


def test_the_demo_still_takes_the_keys_of_its_first_attacks(capsys):
    assert main(["experiment=demo", "attack.pgd.eps=4", "--cfg", "job"]) == 0
    chosen = yaml.safe_load(capsys.readouterr().out)["attack"]
    assert (list(chosen), chosen["pgd"]["eps"]) == (["pgd", "mask"], 4)
