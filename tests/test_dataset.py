import csv
import json
import shutil

import numpy as np
import psutil
import pytest
import torch
from PIL import ExifTags, Image
from torch.utils.data import DataLoader

from mart.boxes import learnable_target
from mart.data import CocoDetection, synthesize
from mart.data.classes import names_for_unnamed_head
from mart.data.formats.reading import read_annotations
from mart.data.images import read_levels
from mart.datamodules import collate
from mart.errors import MartWarning, UserError
from mart.metrics import MeanAveragePrecision
from tests.datasets import small_coco, write_coco, write_pictures
from tests.helpers import pixels, pycocotools_figures, refusal, results_of, run


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 100, "png", [100] * 3),
        ("RGBA", (1, 2, 3, 0), "png", [1, 2, 3]),
        ("P", (9, 8, 7), "png", [9, 8, 7]),
        ("CMYK", (255, 0, 0, 0), "tif", [0, 255, 255]),
        ("I;16", 100 * 257, "png", [100] * 3),
    ],
)
def test_pictures_become_three_channels(mode, colour, suffix, expected, tmp_path):
    Image.new(mode, (4, 2), colour).save(tmp_path / f"a.{suffix}")
    assert read_levels(tmp_path / f"a.{suffix}")[:, 0, 0].tolist() == expected


def test_exif_rotation_is_applied_only_to_agree_with_the_annotation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg", exif=exif)
    assert read_levels(tmp_path / "a.jpg", (4, 8)).shape == (3, 8, 4)
    assert read_levels(tmp_path / "a.jpg", (8, 4)).shape == (3, 4, 8)
    with pytest.raises(UserError, match=r"a\.jpg is 8x4, but its annotation says 9x9"):
        read_levels(tmp_path / "a.jpg", (9, 9))


def test_the_pixel_limit(tmp_path, monkeypatch):
    Image.new("RGB", (8, 4)).save(tmp_path / "a.png")
    monkeypatch.setenv("MART_MAX_PIXELS", "31")
    with pytest.raises(UserError, match="MART_MAX_PIXELS"):
        read_levels(tmp_path / "a.png")


def test_missing_and_truncated_pictures_are_named(evaluate, dev, tmp_path, capsys):
    shutil.copytree(dev, tmp_path / "dev")
    picture = min((tmp_path / "dev" / "rgb").iterdir())
    overrides = (
        *evaluate,
        f"datamodule.test_dataset.root={tmp_path}/dev",
        "datamodule.num_workers=1",
    )
    picture.write_bytes(picture.read_bytes()[:500])
    assert refusal(capsys, tmp_path / "a", *overrides).startswith(f"{picture} can't be read")
    picture.unlink()
    assert picture.name in refusal(capsys, tmp_path / "b", *overrides)
    assert not (tmp_path / "b").exists()


def test_odd_boxes_are_mended_for_training_and_kept_for_scoring(tmp_path):
    content = small_coco()
    for number, box in enumerate([[1, 1, 0, 5], [70, -5, 20, 20]], start=8):
        content["annotations"].append({"id": number, "image_id": 1, "category_id": 1, "bbox": box})
    with pytest.warns(MartWarning, match=r"\(2\): annotation 8, annotation 9"):
        image, target = CocoDetection(
            write_pictures(content, tmp_path), write_coco(content, tmp_path)
        )[0]
    assert len(target["boxes"]) == 3
    assert learnable_target(target, image)["boxes"].tolist() == [[10, 5, 30.5, 15], [70, 0, 80, 15]]


def test_classes_match_by_name_and_outputs_use_the_files_ids(evaluate, trained, dev, tmp_path):
    content = json.loads((dev / "kwcoco_annotations.json").read_text())
    new_ids = {1: 50, 2: 0}
    for category in content["categories"]:
        category["id"] = new_ids[category["id"]]
    for box in content["annotations"]:
        box["category_id"] = new_ids[box["category_id"]]
    figures = run(
        tmp_path, *evaluate, f"datamodule.test_dataset.annFile={write_coco(content, tmp_path)}"
    )
    assert figures["metrics"] == results_of(trained)["metrics"]
    scored = pycocotools_figures(
        content, json.loads((tmp_path / "test_prediction.json").read_text())
    )
    assert scored["map"] == pytest.approx(figures["metrics"]["test_metrics/map"])


