"""A file of weights is data: it runs nothing, and a damaged or boundless one is refused."""

import random
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import yaml

import mart
from mart.__main__ import main
from mart.detectors.families import open_weights
from mart.errors import UserError
from mart.storage.checkpoints import Checkpoint, load_checkpoint
from tests import families
from tests.helpers import checkpoint_of, refusal


class Marker:
    def __init__(self, path, **_others):
        Path(path).touch()


def marker_settings(tmp_path):
    return {"_target_": f"{__name__}.Marker", "path": str(tmp_path / "marker")}


@pytest.fixture
def content(trained):
    """A real checkpoint, without the optimizer's large moments."""
    stored = checkpoint_of(trained)
    stored["training_state"]["optimizer"] = {}
    return stored


def saved(content, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)
    return path


@pytest.mark.parametrize("key", ["min_size", "trainable_backbone_layers", "arch", "other"])
def test_a_target_in_a_list_of_the_model_settings_is_refused(key, content, tmp_path):
    content["model_settings"][key] = [marker_settings(tmp_path)]
    with pytest.raises(UserError, match=rf"bad\.ckpt .*model_settings.{key}"):
        mart.load_detector(saved(content, tmp_path / "bad.ckpt"))
    assert not (tmp_path / "marker").exists()


def plant(value, marker, rng):
    """Give `value` with the marker at a random place, bare or inside lists and dicts."""
    if isinstance(value, dict) and value and rng.random() < 0.9:
        key = rng.choice([*value, "_target_"])
        if key == "_target_":
            return value | marker
        return value | {key: plant(value[key], marker, rng)}
    if isinstance(value, list) and value and rng.random() < 0.7:
        return [plant(value[0], marker, rng), *value[1:]]
    return rng.choice([marker, [marker], [[marker]], {"inner": marker}, marker["_target_"]])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_a_target_anywhere_in_a_checkpoint_never_runs(seed, content, demo, tmp_path):
    rng, marker = random.Random(seed), marker_settings(tmp_path)
    fields = ["model_settings", "config", "blueprint", "recipe", "origin", "class_names"]
    field = [*fields, "architecture", "training_state"][seed % 8]
    if field == "config":
        config = yaml.safe_load(content["config"])
        config["model"] = plant(config["model"], marker, rng)
        content["config"] = yaml.safe_dump(config)
    else:
        content[field] = plant(content[field], marker, rng)
    path = saved(content, tmp_path / "theirs" / "checkpoints" / "last.ckpt")
    with suppress(UserError):
        mart.load_detector(path)
    if field in ("config", "recipe", "origin"):  # only a run reads these
        given = *demo, "fit=false", "datamodule.test_dataset.limit=1", f"weights={path.parents[1]}"
        assert main([*given, f"hydra.run.dir={tmp_path / 'run'}"]) in (0, 2)
    assert not (tmp_path / "marker").exists()


def test_a_stored_interpolation_reads_nothing(content, tmp_path, monkeypatch):
    monkeypatch.setenv("PLACE", "from-the-environment")
    content |= {"architecture": "torchvision", "model_settings": {"arch": "${oc.env:PLACE}"}}
    with pytest.raises(UserError, match="arch=None"):
        mart.load_detector(saved(content, tmp_path / "bad.ckpt"))


@pytest.mark.parametrize("name", ["last.ckpt", "plain.pth"])
def test_zeros_inside_a_file_fail_its_checksum(name, trained, tmp_path):
    path = Path(shutil.copy(trained / "checkpoints" / "last.ckpt", tmp_path / name))
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 5)
        file.write(bytes(256 * 1024))
    with pytest.raises(UserError, match=f"{name} is damaged"):
        open_weights(path)


def test_a_file_that_was_saved_without_checksums_opens(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"weight": torch.ones(3)}, tmp_path / "w.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert load_checkpoint(tmp_path / "w.pt").state_dict["weight"].sum() == 3


@pytest.mark.slow
@pytest.mark.parametrize("key", ["min_size", "max_size"])
def test_a_boundless_size_is_refused_unless_the_command_sets_another(
    key, content, demo, tmp_path, capsys
):
    content["model_settings"][key] = 100_000
    path = saved(content, tmp_path / "large.ckpt")
    given = *(each for each in demo if "_size" not in each), "fit=false", f"weights={path}"
    assert f"model.{key}=100000" in refusal(capsys, tmp_path / "no", *given)
    assert main([*given, f"model.{key}=96", f"hydra.run.dir={tmp_path / 'run'}"]) == 0


@pytest.mark.parametrize("key", ["min_size", "num_classes", "channels"])
def test_a_boundless_setting_in_a_run_s_config_is_refused(key, content, tmp_path):
    config = yaml.safe_load(content["config"])
    config["model"][key] = 10**12
    content |= {"config": yaml.safe_dump(config), "model_settings": {}}
    saved(content, tmp_path / "theirs" / "checkpoints" / "last.ckpt")
    with pytest.raises(UserError, match=f"model.{key}={10**12}"):
        mart.load_detector(tmp_path / "theirs")


def test_a_small_file_that_stands_for_a_boundless_one_is_refused(tmp_path):
    path, repeats, layer = tmp_path / "w.pt", [0] * 9, torch.nn.Linear(1, 1)
    for _ in range(12):
        repeats, layer = [repeats] * 9, torch.nn.Sequential(*[layer] * 9)
    Checkpoint(state_dict={}, origin={"seed": repeats}).save(path)
    with pytest.raises(UserError, match="with its repeats written out"):
        load_checkpoint(path)
    with pytest.raises(UserError, match="over 20,000 layers"):
        load_checkpoint(saved(layer, path))
    with pytest.raises(UserError, match="doesn't hold the values of its weight"):
        load_checkpoint(saved({"weight": torch.ones(1).expand(10**6, 10**6)}, path))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w/data.pkl", bytes(10**7))
    with pytest.raises(UserError, match="100 times its size"):
        load_checkpoint(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda layers: layers["backbone"][2].__setitem__(1, 10**7), "C2f 10000000 times"),
        (lambda layers: layers["head"][0].__setitem__(1, 10**7), "Upsample 10000000 times"),
        (lambda layers: layers["scales"]["n"].__setitem__(0, 1e7), "depth_multiple"),
        (lambda layers: layers["scales"].update(n=[1, 1000, 10**7]), "asks for"),
        (lambda layers: layers["head"][0][3].__setitem__(1, 1000), "asks for a tensor"),
        (lambda layers: layers.update(activation="nn.Linear(99999, 99999)"), "asks for"),
        (lambda layers: layers.update(nc=10**9), "layers.nc"),
    ],
)
def test_a_boundless_yolo_is_refused(change, named, tmp_path):
    model = families.yolo_model("yolov8n")
    model.yaml["activation"] = "nn.ReLU()"
    change(model.yaml)
    with pytest.raises(UserError, match=named):
        mart.load_detector(families.save_as_its_trainer(model, tmp_path / "best.pt"))
    assert type(type(model.model[0]).default_act) is torch.nn.SiLU  # that of all later models
