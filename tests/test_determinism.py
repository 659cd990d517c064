"""`deterministic=true` on a simulated GPU, which refuses the kernels that CUDA would refuse."""

import os
import subprocess
import sys

import pytest
import torch

import mart
from mart.detectors import Blur, Median
from tests import families
from tests.helpers import CHECKOUT, QUICK, results_of
from tests.tiny import Tiny, picture

needs_simulation = pytest.mark.skipif(
    not os.environ.get("MART_SIMULATED_CUDA"), reason="MART_SIMULATED_CUDA is not set"
)


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.deterministic_cuda", *map(str, arguments)]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@needs_simulation
@pytest.mark.slow
def test_operators_give_torchs_own_values_and_gradients():
    simulate("operators")


@needs_simulation
@pytest.mark.slow
def test_every_family_defense_and_attack_runs():
    pytest.importorskip("ultralytics")
    pytest.importorskip("transformers")
    simulate("evaluations")


@needs_simulation
@pytest.mark.slow
def test_patches_are_fitted_resumed_and_scored_in_either_precision():
    pytest.importorskip("ultralytics")
    simulate("fitted_patches")


@needs_simulation
@pytest.mark.slow
def test_the_command_trains_and_attacks(scenes, tmp_path):
    # DETR's class loss has no repeatable kernel, and neither has its processor's resizing.
    for part in families.transformers_model("detr"):
        part.save_pretrained(tmp_path / "detr")
    simulate(
        *("command", "experiment=demo", f"paths.data_dir={scenes}", *QUICK),
        *("model=hf", f"model.repo={tmp_path / 'detr'}", "defense=[blur,median]"),
        *("trainer.max_steps=1", "+trainer.limit_val_batches=1", "datamodule.num_workers=0"),
        *("attack=fgsm", "train_attack=fgsm", f"hydra.run.dir={tmp_path / 'run'}"),
    )
    results = results_of(tmp_path / "run")
    assert results["numerics"]["deterministic"]
    assert not results["attacks"]["fgsm"]["checks"]["dead_gradient_images"]


def test_the_cpu_gives_the_same_pixels_in_deterministic_mode():
    image, target = picture(0)
    detector = mart.detectors.Defended(mart.detectors.Defended(Tiny(), Median()), Blur())
    attack = mart.attacks.patch(steps=2)
    usual = attack.run(detector, image, target).image
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(attack.run(detector, image, target).image, usual)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not torch.equal(usual, image)
