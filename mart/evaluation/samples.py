"""Any data of images with their targets, as a `Split`."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mart.data import CocoDetection
from mart.data.classes import labels_by_name
from mart.detectors.adapters.result_forms import to_tensor
from mart.errors import UserError, first_few
from mart.evaluation.forms.class_lists import Classes, Part, classes_of, joined, numbered
from mart.evaluation.forms.containers import Container
from mart.evaluation.forms.pictures import as_image
from mart.evaluation.forms.targets import DONT_CARE, Label, Truth, parts_of, read_truth
from mart.evaluation.forms.torchvision_sets import (
    Stored,
    completed,
    is_torchvision,
    is_wrapped,
    stored,
)
from mart.evaluation.splits import CocoCategory, Objects, Split, objects_of
from mart.metrics.records import Records
from mart.pixels import require_image
from mart.runtime.console import progress_bar
from mart.runtime.randomness import image_number
from mart.storage.results import SplitDescription
from mart.types import LVIS_KEYS, RULE_KEYS, Target

ALPHA_ADVICE = 'If it is alpha, drop it with .convert("RGB") before ToTensor.'
_NO_OBJECT_FLAGS = {"iscrowd", "difficult"}
_MANY_SAMPLES = 1000  # from which reading them shows its progress


class Samples(Split):
    """Reads all samples once at the start, to find their classes and any fault before long work.

    Args:
        class_names: The detector's. Labels that the data doesn't name are taken to be these.

    Attributes:
        annotations: The data's own classes. Without any, it has only the detector's labels.
        scored_names: The names of the labels that are scored.
    """

    def __init__(self, data: Any, class_names: Sequence[str | None] | None) -> None:
        self._container = Container(data)
        self._parts: dict[int, Part] = {}  # by the `id` of their data set
        self._ids: list[int | str | None] = []  # as each sample gives it
        self._truths: dict[int, tuple[int, bytes]] = {}  # by index: the boxes' count and hash
        self._surveyed: list[Truth] = []  # without masks and the like, which may be large
        self._lvis_lists: dict[int, dict[str, list[int]]] = {}
        self._survey()
        self._require_same_truth()
        self._indices = self._indices_by_number()
        self._classes = self._find_classes(class_names)
        self.annotations = joined(self._classes.values())
        self.use_class_names(class_names or [each.name for each in self.annotations.categories])
        self.warnings = [
            message
            for dataset in self.datasets
            if isinstance(dataset, CocoDetection)
            for message in dataset.warnings
        ]

    @property
    def datasets(self) -> list[Any]:
        """The innermost data sets that the samples come from."""
        return [part.dataset for part in self._parts.values()]

    def use_class_names(self, class_names: Sequence[str | None]) -> None:
        """Label the boxes for a detector whose labels 1, 2, ... have these names."""
        if not self.annotations.categories:  # the data has only labels, which are the detector's
            self._classes = self._find_classes(class_names)
            self.annotations = joined(self._classes.values())
        categories = self.annotations.categories
        labels = labels_by_name(self.annotations, class_names)
        self.class_names = list(class_names)
        self.categories_by_label = dict(zip(labels, categories, strict=True))
        self.scored_names = {label: each.name for label, each in self.categories_by_label.items()}
        self._label_of = {name: label for label, name in self.scored_names.items()}

    def category_positions(self, labels: Tensor) -> Tensor:
        """Give each label's position in `annotations.categories`, or without any, itself less 1."""
        positions = {label: at for at, label in enumerate(self.categories_by_label)}
        listed = [positions.get(label, label - 1) for label in labels.tolist()]
        return torch.tensor(listed, dtype=torch.int64)

    def __len__(self) -> int:
        return len(self._container)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        index = range(len(self))[index]  # which resolves a negative one, and raises past the end
        image, truth, _ = self._read(index)
        with _at(index):
            target = self._as_target(truth, index)
        known = dict[str, Any](target)
        keys = (key for key in ("boxes", "labels", *RULE_KEYS) if key in known)
        described = repr([known[key].tolist() for key in keys]).encode()
        self._truths[index] = len(target["labels"]), hashlib.sha256(described).digest()
        return image[: self.channels], target

    def objects(self) -> Objects:
        return objects_of(self._as_target(each, at) for at, each in enumerate(self._surveyed))

    def file_name(self, index: int) -> str:
        return f"{index:06}.png"

    def own_id(self, index: int) -> int | str:
        given = self._ids[index]
        return index if given is None else given

    def index_of(self, number: int) -> int:
        return self._indices[number]

    def lvis_lists(self, index: int) -> dict[str, list[int]]:
        return self._lvis_lists.get(index, {})

    def categories(self, records: Records) -> dict[int, CocoCategory]:
        if not self.categories_by_label:
            return {n: {"id": n, "name": str(n)} for n in records.labels().tolist()}
        return {n: {"id": c.id, "name": c.name} for n, c in self.categories_by_label.items()}

    def describe(self) -> SplitDescription:
        counts, hashes = zip(*(self._truths[i] for i in sorted(self._truths)), strict=True)
        return SplitDescription(
            root="",
            annotations=type(self._container.dataset).__name__,
            annotations_sha256=hashlib.sha256(b"".join(hashes)).hexdigest(),
            images=len(self),
            images_before_limit=len(self),
            boxes=sum(counts),
            value_range=None,
            synthetic=False,
            unlabelled=False,
        )

    def _read(self, index: int) -> tuple[Tensor, Truth, Stored | None]:
        dataset, own_index = self._container.origin(index)
        try:
            sample = self._container[index]
        except KeyError as error:
            if not is_wrapped(dataset):
                raise
            raise UserError(
                f"data[{index}]: wrap_dataset_for_transforms_v2 fails on it with KeyError {error}, "
                "as on VOC's and KITTI's pictures without objects or with other classes. Give the "
                "data set without that wrapper."
            ) from error
        with _at(index):
            picture, given = parts_of(sample)
            image = as_image(picture)
            file = stored(dataset, own_index)
            if file is None:
                return image, read_truth(given, *image.shape[1:]), None
            return image, completed(dataset, index, file, image, given), file

    def _survey(self) -> None:
        """Note each sample's labels and id, and settle what a fourth channel is."""
        first_with: dict[str, int] = {}  # the first index for each kind of fourth channel
        shown = len(self) >= _MANY_SAMPLES
        with progress_bar("Checking the data", len(self), "image", shown=shown) as bar:
            for index in range(len(self)):
                image, truth, file = self._read(index)
                with _at(index):
                    if image.is_floating_point():
                        require_image(image)
                    self._ids.append(_as_id(truth.rest.get("image_id")))
                dataset, _ = self._container.origin(index)
                part = self._parts.setdefault(id(dataset), Part(dataset))
                part.labels[index] = truth.labels
                flags = {key: truth.rest[key] for key in truth.rest.keys() & _NO_OBJECT_FLAGS}
                self._surveyed.append(Truth(truth.boxes, truth.labels, flags))
                part.was_shifted |= truth.was_shifted
                if file is not None:
                    part.names_in_files[index] = file.names
                if len(image) == 3:
                    first_with.setdefault("none", index)
                elif (image[3] != 1).any():  # or it is alpha, and the picture is opaque
                    first_with.setdefault("values", index)
                bar.update()
        if len(first_with) > 1:
            raise UserError(
                f"data[{first_with['values']}] has a fourth channel, and "
                f"data[{first_with['none']}] has none. {ALPHA_ADVICE} Depth must be in all."
            )
        self.channels = 4 if "values" in first_with else 3

    def _require_same_truth(self) -> None:
        """Refuse a data set that converts its stored boxes in place, and so at each reading."""
        for part in self._parts.values():
            index = next((at for at, labels in part.labels.items() if labels), 0)
            image, truth, _ = self._read(index)
            before = sorted(zip(truth.boxes.tolist(), truth.labels, strict=True))
            image_again, again, _ = self._read(index)
            after = sorted(zip(again.boxes.tolist(), again.labels, strict=True))
            if before != after and torch.equal(image, image_again):
                raise UserError(
                    f"data[{index}] has other boxes or labels each time that it is read. If the "
                    "data set changes its annotations in place, let it copy them first."
                )

    def _indices_by_number(self) -> dict[int, int]:
        indices: dict[int, int] = {}
        for index in range(len(self)):
            given = self.own_id(index)
            identified: Any = {"image_id": given}
            other = indices.setdefault(image_number(identified), index)
            if other == index:
                continue
            first, second = (self._container.origin(at)[0] for at in (other, index))
            if first is not second and is_torchvision(first) and is_torchvision(second):
                self._ids = [None] * len(self)  # each file numbers its own pictures
                return {at: at for at in range(len(self))}
            raise UserError(
                f"data[{other}] and data[{index}] both have the image_id {given}, and would count "
                "as one image. Give each its own, or none at all."
            )
        return indices

    def _find_classes(self, class_names: Sequence[str | None] | None) -> dict[int, Classes]:
        """Give each part's classes, and refuse a label that has none."""
        found = {key: classes_of(part) for key, part in self._parts.items()}
        named = joined(classes for classes in found.values() if classes)
        detectors = class_names or [each.name for each in named.categories]
        by_part = {}
        for key, part in self._parts.items():
            classes = found[key]
            if classes is None:
                has_own = bool(named.categories) and not part.counts()
                classes = {} if has_own else numbered(dict(enumerate(detectors, start=1)))
            for index, labels in part.labels.items():
                with _at(index):
                    _require_known(labels, classes)
            by_part[key] = classes
        return by_part

    def _as_target(self, truth: Truth, index: int) -> Target:
        """Give the truth in the detector's labels, with the keys that our own data sets give."""
        classes = self._classes[id(self._container.origin(index)[0])]
        _require_known(truth.labels, classes)
        target: Any = {**truth.rest, "boxes": truth.boxes, "index": index}
        target["labels"] = self._relabel(truth.labels, classes)
        given_id = target.pop("image_id", None)
        if self._ids[index] is not None:  # a tensor stays one, since journals have hashed it so
            is_kept = isinstance(given_id, Tensor) and given_id.numel() == 1
            target["image_id"] = given_id if is_kept else self._ids[index]
        for key in {"perturbable_mask", "patch_corners"} & target.keys():
            given = target[key]  # a list of floats is float32, as journals have hashed it
            is_array = isinstance(given, np.ndarray)
            target[key] = to_tensor(given) if is_array else torch.as_tensor(given).cpu()
        if "difficult" in target and not target["difficult"].any():
            del target["difficult"]
        for key in (key for key in LVIS_KEYS if key in target):
            labels = to_tensor(target[key]).long().reshape(-1).tolist()
            self._lvis_lists.setdefault(index, {})[key] = labels
            target[key] = self._relabel(labels, classes)
        if not target["labels"].all():
            self._ignore_regions(target)
        checked: Target = target
        return checked

    def _relabel(self, labels: Sequence[Label], classes: Classes) -> Tensor:
        """Turn the data's labels into the detector's, or into 0 where they stand for no class."""
        if classes:
            names = [classes[label].name if label in classes else "" for label in labels]
            labels = [self._label_of.get(name, 0) for name in names]
        return torch.tensor(labels, dtype=torch.int64)

    def _ignore_regions(self, target: dict[str, Any]) -> None:
        """Make each of KITTI's `DontCare` boxes a crowd of every class: both excuse detections."""
        is_region = target["labels"] == 0
        classes = torch.tensor(list(self.scored_names), dtype=torch.int64)
        objects, regions = (~is_region).nonzero()[:, 0], is_region.nonzero()[:, 0]
        rows = torch.cat([objects, regions.repeat_interleave(len(classes))])
        target["iscrowd"] = (target.get("iscrowd", is_region).bool() | is_region).long()
        target["labels"] = torch.cat([target["labels"][objects], classes.repeat(len(regions))])
        for key in {"boxes", "bbox", "iscrowd", "area", "difficult"} & target.keys():
            target[key] = target[key][rows]


@contextmanager
def _at(index: int) -> Iterator[None]:
    """Name the sample in any error about it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"data[{index}]: {error}") from None


def _as_id(given: Any) -> int | str | None:
    if getattr(given, "shape", None) is not None or isinstance(given, list | tuple):
        values = given.reshape(-1).tolist() if hasattr(given, "shape") else given
        if len(set(values)) > 1:
            raise UserError(f"It has several values of image_id: {first_few(values)}.")
        given = next(iter(values), None)
    if isinstance(given, Integral | float) and given == int(given):
        return int(given)
    return None if given is None else str(given)


def _require_known(labels: Sequence[Label], classes: Classes) -> None:
    for label in labels:
        if label in classes or (not classes and isinstance(label, int) and label > 0):
            continue
        known = [f"{own} {each.name}" for own, each in classes.items() if each.name != DONT_CARE]
        message = f"It has the label {label}"
        message += f", and the classes are: {first_few(known, 6)}." if classes else "."
        if isinstance(label, int) and label < 1:
            message += (
                " Labels start at 1. If the data counts from 0, add 1 to its labels or name them "
                "with its class_names. If this box is padding or background, leave it out."
            )
        raise UserError(message)
