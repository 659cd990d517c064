"""A downloaded data set works as it lies."""

import json
import re
import shlex
import shutil
import tempfile
from pathlib import Path, PurePosixPath

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mart.data import CocoDetection
from mart.data.__main__ import main
from mart.errors import MartWarning, UserError
from tests.datasets import one_box, write
from tests.helpers import run
from tests.layouts import LAYOUTS, colour_of

pytestmark = pytest.mark.filterwarnings("ignore::mart.errors.MartWarning")
TRUTH = {"train": one_box(["a.png", "b.png"]), "val": one_box(["c.png"])}
CLASSES = ["no", "traffic light", "café", "010"]


@st.composite
def truths(draw):
    classes = draw(st.permutations(CLASSES))
    stems = st.sampled_from(["0007", "7", "a.b", "x 1", "é", "sub/c", "d_jpg.rf.0f"])
    stems = draw(st.lists(stems, min_size=2, max_size=5, unique=True))
    cut, truth = draw(st.integers(1, len(stems) - 1)), {}
    for split, own in (("train", stems[:cut]), ("val", stems[cut:])):
        images, boxes = [], []
        for number, stem in enumerate(own):
            width, height = draw(st.integers(16, 64)), draw(st.integers(16, 64))
            name = stem + draw(st.sampled_from([".png", ".BMP", ".tif"]))
            images.append({"id": number, "file_name": name, "width": width, "height": height})
            for x in draw(st.lists(st.integers(0, 28), max_size=3, unique=True)):
                bbox = [x / 4, *(draw(st.integers(1, 32)) / 4 for _ in range(3))]
                kind = draw(st.integers(0, len(classes) - 1))
                boxes.append({"image_id": number, "category_id": kind, "bbox": bbox})
        categories = [{"id": number, "name": name} for number, name in enumerate(classes)]
        truth[split] = {"images": images, "annotations": boxes, "categories": categories}
    return truth


def written(content):
    names = {category["id"]: category["name"] for category in content["categories"]}
    return {
        (colour_of(image["file_name"]), image["height"], image["width"]): [
            (names[box["category_id"]], box["bbox"])
            for box in content["annotations"]
            if box["image_id"] == image["id"]
        ]
        for image in content["images"]
    }


def read(dataset):
    """Pictures are told apart by their pixels, so boxes on the wrong picture would show."""
    found = {}
    for image, target in map(dataset.stored, range(len(dataset))):
        names = [dataset.class_names[label - 1] for label in target["labels"]]
        boxes = target["bbox"].round(decimals=6).tolist()
        found[tuple(image[:, 0, 0].tolist()), *image.shape[1:]] = [*zip(names, boxes, strict=True)]
    assert len(found) == len(dataset)
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=12)
@given(truth=truths())
def test_every_layout_gives_the_truth_back(layout, truth, tmp_path):
    top = Path(tempfile.mkdtemp(dir=tmp_path))
    LAYOUTS[layout](truth, top)
    for split, content in truth.items():
        for root in (None, top):
            assert read(CocoDetection(root, top, split=split)) == written(content)


def check(capsys, *arguments):
    code = main(["check", *map(str, arguments), "--json"])
    return code, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_check_finds_the_splits_and_their_keys(layout, capsys):
    LAYOUTS[layout](TRUTH, Path("top"))
    code, found = check(capsys, "top")
    assert (code, found["images"], found["per_class"]) == (0, 3, {"car": 3})
    assert "also in" not in str(found["warnings"])
    for use, split in (("train", "train"), ("test", "val")):
        pairs = re.findall(rf"datamodule\.{use}_dataset\.(\w+)=(\S+)", " ".join(found["keys"]))
        assert read(CocoDetection(**dict(pairs))) == written(TRUTH[split])


@pytest.mark.parametrize(
    ("layout", "root", "annotations", "split"),
    [
        *(
            ("voc_devkit", root, f"VOCdevkit/VOC2007/{path}", split)
            for root in ("", "VOCdevkit/VOC2007/JPEGImages")
            for path, split in (
                ("ImageSets/Main/val.txt", None),
                ("ImageSets/Main/cat_val.txt", None),
                ("Annotations", "val"),
            )
        ),
        *(("yolo_lists", root, "val.txt", None) for root in ("", "images")),
        ("yolo_lists", "images", "data.yaml", "val"),
        ("yolo_lists_from_windows", "JPEGImages", "lists/val.txt", None),
        ("yolo_folders", "images/val", "pets.yaml", None),
        ("yolo_without_settings", "images", "labels", "val"),
        ("yolo_without_settings", "", "labels/val", None),
        ("roboflow_yolo", "valid", "data.yaml", None),
        ("roboflow_yolo", "", "data.yaml", "valid"),
        ("roboflow_voc", "valid", "valid", None),
        ("lvis", "val2017", "lvis_v1_val.json", None),
    ],
)
def test_other_ways_to_name_a_split(layout, root, annotations, split, tmp_path):
    truth = {**TRUTH, "val": one_box(["c.png", "d.png"])}
    LAYOUTS[layout](truth, tmp_path)
    for given_root in (tmp_path / root, *([] if "yaml" in annotations and not split else [None])):
        dataset = CocoDetection(given_root, tmp_path / annotations, split=split)
        assert read(dataset) == written(truth["val"])


