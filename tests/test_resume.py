import os
import shutil
import signal
from pathlib import Path

import pytest
from PIL import Image

from tests.helpers import (
    checkpoint_of,
    finish,
    logged,
    refusal,
    results_of,
    run,
    start,
    wait_until,
)

STEPS = 16


@pytest.fixture(scope="module")
def training(demo):
    return *demo, f"trainer.max_steps={STEPS}", "+trainer.val_check_interval=6", "attack=fgsm"


@pytest.fixture(scope="module")
def uninterrupted(training, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    run(folder, *training)
    return folder


def saved_step(folder):
    return (
        checkpoint_of(folder)["global_step"] if (folder / "checkpoints/last.ckpt").exists() else -1
    )


def assert_same_end(folder, uninterrupted):
    ours, expected = results_of(folder), results_of(uninterrupted)
    assert ours["weights"]["sha256"] == expected["weights"]["sha256"]
    assert (ours["metrics"], ours["history"]) == (expected["metrics"], expected["history"])
    for key in ("global_step", "best_score"):
        assert checkpoint_of(folder, "best")[key] == checkpoint_of(uninterrupted, "best")[key]


@pytest.mark.slow
def test_killed_again_and_again_with_resume_auto(training, uninterrupted, tmp_path):
    folder = tmp_path / "run"
    command = *training, "resume=auto", "checkpoint_every_minutes=0"

    def is_saving():
        return any((folder / "checkpoints").glob(".*.partial"))

    moments = [
        lambda: saved_step(folder) >= 2,  # mid-epoch
        lambda: saved_step(folder) >= 6,  # around a validation
        lambda: saved_step(folder) >= 9 and wait_until(is_saving, process) is None,
    ]
    for moment in moments:
        process = start(*command, f"hydra.run.dir={folder}", cwd=Path.cwd())
        wait_until(moment, process)
        process.kill()
        finish(process, -signal.SIGKILL)
        assert 0 < saved_step(folder) < STEPS
    shutil.copytree(folder, tmp_path / "copy")
    run(folder, *command)
    assert_same_end(folder, uninterrupted)
    assert not is_saving()
    assert results_of(folder)["weights"]["recipe"] == results_of(uninterrupted)["weights"]["recipe"]
    assert 6 in logged(folder, "validation_metrics/map") or 12 in logged(
        folder, "validation_metrics/map"
    )
    run(tmp_path / "elsewhere", f"resume={tmp_path}/copy")
    assert_same_end(tmp_path / "elsewhere", uninterrupted)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_to_the_whole_job_leaves_a_checkpoint(
    number, code, training, uninterrupted, tmp_path
):
    folder = tmp_path / "run"
    process = start(
        *training, "datamodule.num_workers=1", f"hydra.run.dir={folder}", cwd=Path.cwd()
    )
    wait_until((folder / ".hydra" / "config.yaml").exists, process)
    process.send_signal(signal.SIGUSR1)
    wait_until(lambda: saved_step(folder) > 0, process)
    asked_for = saved_step(folder)
    assert asked_for < 6  # so neither a validation nor the timer saved it
    os.killpg(process.pid, number)
    assert "Traceback" not in finish(process, code)
    assert asked_for < saved_step(folder) < STEPS
    run(tmp_path / "resumed", f"resume={folder}")
    assert_same_end(tmp_path / "resumed", uninterrupted)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["default", "ddp_sim"])
def test_a_killed_evaluation_goes_on(trainer, evaluate, on_val_images, tmp_path):
    common = (
        *evaluate,
        *on_val_images(12),
        "attack=pgd",
        "attack.pgd.steps=3",
        "attack.pgd.save_images=all",
    )
    whole, cut = run(tmp_path / "whole", *common), tmp_path / "cut"

    def finished():
        return sum(path.read_text().count("\n") for path in cut.glob("journal/pgd/*/*.jsonl"))

    process = start(*common, f"trainer={trainer}", f"hydra.run.dir={cut}", cwd=Path.cwd())
    wait_until(lambda: finished() >= 4, process)
    process.kill()
    finish(process, -signal.SIGKILL)
    done = finished()
    assert done < 12
    with next(cut.glob("journal/pgd/*/*.jsonl")).open("a") as file:
        file.write('{"index": 11, "dig')

    resumed = run(tmp_path / "resumed", f"resume={cut}", "trainer=default")
    assert (resumed["metrics"], resumed["attacks"]) == (whole["metrics"], whole["attacks"])
    lines = [
        path.read_text().count("\n") for path in tmp_path.glob("resumed/journal/pgd/*/*.jsonl")
    ]
    assert sum(lines) == 12  # no image was attacked twice
    assert resumed["recalled_outcomes"] >= 2 * done
    for path in tmp_path.glob("whole/attacks/pgd/images/*"):
        assert (
            tmp_path / "resumed/attacks/pgd/images" / path.name
        ).read_bytes() == path.read_bytes()


@pytest.mark.slow
def test_changes_make_the_journal_stale(evaluate, dev, tmp_path):
    shutil.copytree(dev, tmp_path / "dev")
    first = tmp_path / "first"
    run(
        first,
        *evaluate,
        f"datamodule.test_dataset.root={tmp_path}/dev",
        "attack=fgsm",
        "attack.fgsm.save_images=1",
    )

    def recalled(name, *overrides):
        return run(tmp_path / name, f"resume={first}", *overrides)["recalled_outcomes"]

    assert recalled("same") == 6
    assert recalled("budget", "attack.fgsm.eps=4") == 3
    assert recalled("exports", "attack.fgsm.save_images=2") == 5
    assert recalled("defended", "defense=jpeg") == 0
    assert recalled("weights", "fit=true", "trainer.max_steps=151") == 0
    Image.new("RGB", (128, 96)).save(next(tmp_path.glob("dev/rgb/*")))
    assert recalled("pixels") == 4


@pytest.mark.slow
def test_a_resume_of_a_resume_keeps_the_first_settings(demo, tmp_path, capsys):
    run(
        tmp_path / "a", *demo, "trainer.max_steps=2", "seed=5", "attack=noise", "attack.noise.eps=3"
    )
    run(
        tmp_path / "b",
        f"resume={tmp_path}/a",
        "trainer.max_steps=3",
        "+trainer.limit_val_batches=1",
    )
    assert "schedule rebuilt for the new length" in capsys.readouterr().out
    last = run(tmp_path / "c", f"resume={tmp_path}/b", "trainer=default")
    assert (last["seed"], last["weights"]["step"]) == (5, 3)
    assert last["attacks"]["noise"]["settings"]["eps"] == 3
    assert list(run(tmp_path / "d", f"resume={tmp_path}/c", "attack=fgsm")["attacks"]) == ["fgsm"]


def test_a_checkpoint_resumes_on_its_own(trained, tmp_path):
    shutil.copy(trained / "checkpoints" / "best.ckpt", tmp_path)
    results = run(tmp_path / "run", f"resume={tmp_path}/best.ckpt", "fit=false")
    assert results["weights"]["step"] == checkpoint_of(trained, "best")["global_step"]


def test_a_run_is_never_overwritten_by_accident(demo, trained, capsys):
    assert "already holds a run" in refusal(capsys, trained, *demo)
    assert "write weights=" in refusal(capsys, trained, f"resume={trained}", "experiment=custom")
