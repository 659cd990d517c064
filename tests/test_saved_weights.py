"""Weights as people save them, the model that they choose, and the names that they get."""

import argparse
import json
from functools import partial

import pytest
import torch
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

import mart
from mart.assembly.detector import build_detector
from mart.assembly.models import shipped_model
from mart.data import CocoDetection
from mart.detectors import ClassMap
from mart.detectors.adapters.torchvision import family
from mart.detectors.adapters.torchvision import models as torchvision_models
from mart.detectors.families import open_weights
from mart.errors import MartWarning, UserError
from mart.storage.checkpoints import Checkpoint, load_checkpoint, load_weights
from tests import families, tiny
from tests.datasets import write_voc
from tests.helpers import QUICK, checkpoint_of, refusal, results_of, run

SSDLITE = "ssdlite320_mobilenet_v3_large"


@pytest.fixture
def custom(dev):
    return (
        *("experiment=custom", "fit=false", *QUICK),
        f"datamodule.test_dataset.root={dev}/rgb",
        f"datamodule.test_dataset.annFile={dev}/kwcoco_annotations.json",
    )


def relabelled(dev, path, *categories):
    """The same boxes, under these (id, name) pairs."""
    content = json.loads((dev / "kwcoco_annotations.json").read_text())
    content["categories"] = [{"id": number, "name": name} for number, name in categories]
    for box in content["annotations"]:
        box["category_id"] = categories[box["category_id"] - 1][0]
    path.write_text(json.dumps(content))
    return path


def built_from(weights, dataset, name, tmp_path, **settings):
    config = {"model": shipped_model(name) | settings, "fit": False, "defense": {}}
    start = tmp_path / "weights.pt", Checkpoint(state_dict=weights)
    return build_detector(config, dataset, start, overridden=())


@pytest.mark.parametrize("form", ["model.", "_orig_mod.", "module._orig_mod.net.", "old", "whole"])
def test_each_form_loads_as_the_plain_state_dict(form, detector, tmp_path):
    weights, path = {k: v + 1 for k, v in detector.model.state_dict().items()}, tmp_path / "w.pt"
    if form == "old":
        content = {"model": weights, "args": argparse.Namespace(lr=0.1), "epoch": 3}
        torch.save(content, path, _use_new_zipfile_serialization=False)
    elif form == "whole":
        torch.save(detector.model, path)
        weights = {k: v.clone() for k, v in detector.model.state_dict().items()}
        torch.nn.init.zeros_(detector.model.rpn.head.cls_logits.weight)
    else:
        torch.save({form + key: value for key, value in weights.items()}, path)
    load_weights(detector.model, load_checkpoint(path).state_dict, mismatch="")
    torch.testing.assert_close(dict(detector.model.state_dict()), weights, rtol=0, atol=0)


def test_a_file_with_the_model_twice_is_not_guessed_at(detector):
    weights = detector.model.state_dict()
    twice = {f"{copy}.{key}": value for copy in ("ema", "net") for key, value in weights.items()}
    with pytest.raises(UserError, match=r"more than once, under 'ema\.', 'net\.'"):
        load_weights(detector.model, twice, mismatch="")


@pytest.mark.slow
def test_a_head_whose_label_0_is_a_class_is_scored_under_the_right_names(dev, tmp_path):
    model = families.torchvision_model("fcos_resnet50_fpn", outputs=2)
    path = relabelled(dev, tmp_path / "val.json", (0, "pedestrian"), (1, "vehicle"))
    data, images = CocoDetection(dev / "rgb", path, limit=1), families.pictures(1)
    small = {"min_size": 64, "max_size": 96, "arch": "fcos_resnet50_fpn"}
    built = built_from(model.state_dict(), data, "torchvision", tmp_path, **small)
    assert built.class_names == ["pedestrian", "vehicle"]
    built.network.score_thresh, model.detections_per_img = 0, 100
    with torch.no_grad():
        (own,), found = model(images), built.detector.eval()(images).detections
    assert own["labels"].min() == 0
    families.assert_same_detections(found, [own | {"labels": own["labels"] + 1}])
    assert mart.evaluate(model, data).content["class_names"] == ["pedestrian", "vehicle"]