def test_an_unused_category_0_shifts_no_label(tmp_path):
    content = small_coco()
    content["categories"] = [{"id": number, "name": f"piece {number}"} for number in range(14)]
    names = names_for_unnamed_head(read_annotations(write_coco(content, tmp_path)), outputs=14)
    assert names == [f"piece {number}" for number in range(1, 14)]


@pytest.mark.slow
def test_names_stay_text_and_exports_stay_inside(demo, tmp_path):
    names = [
        "x y/é.png",
        "x y/É.jpg",
        "../up.png",
        str(tmp_path / "abs.png"),
        "up.bmp",
        "x y/é.bmp",
    ]
    classes = ["a/b, c", "${oc.env:HOME}"]
    content = small_coco()
    content["images"] = [
        {"id": n, "file_name": name, "width": 80, "height": 80} for n, name in enumerate(names, 1)
    ]
    content["categories"] = [{"id": n, "name": name} for n, name in enumerate(classes, 1)]
    (tmp_path / "images").mkdir()
    data = {
        "root": write_pictures(content, tmp_path / "images"),
        "annFile": write_coco(content, tmp_path),
        "modalities": "null",
    }
    splits = [
        f"datamodule.{s}_dataset.{k}={v}" for s in ("train", "val", "test") for k, v in data.items()
    ]
    outside = {path: path.read_bytes() for path in tmp_path.rglob("*.png")}
    splits.append("datamodule.keep_overlap=true")
    run(tmp_path / "run", *demo, *splits, "trainer.max_steps=3", "attack=fgsm")
    assert len(list((tmp_path / "run/attacks/fgsm/images").rglob("*.png"))) == len(names)
    assert {p: p.read_bytes() for p in tmp_path.rglob("*.png") if "run" not in p.parts} == outside
    keys = {f"test_metrics/fgsm/map_per_class/{name}" for name in classes}
    assert keys <= run(tmp_path / "again", f"resume={tmp_path}/run")["metrics"].keys()
    with (tmp_path / "run/csv/version_0/metrics.csv").open() as file:
        assert keys <= set(next(csv.reader(file)))


def test_a_metric_holds_no_file_of_a_loaders_worker(tmp_path):
    content = small_coco()
    dataset = CocoDetection(write_pictures(content, tmp_path), write_coco(content, tmp_path))
    loader = DataLoader(dataset, batch_sampler=[[0]] * 300, collate_fn=collate, num_workers=1)
    metric, open_files = MeanAveragePrecision(), []
    for _, targets in loader:
        metric.update([{**targets[0], "scores": torch.ones(1)}], targets)
        open_files.append(psutil.Process().num_fds())
    assert open_files[-10] <= open_files[10] + 30


def test_synthetic_scenes_are_seeded_and_in_carlas_layout(tmp_path):
    folders = [
        synthesize(tmp_path / str(n), width=64, height=48, images=2, seed=s)
        for n, s in enumerate((1, 1, 2))
    ]
    first, again, other = (
        {p.relative_to(f): p.read_bytes() for p in f.rglob("*.*")} for f in folders
    )
    assert first == again != other
    dev = folders[0] / "dev"
    image, target = CocoDetection(
        dev, dev / "kwcoco_annotations.json", modalities=["rgb", "depth"]
    )[0]
    metres = (
        pixels(dev / "depth" / f"{target['image_id']}.png") @ [1, 256, 65536] * 1000 / (2**24 - 1)
    )
    np.testing.assert_allclose(image[3] * 1000, metres, rtol=1e-6)
    assert target["perturbable_mask"].any()
    assert target["patch_corners"].shape == (4, 2)
    assert not (folders[0] / "train" / "foreground_mask").exists()


def test_synthesizing_never_replaces_real_data(tmp_path):
    (tmp_path / "carla_over_obj_det" / "train").mkdir(parents=True)
    with pytest.raises(UserError, match="not synthetic"):
        synthesize(tmp_path, images=1)
