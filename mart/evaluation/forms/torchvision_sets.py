"""What the files behind torchvision's `CocoDetection`, `VOCDetection` and `Kitti` say.

Their samples leave out the names of the classes. Under `wrap_dataset_for_transforms_v2` they also
lose the crowds and the difficult objects, without which a figure is too low.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from defusedxml import ElementTree
from torch import Tensor
from torchvision import datasets
from torchvision.tv_tensors import _dataset_wrapper

from mart.data.formats.text import tidy_name
from mart.data.images import read_header, read_levels
from mart.errors import UserError
from mart.evaluation.forms.targets import DONT_CARE, Label, Truth, as_fields, read_truth
from mart.pixels import to_levels

_PICTURES_COMPARED = 32  # with their files, to notice a flip


@dataclass(frozen=True)
class Stored:
    """One picture as its data set's files have it."""

    path: Path
    fields: dict[str, Any]  # as `as_fields` gives them
    names: list[str]  # of each box's class


def is_torchvision(dataset: object) -> bool:
    if isinstance(dataset, datasets.CocoDetection):
        return hasattr(dataset, "coco") and hasattr(dataset, "ids")  # a subclass may lack them
    return isinstance(dataset, datasets.VOCDetection | datasets.Kitti)


def is_wrapped(dataset: object) -> bool:
    """Whether it comes from `wrap_dataset_for_transforms_v2`."""
    return isinstance(dataset, _dataset_wrapper.VisionDatasetTVTensorWrapper)


def names_by_id(dataset: Any) -> dict[Label, str]:
    """Give the classes under the labels that `wrap_dataset_for_transforms_v2` gives them."""
    if isinstance(dataset, datasets.CocoDetection):
        categories = sorted(dataset.coco.cats.items())
        return {number: tidy_name(str(each.get("name", number))) for number, each in categories}
    if isinstance(dataset, datasets.VOCDetection):
        return dict(enumerate(_dataset_wrapper.VOC_DETECTION_CATEGORIES[1:], start=1))
    return dict(enumerate([*_dataset_wrapper.KITTI_CATEGORIES[:-1], DONT_CARE]))


def stored(dataset: Any, index: int) -> Stored | None:
    """Give None for other data sets, and for a subclass that has its own way with the files."""
    if not is_torchvision(dataset):
        return None
    if isinstance(dataset, datasets.CocoDetection):
        if len(dataset.ids) != len(dataset):
            return None
        coco, image_id = dataset.coco, dataset.ids[index]
        objects = coco.imgToAnns.get(image_id, [])
        ids = [each.get("category_id") for each in objects]
        return Stored(
            Path(dataset.root, coco.imgs[image_id].get("file_name", "")),
            as_fields(objects) | {"image_id": image_id},
            [tidy_name(str(coco.cats.get(each, {}).get("name", each))) for each in ids],
        )
    if len(getattr(dataset, "targets", ())) != len(dataset):
        return None
    if isinstance(dataset, datasets.VOCDetection):
        tree = ElementTree.parse(dataset.targets[index]).getroot()
        fields = as_fields(datasets.VOCDetection.parse_voc_xml(tree))
    else:
        fields = as_fields(dataset._parse_target(index))
    return Stored(Path(dataset.images[index]), fields, list(map(tidy_name, fields["labels"])))


def completed(dataset: Any, position: int, file: Stored, image: Tensor, given: Any) -> Truth:
    """Read the target of the data's sample at `position`, and add what its file says of it."""
    size = image.shape[-2], image.shape[-1]
    if is_wrapped(dataset) and isinstance(given, Mapping):
        given = _of_the_wrapper(given, file)  # whose `target_keys` may leave out anything
    truth = read_truth(given, *size)
    try:
        in_file = read_truth(file.fields, *size)
    except UserError:  # a subclass has mended or dropped what is wrong in the file
        return truth
    rest = {"image_id": in_file.rest["image_id"]} if "image_id" in in_file.rest else {}
    if truth.boxes.shape != in_file.boxes.shape:
        if is_wrapped(dataset):
            _require_no_lost_flags(truth, in_file)
    elif torch.allclose(truth.boxes, in_file.boxes, rtol=0, atol=1e-3):
        if truth.labels:
            _require_unmoved(image, file.path, compares_pixels=position < _PICTURES_COMPARED)
        rest = in_file.rest
    elif is_wrapped(dataset) or _has_the_same_order(truth, in_file):
        rest |= {key: in_file.rest[key] for key in ("iscrowd", "difficult") if key in in_file.rest}
    return replace(truth, rest=rest | truth.rest)


def _of_the_wrapper(given: Mapping[str, Any], file: Stored) -> dict[str, Any]:
    """Leave out the file's own keys, which no transform keeps in step with the boxes."""
    if "boxes" not in given:
        return file.fields
    labels = given.get("labels", file.fields["labels"])
    kept = {key: value for key, value in given.items() if isinstance(value, Tensor)}
    return kept | {"labels": labels}


def _has_the_same_order(truth: Truth, in_file: Truth) -> bool:
    """Whether each class of the file has one label in the sample, box by box."""
    pairs = set(zip(truth.labels, in_file.labels, strict=True))
    return len(pairs) == len(set(truth.labels)) == len(set(in_file.labels))


def _require_no_lost_flags(truth: Truth, in_file: Truth) -> None:
    for key in ("iscrowd", "difficult"):
        flags = in_file.rest.get(key)
        if flags is not None and flags.any() and truth.labels and key not in truth.rest:
            raise UserError(
                f"A transform dropped some of its boxes, so it is unknown which of the others are "
                f"{key} in the annotations. Test without SanitizeBoundingBoxes and crops."
            )


def _require_unmoved(image: Tensor, path: Path, *, compares_pixels: bool) -> None:
    """Refuse a picture that was resized, cropped or flipped, while its boxes stayed."""
    try:
        header = read_header(path)
    except UserError:  # a subclass has its own way to find or read the picture
        return
    width, height = header.size
    has_its_size = image.shape[-2:] == (height, width)
    if header.deep or (has_its_size and not compares_pixels):
        return
    if header.turned and sorted(image.shape[-2:]) == sorted(header.size):
        return  # OpenCV turns it upright, and Pillow doesn't
    original = read_levels(path)
    colours = image[:3].cpu()
    levels = to_levels(colours) if colours.is_floating_point() else colours
    if torch.equal(levels[:, :height, :width], original):  # it may be padded, right and below
        return
    if not has_its_size:
        change = f"is {image.shape[-1]}x{image.shape[-2]}, and {path.name} is {width}x{height}"
    elif any(torch.equal(levels, original.flip(axes)) for axes in ([1], [2], [1, 2])):
        change = "is flipped"
    else:
        return
    raise UserError(
        f"Its picture {change}, but its boxes are those of the annotations. Leave resizing to the "
        "detector, or move the boxes too, with wrap_dataset_for_transforms_v2 and transforms=."
    )
