"""A new detector family takes one module, one line in the registry, and a config."""

import shutil

import pytest
import torch

import mart
from mart import attacks
from mart.assembly import models
from mart.detectors import registry
from mart.detectors.adapters.alterations import alterations
from mart.errors import UserError
from tests.families import pictures
from tests.helpers import results_of, run
from tests.toy_family import Squares, SquaresDetector

NAMES = ["pedestrian", "vehicle"]
CONFIG = """
_target_: tests.toy_family.squares
name: toy
class_names: null
optimizer:
  _target_: mart.models.Optimization
"""


@pytest.fixture
def registered(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "REGISTERED", (*registry.REGISTERED, "tests.toy_family:TOY"))
    configs = shutil.copytree(models._FOLDER, tmp_path / "model")
    (configs / "toy.yaml").write_text(CONFIG)
    monkeypatch.setattr(models, "_FOLDER", configs)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Squares(NAMES, side=24)


def test_without_its_line_a_family_is_unknown(model, tmp_path):
    assert not isinstance(mart.as_detector(model), SquaresDetector)
    assert alterations(model)
    model.save(tmp_path / "model.toy")
    with pytest.raises(UserError, match="can't be opened"):
        mart.load_detector(tmp_path / "model.toy")


def test_its_models_are_adapted_and_attacked(registered, model):
    assert isinstance(mart.as_detector(model), SquaresDetector)
    assert not alterations(model)  # its library's code is not the user's
    truth = {"boxes": torch.tensor([[0.0, 0, 24, 24]]), "labels": torch.tensor([1])}
    attack = attacks.pgd(eps=8, steps=2, objective="erode")
    results = mart.evaluate(model, [(pictures()[0], truth)], {"pgd": attack})
    assert "test_metrics/pgd/map" in results.metrics


@pytest.mark.parametrize("name", ["model.toy", "model.pt"])
def test_its_files_give_the_same_detector(registered, model, name, tmp_path):
    if name.endswith(".toy"):
        model.save(tmp_path / name)
    else:
        torch.save(model, tmp_path / name)
    loaded = mart.load_detector(tmp_path / name)
    assert isinstance(loaded, SquaresDetector)
    assert loaded.fingerprint() == mart.as_detector(model).fingerprint()


def test_its_detectors_are_exported_in_its_own_format(registered, model, tmp_path):
    loaded = mart.load_detector(mart.save_detector(model, tmp_path / "model.toy"))
    assert loaded.fingerprint() == mart.as_detector(model).fingerprint()


def test_the_command_chooses_its_model_by_the_weights(registered, model, demo, tmp_path):
    model.save(tmp_path / "model.toy")
    run(tmp_path / "run", *demo[:2], "attack=[]", "fit=false", f"weights={tmp_path / 'model.toy'}")
    results = results_of(tmp_path / "run")
    assert results["model"]["name"] == "toy"
    assert results["class_names"] == NAMES
