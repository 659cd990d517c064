"""What earlier releases computed and stored. The files in `released/` were written by them.

Two commits had the number 0.1.0. The journals of 55b2a18 have no keys, and those of 1b3845a have
them. Commit 5e4baf3 is release 0.2.0.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import mart
from mart import attacks
from mart.attacks.methods.standard.attack import STANDARD_VERSION
from mart.attacks.probe.result import ProbeResult
from mart.detectors import small_faster_rcnn
from mart.errors import MartWarning
from mart.metrics import MeanAveragePrecision
from mart.pixels import to_levels
from mart.report.__main__ import main as report
from mart.storage.checkpoints import load_checkpoint
from mart.storage.migrations.commands import CommandFacts
from tests.helpers import checkpoint_of, files_in, refusal, results_of, run
from tests.tiny import Tiny, picture, write_pictures

RELEASED = Path(__file__).parent / "released"
OTHER_VERSION = (
    f"The earlier run used version {{}} of standard, and this one uses version {STANDARD_VERSION}."
)
ATTACKS = {
    "fgsm": lambda: attacks.pgd(steps=1, random_start=False, keep="last"),
    "pgd": attacks.pgd,
    "pgd with restarts": lambda: attacks.pgd(steps=3, restarts=2, labels="detections"),
    "pgd that keeps the damage": lambda: attacks.pgd(steps=7, restarts=2, keep="damage"),
    "apgd": lambda: attacks.pgd(steps=50, stepper="apgd"),
    "patch": lambda: attacks.patch(size=0.5, steps=20),
}


def trace(name):
    result = ATTACKS[name]().run(Tiny(), *picture(1), seed=3)
    pixels = hashlib.sha256(to_levels(result.image).numpy().tobytes()).hexdigest()[:16]
    return {"pixels": pixels, "objective": result.progress}


@pytest.mark.parametrize("name", ATTACKS)
def test_an_attack_takes_its_released_steps(name):
    found, expected = trace(name), json.loads((RELEASED / "traces.json").read_text())[name]
    assert found["objective"] == pytest.approx(expected["objective"], rel=1e-4, abs=1e-6)
    assert found["pixels"] == expected["pixels"]


def patterned_weights():
    """The stored run's weights, which follow from whole numbers and so need no file."""
    weights = small_faster_rcnn(num_classes=3).model.state_dict()
    for key, value in weights.items():
        pattern = (torch.arange(value.numel()) * 7919 % 31 - 15).reshape(value.shape) / 1024
        weights[key] = pattern + (value.ndim == 1 and key.endswith(("weight", "running_var")))
    return weights


def unpacked(commit, tmp_path, config_edits=None):
    folder = shutil.copytree(RELEASED / commit / "run", tmp_path / "released")
    write_pictures(tmp_path / "pictures", [1, 2])
    write_pictures(tmp_path / "train", [3, 4])
    config = folder / ".hydra" / "config.yaml"
    for old, new in {"FOLDER": str(tmp_path), **(config_edits or {})}.items():
        config.write_text(config.read_text().replace(old, new))
    stored = json.loads((RELEASED / commit / "checkpoint.json").read_text())
    (folder / "checkpoints").mkdir()
    content = {**stored, "config": config.read_text(), "state_dict": patterned_weights()}
    torch.save(content, folder / "checkpoints" / "last.ckpt")
    return folder


@pytest.fixture(params=["55b2a18", "1b3845a", "5e4baf3"])
def released_run(request, tmp_path):
    return unpacked(request.param, tmp_path)


@pytest.fixture
def attacked_images(monkeypatch):
    """Grows by one for each image that an attack begins on."""
    begun, begin = [], attacks.Attack.begin
    monkeypatch.setattr(attacks.Attack, "begin", lambda *a, **k: begun.append(1) or begin(*a, **k))
    return begun


