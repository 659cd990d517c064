"""The script that prepares the pictures of the published figures."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image


@pytest.mark.slow
def test_boxes_follow_their_pixels_and_slivers_become_crowds(tmp_path):
    picture = Image.new("L", (128, 64))
    picture.putpixel((70, 20), 255)
    picture.save(tmp_path / "a.png")
    boxes = [[70, 20, 10, 10], [84, 36, 10, 10], [40, 20, 26, 10], [0, 0, 10, 10]]
    coco = {
        "images": [{"id": 7, "file_name": "a.png"}],
        "annotations": [
            {"id": n, "image_id": 7, "category_id": 1, "bbox": box} for n, box in enumerate(boxes)
        ],
    }
    (tmp_path / "a.json").write_text(json.dumps(coco))
    paths = tmp_path, tmp_path / "a.json", tmp_path / "out"
    command = [sys.executable, "-m", "scripts.crop_dataset", *paths, "--size", "32", "32"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
    kept = json.loads((tmp_path / "out" / "annotations.json").read_text())["annotations"]
    assert [(thing["bbox"], thing["iscrowd"]) for thing in kept] == [
        ([6, 4, 10, 10], 0),
        ([20, 20, 10, 10], 0),
        ([0, 4, 2, 10], 1),
    ]
    assert Image.open(tmp_path / "out" / "7.png").getpixel((6, 4)) == 255
