import pytest
import torch

from mart.callbacks import get_device_stats
from tests.helpers import results_of, run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["32", "16", "bf16"])
def test_trains_and_attacks(precision, trained, tmp_path):
    chosen = (
        "attack=[pgd,patch,standard]",
        "attack.pgd.eps=16",
        "train_attack=fgsm",
        "callbacks=[speed_monitor]",
    )
    hardware = "trainer=gpu", f"trainer.precision={precision}"
    results = run(tmp_path, f"resume={trained}", "trainer.max_steps=154", *hardware, *chosen)
    assert results["device"] == torch.cuda.get_device_name()
    assert results["metrics"]["test_metrics/pgd/map"] < results["metrics"]["test_metrics/map"] / 2
    assert not results["attacks"]["pgd"]["checks"]["dead_gradient_images"]


def test_scores_as_the_cpu_does(evaluate, trained, tmp_path):
    figure = run(tmp_path, *evaluate, "trainer=gpu")["metrics"]["test_metrics/map"]
    assert figure == pytest.approx(results_of(trained)["metrics"]["test_metrics/map"], abs=0.02)


def test_deterministic_attacks_repeat(evaluate, tmp_path):
    chosen = "attack=[pgd,patch]", "attack.patch.steps=5", "+trainer.deterministic=true"
    try:
        first, second = (run(tmp_path / name, *evaluate, "trainer=gpu", *chosen) for name in "ab")
    finally:
        torch.use_deterministic_algorithms(False)
    assert first["numerics"]["deterministic"]
    assert not second["recalled_outcomes"]
    assert (first["metrics"], first["attacks"]) == (second["metrics"], second["attacks"])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus(demo, tmp_path):
    assert (
        run(tmp_path, *demo, "trainer=ddp", "trainer.devices=2", "trainer.max_steps=3")["ranks"]
        == 2
    )


def test_device_stats():
    held = torch.ones(2**20, device="cuda")
    assert get_device_stats("cuda")["memory_allocated_mib"] >= held.nbytes / 2**20
    assert len(get_device_stats("cuda", full=True)) > 50
