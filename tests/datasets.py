"""One small data set, to write in each format and to damage."""

import json
from xml.sax.saxutils import escape

import numpy as np
import pytest
from PIL import Image

from mart.data.formats.reading import read_annotations


def small_coco():
    return {
        "info": {},
        "images": [
            {"id": 1, "file_name": "a.png", "width": 80, "height": 40},
            {"id": 2, "file_name": "sub/b.png", "width": 40, "height": 80},
            {"id": 3, "file_name": "z.png", "width": 40, "height": 40},
        ],
        "categories": [{"id": 1, "name": "café"}, {"id": 2, "name": "no"}],
        "annotations": [
            {
                "id": 1,
                "image_id": 1,
                "category_id": 1,
                "bbox": [10, 5, 20.5, 10],
                "area": 205,
                "iscrowd": 0,
            },
            {
                "id": 2,
                "image_id": 2,
                "category_id": 2,
                "bbox": [5, 10, 30, 60],
                "area": 1800,
                "iscrowd": 0,
            },
        ],
    }


def one_box(names, size=(80, 60)):
    """The truth of pictures from `bright_picture`."""
    return {
        "images": [
            {"id": n, "file_name": name, "width": size[0], "height": size[1]}
            for n, name in enumerate(names, 1)
        ],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [
            {"id": n, "image_id": n, "category_id": 1, "bbox": [8, 6, 32, 18]}
            for n in range(1, len(names) + 1)
        ],
    }


def bright_picture(size=(80, 60), levels=(20, 235), dtype=np.uint8):
    values = np.full(size[::-1], levels[0], dtype)
    values[6:24, 8:40] = levels[1]
    return Image.fromarray(values)


def assert_boxes_are_on_the_bright_area(dataset, images):
    assert len(dataset) == images
    for image, target in dataset:
        rows, columns = np.nonzero(image[0].numpy() > 0.5)
        bright = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert target["boxes"].tolist() == [pytest.approx(bright, abs=0.01)]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_pictures(content, root):
    for image in content["images"]:
        (root / image["file_name"]).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (image["width"], image["height"])).save(root / image["file_name"])
    return root


def write_coco(content, folder):
    return write(folder / "coco.json", json.dumps(content, indent=1, ensure_ascii=False))


def write_voc(content, folder):
    names = {category["id"]: category["name"] for category in content["categories"]}
    for image, boxes in _by_image(content):
        lines = ['<?xml version="1.0" encoding="utf-8"?>', "<annotation>"]
        lines += [f"<filename>{image['file_name']}</filename>"]
        lines += [f"<size><width>{image['width']}</width><height>{image['height']}</height></size>"]
        for box in boxes:
            x, y, width, height = box["bbox"]
            corners = {"xmin": x, "ymin": y, "xmax": x + width, "ymax": y + height}
            lines += [f"<object><name>{escape(names[box['category_id']])}</name><bndbox>"]
            lines += [f"<{key}>{value}</{key}>" for key, value in corners.items()]
            lines += ["</bndbox></object>"]
        write(
            (folder / "voc" / image["file_name"]).with_suffix(".xml"),
            "\n".join([*lines, "</annotation>"]),
        )
    return folder / "voc"


def write_yolo(content, folder):
    ids = [category["id"] for category in content["categories"]]
    names = ", ".join(category["name"] for category in content["categories"])
    write(folder / "data.yaml", f"train: images\nnames: [{names}]\n")
    for image, boxes in _by_image(content):
        lines = []
        for box in boxes:
            x, y, width, height = box["bbox"]
            sides = [image["width"], image["height"]] * 2
            shares = [
                a / b
                for a, b in zip([x + width / 2, y + height / 2, width, height], sides, strict=True)
            ]
            lines.append(" ".join(map(str, [ids.index(box["category_id"]), *shares])))
        write((folder / "labels" / image["file_name"]).with_suffix(".txt"), "\n".join(lines))
    return folder / "labels"


WRITERS = {"coco": write_coco, "voc": write_voc, "yolo": write_yolo}


def boxes_of(path, root=None):
    """What was read, by file name, in a form that no format shows through."""
    read = read_annotations(path, root=root)
    return {
        read.file_names[index]: [
            (read.categories[kind].name, box.round(6).tolist(), bool(crowd))
            for kind, box, crowd in zip(
                *(
                    column[read.rows(index)]
                    for column in (read.box_categories, read.boxes, read.crowds)
                ),
                strict=True,
            )
        ]
        for index in range(len(read))
    }


def _by_image(content):
    for image in content["images"]:
        yield image, [box for box in content["annotations"] if box["image_id"] == image["id"]]
