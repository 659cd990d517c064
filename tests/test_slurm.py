"""SLURM's variables are set here as sbatch and srun set them, and `scontrol` is a script."""

import os
import signal
from unittest import mock

import pytest
import torch
from pytorch_lightning import Callback

from mart.assembly.trainer import choose_hardware
from mart.errors import MartWarning, UserError
from mart.runtime.ranks import Ranks, launched_ranks, require_agreement
from tests.helpers import free_port, refusal, run

DDP = {"accelerator": "gpu", "devices": "auto", "num_nodes": 1, "strategy": "ddp", "precision": 32}
BATCH = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "job", "SLURM_NODELIST": "127.0.0.1"}
TASKS = BATCH | {
    "SLURM_NTASKS": "2",
    "SLURM_NNODES": "1",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ, MASTER_PORT=str(free_port())):
        yield


def test_sbatch_without_srun(evaluate, tmp_path, monkeypatch, capsys):
    os.environ.update(TASKS, SLURM_STEP_ID="0")
    assert launched_ranks(DDP).seconds_to_meet >= 600
    del os.environ["SLURM_STEP_ID"]
    assert launched_ranks(DDP).seconds_to_meet <= 30
    monkeypatch.setattr("mart.runtime.ranks._SECONDS_WITHOUT_SRUN", 1)
    assert "put srun before" in refusal(capsys, tmp_path, *evaluate, "trainer=ddp_sim")


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("trainer.devices=4", "trainer.devices=2"),
        ("trainer.devices=[0]", "trainer.devices=2"),
        ("trainer.num_nodes=2", "trainer.num_nodes=1"),
    ],
)
def test_a_count_that_the_launcher_contradicts(override, fix, evaluate, tmp_path, capsys):
    os.environ.update(TASKS)
    message = refusal(capsys, tmp_path, *evaluate, "trainer=ddp_sim", override)
    assert message.startswith(f"{override}, but the launcher started 2 task(s) on each of 1 node")
    assert f"Set {fix}" in message


def test_a_saved_count_yields_with_a_warning():
    with pytest.warns(MartWarning) as caught:
        require_agreement(DDP, Ranks(per_node=2, world_size=4), [])
        require_agreement(DDP | {"devices": 4}, Ranks(per_node=2, world_size=4), [])
    assert [str(each.message).partition(",")[0] for each in caught] == ["trainer.devices=4"]


@pytest.fixture
def second_task(monkeypatch):
    """Give the hardware of the second task, which sees this many GPUs."""

    def hardware(visible, **variables):
        os.environ.update(TASKS | variables, SLURM_PROCID="1", SLURM_LOCALID="1")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
        monkeypatch.setattr("mart.assembly.trainer.require_working", lambda *_, **__: None)
        ranks = launched_ranks(DDP)
        ranks.export()
        return choose_hardware(DDP, ranks)

    return hardware


