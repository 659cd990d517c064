"""What a run records of what made it, and whether its page's commands make it again."""

import html
import importlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torchvision.models import resnet18

import mart
from mart.__main__ import main
from mart.storage.code_hashes import users_code
from mart.storage.git import commit_of
from tests.helpers import checkpoint_of, refusal, results_of, run
from tests.tiny import write_pictures

CODE = """
import mart
from mart.detectors import small_faster_rcnn

SHARE = 0.9


class Scores:
    power = 1

    def __call__(self, detector, image, target, sign=-1):
        (found,) = detector.candidates([image])
        return sign * (found.scores**self.power).sum()


class Dim:
    def __init__(self, offset=0.0):
        self.offset = offset

    def __call__(self, colours):
        return colours * SHARE + self.offset


def build():
    return small_faster_rcnn(num_classes=3, min_size=48, max_size=64).model
"""
ATTACK = """
mine:
  _target_: mart.attacks.pgd
  eps: 4
  steps: 1
  objective: {_target_: my_parts.Scores}
"""
OWN = "--config-dir", "my_configs", "attack=mine", "defense=dim"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The user's module and YAML files, in the working folder. Gives a way to edit the module."""
    folder = Path.cwd()
    for name, text in ("attack/mine", ATTACK), ("defense/dim", "dim: {_target_: my_parts.Dim}"):
        (folder / "my_configs" / name).parent.mkdir(parents=True)
        (folder / "my_configs" / f"{name}.yaml").write_text(text)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(text):
        (folder / "my_parts.py").write_text(text)
        sys.modules.pop("my_parts", None)
        importlib.invalidate_caches()
        return importlib.import_module("my_parts")

    write(CODE)
    yield write
    sys.modules.pop("my_parts", None)


def git(*arguments):
    identity = "-c", "user.name=A", "-c", "user.email=a@example.org"
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


def commit_all():
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Add the code")
    return git("rev-parse", "HEAD")


def page_of(folder):
    return html.unescape((folder / "report.html").read_text())


def repeated(folder, what):
    """Move a run, and give the page's command from an empty working folder."""
    moved = folder.rename(folder.with_name(f"{folder.name}-moved"))
    (command,) = re.findall(f'<pre id="repeat-{what}">python -m mart (.*)</pre>', page_of(moved))
    words = shlex.split(command.replace("resume=RUN", f"resume={moved}"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(moved.parent)
        again = run(moved.with_name(f"{folder.name}-{what}"), *words)
    moved.rename(folder)
    shutil.rmtree(moved.with_name(f"{folder.name}-{what}"))
    assert not again["recalled"]
    return again


def outcome(results):
    tested = {key: value for key, value in results["metrics"].items() if key.startswith("test_")}
    return results["weights"]["sha256"], tested, results["own_code"]


@pytest.mark.slow
def test_own_code_is_recorded_alike_by_the_command_and_the_call(
    project, evaluate, detector, dataset, tmp_path
):
    commit = commit_all()
    code = run(tmp_path / "a", *evaluate, *OWN, "attack=[mine,fgsm]")["own_code"]
    assert {key: each["names"] for key, each in code.items()} == {
        "attack/mine": ["my_parts.Scores"],
        "defense": ["my_parts.Dim"],
    }
    assert (code["defense"]["git_commit"], code["defense"]["git_changed"]) == (commit, False)
    line = f"my_parts.Dim, sha256 {code['defense']['sha256'][:16]}, git commit {commit[:12]}\n"
    assert line in page_of(tmp_path / "a")

    def called(parts):
        attack = mart.attacks.pgd(eps=2, steps=2, objective=parts.Scores())
        settings = {"defense": parts.Dim(0.01), "seed": 3, "resamples": 0}
        return mart.evaluate(detector, dataset, {"mine": attack}, **settings).content["own_code"]

    assert called(project(CODE)) == code
    edited = called(project(CODE.replace("* SHARE +", "* SHARE -")))
    assert edited["defense"]["sha256"] != code["defense"]["sha256"]
    assert edited["defense"]["git_changed"]
    assert edited["attack/mine"]["sha256"] == code["attack/mine"]["sha256"]


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        ("SHARE = 0.9", "SHARE = 0.8", True),
        ("power = 1", "power = 2", True),
        ("sign=-1", "sign=1", True),
        (".sum()", ".mean()", True),
        ("import mart\n", "# A note.\n\nimport mart\n", False),
    ],
)
def test_the_hash_follows_edits_of_the_code(project, old, new, differs):
    def hashed(parts):
        return users_code([parts.Scores(), parts.Dim()]).sha256

    assert (hashed(project(CODE)) != hashed(project(CODE.replace(old, new)))) == differs


