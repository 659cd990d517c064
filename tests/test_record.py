"""What a run says of itself is true: of its weights, their training, and its command."""

import html
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from mart.__main__ import main
from mart.report.__main__ import main as report
from tests.helpers import checkpoint_of, first_images, refusal, results_of, run

HARDENING = "train_attack=fgsm", "train_attack.fgsm.eps=2"


@pytest.fixture(scope="module")
def brief(demo):
    return *demo, "trainer.max_steps=2", "+trainer.limit_test_batches=1", "logger=[]"


@pytest.fixture(scope="module")
def hardened(brief, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hardened")
    run(folder, *brief, *HARDENING, "resume=auto")
    return folder


def as_released(folder, destination):
    """Copy a run, without what release 0.1.0 did not store."""
    shutil.copytree(folder, destination)
    content = {k: v for k, v in checkpoint_of(folder).items() if k not in ("origin", "recipe")}
    torch.save(content, destination / "checkpoints" / "last.ckpt")
    return destination


def stages(results):
    return [
        (each["first_step"], each["last_step"], each["settings"].get("train_attack.fgsm.eps"))
        for each in results["weights"]["recipe"]
    ]


@pytest.mark.slow
def test_resume_auto_takes_no_other_weights(brief, trained, hardened, tmp_path, capsys):
    first, other = tmp_path / "first.ckpt", hardened / "checkpoints/last.ckpt"
    shutil.copy(trained / "checkpoints/last.ckpt", first)
    folder, command = tmp_path / "run", (*brief, "fit=false", "resume=auto")
    expected = run(folder, *command, f"weights={first}")
    for each in (folder, as_released(folder, tmp_path / "released")):
        message = refusal(capsys, each, *command, f"weights={other}")
        assert f"began from weights={first}, and this command has weights={other}" in message
    assert "this command has weights=null" in refusal(capsys, folder, *command)

    moved = first.rename(tmp_path / "moved.ckpt")
    shutil.copy(other, first)
    assert "that file has changed" in refusal(capsys, folder, *command, f"weights={first}")
    assert "already holds" in refusal(capsys, folder, f"resume={folder}", f"weights={other}")
    assert results_of(folder) == expected
    assert run(folder, *command, f"weights={moved}")["metrics"] == expected["metrics"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("seed=1", "seed=1 was 0"),
        ("model.backbone_weights=torchvision", "model.backbone_weights=torchvision was null"),
        ("train_attack=[]", "train_attack=fgsm is gone"),
        ("train_attack=fgsm train_attack.fgsm.eps=4", "train_attack.fgsm.eps=4 was 2"),
        ("model.optimizer.lr=0.5", "model.optimizer.lr=0.5 was"),
        ("datamodule.train_dataset.limit=5", "datamodule.train_dataset.limit=5 was null"),
        ("+trainer.accumulate_grad_batches=2", "accumulate_grad_batches=2 was null"),
        ("val_attack=fgsm", "val_attack=fgsm is new"),
        ("trainer.max_steps=1", "ends the training at step 1, but the weights in"),
    ],
)
def test_resume_auto_ignores_no_setting(overrides, words, brief, hardened, capsys):
    same = () if overrides.startswith("train_attack") else HARDENING
    assert words in refusal(capsys, hardened, *brief, *same, "resume=auto", *overrides.split())


@pytest.mark.slow
def test_data_is_known_by_its_content(brief, hardened, scenes, tmp_path, capsys):
    folder, file = shutil.copytree(hardened, tmp_path / "run"), tmp_path / "moved.json"
    annotations = scenes / "carla_over_obj_det/train/kwcoco_annotations.json"
    shutil.copy(annotations, file)
    command = *brief, *HARDENING, "resume=auto", f"datamodule.train_dataset.annFile={file}"
    assert stages(run(folder, *command)) == [(0, 2, 2)]
    first_images(annotations, 10, file)
    assert "train_dataset has other annotations" in refusal(capsys, folder, *command)


