"""One truth, written as each kind of download lies on a disk.

A writer takes `{split: COCO content}` for `train` and `val`, and the top folder.
"""

import json
import zlib
from pathlib import PurePosixPath

from PIL import Image

from tests.datasets import write, write_voc, write_yolo

LAYOUTS = {}


def layout(writer):
    LAYOUTS[writer.__name__] = writer
    return writer


def colour_of(name):
    return tuple(zlib.crc32(PurePosixPath(name).name.encode()).to_bytes(4)[:3])


def pictures(content, folder):
    for image in content["images"]:
        path = folder / image["file_name"]
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (image["width"], image["height"]), colour_of(path.name)).save(path)


def annotations(writer, content, top, folder):
    written = writer(content, top / ".scratch")
    for path in [path for path in written.rglob("*") if path.is_file()]:
        write(folder / path.relative_to(written), path.read_text(encoding="utf-8"))
        path.unlink()


def lines(content, pattern):
    names = (PurePosixPath(image["file_name"]) for image in content["images"])
    return "".join(pattern.format(name=name, stem=name.with_suffix("")) + "\n" for name in names)


def names_of(truth):
    return [category["name"] for category in truth["train"]["categories"]]


def settings(truth, path, text):
    write(path, f"{text}\nnames: {json.dumps(names_of(truth))}\n")


def yolo_pair(content, top, images, labels):
    pictures(content, top / images)
    annotations(write_yolo, content, top, top / labels)


@layout
def coco(truth, top):
    for split, content in truth.items():
        pictures(content, top / f"{split}2017")
        write(top / f"annotations/instances_{split}2017.json", json.dumps(content))
        write(top / f"annotations/captions_{split}2017.json", "{}")


@layout
def lvis(truth, top):
    for split, content in truth.items():
        images = []
        for number, image in enumerate(content["images"]):
            folder = ("train2017", "val2017")[number % 2]
            name = PurePosixPath(image["file_name"]).name
            pictures({"images": [{**image, "file_name": name}]}, top / folder)
            kept = {key: value for key, value in image.items() if key != "file_name"}
            images.append({**kept, "coco_url": f"http://example.org/{folder}/{name}"})
        write(top / f"lvis_v1_{split}.json", json.dumps({**content, "images": images}))


@layout
def voc_devkit(truth, top):
    year = top / "VOCdevkit/VOC2007"
    for split, content in truth.items():
        pictures(content, year / "JPEGImages")
        annotations(write_voc, content, top, year / "Annotations")
        write(year / f"ImageSets/Main/{split}.txt", lines(content, "{stem}"))
        write(year / f"ImageSets/Main/cat_{split}.txt", lines(content, "{stem} -1"))
    both = "".join(lines(content, "{stem}") for content in truth.values())
    write(year / "ImageSets/Main/trainval.txt", both)


@layout
def voc_folders(truth, top):
    for split, content in truth.items():
        pictures(content, top / "images" / split)
        annotations(write_voc, content, top, top / "annotations" / split)


@layout
def yolo_folders(truth, top):
    for split, content in truth.items():
        yolo_pair(content, top, f"images/{split}", f"labels/{split}")
    settings(truth, top / "pets.yaml", "path: ../pets\ntrain: images/train\nval: images/val\ntest:")


@layout
def yolo_without_settings(truth, top):
    for split, content in truth.items():
        yolo_pair(content, top, f"images/{split}", f"labels/{split}")
    write(top / "classes.txt", "\n".join(names_of(truth)))


@layout
def yolo_folder_for_each_picture(truth, top):
    text = []
    for split, content in truth.items():
        folders = [f"{split}{number}" for number in range(len(content["images"]))]
        for folder, image in zip(folders, content["images"], strict=True):
            yolo_pair({**content, "images": [image]}, top, f"{folder}/images", f"{folder}/labels")
        text.append(f"{split}: {folders}")
    settings(truth, top / "data.yaml", "\n".join(text))


@layout
def yolo_links(truth, top):
    for split, content in truth.items():
        yolo_pair(content, top, f".store/{split}-pictures", f".store/{split}-boxes")
        for kind, stored in (("images", "pictures"), ("labels", "boxes")):
            (top / kind / split).mkdir(parents=True)
            for name, target in (("day", f"../../.store/{split}-{stored}"), ("up", "..")):
                (top / kind / split / name).symlink_to(target)
            (top / kind / split / "latest").symlink_to("day")
    settings(truth, top / "data.yaml", "train: images/train\nval: images/val")


@layout
def yolo_lists(truth, top):
    for split, content in truth.items():
        yolo_pair(content, top, "images", "labels")
        write(top / f"{split}.txt", lines(content, "./images/{name}"))
    settings(truth, top / "data.yaml", "train: train.txt\nval: val.txt")


@layout
def yolo_lists_from_windows(truth, top):
    for split, content in truth.items():
        yolo_pair(content, top, "JPEGImages", "labels")
        text = lines(content, "C:/my pets/JPEGImages/{name}").replace("/", "\\")
        write(top / f"lists/{split}.txt", text.replace("\n", "\r\n"))
    settings(truth, top / "data.yaml", "train: C:\\pets\\lists\\train.txt\nval: lists\\val.txt")


@layout
def cvat_darknet(truth, top):
    for split, content in truth.items():
        yolo_pair(content, top, f"obj_{split}_data", f"obj_{split}_data")
        write(top / f"{split}.txt", lines(content, f"data/obj_{split}_data/{{name}}"))
    write(top / "obj.names", "\n".join(names_of(truth)))


def roboflow(truth, top):
    write(top / "README.roboflow.txt", "Exported by a tool.")
    return [(truth["train"], top.absolute() / "train"), (truth["val"], top.absolute() / "valid")]


@layout
def roboflow_yolo(truth, top):
    for content, folder in roboflow(truth, top):
        yolo_pair(content, top, folder / "images", folder / "labels")
    text = "train: ../train/images\nval: ../valid/images\ntest: ../test/images"
    settings(truth, top / "data.yaml", text)


@layout
def roboflow_darknet(truth, top):
    for content, folder in roboflow(truth, top):
        yolo_pair(content, top, folder, folder)
        write(folder / "_darknet.labels", "\n".join(names_of(truth)))


@layout
def roboflow_coco(truth, top):
    for content, folder in roboflow(truth, top):
        pictures(content, folder)
        write(folder / "_annotations.coco.json", json.dumps(content))


@layout
def roboflow_voc(truth, top):
    for content, folder in roboflow(truth, top):
        pictures(content, folder)
        annotations(write_voc, content, top, folder)
