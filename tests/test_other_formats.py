"""Annotations that mart doesn't read are refused, with what it reads instead."""

import json
from itertools import product

import pytest
from PIL import Image

from mart.data import CocoDetection
from mart.data.__main__ import main
from mart.errors import UserError

KITTI = "Car 0.00 0 -1.58 10.0 10.0 40.0 30.0 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"
LABELME = {"imagePath": "a.png", "shapes": [{"label": "car", "points": [[10, 10], [40, 30]]}]}
BOX = {"x1": 10, "y1": 10, "x2": 40, "y2": 30}
# For each format: the pictures' folder, and a file of annotations with its content.
FORMATS = {
    "KITTI": ("training/image_2", "training/label_2/a.txt", KITTI),
    "KITTI in labels": ("images", "labels/a.txt", KITTI),
    "KITTI with scores": ("images", "labels/a.txt", KITTI.replace("\n", " 0.9\n")),
    "KITTI with numbers": ("images", "labels/a.txt", "0 0 0 0 10 10 40 30 0 0 0 0 0 0 0\n"),
    "KITTI tracking": ("image_02", "label_02/0000.txt", f"0 1 {KITTI}"),
    "DOTA": ("images", "labelTxt/a.txt", "gsd:0.1\n10 10 40 10 40 30 10 30 plane 0\n"),
    "VisDrone": ("images", "annotations/a.txt", "10,10,30,20,1,4,0,0\n"),
    "MOT": ("img1", "gt/gt.txt", "1,1,10,10,30,20,1,1,1.0\n"),
    "WIDER FACE": ("images", "split/wider_val_bbx_gt.txt", "a.png\n1\n10 10 30 20 0 0 0 0 0 0\n"),
    "Keras": ("train", "train/_annotations.txt", "a.png 10,10,40,30,0\n"),
    "OIDv4": ("images", "Label/a.txt", "Car 10.0 10.0 40.0 30.0\n"),
    "pixels": ("images", "labels/a.txt", "0 10 10 40 30\n"),
    "CSV": ("train", "train/_annotations.csv", "filename,xmin,ymin,xmax,ymax\na.png,1,1,9,9\n"),
    "spreadsheet": ("images", "boxes.xlsx", b"PK\3\4\x14\xff\xfe\x80"),
    "LabelMe": ("train", "train/a.json", json.dumps(LABELME)),
    "Label Studio": ("images", "export.json", json.dumps([{"annotations": [{"result": []}]}])),
    "BDD": ("images", "labels/det_val.json", json.dumps([{"labels": [{"box2d": BOX}]}])),
    "CrowdHuman": ("images", "val.odgt", '{"ID": "a", "gtboxes": []}\n{"ID": "b"}\n'),
    "CVAT": (
        "images",
        "annotations.xml",
        '<annotations><image name="a.png"><box label="car" xtl="10"/></image></annotations>',
    ),
    "LabelMe's XML": (
        "images",
        "annotations/a.xml",
        "<annotation><object><name>car</name><polygon><pt/></polygon></object></annotation>",
    ),
    "HRSC": ("images", "annotations/a.xml", "<HRSC_Image><HRSC_Objects/></HRSC_Image>"),
    "FAIR1M": (
        "images",
        "annotations/a.xml",
        "<annotation><objects><object><points><point>1,2</point></points></object></objects>"
        "</annotation>",
    ),
}


def write(top, name):
    pictures, file, content = FORMATS[name]
    for folder in (top / pictures, (top / file).parent):
        folder.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (64, 48)).save(top / pictures / "a.png")
    (top / file).write_bytes(content if isinstance(content, bytes) else content.encode())
    return top / pictures, top / file


@pytest.mark.parametrize("name", FORMATS)
def test_the_file_its_folder_and_the_top_folder_are_refused_with_our_formats(name, tmp_path):
    top = tmp_path / "downloads" / "data" / "top"
    pictures, file = write(top, name)
    for given, root in product((file, file.parent, top), (None, pictures)):
        with pytest.raises(UserError, match=r"COCO.*VOC.*YOLO.*class x_centre y_centre width"):
            CocoDetection(root, given)


def test_check_shows_a_kitti_line_and_the_expected_one(tmp_path, capsys):
    write(tmp_path, "KITTI with scores")
    assert main(["check", str(tmp_path)]) == 2
    printed = capsys.readouterr().err
    assert "a.txt line 1 ('Car' is no number)" in printed
    assert printed.count("class x_centre y_centre width height") == 1
    assert "kpt_shape" not in printed


def test_one_wrong_line_among_boxes_is_named_without_the_list_of_formats(tmp_path):
    pictures, file = write(tmp_path, "pixels")
    file.write_text("0 0.5 0.5 0.2 0.2\n0 10 10 40 30\n")
    with pytest.raises(UserError, match=r"a.txt line 2 \(.*from 0 to 1\)\.$"):
        CocoDetection(pictures, file.parent)