@pytest.mark.parametrize(
    ("visible", "variables", "gpu"),
    [
        (1, {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPUS_ON_NODE": "1"}, 0),
        (1, {"SLURM_GPUS_PER_TASK": "a100:1", "SLURM_GPUS_ON_NODE": "1"}, 0),
        (1, {"SLURM_NTASKS_PER_GPU": "1", "SLURM_GPUS_ON_NODE": "1"}, 0),
        (1, {"SLURM_GPUS_ON_NODE": "2"}, 0),  # --gpu-bind=single:1
        (1, {"SLURM_TRES_PER_TASK": "cpu=8", "SLURM_GPUS_ON_NODE": "2"}, 0),
        (2, {"SLURM_GPUS_ON_NODE": "2"}, 1),
        (2, {"SLURM_TRES_PER_TASK": "cpu=8", "SLURM_GPUS_ON_NODE": "2"}, 1),
        (2, {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPUS_ON_NODE": "2"}, 1),  # --gpu-bind=none
    ],
)
def test_the_second_tasks_gpu(visible, variables, gpu, second_task):
    hardware = second_task(visible, **variables)
    assert (hardware.device.index, hardware.devices) == (gpu, visible)
    assert [os.environ[key] for key in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == ["1", f"{gpu}", "2"]


@pytest.mark.parametrize(
    ("resources", "gpus"),
    [
        ("cpu=8,gres/gpu=1", 1),
        ("cpu:8,gres:gpu:1", 1),
        ("gres:gpu:a100:1", 1),
        ("gres/gpu:1,cpu=8", 1),
        ("gres/gpu", 1),
        ("gres/gpu:a100", 1),
        ("gres/gpu:1g.10gb=1", 1),
        ("gpu:1", 1),
        ("gres/gpu:a100=2", 2),
        ("gres/gpu:a100=1,gres/gpu:v100=1", 2),
    ],
)
def test_a_task_takes_the_first_of_its_own_gpus(resources, gpus, second_task):
    variables = {"SLURM_TRES_PER_TASK": resources, "SLURM_GPUS_ON_NODE": str(gpus)}
    hardware = second_task(gpus, SLURM_NTASKS="4", **variables)
    assert (hardware.device.index, hardware.devices) == (0, 1)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"SLURM_TRES_PER_TASK": "cpu=8"},
        {"SLURM_TRES_PER_TASK": "cpu:8"},
        {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=0"},
        {"SLURM_TRES_PER_TASK": "gres:gpu:a100:0"},
        {"SLURM_TRES_PER_TASK": "gres/gpumem=10G,gres/shard=1,license/gpu=1"},
        {"SLURM_TRES_PER_TASK": ""},
        {"SLURM_GPUS_PER_TASK": "0"},
        {"SLURM_GPUS_PER_TASK": ""},
        {"SLURM_NTASKS": "4", "SLURM_GPUS_ON_NODE": "2"},  # --gpu-bind=single:2
    ],
)
def test_tasks_that_would_share_a_gpu(variables, second_task):
    with pytest.raises(UserError, match=r"needs \d CUDA devices and finds 1.*--gpus-per-task=1"):
        second_task(1, **{"SLURM_GPUS_ON_NODE": "1"} | variables)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPUS_ON_NODE": "1", "SLURM_NODEID": "0"},
        {"SLURM_GPUS_ON_NODE": "5", "SLURM_NODEID": "0"},  # --gpu-bind=single:1
        {"SLURM_GPUS_ON_NODE": "2", "SLURM_NODEID": "2"},
    ],
)
def test_tasks_with_their_own_gpus_may_be_spread_unevenly(variables, second_task):
    step = {"SLURM_STEP_NUM_TASKS": "9", "SLURM_STEP_NUM_NODES": "3"}
    hardware = second_task(1, SLURM_STEP_TASKS_PER_NODE="5,2(x2)", **step, **variables)
    assert (hardware.device.index, hardware.devices, hardware.ranks.world_size) == (0, 1, 9)


def test_tasks_that_see_all_gpus_must_be_spread_evenly(second_task):
    step = {"SLURM_STEP_NUM_TASKS": "6", "SLURM_STEP_NUM_NODES": "3"}
    assert second_task(4, SLURM_STEP_TASKS_PER_NODE="2(x3)", **step).devices == 2
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    with pytest.raises(UserError, match=r"4, 1, 1.*Set --ntasks-per-node"):
        second_task(4, SLURM_STEP_TASKS_PER_NODE="4,1(x2)", **step)


class TimeIsNearlyUp(Callback):
    def __init__(self, hook):
        setattr(self, hook, lambda *_, **__: signal.raise_signal(signal.SIGUSR1))


def warned_in(hook):
    return f"+callbacks.up._target_={__name__}.TimeIsNearlyUp", f"+callbacks.up.hook={hook}"


@pytest.fixture
def scontrol(tmp_path):
    """A script that notes its arguments, and copies the checkpoint that it finds."""
    script = tmp_path / "bin" / "scontrol"
    script.parent.mkdir()
    script.write_text(
        f'#!/bin/sh\ncd {tmp_path}\necho "$@" >> calls\ncp run/checkpoints/last.ckpt found.ckpt\n'
    )
    script.chmod(0o755)
    os.environ.update(BATCH, PATH=f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    return script


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "step"),
    [("on_train_batch_start", 1), ("on_validation_batch_start", 2), ("on_test_batch_start", 2)],
)
def test_sigusr1_saves_and_then_requeues_once(hook, step, scontrol, demo, tmp_path):
    os.environ.update(SLURM_ARRAY_JOB_ID="5", SLURM_ARRAY_TASK_ID="2")
    run(tmp_path / "run", *demo, "resume=auto", "trainer.max_steps=2", *warned_in(hook))
    assert (tmp_path / "calls").read_text() == "requeue 5_2\n"
    assert torch.load(tmp_path / "found.ckpt")["global_step"] == step


def test_a_job_that_is_not_requeued_says_why(scontrol, demo, tmp_path):
    command = *demo, "fit=false", *warned_in("on_test_start")
    assert "add resume=auto" in str(run(tmp_path / "anew", *command)["warnings"])
    assert not (tmp_path / "calls").exists()
    scontrol.write_text("#!/bin/sh\necho Requeue is disabled >&2\nexit 1\n")
    warnings = run(tmp_path / "run", *command, "resume=auto")["warnings"]
    assert "could not be requeued (Requeue is disabled)" in str(warnings)
