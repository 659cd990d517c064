"""The attacked images on the disk, with annotations that make them a data set."""

from collections.abc import Mapping
from pathlib import Path
from typing import NotRequired, TypedDict

from torch import Tensor

from mart.evaluation.splits import Split
from mart.metrics.records import Records
from mart.pixels import encode_depth, encode_png, to_levels
from mart.storage.files import export_names, write_bytes, write_json

_FOLDERS = ("images", "depth")


class _CocoBox(TypedDict):
    id: int
    image_id: int | str
    category_id: int | str
    bbox: list[float]  # xywh
    area: float
    iscrowd: int
    difficult: NotRequired[int]


class SavedImages:
    """Saves the first `counts[name]` images of `split` under `attacks/<name>/`."""

    def __init__(self, run_folder: Path, split: Split, counts: Mapping[str, int]) -> None:
        self.run_folder, self.split, self.counts = run_folder, split, counts
        names = map(split.file_name, range(len(split))) if any(counts.values()) else ()
        self._file_names = export_names(names, ".png")

    def paths(self, name: str, index: int) -> list[Path]:
        """This image's colour file, then its depth file; none if it is not to be saved."""
        if index >= self.counts.get(name, 0):
            return []
        folders = _FOLDERS[: self.split.channels - 2]
        return [self.run_folder / "attacks" / name / f / self._file_names[index] for f in folders]

    def all_paths(self, name: str) -> list[Path]:
        count = min(self.counts.get(name, 0), len(self.split))
        return [path for index in range(count) for path in self.paths(name, index)]

    def save(self, name: str, index: int, image: Tensor) -> None:
        """Write an attacked image, if it is one to be saved. A fourth channel is its depth."""
        for path, folder in zip(self.paths(name, index), _FOLDERS, strict=False):
            levels = encode_depth(image[3:]) if folder == "depth" else to_levels(image[:3])
            write_bytes(path, encode_png(levels))

    def write_annotations(self, name: str, records: Records) -> None:
        """Write the truth of an attack's saved images as a COCO file, under the data's own ids."""
        split, categories = self.split, self.split.categories(records)
        images: list[Mapping[str, object]] = []
        boxes: list[_CocoBox] = []
        for number, (_, rows) in zip(records.image_ids, records.image_slices(), strict=True):
            index = split.index_of(int(number))
            if not self.paths(name, index):
                continue
            image_id = split.own_id(index)
            image = {"id": image_id, "file_name": self._file_names[index]}
            images.append({**image, **split.size(index), **split.lvis_lists(index)})
            for row in range(rows.start, rows.stop):
                category = categories.get(int(records.truth_labels[row]))
                if category is None:
                    continue
                box = _CocoBox(
                    id=len(boxes) + 1,
                    image_id=image_id,
                    category_id=category["id"],
                    bbox=records.truth_boxes[row].tolist(),
                    area=float(records.truth_areas[row]),
                    iscrowd=int(records.truth_crowds[row]),
                )
                if records.truth_difficult[row]:
                    box["difficult"] = 1
                boxes.append(box)
        if not images:
            return
        labelled = ", model-labelled" if split.unlabelled else ""
        content = {
            "info": {
                "description": f"Attacked with {name}{labelled}",
                "synthetic": split.synthetic,
            },
            "categories": list(categories.values()),
            "images": images,
            "annotations": boxes,
        }
        write_json(self.run_folder / "attacks" / name / "annotations.json", content)
