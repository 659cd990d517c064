"""Cut each picture of a COCO data set to the window that holds the most objects.

    python -m scripts.crop_dataset IMAGES ANNOTATIONS OUTPUT

An attack costs by the pixel and is judged by the object, so a measurement gets more out of
a CPU this way. OUTPUT gets the pictures and `annotations.json`. Masks and keypoints are dropped.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_area, box_convert, clip_boxes_to_image

from mart.storage.files import write_json

STRIDE = 16


def fullest_window(boxes: Tensor, picture: tuple[int, int], size: tuple[int, int]) -> Tensor:
    """Give the xyxy window with the most whole boxes, and of those the best centred on them."""
    corners = torch.cartesian_prod(
        *(
            torch.arange(0, max(side - cut, 0) + 1, STRIDE)
            for side, cut in zip(picture, size, strict=True)
        )
    )
    windows = torch.cat([corners, corners + torch.tensor(size).minimum(torch.tensor(picture))], 1)
    margins = torch.cat(
        [boxes[:, :2] - windows[:, None, :2], windows[:, None, 2:] - boxes[:, 2:]], dim=2
    ).amin(dim=2)
    return windows[((margins >= 0) * (1 + margins * 1e-5)).sum(dim=1).argmax()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("images", "annotations", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=[320, 256], help="width and height")
    options = parser.parse_args()
    options.output.mkdir(parents=True)
    coco = json.loads(options.annotations.read_text())
    objects_of, kept = defaultdict(list), []
    for thing in coco["annotations"]:
        objects_of[thing["image_id"]].append(thing)

    for entry in coco["images"]:
        things = objects_of[entry["id"]]
        xywh = torch.tensor([thing["bbox"] for thing in things]).reshape(-1, 4).double()
        boxes = box_convert(xywh, "xywh", "xyxy")
        with Image.open(options.images / entry["file_name"]) as picture:
            window = fullest_window(boxes, picture.size, options.size)
            cut = picture.crop(window.tolist())
        entry.update(file_name=f"{entry['id']}.png", width=cut.width, height=cut.height)
        cut.save(options.output / entry["file_name"])
        visible = clip_boxes_to_image(boxes - window[:2].repeat(2), (cut.height, cut.width))
        for thing, whole, box in zip(things, box_area(boxes), visible, strict=True):
            if (area := box_area(box[None]).item()) > 0:
                kept.append(
                    {key: thing[key] for key in ("id", "image_id", "category_id")}
                    | {"bbox": box_convert(box, "xyxy", "xywh").tolist(), "area": area}
                    # A mere sliver of an object counts neither as missed nor as false.
                    | {"iscrowd": int(thing.get("iscrowd", 0) or area < whole / 2)}
                )
    write_json(options.output / "annotations.json", coco | {"annotations": kept})


if __name__ == "__main__":
    main()
