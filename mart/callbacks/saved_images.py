"""The attacked images on the disk, with annotations that make them a data set."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from mart.data import CocoDetection
from mart.files import export_names, write_bytes, write_json
from mart.pixels import encode_depth, encode_png, to_levels


@dataclass
class SavedImages:
    """Saves the first `counts[name]` images of `dataset` under `attacks/<name>/`."""

    run_folder: Path
    dataset: CocoDetection
    counts: dict[str, int]

    @cached_property
    def _file_names(self) -> list[str]:
        return export_names(self.dataset.annotations.file_names.tolist(), ".png")

    def paths(self, name: str, index: int) -> list[Path]:
        """This image's colour file, then its depth file; none if it is not to be saved."""
        if index >= self.counts.get(name, 0):
            return []
        folders = ("images", "depth")[: self.dataset.channels - 2]
        return [self.run_folder / "attacks" / name / f / self._file_names[index] for f in folders]

    def save(self, name: str, index: int, image: Tensor) -> None:
        for position, path in enumerate(self.paths(name, index)):
            levels = encode_depth(image[3:]) if position else to_levels(image[:3])
            write_bytes(path, encode_png(levels))

    def write_annotations(self, name: str, indices: list[int]) -> None:
        source = self.dataset.annotations
        images: list[dict[str, Any]] = []
        boxes: list[dict[str, Any]] = []
        for index in (index for index in indices if self.paths(name, index)):
            image_id, rows = source.image_ids[index], source.rows(index)
            width, height = source.image_sizes[index].tolist()
            size = {"width": width, "height": height} if width and height else {}
            images.append({"id": image_id, "file_name": self._file_names[index], **size})
            for row in range(rows.start, rows.stop):
                boxes.append(
                    {
                        "id": len(boxes) + 1,
                        "image_id": image_id,
                        "category_id": source.categories[source.box_categories[row]].id,
                        "bbox": source.boxes[row].tolist(),
                        "area": float(source.areas[row]),
                        "iscrowd": int(source.crowds[row]),
                    }
                )
        if images:
            content = {
                "info": {"description": f"Attacked with {name}", "synthetic": source.synthetic},
                "categories": [{"id": each.id, "name": each.name} for each in source.categories],
                "images": images,
                "annotations": boxes,
            }
            write_json(self.run_folder / "attacks" / name / "annotations.json", content)
