import json
import sys

import pytest
import torch
from torchvision.models.detection import fasterrcnn_resnet50_fpn
from torchvision.ops import FrozenBatchNorm2d

from mart.__main__ import main
from mart.detectors import faster_rcnn
from mart.report.__main__ import main as report
from tests.helpers import (
    COCO_FIGURES,
    checkpoint_of,
    logged,
    pycocotools_figures,
    refusal,
    results_of,
    run,
)


def test_a_finished_run_has_learned_and_left_every_file(trained):
    results = results_of(trained)
    assert results["format"] == 1
    assert results["metrics"]["test_metrics/map_50"] > 0.4
    assert results["data"]["test"]["synthetic"] is True
    for pattern in (
        "report.html",
        ".hydra/config.yaml",
        "tensorboard/*/events.*",
        "*_prediction.json",
    ):
        assert list(trained.glob(pattern)), pattern
    assert checkpoint_of(trained, "best")["class_names"] == ["pedestrian", "vehicle"]
    assert list(logged(trained, "validation_metrics/map")) == [30, 60, 90, 120, 150]
    assert results["metrics"]["test_metrics/map_large"] is None
    assert not logged(trained, "test_metrics/map_large")
    assert not list(trained.rglob("*.partial"))


@pytest.mark.slow
def test_pycocotools_reproduces_the_results(evaluate, dev, tmp_path, capsys):
    attacks = "attack=[pgd,mask]", "attack.pgd.eps=16", "attack.mask.steps=10"
    results = run(tmp_path, *evaluate, *attacks, "bootstrap.resamples=30")
    truth = json.loads((dev / "kwcoco_annotations.json").read_text())
    files = {
        "": "test_prediction.json",
        **{f"{n}/": f"attacks/{n}/prediction.json" for n in ("pgd", "mask")},
    }
    for prefix, name in files.items():
        expected = pycocotools_figures(truth, json.loads((tmp_path / name).read_text()))
        own = {key: results["metrics"][f"test_metrics/{prefix}{key}"] for key in expected}
        assert own == pytest.approx(expected, abs=1e-6)
        assert f"test_metrics/{prefix}armory_map" in results["metrics"]
    assert results["metrics"]["test_metrics/pgd/map"] < results["metrics"]["test_metrics/map"] / 2
    assert results["intervals"]["test_metrics/pgd/map_drop"][0] > 0
    table = capsys.readouterr().out
    assert f"{results['metrics']['test_metrics/pgd/map']:.3f}" in table
    assert "synthetic test images" in table
    assert str(tmp_path) in table


def test_torchmetrics_map_gives_the_same_keys(evaluate, trained, tmp_path):
    ours, theirs = (
        results_of(trained)["metrics"],
        run(tmp_path, *evaluate, "metric=torchmetrics_map"),
    )
    assert theirs["metrics"].keys() == ours.keys()
    assert theirs["metrics"]["test_metrics/map"] == pytest.approx(
        ours["test_metrics/map"], abs=1e-5
    )


@pytest.mark.slow
def test_ending_mid_epoch_validates_and_saves_the_final_weights(demo, tmp_path):
    results = run(tmp_path, *demo, "trainer.max_steps=3", "+trainer.accumulate_grad_batches=2")
    assert checkpoint_of(tmp_path)["global_step"] == checkpoint_of(tmp_path)["validated_step"] == 3
    for stage in ("training", "validation", "test"):
        assert {f"{stage}_metrics/{key}" for key in COCO_FIGURES} <= results["metrics"].keys()
    assert {"training/loss", "training/loss_objectness"} <= results["metrics"].keys()
    again = run(tmp_path / "again", *demo, "fit=false", f"weights={tmp_path}/checkpoints/last.ckpt")
    assert again["weights"]["sha256"] == results["weights"]["sha256"]


def test_without_a_validation_split_it_says_so(demo, tmp_path, capsys):
    unset = "datamodule.val_dataset.root=null", "datamodule.val_dataset.annFile=null"
    results = run(tmp_path, *demo, *unset, "trainer.max_steps=1")
    assert "validation is skipped" in capsys.readouterr().out
    assert not (tmp_path / "checkpoints" / "best.ckpt").exists()
    assert not any(key.startswith("validation") for key in results["metrics"])


