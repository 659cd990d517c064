"""Any sized data set of `(image, target)` in torchvision's format, as a `Split`."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format, pil_to_tensor

from mart.boxes import look_normalized, require_canvas
from mart.data import CocoDetection
from mart.data.formats.text import is_set
from mart.errors import UserError, first_few
from mart.evaluation.splits import CocoCategory, Split
from mart.metrics.records import Records
from mart.runtime.randomness import image_number
from mart.storage.results import SplitDescription
from mart.types import LVIS_KEYS, RULE_KEYS, Target

_FORMAT = "A sample is (image, target), whose target has boxes (M, 4) as xyxy, and labels (M,)."


class Samples(Split):
    """Checks each sample as it is read, and knows an image's id only from then on.

    Args:
        class_names: The detector's. If the data has `class_names` too, they match by name.
    """

    def __init__(self, data: Any, class_names: Sequence[str | None] | None) -> None:
        self._data, own_names = data, _class_names_of(data)
        self.class_names = list(class_names or own_names or [])
        self._own_names = list(own_names or self.class_names)
        self._ids: dict[int, int | str] = {}  # by index
        self._indices: dict[int, int] = {}  # by `image_number`
        self._truths: dict[int, tuple[int, bytes]] = {}  # by index: the boxes' count and hash
        self._lvis_lists: dict[int, dict[str, list[int]]] = {}
        self.channels = len(self[0][0])
        self.warnings = _warnings_of(data)

    @property
    def scored_names(self) -> dict[int, str]:
        """The data's classes that the detector has, by its labels."""
        known = [(self._label_of(name), name) for name in self._own_names if name]
        return {label: name for label, name in known if label}

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        sample = self._data[index]
        try:
            if not isinstance(sample, Sequence) or len(sample) != 2:
                raise UserError(f"It is a {type(sample).__name__}. {_FORMAT}")
            # Random draws fill a tensor in the order of its memory.
            image = _as_image(sample[0]).contiguous()
            target = self._as_target(sample[1], index, *image.shape[1:])
        except UserError as error:
            raise UserError(f"data[{index}]: {error}") from None
        number, given = image_number(target), target.get("image_id")
        other = self._indices.setdefault(number, index)
        if other != index:
            raise UserError(
                f"data[{other}] and data[{index}] both have the image_id {given}, and would count "
                "as one image. Give each its own, or none at all."
            )
        self._ids[index] = given if isinstance(given, str) else number
        known = dict[str, Any](target)
        keys = (key for key in ("boxes", "labels", *RULE_KEYS) if key in known)
        truth = repr([known[key].tolist() for key in keys]).encode()
        self._truths[index] = len(target["labels"]), hashlib.sha256(truth).digest()
        return image, target

    def file_name(self, index: int) -> str:
        return f"{index:06}.png"

    def own_id(self, index: int) -> int | str:
        return self._ids[index]

    def index_of(self, number: int) -> int:
        return self._indices[number]

    def lvis_lists(self, index: int) -> dict[str, list[int]]:
        return self._lvis_lists.get(index, {})

    def categories(self, records: Records) -> dict[int, CocoCategory]:
        if not self.class_names:
            return {n: {"id": n, "name": str(n)} for n in records.labels().tolist()}
        categories = {}
        for own_label, name in enumerate(self._own_names, start=1):
            label = self._label_of(name)
            if name and label:
                categories[label] = CocoCategory(id=own_label, name=name)
        return categories

    def describe(self) -> SplitDescription:
        counts, hashes = zip(*(self._truths[i] for i in sorted(self._truths)), strict=True)
        return SplitDescription(
            root="",
            annotations=type(self._data).__name__,
            annotations_sha256=hashlib.sha256(b"".join(hashes)).hexdigest(),
            images=len(self),
            images_before_limit=len(self),
            boxes=sum(counts),
            value_range=None,
            synthetic=False,
            unlabelled=False,
        )

    def _as_target(self, given: Any, index: int, height: int, width: int) -> Target:
        """Check the user's target, and give it on the CPU, as xyxy, in the detector's labels."""
        if not isinstance(given, Mapping) or not {"boxes", "labels"} <= given.keys():
            raise UserError(f"Its target has no boxes and labels. {_FORMAT}")
        boxes, labels = given["boxes"], torch.as_tensor(given["labels"]).cpu().reshape(-1).long()
        require_canvas(boxes, height, width)
        if isinstance(boxes, tv_tensors.BoundingBoxes):
            boxes = convert_bounding_box_format(boxes, new_format="XYXY")
        boxes = torch.as_tensor(boxes).as_subclass(Tensor).cpu().float()
        if boxes.numel() != 4 * len(labels) or (len(labels) and boxes.shape[-1] != 4):
            raise UserError(f"It has boxes {tuple(boxes.shape)} for {len(labels)} labels.")
        boxes = boxes.reshape(-1, 4)
        if look_normalized(boxes, height, width):
            raise UserError(
                "Its boxes look normalized, on a scale of 0 to 1. They must be in pixels: multiply "
                f"them by the picture's width and height, {width} and {height}."
            )
        if not (boxes[:, 2:] >= boxes[:, :2]).all():
            raise UserError(f"A box ends before it starts, as xywh ones do. {_FORMAT}")
        target: Any = {**given, "boxes": boxes, "labels": self._relabel(labels), "index": index}
        target.pop("bbox", None)  # the data's own meaning of it is unknown
        for key in {"iscrowd", "area", "perturbable_mask", "patch_corners"} & target.keys():
            target[key] = torch.as_tensor(target[key]).cpu()
        self._take_rules(target, index)
        checked: Target = target
        return checked

    def _take_rules(self, target: dict[str, Any], index: int) -> None:
        """Bring VOC's and LVIS's keys into the form that our own data sets give them."""
        flags = target.pop("difficult", None)
        if flags is not None:
            flags = np.ravel(flags.cpu() if isinstance(flags, Tensor) else flags)
            # torchvision's VOCDetection gives them as text.
            difficult = torch.tensor([is_set(flag) for flag in flags], dtype=torch.bool)
            if len(difficult) != len(target["labels"]):
                raise UserError(f"It has {len(difficult)} difficult flags, not one for each box.")
            if difficult.any():
                target["difficult"] = difficult
        for key in (key for key in LVIS_KEYS if key in target):
            labels = torch.as_tensor(target[key]).long().reshape(-1).tolist()
            self._lvis_lists.setdefault(index, {})[key] = labels
            if self._own_names != self.class_names:
                names = dict(enumerate(self._own_names, start=1))
                labels = [self._label_of(names.get(label)) for label in labels]
            target[key] = torch.tensor(labels, dtype=torch.int64)

    def _relabel(self, labels: Tensor) -> Tensor:
        """Turn the data's labels into the detector's."""
        last = len(self._own_names) or torch.iinfo(torch.int64).max
        wrong = [label for label in labels.tolist() if not 1 <= label <= last]
        if wrong:
            named = f", and end at {last} ({first_few(self._own_names)})" if self._own_names else ""
            raise UserError(f"It has the label {wrong[0]}. Labels start at 1{named}.")
        if self._own_names == self.class_names:
            return labels
        names = [self._own_names[label - 1] for label in labels.tolist()]
        unknown = [name for name in names if not self._label_of(name)]
        if unknown:
            raise UserError(
                f"It has a box of {unknown[0]}, and the detector's classes are "
                f"{first_few(self.class_names, 6)}. Classes match by name."
            )
        return torch.tensor([self._label_of(name) for name in names], dtype=torch.int64)

    def _label_of(self, name: str | None) -> int:
        """The detector's label, or 0. Letter case only matters where it tells classes apart."""
        for spell in (str, str.casefold):
            known = [each and spell(each) for each in self.class_names]
            if name and spell(name) in known:
                return known.index(spell(name)) + 1
        return 0


