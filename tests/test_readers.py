"""COCO, VOC and YOLO give the clean result, or a message that names the cause."""

import json
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mart.data.formats.reading import read_annotations
from mart.errors import UserError
from tests.datasets import WRITERS, boxes_of, small_coco, write, write_coco, write_pictures
from tests.helpers import results_of, run

CLEAN = {
    "a.png": [("café", [10, 5, 20.5, 10], False)],
    "sub/b.png": [("no", [5, 10, 30, 60], False)],
    "z.png": [],
}


@pytest.fixture
def root(tmp_path):
    return write_pictures(small_coco(), tmp_path / "images")


def text_files(folder):
    return sorted(p for p in folder.rglob("*") if p.suffix in (".json", ".xml", ".txt", ".yaml"))


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    "save",
    [
        *(
            lambda text, e=e: text.encode(e)
            for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")
        ),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: ("\n" + text.replace("\n", "\n\n") + "\n \n").encode(),
        lambda text: text.replace("é", "e\u0301").encode(),
    ],
)
def test_other_ways_of_saving(kind, save, root, tmp_path):
    path = WRITERS[kind](small_coco(), tmp_path)
    for file in text_files(tmp_path):
        file.write_bytes(save(file.read_text(encoding="utf-8")))
    assert boxes_of(path, root) == CLEAN


@pytest.mark.parametrize(
    ("kind", "pattern", "replacement"),
    [
        ("coco", r'"(\w+)":', lambda match: match[0].upper()),
        ("coco", r"\d+(\.\d+)?", r'"\g<0>"'),
        ("coco", r"20\.5", '"20,5"'),
        ("coco", r',\s*"area": \d+,\s*"iscrowd": 0|"info": {},', ""),
        ("coco", r'"info": {}', '"info": []'),
        ("coco", "sub/", r"sub\\\\"),
        ("coco", '"annotations"|"file_name"', lambda m: m[0].replace("ns", "n").replace("_", "")),
        ("voc", r"</?\w+>", lambda match: match[0].upper()),
        ("voc", r"30\.5", " 30,5 "),
        ("voc", r"<filename>.*</filename>", "<filename>stale.jpg</filename>"),
        ("voc", "</bndbox>", "</bndbox><part><name>hand</name><bndbox/></part>"),
        ("yolo", r"(\d)\.(\d)", r"\1,\2"),
        ("yolo", r"(\d) ", r"\1\t "),
        ("yolo", r"names: .*", "NAMES:\n  1: no\n  0: café"),
    ],
)
def test_other_spellings(kind, pattern, replacement, root, tmp_path):
    path = edited(kind, pattern, replacement, tmp_path)
    assert boxes_of(path, root) == CLEAN


def edited(kind, pattern, replacement, folder):
    path, changes = WRITERS[kind](small_coco(), folder), 0
    for file in text_files(folder):
        text, count = re.subn(pattern, replacement, file.read_text(encoding="utf-8"))
        write(file, text)
        changes += count
    assert changes
    return path


@pytest.mark.parametrize(
    ("kind", "pattern", "replacement", "words"),
    [
        ("coco", r"20\.5", "NaN", "not finite (1): annotation 1"),
        ("coco", r"20\.5", '"1,234"', "may be thousands or a decimal"),
        ("coco", r"20\.5", "20,5", "annotation 1 (its bbox is"),
        ("coco", '"id": 3', '"id": 2', "Duplicate image ids (1): 2"),
        ("coco", '"image_id": 2', '"image_id": 9', "annotation 2 has image_id 9"),
        ("coco", '"category_id": 2', '"category_id": 9', "annotation 2 has category_id 9"),
        ("coco", '"name": "no"', '"name": "café"', "several ids"),
        ("coco", '"images"', '"pictures"', "no list 'images'"),
        ("coco", '"iscrowd": 0', '"iscrowd": 0, "BBox": [1, 1, 1, 1]', "'bbox' twice"),
        ("coco", r'"info": {}', '"info": ' + "[" * 100_000, "nested too deeply"),
        ("voc", "<xmin>10</xmin>", "", "a.xml object 1 (it has no <xmin>)"),
        ("voc", "<xmin>10</xmin>", r"\g<0>\g<0>", "<xmin> twice"),
        ("voc", "</annotation>", "", "not valid XML"),
        ("voc", "annotation>", "annotations>", "not VOC's <annotation>"),
        ("voc", "(?s)<object>.*</object>", r"<objects>\g<0></objects>", "outside an <object>"),
        ("voc", "<annotation>", '<!DOCTYPE a [<!ENTITY e "x">]><annotation>', "XML entities"),
        ("yolo", r"^1 .*", "1 20 40 30 60", "sub/b.txt line 1 (its numbers must be shares"),
        ("yolo", r"^1 .*", r"\g<0> 0.9", "6 fields"),
        ("yolo", r"^1 ", "7 ", "sub/b.txt line 1 has category_id 7"),
        ("yolo", "names:", "nc: 3\nnames:", "not what its nc says"),
    ],
    ids=lambda value: value[:20],
)
def test_faults_are_named(kind, pattern, replacement, words, root, tmp_path):
    with pytest.raises(UserError, match=re.escape(words)):
        read_annotations(edited(kind, pattern, replacement, tmp_path), root=root)