@pytest.mark.slow
def test_the_seed_decides_the_figures(demo, tmp_path):
    hashes = [
        run(tmp_path / str(n), *demo, "trainer.max_steps=2", "test=false", f"seed={seed}")[
            "weights"
        ]
        for n, seed in enumerate((0, 0, 1))
    ]
    assert hashes[0] == hashes[1] != hashes[2]


@pytest.mark.slow
def test_precision_16_on_a_cpu_is_bf16(demo, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mart.runtime.devices.cpu_has_bf16", lambda: True)  # even if emulated
    quick = "trainer.max_steps=1", "attack=fgsm", "+trainer.limit_test_batches=1"
    assert run(tmp_path, *demo, *quick, "trainer.precision=16")["precision"] == "bf16"
    assert "runs as bf16" in capsys.readouterr().out


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(demo, tmp_path, capsys):
    wild = "model.optimizer.lr=1e30", "model.optimizer.name=sgd", "model.gradient_clip_norm=null"
    message = refusal(capsys, tmp_path, *demo, *wild, "trainer.max_steps=40")
    assert "not been finite since step 2" in message
    assert all(each.isfinite().all() for each in checkpoint_of(tmp_path)["state_dict"].values())


@pytest.mark.slow
def test_a_sweep_returns_its_metric(demo, evaluate, tmp_path, monkeypatch, capsys):
    (tmp_path / "watch.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "values = []\n"
        "class Watch(Callback):\n"
        "    def on_job_end(self, config, job_return, **_):\n"
        "        values.append(job_return.return_value)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    watched = "+hydra.callbacks.watch._target_=watch.Watch", f"hydra.sweep.dir={tmp_path}/sweep"
    key = "test_metrics/noise/map"
    swept = "attack=noise", "attack.noise.eps=0,128", f"optimized_metric={key}"
    assert main([*evaluate, "-m", *swept, *watched]) == 0
    expected = [results_of(tmp_path / "sweep" / job)["metrics"][key] for job in "01"]
    assert sys.modules.pop("watch").values == expected
    assert expected[0] > expected[1]
    assert "tunes on the test split" in capsys.readouterr().out
    assert report([str(tmp_path / "sweep" / "0"), "--at-least", f"{key}=0"]) == 3


@pytest.mark.slow
def test_the_mean_over_an_attacks_parts_can_be_optimized(evaluate, tmp_path):
    pytest.importorskip("imagecorruptions")
    key = "test_metrics/corruptions/map"
    few = "attack.corruptions.kinds=[fog]", "attack.corruptions.severities=[1,2]"
    results = run(tmp_path, *evaluate, "attack=corruptions", *few, f"optimized_metric={key}")
    assert key in results["metrics"]


@pytest.mark.slow
def test_wandb_has_one_run_a_job_and_the_same_after_a_resume(demo, tmp_path, monkeypatch):
    wandb, settings = pytest.importorskip("wandb"), []
    finish = wandb.finish
    monkeypatch.setattr(wandb, "finish", lambda: (settings.append(dict(wandb.config)), finish()))
    sweep = "-m", "seed=0,1", "logger=wandb", f"hydra.sweep.dir={tmp_path}"
    assert main([*demo, "trainer.max_steps=1", *sweep]) == 0
    run(tmp_path / "resumed", f"resume={tmp_path}/0", "trainer.max_steps=2", "logger=wandb")
    again = "-m", "seed=7,8", "fit=false", "logger=wandb", f"hydra.sweep.dir={tmp_path}/again"
    assert main([f"resume={tmp_path}/0", *again]) == 0
    ids = {
        job: [path.name for path in (tmp_path / job).glob("wandb/offline-run-*/run-*.wandb")]
        for job in ("0", "1", "resumed", "again/0", "again/1")
    }
    assert len(ids["0"]) == len(ids["1"]) == 1
    assert ids.pop("resumed") == ids["0"]
    assert len({name for (name,) in ids.values()}) == 4
    assert [(each["seed"], each["fit"]) for each in settings[-2:]] == [(7, False), (8, False)]


def test_weights_have_stock_torchvisions_names():
    stock = fasterrcnn_resnet50_fpn(num_classes=3, weights_backbone=None)
    ours = faster_rcnn(num_classes=3).model
    stock.load_state_dict(ours.state_dict())
    assert isinstance(ours.backbone.body.bn1, FrozenBatchNorm2d)
    assert torch.equal(stock.rpn.head.cls_logits.weight, ours.rpn.head.cls_logits.weight)