def _class_names_of(data: Any) -> Sequence[str | None] | None:
    if isinstance(data, Subset):
        return _class_names_of(data.dataset)
    return getattr(data, "class_names", None)


def _warnings_of(data: Any) -> list[str]:
    if isinstance(data, Subset):
        return _warnings_of(data.dataset)
    if isinstance(data, ConcatDataset):
        return [message for part in data.datasets for message in _warnings_of(part)]
    return data.warnings if isinstance(data, CocoDetection) else []


def _as_image(given: Any) -> Tensor:
    if isinstance(given, Image.Image):
        if given.mode.startswith(("I", "F")):
            raise UserError(f"Its picture has more than 8 bits ({given.mode}). Scale it to 0 to 1.")
        return pil_to_tensor(given.convert("RGB"))
    if not isinstance(given, Tensor | np.ndarray):
        raise UserError(f"Its image is a {type(given).__name__}. Give a tensor or a PIL picture.")
    image = torch.as_tensor(given).as_subclass(Tensor).detach()
    channels = (1, 3, 4) if image.is_floating_point() else (1, 3)  # the fourth is depth
    is_known = image.is_floating_point() or image.dtype == torch.uint8
    if not is_known or image.ndim != 3 or len(image) not in channels:
        raise UserError(
            f"Its image is {image.dtype} {tuple(image.shape)}. Give (3, H, W), as uint8 or as "
            "floats from 0 to 1."
        )
    image = image.expand(3, -1, -1) if len(image) == 1 else image
    return image.float() if image.is_floating_point() else image
