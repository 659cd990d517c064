"""Train a small YOLO from nothing with ultralytics' own trainer.

    python -m scripts.train_yolo CROPS OUTPUT

CROPS has `train` and `val` from `scripts.crop_dataset`. The weights are OUTPUT/run/weights/best.pt.
"""

import argparse
import os
import shutil
from pathlib import Path

import yaml
from torchvision.ops import box_convert

from mart.data import CocoDetection


def write_as_yolo(data: CocoDetection, folder: Path) -> None:
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for index, (image, target) in enumerate(data):
        picture, whole = data.picture_path(index), target["iscrowd"] == 0
        shutil.copy(picture, folder / "images")
        extent = image.new_tensor([image.shape[2], image.shape[1]] * 2)
        boxes = box_convert(target["boxes"][whole], "xyxy", "cxcywh") / extent
        rows = zip((target["labels"][whole] - 1).tolist(), boxes.tolist(), strict=True)
        lines = [" ".join(map(str, [label, *box])) for label, box in rows]
        (folder / "labels" / f"{picture.stem}.txt").write_text("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("crops", "output"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    output = options.output.absolute()
    for split in ("train", "val"):
        data = CocoDetection(options.crops / split, options.crops / split / "annotations.json")
        write_as_yolo(data, output / split)
    described = {"train": "train/images", "val": "val/images", "names": data.class_names}
    (output / "data.yaml").write_text(yaml.safe_dump(described))
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(output)}
    from ultralytics import YOLO, utils

    (utils.USER_CONFIG_DIR / "Arial.ttf").touch()  # or it is downloaded, for plots that we skip
    # A short recipe: a step for every four pictures, and little augmentation.
    YOLO("yolov8n.yaml").train(
        data=output / "data.yaml",
        project=output,
        name="run",
        **{"imgsz": 320, "epochs": 10, "batch": 4, "nbs": 4, "mosaic": 0.0, "scale": 0.2},
        **{"optimizer": "AdamW", "lr0": 0.002, "warmup_epochs": 1, "warmup_bias_lr": 0.0},
        **{"val": False, "plots": False, "amp": False, "workers": 0},
    )


if __name__ == "__main__":
    main()