def test_a_guessed_order_of_classes_is_tried_and_the_right_one_named(tmp_path):
    root, file = tiny.write_pictures(tmp_path / "pictures", range(4))
    voc = write_voc(json.loads(file.read_text()), tmp_path)
    data = CocoDetection(root, voc)
    assert data.class_names == ["green", "red"]  # and the detector has red first
    with pytest.raises(UserError, match=r"model\.class_names=\[red,green\]"):
        mart.evaluate(tiny.Tiny(), data)
    right = mart.evaluate(tiny.Tiny(), data, class_names=["red", "green"])
    assert not right.warnings
    assert right.metrics["test_metrics/map_50"] > 0.9


def test_a_head_of_coco_s_size_gets_coco_s_names(dev, tmp_path):
    weights = mart.detectors.small_faster_rcnn(num_classes=91).model.state_dict()
    data = CocoDetection(dev / "rgb", relabelled(dev, tmp_path / "a.json", (1, "Car"), (2, "dog")))
    with pytest.warns(MartWarning, match="COCO's 91 outputs"):
        data.use_class_names(built_from(weights, data, "small_faster_rcnn", tmp_path).class_names)
    labels = {category.name: label for label, category in data.categories_by_label.items()}
    assert labels == {"Car": 3, "dog": 18}


@pytest.mark.slow
def test_torchvision_s_own_coco_files_get_norms_without_an_epsilon(dataset, tmp_path, monkeypatch):
    published = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.url
    assert sum(each in published for each in family._HASHES_WITHOUT_EPS) == 1
    torch.save({"weight": torch.ones(1)}, path := tmp_path / "renamed.pth")
    assert open_weights(path).model_settings == {}
    monkeypatch.setattr(family, "_HASHES_WITHOUT_EPS", ("",))  # any hash starts so
    saved = open_weights(path)
    saved.state_dict = mart.detectors.faster_rcnn(num_classes=3).model.state_dict()
    config = {"model": shipped_model("torchvision_faster_rcnn"), "fit": False, "defense": {}}
    built = build_detector(config, dataset, (path, saved), overridden=())
    assert built.network.backbone.body.bn1.eps == built.travelling_settings["norm_eps"] == 0


def test_the_epsilon_that_came_with_pretrained_weights_survives_a_checkpoint():
    build = partial(torchvision_models.torchvision_model, arch="retinanet_resnet50_fpn")
    with torch.device("meta"):
        weights = mart.detectors.retinanet(num_classes=91).model.state_dict()
        first = build(norm_eps=0.0, saved=Checkpoint(state_dict=weights))
        again = build(saved=Checkpoint(state_dict=weights, blueprint=first.blueprint))
    assert again.model.backbone.body.bn1.eps == 0


@pytest.mark.slow
def test_a_state_dict_chooses_its_model_and_the_run_keeps_that(custom, tmp_path, capsys):
    torch.save(families.torchvision_model(SSDLITE, outputs=3).state_dict(), tmp_path / "w.pth")
    given = *custom, f"weights={tmp_path}/w.pth", "datamodule.test_dataset.limit=1"
    assert run(tmp_path / "run", *given)["model"] == {"name": "torchvision", "arch": SSDLITE}
    assert f"model=torchvision model.arch={SSDLITE}, so this run" in capsys.readouterr().out
    assert mart.load_detector(tmp_path / "run").class_names == ["pedestrian", "vehicle"]
    assert "doesn't fit" in refusal(capsys, tmp_path / "no", *given, "model=small_faster_rcnn")


@pytest.mark.slow
def test_weights_that_fit_two_models_name_both(custom, tmp_path, capsys):
    model = families.torchvision_model("fasterrcnn_mobilenet_v3_large_fpn", outputs=3)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    message = refusal(capsys, tmp_path / "run", *custom, f"weights={tmp_path}/w.pt")
    assert "arch=fasterrcnn_mobilenet_v3_large_fpn" in message
    assert "arch=fasterrcnn_mobilenet_v3_large_320_fpn" in message