@pytest.mark.slow
@pytest.mark.parametrize("fit", ["true", "false"])
def test_a_finished_run_is_not_hardened_by_a_resume(fit, trained, tmp_path, capsys):
    for each in (trained, as_released(trained, tmp_path / "released")):
        command = f"resume={each}", "train_attack=fgsm", f"fit={fit}"
        message = refusal(capsys, tmp_path / "run", *command)
        assert message.startswith("train_attack=fgsm is new")
        assert f"weights={each}." in message


def test_what_only_the_test_takes_is_said(hardened, tmp_path):
    results = run(tmp_path, f"resume={hardened}", "defense=jpeg", "seed=3")
    assert "changes no weight: defense=jpeg is new, seed=3 was 0." in str(results["warnings"])
    assert results["weights"]["recipe"] == results_of(hardened)["weights"]["recipe"]


@pytest.mark.slow
def test_the_recipe_travels(brief, hardened, trained, tmp_path, capsys):
    unread = "train_attack=[]", "datamodule.train_dataset.root=elsewhere"
    tested = run(tmp_path / "tested", f"resume={hardened}", "fit=false", *unread)
    assert stages(tested) == [(0, 2, 2)]
    assert "2 steps against fgsm eps 2 on " in (tmp_path / "tested/report.html").read_text()
    capsys.readouterr()
    assert report([str(trained), str(tmp_path / "tested"), "--format", "markdown"]) == 0
    assert "tested was trained for 2 steps against fgsm eps 2." in capsys.readouterr().out

    weights = tmp_path / "tested/checkpoints/last.ckpt"
    tuned = run(tmp_path / "tuned", *brief, f"weights={weights}", "trainer.max_steps=1")
    assert stages(tuned) == [(0, 2, 2), (0, 1, None)]
    assert [each["weights"] for each in tuned["weights"]["recipe"]] == [None, str(weights)]


def test_a_released_checkpoints_recipe_reads_no_variable(brief, hardened, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "not for the report")
    path = as_released(hardened, tmp_path / "released") / "checkpoints/last.ckpt"
    content = torch.load(path)
    content["config"] = re.sub("data_dir: .*", "data_dir: ${oc.env:PRIVATE}", content["config"])
    torch.save(content, path)
    results = run(tmp_path / "run", *brief, "fit=false", f"weights={path}")
    assert stages(results) == [(0, 2, 2)]
    assert "not for the report" not in json.dumps(results)


@pytest.mark.slow
def test_a_change_midway_is_a_new_stage(trained, tmp_path):
    more = "trainer.max_steps=151", *HARDENING, "val_attack=fgsm", "test=false"
    results = run(tmp_path, f"resume={trained}", *more)
    assert stages(results) == [(0, 150, None), (150, 151, 2)]
    assert "settings change after step 150" in str(results["warnings"])
    attacked = results["metrics"]["validation_metrics/fgsm/map"]
    assert checkpoint_of(tmp_path, "best")["best_score"] == attacked
    assert attacked < checkpoint_of(trained, "best")["best_score"]


def repeat(folder):
    (command,) = re.findall("<pre>python -m mart (.*)</pre>", (folder / "report.html").read_text())
    assert main(shlex.split(html.unescape(command))) == 0
    (again,) = Path.cwd().glob("logs/*/runs/*")
    return results_of(again)


@pytest.mark.slow
def test_the_reports_command_runs(hardened, tmp_path):
    stored = results_of(hardened)
    as_given = f"{stored['command']} resume=auto hydra.run.dir={hardened}"
    (tmp_path / "results.json").write_text(json.dumps(stored | {"command": as_given}))
    assert report([str(tmp_path)]) == 0
    again = repeat(tmp_path)
    assert (again["weights"], again["command"]) == (stored["weights"], stored["command"])


@pytest.mark.slow
def test_the_command_of_a_job_in_a_resumed_sweep_runs(hardened, tmp_path):
    sweep = "-m", "fit=false", "seed=4,5", f"hydra.sweep.dir={tmp_path}/sweep"
    assert main([f"resume={hardened}", "paths.log_dir=logs", *sweep]) == 0
    again = repeat(tmp_path / "sweep/1")
    assert (again["seed"], again["weights"]) == (5, results_of(tmp_path / "sweep/1")["weights"])
