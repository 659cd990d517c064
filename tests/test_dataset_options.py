"""`limit`, `unlabelled`, and what a data set says of itself."""

import re
import shutil

import pytest
import torch
import yaml

from mart.__main__ import main
from mart.data import CocoDetection, synthesize
from mart.data.formats.reading import read_annotations
from mart.errors import MartWarning, UserError
from tests.datasets import WRITERS, one_box, small_coco, write, write_pictures
from tests.helpers import refusal, run


def test_a_limit_is_a_fixed_sample_with_its_own_boxes(scenes):
    folder = scenes / "carla_over_obj_det" / "val"
    whole, five, nine, over = (
        CocoDetection(folder / "rgb", folder / "kwcoco_annotations.json", limit=limit)
        for limit in (None, 5, 9, 99)
    )
    ids = [each.annotations.image_ids.tolist() for each in (five, nine, whole)]
    assert (len(five), five.limit, five.images_before_limit, len(over)) == (5, 5, 21, 21)
    assert set(ids[0]) < set(ids[1])
    assert ids[0] == sorted(ids[0]) != ids[2][:5]
    assert len({each.annotations.sha256 for each in (whole, five, nine, over)}) == 3
    for image, target in five:
        expected_image, expected = whole[ids[2].index(target["image_id"])]
        assert torch.equal(image, expected_image)
        assert all(torch.equal(target[key], expected[key]) for key in ("boxes", "labels", "area"))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_limit_draws_the_same_pictures_in_every_format_and_release(kind, tmp_path):
    content = one_box([f"{number}.png" for number in range(10)])
    root = write_pictures(content, tmp_path / "images")
    dataset = CocoDetection(root, WRITERS[kind](content, tmp_path), limit=3)
    assert dataset.annotations.file_names.tolist() == ["6.png", "7.png", "8.png"]


@pytest.mark.parametrize(("kind", "ours"), [("coco", False), ("voc", True), ("yolo", True)])
def test_made_up_ids_are_marked(kind, ours, tmp_path):
    root = write_pictures(small_coco(), tmp_path / "images")
    assert read_annotations(WRITERS[kind](small_coco(), tmp_path), root=root).ids_are_ours is ours


def test_unlabelled_pictures(tmp_path):
    root = write_pictures(small_coco(), tmp_path / "photos")
    dataset = CocoDetection(root, "not read.json", modalities=["rgb"], unlabelled=True)
    dataset.use_class_names(["car", None, "bus"])
    assert dataset.annotations.file_names.tolist() == ["a.png", "sub/b.png", "z.png"]
    assert {n: c.name for n, c in dataset.categories_by_label.items()} == {1: "car", 3: "bus"}
    assert [category.id for category in dataset.annotations.categories] == [1, 3]
    ((image, target),) = CocoDetection(root / "sub/b.png", unlabelled=True)
    assert (image.shape, target["boxes"].shape) == ((3, 80, 40), (0, 4))
    write(root / "phone.HEIC", "")
    with pytest.warns(MartWarning, match=r"left out \(1\): phone.HEIC"):
        CocoDetection(root, unlabelled=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"limit": 0}, "limit=0 must be"),
        ({"limit": 0.1}, "limit=0.1 must be"),
        *(({"value_range": v}, "must be [low,high]") for v in (5, "19", [9, 1], [1], [0, "inf"])),
        ({"unlabelled": "no"}, "must be true or false"),
        ({"unlabelled": True}, "holds no pictures"),
        ({}, "annFile= must be set"),
    ],
)
def test_wrong_options(options, words, tmp_path):
    with pytest.raises(UserError, match=re.escape(words)):
        CocoDetection(tmp_path, **options)


@pytest.mark.parametrize(
    ("split", "name", "metres"),
    [
        ("dev", "1a.png", 3),
        ("dev", "2a.png", 0.03),
        ("hallucination", "2a.png", 3),
        ("disappearance", "1a.png", 0.03),
        ("mine", "1a.png", None),
    ],
)
def test_carlas_depth_budget(split, name, metres, tmp_path):
    dev = synthesize(tmp_path, width=80, height=60, images=1) / "dev"
    root = shutil.copytree(dev, tmp_path / split)
    for path in list(root.glob("*/*")):
        path.rename(path.with_name(re.sub(r"^\d+", name[:2], path.name)))
    path = WRITERS["coco"](one_box([name]), tmp_path)
    image, target = CocoDetection(root, path, modalities=["rgb", "depth"]).stored(0)
    assert (image.dtype, target.get("depth_eps_m")) == (torch.float32, metres)
    assert "depth_eps_m" not in CocoDetection(root, path, modalities=["rgb"])[0][1]


@pytest.mark.slow
def test_a_run_takes_a_limit_whatever_its_seed(evaluate, on_val_images, tmp_path):
    overrides = *evaluate, *on_val_images(21), "datamodule.test_dataset.limit=2"
    first, second = (run(tmp_path / str(n), *overrides, f"seed={n}") for n in (1, 2))
    assert first["data"]["test"]["images"] == 2
    assert first["metrics"] == second["metrics"]


def test_a_run_saved_without_the_keys_takes_them(trained, tmp_path, capsys):
    saved = yaml.safe_load((trained / ".hydra/config.yaml").read_text())
    for key in ("split", "limit", "value_range", "unlabelled"):
        saved["datamodule"]["test_dataset"].pop(key, None)
    write(tmp_path / ".hydra/config.yaml", yaml.safe_dump(saved))
    (tmp_path / "checkpoints").symlink_to(trained / "checkpoints")
    assert main([f"resume={tmp_path}", "datamodule.test_dataset.limit=7", "--cfg", "job"]) == 0
    assert "limit: 7" in capsys.readouterr().out


def test_only_the_test_split_may_be_unlabelled(demo, tmp_path, capsys):
    overrides = *demo, "+datamodule.train_dataset.unlabelled=true"
    assert "for the test split" in refusal(capsys, tmp_path / "run", *overrides)
