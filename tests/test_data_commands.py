import json

import pytest
from PIL import Image

from mart.data.__main__ import main
from tests.datasets import WRITERS, boxes_of, small_coco, write_coco, write_pictures


def check(capsys, *arguments):
    code = main(["check", *map(str, arguments), "--json"])
    return code, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("kind", WRITERS)
def test_check_counts(kind, tmp_path, capsys):
    root = write_pictures(small_coco(), tmp_path / "images")
    counts = {"images": 3, "boxes": 2, "categories": 2, "per_class": {"café": 1, "no": 1}}
    path = WRITERS[kind](small_coco(), tmp_path)
    assert check(capsys, path, "--root", root) == (0, {**counts, "warnings": [], "errors": []})
    assert main(["check", str(path)]) == 0
    assert "3 images, 2 boxes, 2 categories" in capsys.readouterr().out


def test_check_reports_every_problem_at_once(tmp_path, capsys):
    content = small_coco()
    root = write_pictures(content, tmp_path)
    (root / "a.png").unlink()
    (root / "sub" / "b.png").write_text("no picture")
    Image.new("RGB", (9, 9)).save(root / "z.png")
    content["annotations"][0]["category_id"] = 9
    content["annotations"][1]["bbox"] = None
    code, summary = check(capsys, write_coco(content, tmp_path), "--root", root)
    assert (code, summary["boxes"]) == (2, 2)
    for words in (
        "a.png",
        "sub/b.png can't be read",
        "z.png is 9x9",
        "category_id 9",
        "bbox is None",
    ):
        assert sum(words in error for error in summary["errors"]) == 1


def test_synthesize_then_check(tmp_path, capsys):
    assert main(["synthesize", str(tmp_path), "--size", "64x48", "--images", "3"]) == 0
    dev = tmp_path / "carla_over_obj_det" / "dev"
    assert main(["check", str(dev / "kwcoco_annotations.json"), "--root", str(dev)]) == 0
    assert main(["synthesize", str(tmp_path), "--size", "big"]) == 2
    assert "WIDTHxHEIGHT" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "counts", "warning"),
    [
        ("cvat_coco.json", [100, 273, 20], ""),
        ("roboflow_annotations.coco.json", [29, 376, 14], ""),
        ("label_studio_result.json", [11, 11, 8], ""),
        ("sahi_terrain_all.json", [3, 22, 2], "small, medium and large"),
        ("hit_uav_almost_coco.json", [290, 2460, 5], ""),
    ],
)
def test_real_tool_exports(name, counts, warning, real_data, capsys):
    code, summary = check(capsys, real_data / "tool_exports" / name)
    assert (code, [summary[key] for key in ("images", "boxes", "categories")]) == (0, counts)
    assert warning in " ".join(summary["warnings"])


def test_real_voc_has_the_coordinates_of_its_coco_file(real_data):
    folder = real_data / "hit_uav"
    voc, coco = (
        {
            name: sorted(box for _, box, _ in boxes)
            for name, boxes in boxes_of(path, folder / "val").items()
        }
        for path in (folder / "voc_val", folder / "annotations" / "val.json")
    )
    assert voc == coco
    assert sum(map(len, voc.values())) == 858