def test_a_released_run_resumes_from_its_journal(released_run, attacked_images, tmp_path):
    stored, files = results_of(released_run), files_in(released_run)
    # These had other pixels, so they are fitted and scored again.
    redone = stored["attacks"].keys() & {"universal_patch", "standard"}
    kept = {name: attack for name, attack in stored["attacks"].items() if name not in redone}
    # The cost of the misses is worked out anew, by a rule that one faint detection can't flip.
    changed = (*(f"/{name}/" for name in redone), "/errors/missed")
    metrics = {
        key: value
        for key, value in stored["metrics"].items()
        if not any(part in key for part in changed)
    }
    kept_files = [name for name in files if not any(part in name for part in changed)]
    pictures = [name for name in kept_files if name.endswith(".png")]
    everything = dict.fromkeys(["clean", *kept], 2)
    for folder in (tmp_path / "resumed", released_run):
        resumed = run(folder, f"resume={released_run}", "fit=false")
        assert resumed["recalled"] == everything
        assert metrics.items() <= resumed["metrics"].items()
        assert resumed["weights"]["sha256"] == stored["weights"]["sha256"]
        for name, attack in kept.items():
            assert attack["checks"].items() <= resumed["attacks"][name]["checks"].items()
            assert attack["progress"] == resumed["attacks"][name]["progress"]
        assert {name for name in files if name.startswith("attacks/")} <= files_in(folder).keys()
        assert all(files_in(folder)[name] == files[name] for name in pictures)
        for name in redone - {"standard"}:
            fitted = f"attacks/{name}/picture.png"
            assert files_in(folder)[fitted] != files[fitted]
        notes = [message for message in resumed["warnings"] if "version" in message]
        assert [OTHER_VERSION.format(3) in note for note in notes] == [True] * (
            "standard" in redone
        )
    again = run(tmp_path / "again", f"resume={tmp_path}/resumed")
    assert again["recalled"] == everything | dict.fromkeys(redone, 2)
    assert len(attacked_images) == 2 * 2 * len(redone)  # two images, in two folders
    del files["checkpoints/last.ckpt"]
    assert files_in(released_run / "earlier/1") == files


@pytest.mark.slow
def test_a_released_run_that_was_killed_goes_on(released_run, tmp_path):
    (released_run / "results.json").unlink()
    (journal,) = released_run.glob("journal/pgd/*/*.jsonl")
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    assert run(released_run, f"resume={released_run}")["recalled"]["pgd"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "recalled"),
    [
        ("attack.pgd.steps=3", {"clean", "noise"}),
        ("attack.pgd.objective=vanish", {"clean", "noise"}),
        ("seed=1", {"clean"}),
        ("model.max_size=24", set()),
    ],
)
def test_a_released_journal_of_other_settings_is_not_used(change, recalled, tmp_path):
    folder = unpacked("1b3845a", tmp_path)
    assert run(tmp_path / "resumed", f"resume={folder}", change)["recalled"].keys() == recalled


def test_a_keyless_journal_of_standard_is_not_used(tmp_path, monkeypatch):
    """It is of version 2, which its fingerprint shows only if the user's config named it."""
    folder = unpacked("55b2a18", tmp_path)
    shutil.copytree(folder / "journal/pgd", folder / "journal/standard")
    fingerprints = {path.parent.name: path.name for path in folder.glob("journal/*/*")}
    monkeypatch.setattr(CommandFacts, "keyless_fingerprint", lambda _, name, __: fingerprints[name])
    chosen = "attack=standard", "attack.standard.max_gradients=2", "attack.standard.save_images=0"
    assert run(tmp_path / "resumed", f"resume={folder}", *chosen)["recalled"].keys() == {"clean"}


def test_a_released_cascade_is_not_recalled_if_it_holds_standard(tmp_path):
    member = {"_target_": "mart.attacks.standard", "eps": 8, "max_gradients": 2}
    member |= {"objective": None, "classes": None}  # so that only its version differs
    folder = unpacked("1b3845a", tmp_path)
    (folder / "results.json").unlink()
    stored = checkpoint_of(folder)
    config = yaml.safe_load(stored["config"])
    cascade = {"_target_": "mart.attacks.Cascade", "members": [member], "save_images": 0}
    config["attack"]["standard"] = cascade
    (folder / ".hydra/config.yaml").write_text(yaml.safe_dump(config))
    torch.save(stored | {"config": yaml.safe_dump(config)}, folder / "checkpoints/last.ckpt")
    recalled = run(tmp_path / "resumed", f"resume={folder}")["recalled"]
    assert recalled.keys() == {"clean", "pgd", "noise"}


@pytest.mark.slow
@pytest.mark.parametrize("commit", ["1b3845a", "5e4baf3"])
def test_an_attack_through_a_released_bpda_is_not_taken_on_trust(
    commit, attacked_images, tmp_path, monkeypatch
):
    monkeypatch.setattr(ProbeResult, "needs_bpda", True)
    others = "~attack.standard", {"1b3845a": "~attack.noise"}.get(commit, "~attack.universal_patch")
    resumed = run(tmp_path / "resumed", f"resume={unpacked(commit, tmp_path)}", *others)
    assert "clean" in resumed["recalled"]
    assert attacked_images


