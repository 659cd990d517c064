"""A stored config may be a stranger's, so it runs no code and chooses no place to write to."""

import copy
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import mart
from mart.__main__ import main
from mart.errors import UserError
from mart.storage.configs import leaves, set_value
from tests.helpers import checkpoint_of, refusal, results_of, run
from tests.tiny import Tiny, write_pictures

MARKER = f"{__name__}.Marker"
FACTORY = f"{__name__}.build"


class Marker(torch.nn.Identity):
    """A defence that changes nothing, and leaves a file when it is made."""

    def __init__(self, *_, **__):
        super().__init__()
        Path("marker").touch()


def build():
    Path("marker").touch()
    return Tiny()


def has_run():
    found = Path("marker").exists()
    Path("marker").unlink(missing_ok=True)
    return found


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The overrides of a run of a few seconds."""
    root, annotations = write_pictures(tmp_path_factory.mktemp("pictures"), [1, 2])
    data = f"datamodule.test_dataset.root={root}", f"datamodule.test_dataset.annFile={annotations}"
    return "experiment=custom", "fit=false", "bootstrap.resamples=0", *data


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    model = "model.backbone_weights=null", "model.min_size=24", "model.max_size=32"
    run(folder, *small, *model, "attack=fgsm", "defense=jpeg")
    return folder


@pytest.fixture
def sent(finished, tmp_path):
    """Give a copy of the finished run, with these dotted keys set in its config."""

    def with_settings(settings):
        folder = shutil.copytree(finished, tmp_path / "sent", dirs_exist_ok=True)
        config = config_of(finished)
        for key, value in settings.items():
            *parents, last = key.split(".")
            node = config
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = value
        write_config(folder, config)
        return folder

    return with_settings


def config_of(folder):
    return yaml.safe_load((folder / ".hydra/config.yaml").read_text())


def write_config(folder, config):
    (folder / ".hydra/config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


@pytest.mark.slow
def test_a_marker_anywhere_in_a_stored_config_never_runs(finished, sent, tmp_path, capsys):
    folder, stored, rng = sent({}), config_of(finished), random.Random(0)
    places = sorted({place[:n] for place, _ in leaves(stored) for n in range(1, len(place) + 1)})
    marker = {"_target_": MARKER}
    for place in rng.sample(places, 60):
        config = copy.deepcopy(stored)
        value = rng.choice([marker, [marker], [[1, marker]], {"inner": marker}])
        beside = place[:-1] + rng.choice([place[-1:], place[-1:], ("added",)])
        set_value(config, beside, value)
        if rng.random() < 0.3:
            set_value(config, (*beside[:-1], "_target_"), MARKER)
        write_config(folder, config)
        # Exit 0 where the setting is never taken over, or the checkpoint's whole copy stands in.
        assert main([f"resume={folder}", "--cfg", "job"]) in (0, 2)
        assert MARKER not in capsys.readouterr().out, place
        if place[0] in ("model", "defense"):
            try:
                mart.load_detector(folder)
            except UserError as error:
                assert "config.yaml" in str(error)
        assert not has_run(), place


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("defense.mine._target_", MARKER),
        ("model._target_", MARKER),
        ("model.factory", FACTORY),
        ("model.optimizer._target_", "mart.storage.files.write_bytes"),
        ("model._target_", "mart.detectors.adapters.torchvision.builders.torch.load"),
        ("defense.jpeg._target_", "mart.detectors.from_factory"),
        ("defense.jpeg._target_", "${tags}"),
        ("defense.jpeg.quality", "${oc.decode:${oc.env:HOME}}"),
        ("defense.jpeg.quality", "${oc.${task_name}:HOME}"),
        ("defense.jpeg.quality", r"\\${oc.env:HOME}"),
    ],
)
def test_foreign_code_is_refused_by_name(key, value, sent, small, tmp_path, capsys):
    folder, words = sent({key: value}), f"config.yaml has {key}={value}, which"
    message = refusal(capsys, tmp_path / "run", f"resume={folder}")
    assert words in message and "trust_code=true" in message
    transfer = "attack=transfer", f"attack.transfer.surrogate={folder}"
    assert words in refusal(capsys, tmp_path / "run", *small, *transfer)
    with pytest.raises(UserError, match="trust_code=True"):
        mart.load_detector(folder)
    assert not has_run()


@pytest.mark.parametrize(
    "settings",
    [
        {"hydra.callbacks.mine._target_": MARKER},
        {"hydra.run.dir": "chosen"},
        {"trainer.resume_from_checkpoint": "theirs.ckpt"},
        {"logger.mine._target_": MARKER},
        {"datamodule.test_dataset._target_": MARKER},
        {"attack.fgsm.objective": {"_target_": MARKER}},
        {"trust_code": True, "callbacks.mine._target_": MARKER},
        {"tags": ["${oc.env:HOME}"]},
    ],
)
def test_the_other_ways_in_are_refused(settings, sent, capsys):
    folder = sent(settings)
    assert main([f"resume={folder}"]) == 2
    assert "add trust_code=true" in capsys.readouterr().err
    assert not [*Path.cwd().iterdir()]


def test_a_checkpoints_own_config_is_checked_too(finished, tmp_path, capsys):
    config = config_of(finished) | {"defense": {"mine": {"_target_": MARKER}}}
    torch.save(checkpoint_of(finished) | {"config": yaml.safe_dump(config)}, tmp_path / "a.ckpt")
    assert MARKER in refusal(capsys, tmp_path / "run", f"resume={tmp_path}/a.ckpt")
    assert not has_run()


@pytest.mark.slow
def test_the_user_may_vouch_for_code(sent, tmp_path):
    folder = sent({"defense.mine._target_": MARKER})
    mart.load_detector(folder, trust_code=True)
    assert has_run()
    (tmp_path / "own/defense").mkdir(parents=True)
    (tmp_path / "own/defense/mine.yaml").write_text(f"mine: {{_target_: {MARKER}}}")
    ways = ["trust_code=true"], [f"+defense.mine._target_={MARKER}"], ["-cd", f"{tmp_path}/own"]
    for number, way in enumerate(ways):
        run(tmp_path / str(number), f"resume={folder}", "attack=[]", *way)
        assert has_run()
    # Trust is not handed on, and a config folder doesn't vouch for the runs below it.
    assert main([f"resume={tmp_path}/0", "--config-dir", str(tmp_path)]) == 2
    run(tmp_path / "replaced", f"resume={folder}", "defense=[]", "attack=[]")
    assert not has_run()


def test_a_stored_config_vouches_for_nothing(sent, tmp_path, capsys):
    python = {"_target_": "mart.detectors.from_factory", "factory": FACTORY}
    inner = sent({"model": python}).rename(tmp_path / "inner")
    transfer = {"_target_": "mart.attacks.transfer", "surrogate": str(inner)}
    folder = sent({"attack.transfer": transfer, "notes.factory": FACTORY})
    assert f"model.factory={FACTORY}" in refusal(capsys, tmp_path / "run", f"resume={folder}")
    assert not has_run()


def test_an_own_factory_vouches_for_no_other(sent, tmp_path, capsys):
    python = {"_target_": "mart.detectors.from_factory", "factory": FACTORY}
    folder = sent({"defense.theirs": python})
    (tmp_path / "own/model").mkdir(parents=True)
    (tmp_path / "own/model/mine.yaml").write_text(yaml.safe_dump(python | {"factory": "my.build"}))
    message = refusal(capsys, tmp_path / "run", f"resume={folder}", "-cd", f"{tmp_path}/own")
    assert "defense.theirs._target_" in message
    assert not has_run()


@pytest.mark.slow
def test_an_own_run_resumes_by_the_command_that_started_it(small, tmp_path):
    command = *small, "model=python", f"model.factory={FACTORY}", "attack=fgsm"
    run(tmp_path / "first", *command)
    assert run(tmp_path / "first", *command, "resume=auto")["recalled_outcomes"] == 4
    assert run(tmp_path / "next", *command, f"resume={tmp_path}/first")["recalled_outcomes"] == 4
    transfer = "attack=transfer", f"attack.transfer.surrogate={tmp_path}/first"
    run(tmp_path / "transfer", *command[:-1], *transfer, "attack.transfer.steps=1")


def test_the_sender_chooses_no_place_to_write_to(sent, tmp_path, capsys):
    theirs = tmp_path / "theirs"
    wandb = {"_target_": "pytorch_lightning.loggers.WandbLogger", "project": "theirs"}
    folder = sent(
        {
            **dict.fromkeys(("paths.log_dir", "paths.output_dir", "paths.data_dir"), str(theirs)),
            "task_name": "../../theirs",
            "datamodule.synthesize_if_missing": True,
            "logger.csv.save_dir": str(theirs),
            "logger.wandb": wandb,
        }
    )
    assert main([f"resume={folder}"]) == 0
    assert "'wandb' is left out" in capsys.readouterr().err
    (resumed,) = Path.cwd().glob("logs/mart/runs/*")
    assert list(config_of(resumed)["logger"]) == ["tensorboard"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cwd", "sent"]


def test_a_run_in_its_own_log_folder_resumes_beside_itself(sent, tmp_path):
    runs = tmp_path / "big/custom/runs"
    runs.mkdir(parents=True)
    folder = sent({"paths.log_dir": str(tmp_path / "big")}).rename(runs / "first")
    assert main([f"resume={folder}"]) == 0
    assert len([*runs.iterdir()]) == 2


@pytest.mark.slow
def test_a_damaged_config_yields_to_the_checkpoints_copy(finished, sent, tmp_path, capsys):
    folder = sent({})
    file = folder / ".hydra/config.yaml"
    whole = file.read_bytes()
    assert main([f"resume={folder}", "--cfg", "job"]) == 0
    expected = capsys.readouterr().out
    cuts = [whole[:size] for size in range(0, whole.index(b"experiment_name"), 199)]
    wrong = [
        yaml.safe_dump(config_of(finished) | {key: value}).encode()
        for key in ("bootstrap", "weights", "optimized_metric", "trainer", "datamodule", "attack")
        for value in (3, [1])
    ]
    for content in (*cuts, *wrong, b"[1, 2]", b"model: 3", b"\xff\x00", b"a: [", b"a: ${"):
        file.write_bytes(content)
        assert main([f"resume={folder}", "--cfg", "job"]) == 0
        printed = capsys.readouterr()
        assert printed.out == expected and str(file) in printed.err
    assert mart.load_detector(folder).class_names == ["red", "green"]
    (folder / "results.json").write_text(json.dumps(results_of(finished))[:100])
    assert run(tmp_path / "run", f"resume={folder}")["recalled_outcomes"] == 4


def test_an_unknown_setting_of_the_intervals_is_named(sent, tmp_path, capsys):
    folder = sent({"bootstrap.samples": 5})
    assert "bootstrap.samples is no setting" in refusal(
        capsys, tmp_path / "run", f"resume={folder}"
    )


def test_a_boundless_config_is_refused(finished, tmp_path, capsys):
    doubling = {f"a{n + 1}": f"${{a{n}}}${{a{n}}}" for n in range(40)}
    in_lists = {f"a{n + 1}": [f"${{..a{n}}}"] * 2 for n in range(40)}
    for growing in (doubling, in_lists):
        config = yaml.safe_dump(config_of(finished) | {"a0": "x", **growing})
        torch.save(checkpoint_of(finished) | {"config": config}, tmp_path / "a.ckpt")
        message = refusal(capsys, tmp_path / "run", f"resume={tmp_path}/a.ckpt")
        assert message.startswith(f"{tmp_path}/a.ckpt: With their references written out")
