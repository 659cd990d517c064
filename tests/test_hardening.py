"""`experiment=harden`: its three stages, its refusals, and how it goes on after a kill."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import mart
from mart.__main__ import main
from mart.evaluation.scoreboard import Scoreboard
from mart.export import main as export
from mart.models import LitModular
from mart.report.__main__ import main as report
from mart.storage.checkpoints import tensors_sha256
from tests import families
from tests.helpers import (
    CHECKOUT,
    checkpoint_of,
    files_in,
    finish,
    free_port,
    pixels,
    refusal,
    results_of,
    run,
    start,
)
from tests.tiny import Tiny, write_pictures

MODEL = ("model=python", "model.factory=tests.tiny.Tiny", "model.class_names=[red,green]")
SHORT = ("trainer.max_steps=8", "bootstrap.resamples=20", "logger=[]")
FEW_GRADIENTS = "attack.standard.max_gradients=3"
PATCH = ("harden.threat=patch", "harden.size=0.4", "attack.standard_patch.max_gradients=8")
TRUST = "trust_code=true"


def split(name, folder):
    key = f"datamodule.{name}_dataset"
    return f"{key}.root={folder}", f"{key}.annFile={folder / 'annotations.json'}"


@pytest.fixture(autouse=True)
def with_less_drawing(monkeypatch):
    """Three whole reports would take longer than the hardening. The fixture `hardened` has them."""
    monkeypatch.setattr("mart.assembly.hardening.sequence.write_report", lambda _: None)
    monkeypatch.setattr("mart.report.charts.inline_svg", lambda *_: "")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name, numbers in {"train": range(8), "val": range(10, 13), "test": range(20, 24)}.items():
        write_pictures(folder / name, numbers)
    return folder


@pytest.fixture(scope="module")
def without_val(data):
    splits = *split("train", data / "train"), *split("test", data / "test")
    return "experiment=harden", *MODEL, *SHORT, *splits


@pytest.fixture(scope="module")
def command(data, without_val):
    quick = FEW_GRADIENTS, "val_attack.pgd.steps=1"
    return *without_val, *split("val", data / "val"), *quick, "model.hardening_lr=0.003"


@pytest.fixture(scope="module")
def hardened(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hardened")
    run(folder, *command)
    return folder


@pytest.fixture
def copied(hardened, tmp_path):
    return shutil.copytree(hardened, tmp_path / "copied")


def recipe_of(folder):
    return results_of(folder)["weights"]["recipe"][-1]["settings"]


def outcome_of(folder):
    results = results_of(folder)
    return results["weights"]["sha256"], results["hardening"]


def test_the_tested_weights_are_the_stored_and_the_exported_ones(hardened, tmp_path):
    tested = results_of(hardened)["weights"]["sha256"]
    assert tested != results_of(hardened / "before")["weights"]["sha256"]
    assert results_of(hardened / "before")["weights"]["sha256"] == tensors_sha256(
        Tiny().state_dict()
    )
    assert tensors_sha256(torch.load(hardened / "hardened.pth")) == tested
    loaded = mart.load_detector(hardened, trust_code=True)
    assert tensors_sha256(loaded.network.state_dict()) == tested
    assert export([str(hardened), str(tmp_path / "again.pth"), TRUST]) == 0
    assert tensors_sha256(torch.load(tmp_path / "again.pth")) == tested
    recipe = recipe_of(hardened)
    assert (recipe["train_attack.fgsm.eps"], recipe["val_attack.pgd.eps"]) == (4, 4)
    assert (recipe["model.optimizer.name"], recipe["model.optimizer.lr"]) == ("muon", 0.003)


def test_the_comparison_is_that_of_mart_report_and_reaches_the_page(copied, capsys):
    stored = results_of(copied)["hardening"]
    (change,) = (c for c in stored["changes"] if (c["attack"], c["key"]) == ("standard", "map"))
    assert change["before"] == results_of(copied / "before")["metrics"]["test_metrics/standard/map"]
    assert change["after"] == results_of(copied)["metrics"]["test_metrics/standard/map"]
    interval = "{:+.3f} to {:+.3f}".format(*change["interval"])
    assert report([str(copied), "--baseline", str(copied / "before")]) == 0
    assert f"{change['difference']:+.3f} ({interval}" in capsys.readouterr().out
    (copied / "report.html").unlink()
    assert report([str(copied)]) == 0
    page = (copied / "report.html").read_text()
    assert interval in page
    assert all((copied / stage / "report.html").is_file() for stage in ("before", "training"))
    assert stored["failure_signs"]  # eight steps are too few
    assert all(sign in page for sign in stored["failure_signs"])
    assert interval in repr(mart.Results.load(copied))


@pytest.mark.slow
@pytest.mark.parametrize(("figures", "step"), [([0.1, 0.4, 0.2, 0.3], 4), ([0, 0, 0, 0], 8)])
def test_attacked_validation_chooses_the_weights(figures, step, command, tmp_path, monkeypatch):
    close, figures = Scoreboard.close, iter(figures)

    def with_given_figure(board):
        scores = close(board)
        if board.stage == "validation":
            scores["validation_metrics/pgd/map"] = float(next(figures))
        return scores

    monkeypatch.setattr(Scoreboard, "close", with_given_figure)
    results = run(tmp_path, *command)
    assert next(figures, None) is None
    kept = checkpoint_of(tmp_path / "training", "best" if step == 4 else "last")
    assert results["weights"]["step"] == kept["global_step"] == step
    assert results["weights"]["recipe"][-1]["last_step"] == step
    exported = torch.load(tmp_path / "hardened.pth")
    assert tensors_sha256(exported) == tensors_sha256(kept["state_dict"])


@pytest.mark.parametrize("val", [None, "test"])
def test_the_test_split_never_chooses(val, data, without_val, tmp_path):
    results = run(tmp_path, *without_val, FEW_GRADIENTS, *(split("val", data / val) if val else ()))
    assert results["weights"]["step"] == 8
    assert "the last ones were kept" in results["hardening"]["notes"][0]
    assert not [key for key in results["metrics"] if key.startswith("validation")]


def test_test_pictures_leave_the_training_and_the_validation(command, tmp_path):
    train, _ = write_pictures(tmp_path / "train", [0, 1, 2, 20])
    val, _ = write_pictures(tmp_path / "val", [10, 11, 21])
    run(tmp_path / "run", *command, *split("train", train), *split("val", val))
    used = results_of(tmp_path / "run" / "training")["data"]
    assert (used["train"]["images"], used["val"]["images"]) == (3, 2)


@pytest.mark.slow
def test_the_users_own_choices_count(without_val, tmp_path, capsys):
    own = "train_attack=pgd", "train_attack.pgd.steps=2", "attack=[standard,pgd,noise]"
    own += "attack.pgd.eps=6", "threshold=0.3", "defense=bit_depth", "harden.eps=2"
    results = run(tmp_path, *without_val, FEW_GRADIENTS, *own)
    recipe = recipe_of(tmp_path)
    assert (recipe["train_attack.pgd.eps"], recipe["train_attack.pgd.steps"]) == (2, 2)
    assert "train_attack.fgsm.eps" not in recipe
    for each in results, results_of(tmp_path / "before"):
        budgets = {name: attack["threat"]["eps"] for name, attack in each["attacks"].items()}
        assert budgets == {"standard": 2, "fgsm": 2, "pgd": 6, "noise_eps2": 2, "noise_eps6": 6}
        assert each["threshold"] == 0.3
    assert "is not in the exported file" in capsys.readouterr().out


@pytest.mark.slow
def test_a_patch_is_fitted_anew(data, without_val, tmp_path):
    further = "harden.classes=[red]", "model.optimizer.lr=0.02", *split("val", data / "val")
    results = run(tmp_path, *without_val, *PATCH, *further)
    recipe = recipe_of(tmp_path)
    assert recipe["train_attack.stickers.classes"] == ["red"]
    assert recipe["train_attack.stickers.size"] == 0.4
    assert results["recalled_outcomes"] == 0
    assert results["attacks"]["standard_patch"]["threat"]["patch"]["gradients"] == 8
    picture = "attacks/standard_patch/picture.png"
    assert (pixels(tmp_path / picture) != pixels(tmp_path / "before" / picture)).any()
    assert "validation_metrics/stickers/recall" in results["hardening"]["notes"][0]
    rows = {(each["attack"], each["key"]) for each in results["hardening"]["changes"]}
    assert {("standard_patch", "lost_rate"), ("standard_patch/grey", "lost_rate")} <= rows


class Frozen(Tiny):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)


MISTAKES = {
    "model=small_faster_rcnn": "needs a trained detector",
    "model.factory=tests.test_hardening.Frozen": "no weight that learns.\n",
    "datamodule.train_dataset.annFile=null": "Set datamodule.train_dataset.annFile=.",
    "datamodule.test_dataset.annFile=null": "Set datamodule.test_dataset.annFile=.",
    "harden.eps=0": "harden.eps=0 must be one number above 0",
    "harden.eps=[2,4]": "-m harden.eps=",
    "harden.eps=0.03": "harden.eps=0.03",
    "harden.threat=fog": "Choose from: linf, patch",
    "harden.size=0.3": "harden.size is no setting",
    "+harden.size=0.3": "harden.size doesn't fit harden.threat=linf",
    "harden.threat=patch harden.eps=4": "harden.eps is no setting",
    "harden.threat=patch harden.classes=[blue]": "blue",
    "harden.threat=patch attack.standard_patch.file=old.png": "by an old patch",
    "attack.standard.eps=8": "differs from harden.eps=4",
    "train_attack=null": "Choose a train_attack=",
    "val_attack=pgd": "needs a validation split",
    "trainer.max_steps=0": "hardens nothing",
    "model.optimizer.name=lion": "model.optimizer.name=lion",
    "optimized_metric=test_metrics/pgd/map": "is no figure",
    "datamodule.test_dataset.unlabelled=true": "could not be compared",
    "fit=false": "resume=RUN fit=false",
    "test=false": "datamodule.test_dataset.limit",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_refused_before_any_work(mistake, without_val, tmp_path, capsys):
    words = [each for each in without_val if not (mistake.startswith("model=") and each in MODEL)]
    assert MISTAKES[mistake] in refusal(capsys, tmp_path / "run", *words, *mistake.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_refused_command_leaves_its_folder_free(command, tmp_path, capsys):
    assert "trainer.no_such" in refusal(capsys, tmp_path, *command, "+trainer.no_such=1")
    assert "logger.mine" in refusal(capsys, tmp_path, *command, "+logger.mine._target_=no.Such")
    assert not (tmp_path / "before" / "journal").exists()
    assert "hardening" in run(tmp_path, *command)


def test_training_on_the_test_pictures_alone_is_refused(data, command, tmp_path, capsys):
    copy = shutil.copytree(data / "test", tmp_path / "copy")
    assert "nothing is left" in refusal(capsys, tmp_path / "run", *command, *split("train", copy))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "name",
    [
        *("hardened.pth", "results.json", ".hydra/config.yaml", "checkpoints/last.ckpt"),
        *("before", "before/report.html", "training/checkpoints/last.ckpt"),
    ],
)
def test_a_file_of_the_users_is_left_alone(name, command, tmp_path, capsys):
    folder = tmp_path / "run"
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text("mine")
    assert str(folder) in refusal(capsys, folder, *command, "resume=auto")
    assert files_in(folder) == {name: b"mine"}


def kill_in(stage, monkeypatch):
    """Send SIGTERM in the fifth training step, or once a test has scored its second image."""
    add, step, tests = Scoreboard.add, LitModular.training_step, []

    def adding(board, name, target, outcome):
        add(board, name, target, outcome)
        if board.stage == "test" and name == "fgsm" and target["index"] == 1:
            tests.append(board)
            if len(tests) == {"before": 1, "after": 2}.get(stage):
                signal.raise_signal(signal.SIGTERM)

    def stepping(model, batch, index):
        if stage == "training" and model.global_step == 4:
            signal.raise_signal(signal.SIGTERM)
        return step(model, batch, index)

    monkeypatch.setattr(Scoreboard, "add", adding)
    monkeypatch.setattr(LitModular, "training_step", stepping)


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("stage", ["before", "training", "after"])
def test_a_killed_run_goes_on(stage, in_place, command, hardened, tmp_path, monkeypatch, capsys):
    killed = tmp_path / "killed"
    with monkeypatch.context() as patches:
        kill_in(stage, patches)
        assert main([*command, "resume=auto", f"hydra.run.dir={killed}"]) == 143
    assert not (killed / "results.json").exists()
    assert (killed / "checkpoints").exists() == (stage == "after")
    left, folder = files_in(killed), killed if in_place else tmp_path / "resumed"
    capsys.readouterr()

    run(folder, *((*command, "resume=auto") if in_place else (f"resume={killed}", TRUST)))
    assert outcome_of(folder) == outcome_of(hardened)
    printed = capsys.readouterr().out
    assert printed.count("is finished already") == ["before", "training", "after"].index(stage)
    assert ("Training goes on from step 5" in printed) == (stage == "training")
    assert bool(results_of(folder)["recalled_outcomes"]) == (stage == "after")
    assert bool(results_of(folder / "before")["recalled_outcomes"]) == (stage == "before")
    assert in_place or files_in(killed) == left


@pytest.mark.slow
def test_an_unfinished_run_passes_for_no_other(data, command, tmp_path, monkeypatch, capsys):
    killed = tmp_path / "killed"
    with monkeypatch.context() as patches:
        kill_in("training", patches)
        assert main([*command, f"hydra.run.dir={killed}"]) == 143
    left = files_in(killed)
    again = f"resume={killed}", TRUST
    assert "no hardened weights yet" in refusal(capsys, tmp_path / "new", *again, "fit=false")
    assert "harden.eps=4, and" in refusal(capsys, tmp_path / "new", *again, "harden.eps=2")
    assert "threat" in refusal(capsys, tmp_path / "new", *again, "harden.threat=patch")
    assert "harden.eps=4, and" in refusal(capsys, killed, *command, "resume=auto", "harden.eps=2")
    assert "already holds a run" in refusal(capsys, killed, *command)
    ordinary = "experiment=custom", "fit=false", *MODEL, *split("test", data / "test")
    assert "holds a hardening" in refusal(capsys, killed, *ordinary)
    assert "model.factory" in refusal(capsys, tmp_path / "new", f"resume={killed}")
    assert report([str(killed), "--at-least", "map=0"]) == 3
    assert export([str(killed), str(tmp_path / "early.pth"), TRUST]) == 2
    assert f"The hardening in {killed} is unfinished" in capsys.readouterr().err
    assert files_in(killed) == left
    assert not (tmp_path / "new").exists()


def test_the_hardened_weights_are_tested_again_as_any_runs(hardened, tmp_path, capsys):
    mistake = f"resume={hardened}", TRUST, "fit=false", "harden.eps=2"
    assert "only tests its weights" in refusal(capsys, tmp_path, *mistake)
    results = run(tmp_path, f"resume={hardened}", TRUST, "fit=false", "attack=pgd")
    assert results["weights"]["sha256"] == results_of(hardened)["weights"]["sha256"]
    assert list(results["attacks"]) == ["pgd"]
    assert "hardening" not in results
    assert not (tmp_path / "training").exists()


@pytest.mark.slow
def test_another_threshold_tests_both_again_and_trains_nothing(copied, tmp_path, capsys):
    shutil.rmtree(copied / ".hydra")  # as when the folder was sent
    folder, again = tmp_path / "new", (f"resume={copied}", TRUST)
    results = run(folder, *again, "threshold=0.2", "attack=noise")
    assert results["weights"]["sha256"] == results_of(copied)["weights"]["sha256"]
    for each in results, results_of(folder / "before"):
        assert (each["threshold"], list(each["attacks"])) == (0.2, ["standard", "fgsm", "noise"])
    assert "change no weight" in refusal(capsys, tmp_path / "no", *again, "model.hardening_lr=0.1")
    assert not (tmp_path / "no").exists()


@pytest.mark.slow
def test_a_longer_training_sets_the_first_outcome_aside(command, hardened, copied, monkeypatch):
    longer = *command, "resume=auto", "trainer.max_steps=12"
    with monkeypatch.context() as patches:
        patches.setattr(LitModular, "on_train_end", lambda _: signal.raise_signal(signal.SIGTERM))
        assert main([*longer, f"hydra.run.dir={copied}"]) == 143
    for name in "results.json", "hardened.pth", "checkpoints/last.ckpt":
        assert not (copied / name).exists()
        assert (copied / "earlier/1" / name).read_bytes() == (hardened / name).read_bytes()
    results = run(copied, *longer)
    assert checkpoint_of(copied / "training")["global_step"] == 12
    assert tensors_sha256(torch.load(copied / "hardened.pth")) == results["weights"]["sha256"]


@pytest.mark.slow
def test_slurm_requeues_a_hardening_once(command, hardened, tmp_path, monkeypatch):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path / "calls"}\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(LitModular, "on_train_end", lambda _: signal.raise_signal(signal.SIGUSR1))
    run(tmp_path / "run", *command, "resume=auto")
    assert (tmp_path / "calls").read_text() == "requeue 7\n"
    assert outcome_of(tmp_path / "run") == outcome_of(hardened)


@pytest.mark.slow
def test_a_sweep_hardens_against_each_budget(command, tmp_path):
    assert main(["-m", *command, "harden.eps=2,6", f"hydra.sweep.dir={tmp_path}"]) == 0
    assert [recipe_of(tmp_path / job)["train_attack.fgsm.eps"] for job in "01"] == [2, 6]


def test_an_attack_that_is_chosen_again_takes_the_budget(without_val, tmp_path, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(Scoreboard, "add", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert main([*without_val, *PATCH, f"hydra.run.dir={tmp_path}"]) == 143
    jobs = []
    monkeypatch.setattr("mart.cli.application.launch", jobs.append)
    assert main([f"resume={tmp_path}", TRUST, "train_attack=stickers"]) == 0
    assert main([*without_val, "train_attack=noise", "attack=pgd_l2", "harden.eps=2"]) == 0
    stickers, noise = (job.config["train_attack"] for job in jobs)
    assert (stickers["stickers"]["size"], noise["noise"]["eps"]) == (0.4, 2)
    assert jobs[1].config["attack"]["pgd_l2"]["eps"] != 2


def test_the_settings_are_printed_without_torch():
    code = "import sys; from mart.__main__ import main; "
    code += "main(['experiment=harden', 'harden.threat=patch', '--cfg', 'job']); "
    code += "assert 'torch' not in sys.modules"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=CHECKOUT)
    assert list(yaml.safe_load(printed)["attack"]) == ["standard_patch"]


@pytest.mark.slow
@pytest.mark.parametrize("by_torchrun", [False, True])
def test_two_ranks_harden_together(by_torchrun, command, hardened, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    process = start(
        *(*command, "trainer=ddp_sim", f"paths.log_dir={tmp_path}"),
        cwd=Path.cwd(),
        launcher=launcher if by_torchrun else (),
    )
    assert finish(process).count("Hardened detector:") == 1
    (folder,) = tmp_path.glob("harden/runs/*")
    results = results_of(folder)
    assert results["ranks"] == 2
    assert results_of(folder / "before")["metrics"] == results_of(hardened / "before")["metrics"]
    assert tensors_sha256(torch.load(folder / "hardened.pth")) == results["weights"]["sha256"]


@pytest.mark.slow
def test_a_batch_that_the_ranks_cannot_divide_is_refused(command, tmp_path, capsys):
    mistake = "trainer=ddp_sim", "datamodule.ims_per_batch=3"
    assert "can't be divided" in refusal(capsys, tmp_path / "run", *command, *mistake)
    assert not (tmp_path / "run" / "before").exists()


@pytest.fixture
def best_pt(data):
    """The files of docs/hardening.md, in the working folder."""
    model = families.yolo_model("yolov8n", classes=2, scales={"n": [0.1, 0.0625, 256]})
    model.names = {0: "red", 1: "green"}
    families.save_as_its_trainer(model, "best.pt")
    Path("images").mkdir()
    for name in "train", "val", "test":
        Path("images", name).symlink_to(data / name)
        Path(f"{name}.json").symlink_to(data / name / "annotations.json")
    for name, number in {"train": 0, "val": 10}.items():
        folder, _ = write_pictures(Path("yolo", name), [number])
        (folder / f"{number}.txt").write_text("0 0.5 0.5 0.25 0.25\n")
    Path("data.yaml").write_text("train: yolo/train\nval: yolo/val\nnames: [red, green]\n")


@pytest.mark.slow
def test_the_manual_leads_from_best_pt_to_a_hardened_one(best_pt):
    ultralytics = pytest.importorskip("ultralytics")
    page = (CHECKOUT / "docs/hardening.md").read_text().replace("\\\n", " ")
    first, *others = map(shlex.split, re.findall(r"^python -m (mart.+)", page, re.M))
    given = Path("best.pt").read_bytes()
    quick = "trainer.max_steps=1", "bootstrap.resamples=0", "logger=[]"
    one_gradient = "attack.standard.max_gradients=1"
    assert main([*first[1:], *quick, one_gradient, "val_attack.pgd.steps=1"]) == 0
    (exported,) = re.findall(r'YOLO\("(.+?)"\)', page)
    model = ultralytics.YOLO(exported)
    assert model.names == {0: "red", 1: "green"}
    weights = model.model.state_dict()
    tested = checkpoint_of(Path(exported).parent)["state_dict"]
    assert tensors_sha256(weights) == tensors_sha256(tested)
    assert tensors_sha256(weights) != results_of(Path("RUN/before"))["weights"]["sha256"]
    assert Path("best.pt").read_bytes() == given
    shutil.copy(exported, "best.pt")

    for module, *words in others:
        if module == "mart.report":
            assert report(words) in (0, 3)
        elif "harden.threat=patch" in words:
            short = *quick, "harden.classes=[red]", "harden.size=0.4"
            assert main([*words, *short, "attack.standard_patch.max_gradients=4"]) == 0
        elif "experiment=harden" in words:
            assert main([*words, *quick, one_gradient]) == 0
        elif "attack=pgd_l2" in words:
            assert main([*words, "attack.pgd_l2.steps=1"]) == 0
        else:
            assert main(words) == 0


@pytest.mark.slow
def test_data_with_other_classes_is_refused(best_pt, data, tmp_path, capsys):
    other = shutil.copytree(data / "train", tmp_path / "other")
    annotations = other / "annotations.json"
    annotations.write_text(annotations.read_text().replace("green", "blue"))
    splits = *split("train", other), *split("test", data / "test")
    message = refusal(capsys, tmp_path / "run", "experiment=harden", "weights=best.pt", *splits)
    assert "Hardening keeps the detector's head" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["folder", "checkpoint", "state dict"])
def test_any_form_of_weights_is_hardened(form, trained, scenes, tmp_path, monkeypatch):
    weights = {"folder": trained, "checkpoint": trained / "checkpoints/last.ckpt"}.get(form)
    own = ["model.optimizer.lr=0.0002"]
    if form == "state dict":
        torch.save(checkpoint_of(trained)["state_dict"], weights := tmp_path / "bare.pth")
        own += ["model.min_size=96", "model.max_size=128"]
    data = "datamodule=carla", f"paths.data_dir={scenes}", "datamodule.val_dataset.limit=1"
    short = "trainer.max_steps=2", "attack.standard.max_gradients=1", "bootstrap.resamples=0"
    killed = tmp_path / "killed"
    words = ["experiment=harden", f"weights={weights}", *data, *short, *own]
    with monkeypatch.context() as patches:  # so that the training begins after a resume
        kill_in("before", patches)
        assert main([*words, f"hydra.run.dir={killed}"]) == 143
    results = run(tmp_path / "run", f"resume={killed}")
    before = results_of(tmp_path / "run/before")
    clean = results_of(trained)["metrics"]["test_metrics/map"]
    assert before["metrics"]["test_metrics/map"] == pytest.approx(clean)
    assert recipe_of(tmp_path / "run")["model.optimizer.lr"] == 0.0002
    assert recipe_of(tmp_path / "run")["model.trainable_backbone_layers"] == 5
    detector = mart.load_detector(tmp_path / "run")
    assert tensors_sha256(detector.network.state_dict()) == results["weights"]["sha256"]
    assert (
        run(tmp_path / "again", f"resume={tmp_path / 'run'}")["weights"]["sha256"]
        == (results["weights"]["sha256"])
    )


@pytest.mark.slow
def test_a_crowded_training_picture_raises_the_limit_of_both_tests(trained, scenes, tmp_path):
    annotations = scenes / "carla_over_obj_det/train/kwcoco_annotations.json"
    content = json.loads(annotations.read_text())
    content["annotations"] += [
        content["annotations"][0] | {"id": 10**6 + at, "bbox": [at % 100, at // 100, 8, 8]}
        for at in range(120)
    ]
    (tmp_path / "crowded.json").write_text(json.dumps(content))
    data = "datamodule=carla", f"paths.data_dir={scenes}", "+trainer.limit_val_batches=0"
    data += (f"datamodule.train_dataset.annFile={tmp_path / 'crowded.json'}",)
    short = "trainer.max_steps=1", "attack.standard.max_gradients=1", "bootstrap.resamples=0"
    results = run(tmp_path / "run", "experiment=harden", f"weights={trained}", *data, *short)
    assert (
        results["detection_limit"] == results_of(tmp_path / "run/before")["detection_limit"] > 100
    )
