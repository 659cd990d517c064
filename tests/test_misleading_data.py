"""Data that can be read in a wrong way is read in the right one, or refused by its cause."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, TiffImagePlugin
from torchvision.tv_tensors import BoundingBoxes

import mart
from mart.data import CocoDetection, synthesize
from mart.data.__main__ import main
from mart.errors import UserError
from tests.datasets import (
    WRITERS,
    assert_boxes_are_on_the_bright_area,
    bright_picture,
    one_box,
    write,
    write_coco,
    write_pictures,
)
from tests.layouts import LAYOUTS
from tests.test_scoring_rules import A, finder

pytestmark = pytest.mark.filterwarnings("ignore::mart.errors.MartWarning")
TRUTH = {"train": one_box(["a.png", "b.png"]), "val": one_box(["c.png"])}


def test_a_listed_voc_picture_without_xml(tmp_path):
    LAYOUTS["voc_devkit"](TRUTH, tmp_path)
    (tmp_path / "VOCdevkit/VOC2007/Annotations/b.xml").unlink()
    with pytest.raises(UserError, match=r"without an XML file.*\(1\): b.png"):
        CocoDetection(None, tmp_path, split="train")
    assert len(CocoDetection(None, tmp_path, split="val")) == 1


def save_tiff(path, *pages):
    """A page is a picture and its NewSubfileType."""
    with TiffImagePlugin.AppendingTiffWriter(path, True) as file:
        for picture, kind in pages:
            picture.save(file, "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: kind})
            file.newFrame()


def paged(folder, name, frames):
    content = one_box([name] * len(frames))
    for image, frame in zip(content["images"], frames, strict=True):
        image["frame_index"] = frame
    return folder, write_coco(content, folder)


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.gif"])
def test_frame_index_names_the_page(name, tmp_path):
    first, *others = (bright_picture(levels=(level, 235)) for level in (10, 20, 30))
    first.save(tmp_path / name, save_all=True, append_images=others)
    data = CocoDetection(*paged(tmp_path, name, [2, 0, 1]))
    assert [int(data.stored(index)[0].min()) for index in range(3)] == [30, 10, 20]
    assert main(["check", str(data.annotations.source), "--root", str(tmp_path)]) == 0
    for frames, message in (([None, None], "frame_index, from 0"), ([1, 3], "frame_index 3")):
        with pytest.raises(UserError, match=message):
            CocoDetection(*paged(tmp_path, name, frames))
        assert main(["check", str(data.annotations.source), "--root", str(tmp_path)]) == 2


@pytest.mark.parametrize("frame", [None, 0])
def test_thumbnails_and_previews_are_no_pages(frame, tmp_path):
    picture, blank, small = bright_picture(), Image.new("L", (80, 60)), Image.new("L", (20, 15))
    save_tiff(tmp_path / "marked.tif", (small, 1), (picture, 0), (blank, 1))
    save_tiff(tmp_path / "pyramid.tif", (picture, 0), (small, 0))
    picture.save(tmp_path / "phone.jpg", "MPO", save_all=True, append_images=[blank])
    for name in ("marked.tif", "pyramid.tif", "phone.jpg"):
        assert_boxes_are_on_the_bright_area(CocoDetection(*paged(tmp_path, name, [frame])), 1)


def test_a_videos_frame_in_a_file_of_its_own(tmp_path):
    bright_picture().save(tmp_path / "a.tif")
    assert_boxes_are_on_the_bright_area(CocoDetection(*paged(tmp_path, "a.tif", [57])), 1)


@pytest.mark.parametrize("kind", ["coco", "voc"])
@pytest.mark.parametrize("stated", [(80, 60), (0, 0)])
@pytest.mark.parametrize("names", [["a.png"], ["a.png", "b.png"]])
def test_a_files_boxes_from_0_to_1(names, stated, kind, tmp_path):
    root, content = write_pictures(one_box(names), tmp_path / "images"), one_box(names, stated)
    content["annotations"][-1]["bbox"] = [0.6, 0.25, 0.6, 0.3]
    with pytest.raises(UserError, match="0 to 1; they must be in pixels"):
        CocoDetection(root, WRITERS[kind](content, tmp_path))


def test_a_coco_file_of_corners(tmp_path):
    content = one_box([f"{number}.png" for number in range(6)])
    for box in content["annotations"]:
        box["bbox"] = [40, 30, 70, 50]
    with pytest.raises(UserError, match="xyxy"):
        CocoDetection(write_pictures(content, tmp_path), write_coco(content, tmp_path))


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        (torch.tensor([[0.1, 0.1, 0.5, 0.4]]), "0 to 1"),
        (np.array([[0.5, 0.5, 0.2, 0.2]]), "0 to 1"),
        (BoundingBoxes([A], format="XYXY", canvas_size=(120, 160)), r"canvas_size=\(120, 160\)"),
        (BoundingBoxes([A], format="XYWH", canvas_size=(80, 60)), r"canvas_size=\(80, 60\)"),
    ],
)
def test_a_target_on_another_scale(boxes, cause):
    with pytest.raises(UserError, match=rf"data\[0\]: .*{cause}"):
        mart.evaluate(finder([A]), [(bright_picture(), {"boxes": boxes, "labels": [1]})])


@pytest.mark.parametrize("seed", range(5))
def test_polygons_and_turned_boxes_need_no_key(seed, tmp_path):
    rng, content = np.random.default_rng(seed), one_box(["a.png"])
    labels = WRITERS["yolo"](content, tmp_path)
    angles = rng.uniform(0, 6.3, (40, 1)) + np.pi / 2 * np.arange(4)
    offsets = 0.05 * np.stack([np.cos(angles), np.sin(angles)], axis=2)
    corners = rng.uniform(0.05, 0.95, (40, 1, 2)) + offsets
    write(labels / "a.txt", "\n".join(f"0 {' '.join(map(str, c.ravel()))}" for c in corners))
    boxes = CocoDetection(write_pictures(content, tmp_path / "images"), labels)[0][1]["boxes"]
    assert boxes[:, :2].numpy() == pytest.approx(corners.min(axis=1) * [80, 60], abs=1e-3)


@pytest.mark.parametrize(
    "lines",
    [
        "0 0.1 0.1 0.1 0.1\n0 0.4 0.4 0.6 0.45 0.5 0.6",  # among plain boxes, as Roboflow's are
        "0 0.5 0.4 0.6 0.5 0.5 0.6 0.4 0.5",  # a turned box
    ],
)
def test_a_single_polygon_in_the_middle_needs_no_key(lines, tmp_path):
    content = one_box(["a.png"])
    labels = write(WRITERS["yolo"](content, tmp_path) / "a.txt", lines).parent
    boxes = CocoDetection(write_pictures(content, tmp_path / "images"), labels)[0][1]["boxes"]
    assert boxes[-1].tolist() == pytest.approx([32, 24, 48, 36])


@pytest.mark.parametrize(
    ("layout", "path"),
    [("yolo_lists", "val.txt"), ("voc_devkit", "VOCdevkit/VOC2007/ImageSets/Main/val.txt")],
)
def test_a_path_is_not_found_by_its_end_in_another_split(layout, path, tmp_path):
    top = tmp_path / "pets"
    LAYOUTS[layout](TRUTH, top)
    assert len(CocoDetection(None, write(top / path, "/home/me/train/pets/images/a.png"))) == 1
    with pytest.raises(UserError, match=r"don't exist.*val/images/a.png"):
        CocoDetection(None, write(top / path, "/data/val/images/a.png"))
    with pytest.raises(UserError, match=r"same picture.*night/images/a.png"):
        CocoDetection(None, write(top / path, "day/images/a.png\nnight/images/a.png"))


def test_a_split_is_not_found_by_its_end_in_another(tmp_path):
    LAYOUTS["yolo_lists"](TRUTH, tmp_path)
    for kind in ("images", "labels"):
        shutil.copytree(tmp_path / kind, tmp_path / "day" / kind)
    write(tmp_path / "data.yaml", "train: day/images\nval: /data/val/day/images\nnames: [car]")
    with pytest.raises(UserError, match=r"Its val split.*doesn't exist"):
        CocoDetection(None, tmp_path / "data.yaml", split="val")


@pytest.mark.parametrize("kind", ["yolo", "voc"])
def test_annotations_behind_a_link_that_leads_nowhere(kind, tmp_path):
    root = write_pictures(one_box(["a.png", "night/b.png"]), tmp_path / "images")
    labels = WRITERS[kind](one_box(["a.png"]), tmp_path)
    (labels / "night").symlink_to("unmounted")
    with pytest.raises(UserError, match="night is a link"):
        CocoDetection(root, labels)


@pytest.mark.parametrize("name", ["mine.txt", "train/rgb/mine.png", "dev/kwcoco_annotations.json"])
def test_synthesize_replaces_only_what_it_drew(name, tmp_path):
    small = {"width": 48, "height": 48, "images": 1}
    synthesize(tmp_path, **small)
    folder = synthesize(tmp_path, seed=1, **small)
    write(folder / name, json.dumps("mine"))
    with pytest.raises(UserError, match=name):
        synthesize(tmp_path, **small)
    assert (folder / name).read_text() == '"mine"'
