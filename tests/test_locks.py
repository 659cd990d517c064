"""Run folders on file systems without locks, where `flock` fails as it does on a cluster's."""

import errno
import os

import pytest

import mart
from mart.errors import MartWarning
from mart.storage.files import locked_folder
from tests.helpers import run
from tests.tiny import Tiny, picture

fcntl = pytest.importorskip("fcntl")
SAMPLES = [picture(number) for number in range(2)]


def fail_flock(monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)


def leave_a_dead_jobs_lock(folder):
    folder.mkdir(exist_ok=True)
    (folder / ".mart-lock").write_text("4242\nanother-node\n")


@pytest.mark.parametrize("is_requeued", [False, True])
@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS, 524])
def test_an_evaluation_goes_on_with_a_warning(number, is_requeued, tmp_path, monkeypatch):
    folder = tmp_path / "run"
    expected = mart.evaluate(Tiny(), SAMPLES, output_dir=folder if is_requeued else None)
    if is_requeued:
        leave_a_dead_jobs_lock(folder)
    fail_flock(monkeypatch, number)
    with pytest.warns(MartWarning, match="can't be locked"):
        results = mart.evaluate(Tiny(), SAMPLES, output_dir=folder)
    assert results.metrics == expected.metrics
    assert results.content["recalled_outcomes"] == (len(SAMPLES) if is_requeued else 0)
    assert not (folder / ".mart-lock").exists()


def test_the_command_goes_on_past_another_nodes_lock_file(evaluate, tmp_path, monkeypatch):
    leave_a_dead_jobs_lock(tmp_path / "run")
    fail_flock(monkeypatch, errno.ENOSYS)
    results = run(tmp_path / "run", *evaluate)
    assert results["metrics"]["test_metrics/map"] > 0
    assert "can't be locked" in str(results["warnings"])


def test_a_failing_disk_is_not_taken_for_one_without_locks(tmp_path, monkeypatch):
    fail_flock(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)), locked_folder(tmp_path):
        pass