@pytest.mark.parametrize(
    ("layout", "root", "annotations", "split", "words"),
    [
        ("yolo_lists", None, "data.yaml", None, "must name one split of"),
        ("yolo_lists", "images", "data.yaml", None, "Choose one with split="),
        ("roboflow_yolo", ".", ".", None, "train, val."),
        ("roboflow_coco", None, ".", "test", "train, valid."),
        ("roboflow_coco", "train", ".", "val", "root=train doesn't hold the pictures"),
        ("roboflow_voc", "train", ".", "val", "root=train doesn't hold the pictures"),
        ("roboflow_yolo", "train", "data.yaml", "val", "root=train doesn't hold the pictures"),
        ("coco", "val2017", "annotations/instances_val2017.json", "val", "set split=null"),
        ("yolo_lists", "images", "labels/a.txt", None, "one picture's boxes"),
    ],
)
def test_a_split_is_never_guessed(layout, root, annotations, split, words):
    LAYOUTS[layout]({**TRUTH, "val": one_box(["a.png"])}, Path.cwd())
    with pytest.raises(UserError, match=re.escape(words)):
        CocoDetection(root, annotations, split=split)


@pytest.mark.parametrize(
    ("layout", "path"),
    [("voc_devkit", "VOCdevkit/VOC2007/ImageSets/Main/train.txt"), ("yolo_lists", "train.txt")],
)
def test_lists_as_people_type_them(layout, path, tmp_path):
    LAYOUTS[layout](TRUTH, tmp_path)
    path = tmp_path / path
    for text in ("b\na", "a.png\nb.png", '# mine\n\n "images/a.png" \r\nimages\\b.png\r\n'):
        path.write_text(text, encoding="utf-16")
        dataset = CocoDetection(None, path)
        assert (read(dataset), dataset.annotations.warnings) == (written(TRUTH["train"]), [])
    with pytest.warns(MartWarning, match=r"each is read once \(1\): a.png"):
        assert len(CocoDetection(None, write(path, "a.png\nb.png\na.png"))) == 2
    with pytest.raises(UserError, match=r"don't exist \(1\): gone.png"):
        CocoDetection(None, write(path, "a.png\ngone.png"))
    with pytest.raises(UserError, match="lists no pictures"):
        CocoDetection(None, write(path, "\n"))


@pytest.mark.parametrize("layout", ["coco", "voc_devkit", "yolo_lists"])
def test_names_as_macos_stores_them(layout, tmp_path):
    truth = {**TRUTH, "val": one_box(["café 1.png"])}
    LAYOUTS[layout](truth, tmp_path)
    for path in list(tmp_path.rglob("café 1.*")):
        path.rename(path.with_stem("cafe\u0301 1"))
    dataset = CocoDetection(None, tmp_path, split="val")
    assert (read(dataset), dataset.annotations.warnings) == (written(truth["val"]), [])


def test_a_folder_of_all_splits_is_warned_of(tmp_path):
    LAYOUTS["voc_devkit"](TRUTH, tmp_path)
    year = tmp_path / "VOCdevkit/VOC2007"
    with pytest.warns(MartWarning, match="train, trainval, val, set split="):
        assert len(CocoDetection(year / "JPEGImages", year / "Annotations")) == 3


def test_two_years_of_voc(tmp_path):
    LAYOUTS["voc_devkit"](TRUTH, tmp_path)
    shutil.copytree(tmp_path / "VOCdevkit/VOC2007", tmp_path / "VOCdevkit/VOC2012")
    dataset = CocoDetection(None, tmp_path, split="VOC2012/val")
    assert PurePosixPath(dataset.picture_path(0)).match("VOC2012/JPEGImages/c.png")
    with pytest.raises(UserError, match="VOC2007/val, VOC2012/train"):
        CocoDetection(None, tmp_path, split="val")


def test_the_printed_keys_run_and_overlap_is_counted(demo, tmp_path, capsys):
    top = tmp_path / "my pets (v1), é"
    names = {"train": ["a.png", "b.png", "e.png"], "val": ["a.png", "c.png", "d.png"]}
    truth = {split: one_box(own) for split, own in names.items()}
    LAYOUTS["roboflow_yolo"](truth, top)
    shutil.copy(top / "train/images/b.png", top / "valid/images/c.png")
    overlap = "that are also in the train split (2): a.png, c.png."
    assert main(["check", str(top)]) == 0
    printed, _, keys = capsys.readouterr().out.partition("The keys for a run:")
    assert overlap in printed
    unset = (f"datamodule.val_dataset.{key}=null" for key in ("root", "annFile"))
    results = run(
        tmp_path / "run",
        *(*demo, *unset, "datamodule.train_dataset.modalities=null", "trainer.max_steps=3"),
        *shlex.split(keys.replace("\\\n", "")),
    )
    assert [results["data"][split]["images"] for split in ("train", "test")] == [1, 3]
    assert sum(overlap in warning for warning in results["warnings"]) == 1


def test_check_on_a_real_download(real_data, capsys):
    code, found = check(capsys, real_data / "hit_uav")
    counts = {name: (each["images"], each["boxes"]) for name, each in found["splits"].items()}
    assert (code, counts) == (0, {"train": (400, 3208), "val": (120, 858)})
