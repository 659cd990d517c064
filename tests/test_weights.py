import json
import os
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf

from mart.data import CocoDetection
from mart.detectors import small_faster_rcnn
from mart.detectors.adapters.torchvision.backbones import resnet
from mart.errors import UserError
from mart.report.results import read_results
from mart.storage.checkpoints import Checkpoint, load_checkpoint
from tests.helpers import checkpoint_of, refusal, results_of, run


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["plain.pt", "plain.safetensors", "intel.ckpt"])
def test_foreign_weights_score_like_ours(form, trained, demo, tmp_path, capsys):
    weights, path = checkpoint_of(trained)["state_dict"], tmp_path / form
    if form == "intel.ckpt":
        inside = {f"model.losses_and_detections.model.{k}": v for k, v in weights.items()}
        torch.save({"state_dict": inside, "hyper_parameters": OmegaConf.create({"a": [1]})}, path)
    else:
        (torch.save if form == "plain.pt" else safetensors.torch.save_file)(weights, path)
    # The backbone's source is never asked: there is no such repository.
    overrides = "fit=false", f"weights={path}", "model.backbone_weights=hf:nobody/nothing"
    figures = run(tmp_path / "run", *demo, *overrides)["metrics"]
    assert figures["test_metrics/map"] == results_of(trained)["metrics"]["test_metrics/map"]
    assert "Labels: 1 pedestrian, 2 vehicle" in capsys.readouterr().out


def test_sizes_travel_in_checkpoints_unless_overridden(trained, dev, tmp_path):
    data = (
        f"datamodule.test_dataset.root={dev}/rgb",
        f"datamodule.test_dataset.annFile={dev}/kwcoco_annotations.json",
    )
    common = "experiment=custom", "fit=false", "bootstrap.resamples=0", *data
    model = run(
        tmp_path, *common, f"weights={trained}/checkpoints/last.ckpt", "model.max_size=200"
    )["model"]
    assert (model["min_size"], model["max_size"]) == (96, 200)


def test_weights_that_do_not_fit_are_refused_with_both_sides(trained, demo, tmp_path, capsys):
    ours = f"weights={trained}/checkpoints/last.ckpt"
    message = refusal(capsys, tmp_path, *demo, ours, "model=torchvision_fcos")
    assert "holds a small_faster_rcnn, but this run has model=torchvision_fcos" in message
    torch.save(small_faster_rcnn(num_classes=2).model.state_dict(), tmp_path / "one_class.pt")
    message = refusal(capsys, tmp_path, *demo, "fit=false", f"weights={tmp_path}/one_class.pt")
    assert "1 classes" in message
    assert "has 2 classes" in message


@pytest.mark.parametrize(
    "save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))]
)
def test_loading_weights_runs_no_code(save, tmp_path):
    save({"weight": torch.ones(1), "trap": Trap(tmp_path / "sprung")}, tmp_path / "bad.pt")
    with pytest.raises(UserError, match="can't be opened as plain weights"):
        load_checkpoint(tmp_path / "bad.pt")
    assert not (tmp_path / "sprung").exists()


def test_loading_corners_runs_no_code(dev, tmp_path):
    (tmp_path / "rgb").symlink_to(dev / "rgb")
    (tmp_path / "patch_metadata").mkdir()
    for path in (dev / "patch_metadata").iterdir():
        np.save(tmp_path / "patch_metadata" / path.name, np.array([Trap(tmp_path / "sprung")]))
    with pytest.raises(UserError, match="plain array"):
        CocoDetection(tmp_path, dev / "kwcoco_annotations.json", modalities=["rgb"])[0]
    assert not (tmp_path / "sprung").exists()


def test_newer_formats_are_refused_by_name(tmp_path):
    torch.save({"format": 2, "tensors": {}}, tmp_path / "new.ckpt")
    (tmp_path / "results.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(UserError, match=r"new\.ckpt has format 2"):
        load_checkpoint(tmp_path / "new.ckpt")
    with pytest.raises(UserError, match=r"results\.json has format 2"):
        read_results(tmp_path)


def test_a_format_1_checkpoint_opens_whole(tmp_path):
    stored = {
        "state_dict": {"weight": torch.tensor(1.0)},
        "class_names": ["car", None],
        "architecture": "small_faster_rcnn",
        "model_settings": {"min_size": 96},
        "config": "seed: 0\n",
        "run_id": "abc",
        "global_step": 3,
        "max_steps": 9,
        "validated_step": 2,
        "best_score": 0.5,
        "figures": {"training/loss": 1.5},
        "history": {"training/loss": [[3, 1.5]]},
        "training_state": {"optimizer_kind": "SGD", "optimizer": {}, "scaler": {}, "metric": []},
    }
    torch.save({"format": 1, **stored}, tmp_path / "old.ckpt")
    assert stored.items() <= vars(load_checkpoint(tmp_path / "old.ckpt")).items()


def test_a_failed_save_leaves_the_earlier_checkpoint(tmp_path):
    Checkpoint(state_dict={"weight": torch.ones(1)}).save(tmp_path / "run" / "last.ckpt")
    with pytest.raises((AttributeError, pickle.PicklingError)):
        Checkpoint(state_dict={"weight": lambda: 0}).save(tmp_path / "run" / "last.ckpt")
    assert load_checkpoint(tmp_path / "run" / "last.ckpt").state_dict["weight"] == 1
    assert len(list((tmp_path / "run").iterdir())) == 1


def test_a_backbone_loads_from_a_file(tmp_path):
    source = resnet("resnet18", weights=None, trainable_layers=0)
    torch.save(source.state_dict(), tmp_path / "resnet18.pt")
    loaded = resnet("resnet18", weights=str(tmp_path / "resnet18.pt"), trainable_layers=0)
    assert torch.equal(loaded.conv1.weight, source.conv1.weight)
    with pytest.raises(UserError, match="is no resnet50"):
        resnet("resnet50", weights=str(tmp_path / "resnet18.pt"), trainable_layers=0)