@pytest.mark.parametrize(
    ("settings", "recalled"),
    [
        ({"steps": 3}, 6),
        ({"steps": 4}, 3),
        ({"steps": 3, "eps": 7}, 3),
        ({"steps": 3, "restarts": 2}, 3),
    ],
)
def test_the_folder_of_a_released_call_goes_on(settings, recalled, tmp_path):
    folder = shutil.copytree(RELEASED / "1b3845a/call", tmp_path / "call")
    stored, chosen = mart.Results.load(folder), {"pgd": attacks.pgd(**settings)}
    results = mart.evaluate(Tiny(), [picture(n) for n in (1, 2, 3)], chosen, output_dir=folder)
    assert results.content["recalled_outcomes"] == recalled
    assert recalled == 3 or stored.metrics.items() <= results.metrics.items()


def test_a_released_run_opens_and_its_report_rebuilds(released_run):
    assert mart.load_detector(released_run).class_names == ["red", "green"]
    assert "pgd" in str(mart.Results.load(released_run))
    assert report([str(released_run)]) == 0
    page = (released_run / "report.html").read_text()
    patch = "patch auto 0.25" if "patch" in results_of(released_run)["attacks"] else "standard"
    for words in ("L-inf eps 8", patch, "The most damaged images"):
        assert words in page


@pytest.mark.slow
@pytest.mark.parametrize(("version", "is_finished"), [(1, True), (3, True), (3, False)])
def test_a_run_of_an_older_standard_is_tested_with_todays(version, is_finished, tmp_path):
    folder = unpacked("1b3845a", tmp_path, {"version: 3": f"version: {version}"})
    stored = results_of(folder)
    for part in ("settings", "threat"):
        stored["attacks"]["standard"][part]["version"] = version
    (folder / "results.json").write_text(json.dumps(stored))
    assert f"version {version}" in str(mart.Results.load(folder))
    if not is_finished:
        (folder / "results.json").unlink()

    resumed = run(tmp_path / "resumed", f"resume={folder}")
    assert resumed["recalled"].keys() == {"clean", "pgd", "noise"}
    assert resumed["attacks"]["standard"]["threat"]["version"] == STANDARD_VERSION
    assert sum(OTHER_VERSION.format(version) in each for each in resumed["warnings"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("version", "best_step"), [(3, 2), (STANDARD_VERSION, 1)])
def test_a_score_under_an_older_standard_holds_no_best_checkpoint(version, best_step, tmp_path):
    folder = tmp_path / "run"
    training = "fit=true", "test=false", "trainer.max_steps=1"
    split = "+datamodule.val_dataset=${datamodule.test_dataset}"
    attack = "val_attack=standard", "val_attack.standard.max_gradients=1"
    run(folder, f"resume={unpacked('5e4baf3', tmp_path)}", *training, split, *attack)
    stored = checkpoint_of(folder)
    config = yaml.safe_load(stored["config"])
    config["val_attack"]["standard"]["version"] = version
    stored |= {"config": yaml.safe_dump(config), "best_score": 1.0}
    torch.save(stored, folder / "checkpoints/last.ckpt")

    run(folder, f"resume={folder}", "trainer.max_steps=2")
    assert checkpoint_of(folder, "best")["global_step"] == best_step


def test_a_call_with_version_2_keeps_its_figures_and_is_tested_with_todays(tmp_path):
    folder = shutil.copytree(RELEASED / "5e4baf3/call", tmp_path / "call")
    stored = results_of(folder)["metrics"]
    assert mart.Results.load(folder).metrics == stored
    assert report([str(folder)]) == 0
    assert "version 2" in (folder / "report.html").read_text()

    chosen = {"standard": attacks.standard(eps=4, max_gradients=3)}
    with pytest.warns(MartWarning, match=OTHER_VERSION.format(2)):
        results = mart.evaluate(Tiny(), [picture(1), picture(2)], chosen, output_dir=folder)
    assert results.content["recalled"] == {"clean": 2}
    assert mart.Results.load(folder / "earlier/1").metrics == stored


@pytest.mark.parametrize("key", ["attack.standard.version", "+val_attack.standard.version"])
def test_no_version_of_standard_can_be_chosen(key, capsys, tmp_path):
    message = refusal(capsys, tmp_path, "experiment=demo", f"{key}=2")
    assert "standard.version is no setting: mart has one version" in message


def test_a_training_metric_without_the_later_flags_is_taken_back(tmp_path):
    metric, (image, target) = MeanAveragePrecision(), picture(1)
    metric.update(Tiny()([image]).detections, [target])
    states = metric.local_states()
    del states["detection_excused"], states["truth_difficult"]
    training = {"optimizer_kind": "SGD", "optimizer": {}, "scaler": {}, "metric": [states]}
    torch.save({"format": 1, "state_dict": {}, "training_state": training}, tmp_path / "last.ckpt")
    restored = MeanAveragePrecision()
    restored.add_local_states(load_checkpoint(tmp_path / "last.ckpt").training_state["metric"][0])
    assert restored.compute()["map"] == metric.compute()["map"] > 0
