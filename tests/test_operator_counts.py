"""What Faster R-CNN ResNet-50 asks of a GPU, counted on a simulated one."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import CHECKOUT


@pytest.mark.skipif(
    not os.environ.get("MART_SIMULATED_CUDA"), reason="MART_SIMULATED_CUDA is not set"
)
def test_attacks_and_training_keep_to_few_operators_and_syncs():
    command = [sys.executable, "-m", "scripts.count_operators"]  # a simulation can't be undone
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout.splitlines()[-1])
    for step in counts["pgd step"], counts["pgd step, fp16"]:
        assert 250 < step["operators"] <= 500, step  # the backbone alone takes 250
        assert 0 < step["syncs"] <= 12, step
    assert (
        counts["training step"]["syncs"] < counts["training step, stock torchvision"]["syncs"] / 2
    )
