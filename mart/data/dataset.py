"""Images with their annotations, as a PyTorch data set."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from mart.data.classes import labels_by_name
from mart.data.layout import ImageFolders
from mart.data.problems import Problems
from mart.data.reading import read_annotations
from mart.errors import warn
from mart.types import Target


class CocoDetection(Dataset[tuple[Tensor, Target]]):
    """Gives `(image, target)`, in the order of the image ids.

    The image is float32 (3, H, W) in [0, 1]. With depth it has a fourth channel: metres / 1000.

    The target has torchvision's `boxes` (xyxy) and `labels`, as the file has them, with `iscrowd`,
    `area`, `bbox` (the file's own xywh, in float64), `image_id` and `index`. Where `root` has
    CARLA's folders, it also has `perturbable_mask`, bool (H, W), and `patch_corners` (4, 2).

    Args:
        root: The image folder.
        annFile: The annotations, in any format that `read_annotations` knows.
        modalities: Sub-folders of `root`: one of colour pictures, and optionally `depth` after it.
        class_names: The names of labels 1, 2, ...; by default the categories in id order.
    """

    def __init__(
        self,
        root: str | Path,
        annFile: str | Path,
        *,
        modalities: Sequence[str] | None = None,
        class_names: Sequence[str | None] | None = None,
    ) -> None:
        self.root = Path(root)
        self._folders = ImageFolders(self.root, modalities)
        self.modalities = self._folders.modalities
        self.channels = 2 + len(self.modalities)
        self.annotations = read_annotations(annFile, root=self._folders.colours)
        missing = Problems()
        for name in self.annotations.file_names.tolist():
            self._folders.note_missing(name, missing)
        missing.raise_if_any(self.root)
        if class_names is None:
            class_names = [category.name for category in self.annotations.categories]
        self.use_class_names(class_names)
        for message in self.annotations.warnings:
            warn(f"{annFile}: {message}")

    def use_class_names(self, class_names: Sequence[str | None]) -> None:
        """Label the boxes for a detector whose labels 1, 2, ... have these names."""
        labels = labels_by_name(self.annotations, class_names)
        self.class_names = list(class_names)
        self.categories_by_label = dict(zip(labels, self.annotations.categories, strict=True))
        self._labels = np.array(labels, dtype=np.int64)

    def __len__(self) -> int:
        return len(self.annotations)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        annotations, index = self.annotations, range(len(self))[index]
        name, rows = annotations.file_names[index], annotations.rows(index)
        width, height = annotations.image_sizes[index].tolist()
        image, extras = self._folders.read(name, (width, height))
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
        return image, target | extras