def test_the_box_limit_can_be_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("MART_MAX_BOXES", "0")
    with pytest.raises(UserError, match="MART_MAX_BOXES"):
        read_annotations(write_coco(small_coco(), tmp_path))


def test_data_yaml_never_mixes_splits(tmp_path):
    for split in ("train", "valid"):
        write_pictures(small_coco(), tmp_path / split / "images")
        WRITERS["yolo"](small_coco(), tmp_path / split)
    path = write(
        tmp_path / "data.yaml", "train: ../train/images\nval: valid/images\nnames: [café, no]"
    )
    assert boxes_of(path, tmp_path / "valid" / "images") == CLEAN
    assert len(read_annotations(path)) == 6
    with pytest.raises(UserError, match="holds the splits"):
        read_annotations(path, root=tmp_path)


def test_yolo_polygons_and_pictures_without_labels_are_warned_of(root, tmp_path):
    labels = WRITERS["yolo"](small_coco(), tmp_path)
    write(labels / "a.txt", "0 0.125 0.125 0.38125 0.2 0.2 0.375")
    (labels / "z.txt").unlink()
    assert boxes_of(labels) == CLEAN
    assert len(read_annotations(labels).warnings) == 2


@pytest.mark.parametrize("kind", ["voc", "yolo"])
def test_every_format_gives_the_same_map(kind, evaluate, trained, dev, tmp_path):
    path = WRITERS[kind](json.loads((dev / "kwcoco_annotations.json").read_text()), tmp_path)
    figures = run(tmp_path / "run", *evaluate, f"datamodule.test_dataset.annFile={path}")["metrics"]
    assert figures == pytest.approx(results_of(trained)["metrics"], abs=1e-9)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=6,
)


def assert_result_or_clear_error(path, root=None):
    try:
        read = read_annotations(path, root=root)
    except UserError as error:
        assert len(str(error)) > len(str(path))
    else:
        assert all(map(math.isfinite, [*read.boxes.ravel(), *read.areas]))
        assert read.first_box[-1] == len(read.boxes)


@settings(max_examples=400)
@given(data=st.data())
def test_any_value_anywhere_in_coco(data, tmp_path):
    content = holder = small_coco()
    while True:
        key = data.draw(
            st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder)))
        )
        if not (
            holder[key] and isinstance(holder[key], dict | list) and data.draw(st.integers(0, 4))
        ):
            break
        holder = holder[key]
    holder[key] = data.draw(JSON_VALUES)
    assert_result_or_clear_error(write(tmp_path / "damaged.json", json.dumps(content)))


@pytest.mark.parametrize("kind", WRITERS)
@settings(max_examples=200)
@given(data=st.data())
def test_damaged_bytes(kind, data, root, tmp_path):
    path = WRITERS[kind](small_coco(), tmp_path)
    file = data.draw(st.sampled_from(text_files(tmp_path)))
    content = file.read_bytes()
    start = data.draw(st.integers(0, len(content)))
    junk = st.binary(max_size=3) | st.sampled_from(
        [b"-", b"e999", b"nan", b'"', b"<", b"\n", b"[", b": "]
    )
    file.write_bytes(
        content[:start] + data.draw(junk) + content[start + data.draw(st.integers(0, 12)) :]
    )
    assert_result_or_clear_error(path, root)
