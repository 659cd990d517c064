"""What labelling tools write. A right reading puts one box on each picture's bright area."""

import re

import pytest

from mart.data import CocoDetection
from mart.errors import MartWarning, UserError
from tests.datasets import (
    WRITERS,
    assert_boxes_are_on_the_bright_area,
    boxes_of,
    bright_picture,
    one_box,
    write,
)

pytestmark = pytest.mark.filterwarnings("error::mart.errors.MartWarning")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "images").mkdir()
    bright_picture().save(tmp_path / "images/a.png")
    return tmp_path / "images"


def edit(kind, folder, old, new, content=None):
    path = WRITERS[kind](content or one_box(["a.png"]), folder)
    file = path if path.is_file() else next(path.iterdir())
    text, count = re.subn(old, new, file.read_text())
    assert count == 1
    write(file, text)
    return path


def assert_right(root, path, warning=None):
    if warning is None:
        dataset = CocoDetection(root, path)
    else:
        with pytest.warns(MartWarning, match=warning):
            dataset = CocoDetection(root, path)
    assert_boxes_are_on_the_bright_area(dataset, images=1)
    return dataset


@pytest.mark.parametrize(
    "keypoints", [" 0.2 0.2 2 0.4 0.3 2", " 0.2 0.2 1", " 0.2 0.2 2.0 0 0 0 0.3 0.3 1"]
)
def test_keypoints_that_are_no_polygon(keypoints, root, tmp_path):
    labels = edit("yolo", tmp_path, "$", keypoints)
    assert_right(root, labels)
    write(tmp_path / "data.yaml", "names: [car]\nkpt_shape: [2, 3]")
    assert_right(root, labels)


@pytest.mark.parametrize("keypoints", [" 0.2 0.2", " 0.2 0.2 1 0 0 0", " 0.2 0.2 0.9 0.4 0.3 0.8"])
def test_keypoints_that_could_be_a_polygon(keypoints, root, tmp_path):
    labels = edit("yolo", tmp_path, "$", keypoints)
    with pytest.raises(UserError, match="kpt_shape"):
        CocoDetection(root, labels)
    write(tmp_path / "data.yaml", "names: [car]\nkpt_shape: [2, 3]")
    assert_right(root, labels)
    write(tmp_path / "data.yaml", "names: [car]\nkpt_shape: null")
    with pytest.warns(MartWarning, match="read as polygons"):
        assert CocoDetection(root, labels)[0][1]["boxes"][0, 0] != pytest.approx(8)


@pytest.mark.parametrize("again", [r"\g<0>", r"\g<0>00 "])
def test_a_repeated_line(again, root, tmp_path):
    labels = edit("yolo", tmp_path, ".+", rf"\g<0>\n{again}")
    assert_right(root, labels, r"Repeated lines.*a.txt line 2")


@pytest.mark.parametrize("text", ['"car"\n"#"', "'car',\n'#',", "car;\n#;"])
def test_class_names_from_a_spreadsheet(text, root, tmp_path):
    labels = WRITERS["yolo"](one_box(["a.png"]), tmp_path)
    (tmp_path / "data.yaml").unlink()
    path = write(tmp_path / "Classes.TXT", text)
    assert assert_right(root, labels).class_names == ["car", "#"]
    for note in ("# my classes", "```txt", "sep=;"):
        write(path, f"{note}\n{text}")
        with pytest.raises(UserError, match=f"{note}' is no class name"):
            CocoDetection(root, labels)


def test_a_count_of_classes_without_names(root, tmp_path):
    WRITERS["yolo"](one_box(["a.png"]), tmp_path)
    path = write(tmp_path / "data.yaml", "val: images\nnc: 3")
    assert assert_right(root, path, "named by their numbers").class_names == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("degrees", "expected"),
    [
        ("90.0", [15, -1, 18, 32]),
        ("270", [15, -1, 18, 32]),
        ("180", [8, 6, 32, 18]),
        ("0", [8, 6, 32, 18]),
        ("-30", [5.643594, -0.794229, 36.712813, 31.588457]),
    ],
)
@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("coco", '"bbox"', '"attributes": {"occluded": false, "rotation": DEGREES}, "bbox"'),
        ("coco", '"bbox"', '"Attributes": {"Rotation": "DEGREES"}, "bbox"'),
        (
            "voc",
            "<bndbox>",
            "<attributes><attribute><name>rotation</name><value>DEGREES</value></attribute>"
            "</attributes><bndbox>",
        ),
    ],
)
def test_a_rotated_box(kind, old, new, degrees, expected, root, tmp_path):
    path = edit(kind, tmp_path, old, new.replace("DEGREES", degrees))
    assert boxes_of(path, root) == {"a.png": [("car", expected, False)]}


def test_a_rotation_that_is_no_number(tmp_path):
    with pytest.raises(UserError, match=r"annotation 1 \(its rotation 'left' is no number"):
        boxes_of(edit("coco", tmp_path, '"bbox"', '"attributes": {"rotation": "left"}, "bbox"'))


def test_lvis(root, tmp_path):
    new = '"neg_category_ids": [], "coco_url": "http://example.org/val2017/a.png"'
    assert_right(root, edit("coco", tmp_path, '"file_name": "a.png"', new))


def test_a_voc_picture_without_xml(root, tmp_path):
    bright_picture().save(root / "b.png")
    path = WRITERS["voc"](one_box(["a.png"]), tmp_path)
    assert_right(root, path, r"left out \(1\): b.png")


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("<bndbox>", "<difficult>Unspecified</difficult><bndbox>", None),
        ("<bndbox>", "<difficult>unknown</difficult><bndbox>", None),
        ("<width>80", "<width>Unspecified", None),
        ("<bndbox>", "<difficult>1</difficult><bndbox>", None),
    ],
)
def test_voc_fields_that_are_not_filled_in(old, new, warning, root, tmp_path):
    assert_right(root, edit("voc", tmp_path, old, new), warning)


def test_a_link_that_leads_nowhere(root, tmp_path):
    (root / "night").symlink_to("unmounted")
    assert_right(root, WRITERS["yolo"](one_box(["a.png"]), tmp_path), "night is a link")


def test_notes_among_the_labels(root, tmp_path):
    bright_picture().save(root / "license.png")
    labels = WRITERS["yolo"](one_box(["a.png", "license.png"]), tmp_path)
    write(labels / "README.txt", "One file for each picture.")
    assert_boxes_are_on_the_bright_area(CocoDetection(root, labels), images=2)


def test_a_class_name_that_was_typed_in_two_ways(root, tmp_path):
    content = one_box(["a.png"])
    content["annotations"].append(content["annotations"][0] | {"id": 2, "category_id": 2})

    def read(*names):
        content["categories"] = [{"id": n, "name": name} for n, name in enumerate(names, start=1)]
        return CocoDetection(root, WRITERS["voc"](content, tmp_path))

    dataset = read("red car", "red\N{NO-BREAK SPACE}car")
    assert (dataset.class_names, dataset[0][1]["labels"].tolist()) == (["red car"], [1, 1])
    dataset.use_class_names(["bus", "red\N{NO-BREAK SPACE}car"])
    assert dataset[0][1]["labels"].tolist() == [2, 2]
    with pytest.warns(MartWarning, match="look alike.*'Car' and 'car'"):
        assert read("car", "Car").class_names == ["Car", "car"]
