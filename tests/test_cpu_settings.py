"""What mart chooses on a CPU: how idle threads wait, and whether half precision is worth it."""

import os
import subprocess
import sys

import pytest
import torch

import mart
from mart import attacks
from mart.runtime import devices
from tests.helpers import CHECKOUT, run
from tests.tiny import Tiny, picture

# Prints the policy at the moment when torch would load, and so OpenMP read it.
AS_TORCH_LOADS = """
import os, sys

def watch(event, arguments):
    if event == "import" and arguments[0] == "torch":
        print(os.environ.get("OMP_WAIT_POLICY"), os.environ.get("GOMP_SPINCOUNT"), flush=True)
        os._exit(0)

sys.addaudithook(watch)
"""
COMMAND = "from mart.__main__ import main; main(['experiment=demo', 'trainer.devices=auto'])"


@pytest.mark.parametrize(
    ("program", "own", "policy"),
    [
        (COMMAND, {}, "PASSIVE 3000"),
        (COMMAND, {"GOMP_SPINCOUNT": "0"}, "PASSIVE 0"),
        (COMMAND, {"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE None"),
        ("import mart; mart.evaluate", {}, "None None"),  # the process is the caller's
    ],
)
def test_the_command_lets_idle_threads_sleep_unless_told_otherwise(program, own, policy):
    environment = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    environment |= {"PYTHONPATH": str(CHECKOUT), **own}
    command = [sys.executable, "-c", AS_TORCH_LOADS + program]
    assert subprocess.check_output(command, env=environment, text=True).strip() == policy


@pytest.mark.parametrize(
    ("by_onednn", "features", "has_bf16"),
    [
        (False, {"avx2"}, False),
        (True, {"avx2"}, False),  # AVX-512 without bf16, on which oneDNN emulates it
        (True, {"avx2", "avx512_bf16"}, True),
        (True, {"avx2", "amx_tile"}, True),
        (True, set(), True),  # Arm
        (False, set(), False),
    ],
)
def test_emulated_bf16_does_not_count(by_onednn, features, has_bf16, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: by_onednn)
    for name in ("avx2", "avx512_bf16", "amx_tile"):
        monkeypatch.setattr(torch.cpu, f"_is_{name}_supported", lambda own=name: own in features)
    assert devices.cpu_has_bf16() == has_bf16


@pytest.mark.parametrize("asked", [16, "bf16"])
def test_without_bf16_a_call_is_one_in_float32(asked, tmp_path, monkeypatch, capsys):
    def evaluate(precision, has_bf16):
        monkeypatch.setattr(devices, "cpu_has_bf16", lambda: has_bf16)
        settings = {"precision": precision, "resamples": 0, "output_dir": tmp_path / "run"}
        content = mart.evaluate(Tiny(), [picture(0)], {"a": attacks.fgsm()}, **settings).content
        return content["precision"], content["recalled_outcomes"]

    assert evaluate(asked, has_bf16=False) == ("32", 0)
    assert f"precision={asked} runs in float32" in capsys.readouterr().out
    assert evaluate(32, has_bf16=False) == ("32", 2)
    assert evaluate(asked, has_bf16=True) == ("bf16", 0)
    assert "float32" not in capsys.readouterr().out


def test_a_gpu_keeps_half_precision_whatever_its_host(monkeypatch):
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: False)
    assert devices.precision_on("cuda", "precision", 16) == "16"


@pytest.mark.slow
def test_without_bf16_the_command_trains_in_float32(demo, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: False)
    quick = "trainer.max_steps=1", "+trainer.limit_test_batches=1"
    halved = run(tmp_path / "16", *demo, *quick, "trainer.precision=16")
    assert "trainer.precision=16 runs in float32" in capsys.readouterr().out
    assert halved["precision"] == "32"
    assert halved["weights"]["sha256"] == run(tmp_path / "32", *demo, *quick)["weights"]["sha256"]
