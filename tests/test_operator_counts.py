"""What Faster R-CNN ResNet-50 asks of a GPU, counted on a simulated one."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import CHECKOUT

pytestmark = pytest.mark.skipif(
    not os.environ.get("MART_SIMULATED_CUDA"), reason="MART_SIMULATED_CUDA is not set"
)


def counted(*works):
    # In a process of its own, because a simulation can't be undone.
    command = [sys.executable, "-m", "scripts.count_operators", *works]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]).values()


@pytest.mark.slow
def test_attacks_and_training_keep_to_few_operators_and_syncs():
    *steps, ours, stock = counted(
        "pgd step", "pgd step, fp16", "training step", "training step, stock torchvision"
    )
    for step in steps:
        assert 250 < step["operators"] <= 500, step  # the backbone alone takes 250
        assert 0 < step["syncs"] <= 12, step
    assert ours["syncs"] < stock["syncs"] / 2


@pytest.mark.slow
def test_a_step_of_standard_on_8_images_has_few_syncs():
    (step,) = counted("standard step, 8 images")
    assert step["operators"] > 250, step  # so it holds a pass of the backbone
    assert 0 < step["syncs"] <= 12, step


@pytest.mark.slow
def test_a_deterministic_patch_avoids_the_gpu_kernels_that_would_refuse():
    usual, deterministic = counted("patch step", "patch step, deterministic")
    refusing = {"grid_sampler_2d_backward", "upsample_bilinear2d_backward"}
    assert usual["syncs"] <= 12, usual  # so its grid stays on the device
    assert refusing <= usual["operators_by_name"].keys()
    assert not refusing & deterministic["operators_by_name"].keys()
