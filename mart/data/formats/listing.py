"""Collect the images and boxes of data that has no ids: VOC, YOLO, or pictures without labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mart.data.annotations import Annotations, Table, assemble
from mart.data.checks.problems import Problems, unreadable
from mart.data.formats.folders import combined_sha256, list_files
from mart.data.images import IMAGE_SUFFIXES, upright_size
from mart.errors import UserError

_OTHER_PICTURES = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw")


@dataclass
class Listing:
    """Images are numbered from 1 as they are added. A box belongs to the last image."""

    warnings: Problems = field(default_factory=Problems)
    classes: list[int | str] = field(default_factory=list)
    _file_names: list[str] = field(default_factory=list)
    _sizes: list[tuple[int, int]] = field(default_factory=list)
    _box_images: list[int] = field(default_factory=list)
    _boxes: list[float] = field(default_factory=list)
    _difficult: list[bool] = field(default_factory=list)
    _places: list[tuple[str, int]] = field(default_factory=list)

    def add_image(self, file_name: str, size: tuple[int, int]) -> None:
        self._file_names.append(file_name)
        self._sizes.append(size)

    def add_box(
        self, kind: int | str, xywh: list[float], place: tuple[str, int], *, difficult: bool = False
    ) -> None:
        """Add a box of the class `kind`, an id or a name. Messages name it by `place`.

        That is a text and a number, such as `("a.txt line", 3)`, and is joined only when needed.
        """
        self.classes.append(kind)
        self._box_images.append(len(self._file_names))
        self._boxes += xywh
        self._difficult.append(difficult)
        self._places.append(place)

    def table(
        self, names_by_id: Mapping[int, str], *, root: Path | None = None, states_sizes: bool = True
    ) -> Table:
        """Give what was collected, with these categories."""
        ids = {name: number for number, name in names_by_id.items()}
        box_ids = [ids[kind] if isinstance(kind, str) else kind for kind in self.classes]
        content = self._file_names, self._sizes, names_by_id, self._box_images, box_ids, self._boxes
        return Table(
            image_ids=range(1, len(self._file_names) + 1),
            file_names=self._file_names,
            image_sizes=np.array(self._sizes, dtype=np.int64).reshape(-1, 2),
            category_ids=list(names_by_id),
            category_names=list(names_by_id.values()),
            box_image_ids=self._box_images,
            box_category_ids=box_ids,
            boxes=np.array(self._boxes, dtype=np.float64).reshape(-1, 4),
            crowds=np.zeros(len(box_ids), dtype=bool),
            difficult=np.array(self._difficult, dtype=bool),
            areas=np.full(len(box_ids), np.nan),
            describe_box=lambda row: "{} {}".format(*self._places[row]),
            sha256=combined_sha256(content),
            warnings=self.warnings.lines(),
            root=root,
            ids_are_ours=True,
            states_sizes=states_sizes,
        )


def list_pictures(path: Path) -> Annotations:
    """List a folder of pictures, or one picture, as a data set with no boxes and no classes."""
    listing, problems = Listing(), Problems()
    folder = path if path.is_dir() else path.parent
    names = list_files(path, IMAGE_SUFFIXES, listing.warnings) if path.is_dir() else [path.name]
    if not names:
        raise UserError(f"root={path} holds no pictures that Pillow reads, such as JPEG or PNG.")
    for name in names:
        try:
            listing.add_image(name, upright_size(folder / name))
        except UserError as error:
            problems.add(unreadable("image"), str(error))
    for name in list_files(path, _OTHER_PICTURES):
        listing.warnings.add("Pictures that Pillow can't decode; they are left out", name)
    return assemble(listing.table({}, root=folder, states_sizes=False), path, problems)
