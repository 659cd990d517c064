"""Closed pipes, full disks, cut files and killed ranks end in a result or in one plain message."""

import errno
import os
import resource
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from pytorch_lightning import Callback

from mart.__main__ import main
from mart.storage.files import atomic_write
from tests.helpers import checkpoint_of, finish, refusal, results_of, run, start, wait_until


@pytest.mark.slow
@pytest.mark.parametrize("streams", [["stdout"], ["stdout", "stderr"]])
def test_a_run_outlives_the_reader_of_its_output(streams, demo, tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        for name in streams:
            patch.setattr(sys, name, pipe)
        results = run(tmp_path, *demo, "fit=false")
    assert any("never trained" in warning for warning in results["warnings"])


@pytest.mark.slow
def test_ranks_outlive_the_reader_of_their_output(evaluate, tmp_path):
    process = start(*evaluate, "trainer=ddp_sim", f"hydra.run.dir={tmp_path}", cwd=Path.cwd())
    process.stdout.close()
    assert process.wait(timeout=400) == 0
    assert results_of(tmp_path)["ranks"] == 2


@contextmanager
def files_limited_to(size):
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)


@pytest.mark.slow
def test_no_room_for_a_checkpoint(demo, tmp_path, capsys):
    command = *demo, "resume=auto", "trainer.max_steps=1", "test=false"
    run(tmp_path / "sized", *command, "trainer.max_steps=0")
    # Enough for the first checkpoint, but not for one with the optimizer's moments.
    with files_limited_to((tmp_path / "sized/checkpoints/last.ckpt").stat().st_size * 5 // 4):
        message = refusal(capsys, tmp_path / "run", *command)
    assert message.startswith(f"{tmp_path}/run/checkpoints/last.ckpt can't be written")
    assert (message.count("\n"), "resume=" in message) == (1, True)
    assert checkpoint_of(tmp_path / "run")["global_step"] == 0
    assert not list(tmp_path.rglob("*.partial"))
    assert run(tmp_path / "run", *command)["weights"]["step"] == 1


class DiskFillsUp(Callback):
    def on_train_batch_start(self, *_, **__):
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        time.sleep(0.2)  # for TensorBoard's thread to fail


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_no_room_for_the_logs(demo, tmp_path, capsys):
    command = *demo, "trainer.log_every_n_steps=1", f"+callbacks.a._target_={__name__}.DiskFillsUp"
    with files_limited_to(2**40):  # which also lifts the callback's limit again
        assert "Make room" in refusal(capsys, tmp_path, *command)


@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 100, 5_000, 39_000, 41_000])
def test_wherever_the_room_ends_the_file_is_named(room, tmp_path):
    path = tmp_path / "weights.pt"
    with pytest.raises(OSError) as raised, files_limited_to(room), atomic_write(path) as file:
        torch.save({"weight": torch.ones(10_000)}, file)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(path))


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 2, 100_000])
def test_a_checkpoint_that_is_cut_short(size, demo, trained, tmp_path, capsys):
    cut = shutil.copytree(trained, tmp_path / "cut")
    last, best = cut / "checkpoints/last.ckpt", cut / "checkpoints/best.ckpt"
    os.truncate(last, size)
    for folder, *command in [
        (tmp_path / "new", f"resume={cut}"),
        (tmp_path / "new", f"resume={last}"),
        (tmp_path / "new", *demo, f"weights={last}"),
        (cut, *demo, "resume=auto"),
    ]:
        message = refusal(capsys, folder, *command)
        assert message.startswith(f"{last} is cut short after {size:,} bytes")
        assert f"resume={best}" in message
    best.unlink()
    assert "start the run anew" in refusal(capsys, tmp_path / "new", f"resume={cut}")


@pytest.mark.slow
def test_a_killed_rank(demo, tmp_path):
    command = *demo, "trainer=ddp_sim", "trainer.max_steps=5000"
    process = start(*command, f"hydra.run.dir={tmp_path}", cwd=Path.cwd())
    wait_until((tmp_path / ".hydra" / "config.yaml").exists, process)
    ranks = psutil.Process(process.pid).children()
    next(each for each in ranks if each.cmdline()[-1].endswith("rank1.json")).kill()
    output = finish(process, 128 + signal.SIGKILL)
    assert "Traceback" not in output
    for words in ("Rank 1 was ended by signal 9", "memory runs out", f"resume={tmp_path}\n"):
        assert words in output
    assert main([f"resume={tmp_path}", "trainer=default", "trainer.max_steps=1"]) == 0
