"""Real processes over gloo on loopback."""

import signal
from pathlib import Path

import pytest

from mart.__main__ import main
from mart.evaluation.batches import TrainingBatches
from mart.runtime.ranks import first_host
from tests.helpers import (
    checkpoint_of,
    finish,
    free_port,
    refusal,
    results_of,
    run,
    start,
    wait_until,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "images"),
    [(2, 21), (3, 1), (2, 1), (2, 5), (3, 5), (3, 21)],
)
def test_the_figures_do_not_depend_on_the_ranks(ranks, images, evaluate, on_val_images, tmp_path):
    common = (
        *evaluate,
        *on_val_images(images),
        "attack=pgd",
        "attack.pgd.steps=2",
        "bootstrap.resamples=9",
    )
    alone = run(tmp_path / "alone", *common)
    spread = run(tmp_path / "spread", *common, "trainer=ddp_sim", f"trainer.devices={ranks}")
    assert (spread["ranks"], spread["data"]["test"]["scored_images"]) == (ranks, images)
    for part in ("metrics", "intervals", "attacks", "data"):
        assert spread[part] == alone[part]
    path = "attacks/pgd/prediction.json"
    assert (tmp_path / "spread" / path).read_text() == (tmp_path / "alone" / path).read_text()


@pytest.mark.slow
def test_two_torchrun_nodes_train_and_test_in_one_folder(demo):
    meeting = (
        "--nnodes=2",
        "--nproc-per-node=1",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    overrides = (
        *demo,
        "trainer=ddp_sim",
        "trainer.max_steps=3",
        "attack=fgsm",
        "callbacks=speed_monitor",
    )
    nodes = [
        start(
            *overrides,
            cwd=Path.cwd(),
            launcher=("-m", "torch.distributed.run", *meeting, f"--node-rank={n}"),
        )
        for n in (0, 1)
    ]
    outputs = [finish(node) for node in nodes]
    (folder,) = Path.cwd().glob("logs/demo/runs/*")
    assert (results_of(folder)["ranks"], checkpoint_of(folder)["global_step"]) == (2, 3)
    assert ["Run folder" in output for output in outputs] == [True, False]
    assert [path.name for path in Path.cwd().iterdir()] == ["logs"]


@pytest.mark.slow
def test_slurm_tasks_find_each_other(evaluate, trained, tmp_path):
    job = {"SLURM_NTASKS": "2", "SLURM_NNODES": "1", "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "job"}
    job |= {"SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    overrides = *evaluate, "trainer=ddp_sim", f"hydra.run.dir={tmp_path}"
    tasks = [
        start(*overrides, cwd=Path.cwd(), env=job | {"SLURM_PROCID": n, "SLURM_LOCALID": n})
        for n in "01"
    ]
    for task in tasks:
        finish(task)
    assert results_of(tmp_path)["ranks"] == 2
    assert results_of(tmp_path)["metrics"] == results_of(trained)["metrics"]


@pytest.mark.slow
def test_a_sweep_runs_each_job_once(demo, tmp_path):
    sweep = "-m", "seed=0,1", f"hydra.sweep.dir={tmp_path}/sweep"
    assert main([*demo, "trainer=ddp_sim", "trainer.max_steps=1", *sweep]) == 0
    assert [results_of(tmp_path / "sweep" / job)["seed"] for job in "01"] == [0, 1]
    assert len(list((tmp_path / "sweep").glob("*/csv/*"))) == 2
    assert not list(Path.cwd().iterdir())


@pytest.mark.slow
def test_a_stopped_ddp_run_resumes_to_the_same_weights(demo, tmp_path):
    overrides = *demo, "trainer=ddp_sim", "trainer.max_steps=24", "+trainer.val_check_interval=4"
    whole = run(tmp_path / "whole", *overrides)
    process = start(*overrides, f"hydra.run.dir={tmp_path}/cut", cwd=Path.cwd())
    wait_until((tmp_path / "cut" / "checkpoints" / "best.ckpt").exists, process)
    process.send_signal(signal.SIGTERM)
    assert "Traceback" not in finish(process, 143)
    assert checkpoint_of(tmp_path / "cut")["global_step"] < 24
    resumed = run(tmp_path / "cut", *overrides, "resume=auto")
    assert (resumed["weights"]["sha256"], resumed["metrics"]) == (
        whole["weights"]["sha256"],
        whole["metrics"],
    )


@pytest.mark.slow
def test_a_batch_must_divide_among_the_ranks(demo, tmp_path, capfd):
    message = refusal(capfd, tmp_path, *demo, "trainer=ddp_sim", "datamodule.ims_per_batch=3")
    assert "can't be divided among 2 ranks" in message
    assert "datamodule.ims_per_batch=2" in message


def test_a_global_batch_is_the_same_on_any_ranks_and_after_a_resume():
    def draws(numbers, ranks):
        options = {"images": 10, "numbers": numbers, "batch_size": 6, "flip": True, "seed": 3}
        shards = [TrainingBatches(**options, rank=rank, ranks=ranks) for rank in range(ranks)]
        return sorted(draw for shard in shards for batch in shard for draw in batch)

    whole = draws(range(5), 1)
    assert whole == draws(range(5), 3) == draws(range(2), 2) + draws(range(2, 5), 1)
    epochs = [[draw.image for draw in whole[first : first + 10]] for first in (0, 10)]
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))


@pytest.mark.parametrize(
    ("hosts", "first"), [("gpu[03-05,9],cpu1", "gpu03"), ("a,b", "a"), ("r[1-2]n[07,09]", "r1n07")]
)
def test_the_first_slurm_host(hosts, first):
    assert first_host(hosts) == first
