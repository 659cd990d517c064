"""Images with their annotations, as a PyTorch data set."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from mart.data.annotations import Annotations, Category
from mart.data.checks.pictures import PictureCheck
from mart.data.checks.problems import Problems
from mart.data.classes import labels_by_name
from mart.data.formats.listing import list_pictures
from mart.data.formats.reading import read_annotations
from mart.data.formats.splits import choose_split, find_splits
from mart.data.image_folders import ImageFolders, as_float
from mart.data.images import ValueRange
from mart.errors import UserError, require_int, warn
from mart.types import LVIS_KEYS, Target

_MOST_HEADERS = 10_000  # pictures whose headers are read before a run


class CocoDetection(Dataset[tuple[Tensor, Target]]):
    """Gives `(image, target)`, in the order of the image ids.

    The image is float32 (3, H, W) in [0, 1]. With depth it has a fourth channel: metres / 1000.

    The target has torchvision's `boxes` (xyxy) and `labels`, as the file has them, with `iscrowd`,
    `area`, `bbox` (the file's own xywh, in float64), `image_id` and `index`. Where `root` has
    CARLA's folders, it also has `perturbable_mask`, bool (H, W), and `patch_corners` (4, 2).
    With depth, CARLA's test splits also give `depth_eps_m`. A picture with one of VOC's difficult
    objects has `difficult`. LVIS's `neg_category_ids` and `not_exhaustive_category_ids` are labels.

    Args:
        root: The image folder. Without it, the pictures are looked for beside the annotations.
        annFile: The annotations, as COCO, Pascal VOC or YOLO, or a data set's top folder.
        modalities: Sub-folders of `root`: one of colour pictures, and optionally `depth` after it.
        class_names: The names of labels 1, 2, ...; by default the categories in id order.
        split: Which split of a `data.yaml`, or of a data set's top folder.
        limit: Keep a sample of this many pictures, the same in every run.
        value_range: The stored values that become black and white, as `[low, high]`.
        default_value_range: That of the training. It holds where `value_range` is not given,
            unless it is a sensor's range and these pictures have 8 bits.
        unlabelled: `root` is a folder of pictures, or one picture, and `annFile` is not read.
            There are no boxes, and the categories are whatever `use_class_names` is given.

    Attributes:
        images_before_limit: The number of images that there would be without `limit`.
        warnings: What was said while it was built. `mart.evaluate` puts that into its results.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        annFile: str | Path | None = None,
        *,
        modalities: Sequence[str] | None = None,
        class_names: Sequence[str | None] | None = None,
        split: str | None = None,
        limit: int | None = None,
        value_range: Sequence[float] | None = None,
        default_value_range: Sequence[float] | None = None,
        unlabelled: bool = False,
    ) -> None:
        if not isinstance(unlabelled, bool):
            raise UserError(f"unlabelled={unlabelled} must be true or false.")
        self.split, self.unlabelled = split, unlabelled
        self.limit = None if limit is None else require_int("limit", limit, minimum=1)
        self.value_range = None if value_range is None else checked_range(value_range)
        folder = None if root is None else Path(root)
        if unlabelled:
            self._folders, annotations = self._unlabelled(folder, modalities)
        else:
            self._folders, annotations = self._labelled(folder, annFile, modalities)
        if annotations.is_attacked:  # they were scaled before the attack
            self.value_range = self._folders.value_range = None
        self.root = folder or self._folders.root
        self.modalities = self._folders.modalities
        self.channels = 2 + len(self.modalities)
        self.images_before_limit = len(annotations)
        self.annotations = annotations.sample(self.limit or len(annotations))
        missing = Problems()
        for name in self.annotations.file_names.tolist():
            self._folders.note_missing(name, missing)
        missing.raise_if_any(self.root)
        if class_names is None:
            class_names = [category.name for category in self.annotations.categories]
        self.use_class_names(class_names)
        self.warnings: list[str] = []
        self._picture_check = PictureCheck(self.annotations, self._folders.colours, _MOST_HEADERS)
        self._warn(*annotations.warnings, *self._picture_check.warnings)
        self.follow_value_range(default_value_range)
        self._warn(*self._picture_check.check_contrast(self.value_range))

    def _warn(self, *findings: str) -> None:
        for finding in findings:
            message = f"{self.annotations.source}: {finding}"
            if message not in self.warnings:
                self.warnings = [*self.warnings, message]  # a copy of this data set has its own
                warn(message)

    def follow_value_range(self, trained: Sequence[float] | None) -> None:
        """Scale the pictures as the detector's training did, unless they have their own range."""
        if trained is None or self.annotations.is_attacked:
            return
        value_range = checked_range(trained)
        if not self._picture_check.scales_any(value_range):
            return
        if self.value_range is None:
            self._warn(*self._picture_check.check_contrast(value_range))
            self._folders = copy.copy(self._folders)
            self.value_range = self._folders.value_range = value_range
        elif self.value_range != value_range:
            self._warn(
                "It is read with its own value_range=[{:g},{:g}], and not with the training's "
                "[{:g},{:g}].".format(*self.value_range, *value_range)
            )

    def leave_out(self, indices: Sequence[int]) -> None:
        """Drop these images. The categories and their labels stay."""
        self.annotations = self.annotations.select(np.delete(np.arange(len(self)), list(indices)))
        self.images_before_limit -= len(indices)

    def _labelled(
        self, root: Path | None, annFile: str | Path | None, modalities: Sequence[str] | None
    ) -> tuple[ImageFolders, Annotations]:
        if annFile is None:
            raise UserError("annFile= must be set, or else unlabelled=true.")
        if root is not None:
            folders = ImageFolders(root, modalities, self.value_range)
            return folders, read_annotations(annFile, root=folders.colours, split=self.split)
        if self.split is None and len(find_splits(Path(annFile))) > 1:
            choose_split(Path(annFile), None)  # raises, with the names to choose from
        annotations = read_annotations(annFile, split=self.split)
        if annotations.root is None or modalities:
            raise UserError(f"root= must be set to the image folder of {annFile}.")
        return ImageFolders(annotations.root, None, self.value_range), annotations

    def _unlabelled(
        self, root: Path | None, modalities: Sequence[str] | None
    ) -> tuple[ImageFolders, Annotations]:
        if root is None or not root.exists():
            raise UserError(f"root={root} is neither a picture nor a folder of pictures.")
        folder = root if root.is_dir() else root.parent
        folders = ImageFolders(folder, modalities, self.value_range)
        if root.is_dir() and folders.colours.is_dir():
            return folders, list_pictures(folders.colours)
        if len(folders.modalities) > 1:
            raise UserError(f"root={root} must hold the folders {folders.modalities}.")
        # `modalities` comes from an experiment's config, and these pictures have no such folder.
        return ImageFolders(folder, None, self.value_range), list_pictures(root)

    def use_class_names(self, class_names: Sequence[str | None]) -> None:
        """Label the boxes for a detector whose labels 1, 2, ... have these names."""
        if self.unlabelled:
            named = [(n, name) for n, name in enumerate(class_names, start=1) if name is not None]
            categories = [Category(id=n, number=n, name=name, boxes=0) for n, name in named]
            self.annotations = replace(self.annotations, categories=categories)
            labels = [label for label, _ in named]
        else:
            labels = labels_by_name(self.annotations, class_names)
        self.class_names = list(class_names)
        self.categories_by_label = dict(zip(labels, self.annotations.categories, strict=True))
        self._labels = np.array(labels, dtype=np.int64)

    def __len__(self) -> int:
        return len(self.annotations)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        image, target = self.stored(index)
        return as_float(image), target

    def box_labels(self) -> NDArray[np.int64]:
        """Give the label of each box of the annotations."""
        labels: NDArray[np.int64] = self._labels[self.annotations.box_categories]
        return labels

    def picture_path(self, index: int) -> Path:
        return self._folders.colours / self.annotations.file_names[index]

    def stored(self, index: int) -> tuple[Tensor, Target]:
        """Like `self[index]`, but an image without depth is uint8: a quarter of the bytes."""
        annotations = self.annotations
        index = range(len(self))[index]  # which resolves a negative one, and raises past the end
        name, rows = annotations.file_names[index], annotations.rows(index)
        width, height = annotations.image_sizes[index].tolist()
        image, patch_area = self._folders.stored(name, (width, height), annotations.frame(index))
        bbox = torch.tensor(annotations.boxes[rows])
        target: Target = {
            "boxes": torch.cat([bbox[:, :2], bbox[:, :2] + bbox[:, 2:]], dim=1).float(),
            "labels": torch.tensor(self._labels[annotations.box_categories[rows]]),
            "iscrowd": torch.tensor(annotations.crowds[rows], dtype=torch.int64),
            "area": torch.tensor(annotations.areas[rows]),
            "bbox": bbox,
            "image_id": int(annotations.image_numbers[index]),
            "index": index,
        }
        if annotations.difficult[rows].any():
            target["difficult"] = torch.tensor(annotations.difficult[rows])
        metres = self._folders.depth_eps_m(name)
        if metres is not None:
            target["depth_eps_m"] = metres
        target = {**target, **patch_area}
        if annotations.lvis_lists:
            lists = annotations.lvis_lists[index]
            for key in LVIS_KEYS:
                if key in lists:
                    target[key] = torch.tensor(self._labels[lists[key]])
        return image, target


def checked_range(value_range: Sequence[float]) -> ValueRange:
    """Give the user's `[low, high]` as two finite, rising floats, or refuse it."""
    try:
        low, high = map(float, [] if isinstance(value_range, str) else value_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise UserError(
            f"value_range={value_range} must be [low,high]: the values that become black and "
            "white, such as [7000,9000]."
        )
    return low, high