def test_a_checkpoint_fine_tunes_to_other_classes(trained, custom, dev, tmp_path, capsys):
    path = relabelled(dev, tmp_path / "other.json", (1, "walker"), (2, "car"), (3, "kite"))
    results = run(
        tmp_path / "run",
        *custom,
        *("fit=true", f"weights={trained}/checkpoints/last.ckpt", "trainer.max_steps=1"),
        *(f"datamodule.{split}_dataset.annFile={path}" for split in ("train", "test")),
        *(f"datamodule.train_dataset.root={dev}/rgb", "model.optimizer.lr=1e-6"),
        "datamodule.keep_overlap=true",
    )
    assert "the head is new" in capsys.readouterr().out
    assert results["class_names"] == ["walker", "car", "kite"]
    old, new = (checkpoint_of(each)["state_dict"] for each in (trained, tmp_path / "run"))
    for key in old:
        if "box_predictor" not in key:
            torch.testing.assert_close(new[key], old[key], rtol=0, atol=1e-5)
    assert len(new["roi_heads.box_predictor.cls_score.bias"]) == 4


def test_a_finished_run_is_hardened_from_step_0(trained, custom, dev, tmp_path):
    data = (each.replace("test_", "train_") for each in custom if "test_" in each)
    harden = "fit=true", f"weights={trained}", "train_attack=fgsm", "trainer.max_steps=2"
    gently = "model.optimizer.lr=1e-6", "datamodule.keep_overlap=true"
    results = run(tmp_path / "run", *custom, *data, *harden, *gently)
    assert (results["weights"]["step"], results["model"]) == (2, results_of(trained)["model"])
    assert results["weights"]["sha256"] != results_of(trained)["weights"]["sha256"]
    before = results_of(trained)["metrics"]["test_metrics/map_50"]
    assert results["metrics"]["test_metrics/map_50"] == pytest.approx(before, abs=0.05)


@pytest.mark.slow
def test_a_class_map_scores_the_detector_under_the_data_s_names(trained, custom, dev, tmp_path):
    path = relabelled(dev, tmp_path / "other.json", (1, "Person"), (2, "vehicle"))
    given = *custom, f"weights={trained}", f"datamodule.test_dataset.annFile={path}"
    results = run(tmp_path / "run", *given, "model.class_map={Person:[pedestrian]}", "attack=fgsm")
    figures, before = results["metrics"], results_of(trained)["metrics"]
    per_class = "test_metrics/map_per_class/"
    assert figures[f"{per_class}Person"] == before[f"{per_class}pedestrian"] > 0
    assert figures["test_metrics/fgsm/map"] < figures["test_metrics/map"]
    assert mart.load_detector(tmp_path / "run").class_names == ["Person", "vehicle"]


def test_merged_classes_count_an_object_once():
    boxes = [[0, 0, 9, 9], [0, 0, 9, 10], [20, 0, 29, 9], [0, 0, 9, 9]]
    found = {"boxes": boxes, "scores": [0.9, 0.8, 0.7, 0.6], "labels": [3, 1, 1, 2]}
    detector = mart.as_detector(lambda images: [found], class_names=["car", "dog", "truck"])
    merged = ClassMap(detector, {"Vehicle": ["Car", "truck"]})
    (result,) = merged([torch.zeros(3, 30, 30)]).detections
    assert merged.class_names == ["Vehicle", "dog"]
    assert result["labels"].tolist() == [1, 1, 2]
    assert result["scores"].tolist() == pytest.approx([0.9, 0.7, 0.6])
    with pytest.raises(UserError, match="names bus, but the detector has: car, dog, truck"):
        ClassMap(detector, {"Vehicle": ["bus"]})


def test_too_few_names_for_a_pretrained_head_are_refused(custom, tmp_path, capsys):
    families.transformers_model("detr")[0].save_pretrained(tmp_path / "detr")
    given = "model=hf_detr", f"model.repo={tmp_path}/detr", "model.class_names=[pedestrian,vehicle]"
    message = refusal(capsys, tmp_path / "run", *custom, *given)
    assert "has 2 names" in message
    assert "has 3 classes" in message