@pytest.mark.slow
def test_a_factory_and_a_training_attack_have_one_hash_over_seeds(project, demo, tmp_path):
    command = [word for word in demo if not word.startswith("model.")]
    command += ["model=python", "model.factory=my_parts.build", "trainer.max_steps=1", "test=false"]
    shutil.copytree("my_configs/attack", "my_configs/train_attack")
    command += ["--config-dir", "my_configs", "train_attack=mine"]
    first, second = (run(tmp_path / str(seed), *command, f"seed={seed}") for seed in (0, 1))
    assert first["weights"]["sha256"] != second["weights"]["sha256"]
    assert first["own_code"] == second["own_code"]
    assert first["own_code"]["detector"]["names"] == ["my_parts.build"]
    assert first["own_code"]["train_attack"]["git_commit"] is None
    assert outcome(repeated(tmp_path / "1", "training")) == outcome(second)


def test_reading_the_commit_runs_nothing_and_needs_no_git(project, monkeypatch):
    Path(".gitattributes").write_text("*.py filter=mine diff=mine\n")
    commit, file = commit_all(), Path("my_parts.py").absolute()
    for key in ("core.fsmonitor", "filter.mine.clean", "diff.mine.textconv"):
        git("config", key, "touch ran; cat")
    project(CODE.replace("0.9", "0.8"))
    assert commit_of([file]) == (commit, True)
    assert not Path("ran").exists()
    monkeypatch.setenv("PATH", "")
    assert commit_of([file]) == (None, False)


@pytest.mark.slow
def test_a_sweeps_job_is_repeated_after_a_move_without_its_yaml(project, demo, tmp_path, capsys):
    torch.save(resnet18().state_dict(), "imagenet.pt")
    command = *demo, *OWN, "trainer.max_steps=2", "model.backbone_weights=imagenet.pt"
    assert main(["-m", *command, "seed=1,2", "hydra.sweep.dir=sweep"]) == 0
    shutil.rmtree("my_configs")
    folder = Path("sweep/1").rename(tmp_path / "job")
    first = results_of(folder)
    backbone = first["weights"]["backbone"]
    assert backbone == results_of(Path("sweep/0"))["weights"]["backbone"]
    assert f"imagenet.pt, sha256 {backbone['sha256'][:16]}" in page_of(folder)

    assert "isn't mart's own" in refusal(capsys, tmp_path / "refused", f"resume={folder}")
    tested = repeated(folder, "test")
    assert outcome(tested) == outcome(first)
    assert tested["weights"]["backbone"] == backbone
    shutil.rmtree(folder / ".hydra")  # as it is sent to others
    assert outcome(repeated(folder, "training")) == outcome(first)

    torch.save(resnet18().state_dict(), "imagenet.pt")
    untrained = *demo, "fit=false", "model.backbone_weights=imagenet.pt"
    other = run(tmp_path / "other", *untrained)["weights"]["backbone"]
    assert other["sha256"] != backbone["sha256"]
    on_top = run(tmp_path / "on", *demo, f"weights={folder}", "trainer.max_steps=1", "test=false")
    assert on_top["weights"]["backbone"] == backbone


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [(), ("model.optimizer.lr=0.002", "model.min_size=48")])
def test_a_run_that_was_tested_again_is_repeated_without_its_source(
    demo, trained, tmp_path, chosen
):
    training = f"weights={trained}", "train_attack=fgsm", "trainer.max_steps=2", "test=false"
    run(tmp_path / "source", *demo, *training, *chosen)
    again = f"resume={tmp_path / 'source'}", "fit=false", "test=true", "attack=fgsm"
    first = run(tmp_path / "again", *again)
    shutil.rmtree(tmp_path / "source")
    for what in ("test", "training"):
        assert outcome(repeated(tmp_path / "again", what)) == outcome(first)


@pytest.mark.slow
def test_no_command_is_offered_for_a_training_that_it_would_not_repeat(demo, tmp_path):
    run(tmp_path / "a", *demo, "trainer.max_steps=1", "test=false")
    resume = f"resume={tmp_path / 'a'}", "test=true"
    longer = run(tmp_path / "b", *resume, "trainer.max_steps=2")
    other_seed = run(tmp_path / "c", *resume, "fit=false", "seed=5")
    given = run(tmp_path / "d", *demo, f"weights={tmp_path / 'a'}", "fit=false")
    assert [*longer["repeat"]] == [*other_seed["repeat"]] == [*given["repeat"]] == ["test"]
    assert "No single command repeats the training" in page_of(tmp_path / "b")


@pytest.mark.slow
def test_weights_from_the_environment_and_a_test_of_best_ckpt_are_repeated(
    demo, trained, tmp_path, monkeypatch
):
    monkeypatch.setenv("MY_WEIGHTS", str(trained))
    folder = tmp_path / "run"
    first = run(folder, *demo, "weights=${oc.env:MY_WEIGHTS}", "trainer.max_steps=1")
    assert str(trained) not in str(first["repeat"])
    for what in ("test", "training"):
        assert outcome(repeated(folder, what)) == outcome(first)

    best = checkpoint_of(folder) | {"state_dict": checkpoint_of(trained)["state_dict"]}
    torch.save(best, folder / "checkpoints/best.ckpt")
    tested = run(folder, f"resume={folder}/checkpoints/best.ckpt", "fit=false", "weights=null")
    assert outcome(repeated(folder, "test")) == outcome(tested) != outcome(first)


@pytest.mark.slow
def test_a_hardening_is_repeated(tmp_path):
    command = ["experiment=harden", "model=python", "model.factory=tests.tiny.Tiny", "logger=[]"]
    command += ["model.class_names=[red,green]", "trainer.max_steps=2", "bootstrap.resamples=20"]
    for name, numbers in {"train": range(4), "test": range(20, 22)}.items():
        write_pictures(Path(name), numbers)
        key = f"datamodule.{name}_dataset"
        command += [f"{key}.root={name}", f"{key}.annFile={name}/annotations.json"]
    first = run(tmp_path / "run", *command, "attack.standard.max_gradients=3")
    assert outcome(repeated(tmp_path / "run", "test")) == outcome(first)
    again = repeated(tmp_path / "run", "training")
    assert (outcome(again), again["hardening"]) == (outcome(first), first["hardening"])


@pytest.mark.slow
def test_each_attack_has_its_seconds_unless_the_journal_helped(evaluate, tmp_path):
    command = *evaluate, "attack=[fgsm,universal_patch]", "attack.universal_patch.steps=2"
    first = run(tmp_path / "a", *command)
    assert first["attack_seconds"].keys() == first["attacks"].keys()
    total = sum(first["attack_seconds"].values())
    assert 0.5 < total / first["time_budget_seconds"]["attack"] < 1  # the rest is the probe's
    assert "fgsm took" in page_of(tmp_path / "a")

    # Only the fit of the one is left, and one image of the other.
    for file in (tmp_path / "a/journal").glob("*/*/*.jsonl"):
        name, lines = file.parts[-3], file.read_text().splitlines(keepends=True)
        file.write_text("".join(lines[: {"universal_patch": 0, "fgsm": 1}.get(name)]))
    more = "attack=[fgsm,universal_patch,noise]", "attack.universal_patch.steps=2"
    second = run(tmp_path / "b", f"resume={tmp_path / 'a'}", "fit=false", *more)
    assert second["recalled"] == {"clean": 3, "fgsm": 1}
    assert [*second["attack_seconds"]] == ["noise"]


@pytest.mark.slow
def test_a_slow_attack_costs_no_other_that_shares_its_passes(detector, dataset, monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("mart.runtime.stopwatch.time", clock)

    class Slow(mart.attacks.Stepper):
        def __init__(self, *arguments, **settings):
            clock.now += 1  # while the other image still waits for a pass of the quick attack
            super().__init__(*arguments, **settings)

    attacks = {
        "quick": mart.attacks.noise(eps=2),
        "slow": mart.attacks.pgd(eps=2, steps=1, stepper=Slow),
    }
    results = mart.evaluate(detector, dataset, attacks, batch_size=2, resamples=0)
    assert results.content["attack_seconds"] == {"quick": 0, "slow": len(dataset)}
