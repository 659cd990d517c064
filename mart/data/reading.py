"""The one way in for annotations."""

from pathlib import Path

from mart.data.annotations import Annotations, Table, assemble
from mart.data.coco import read_coco
from mart.data.folders import list_files
from mart.data.problems import DataError, Problems
from mart.data.voc import read_voc
from mart.data.yolo import label_files, read_yolo
from mart.data.yolo_layout import layout_of_folder, layout_of_settings
from mart.errors import UserError


def read_annotations(
    path: str | Path, *, root: str | Path | None = None, split: str | None = None
) -> Annotations:
    """Read and check COCO or kwcoco JSON, a VOC folder, a YOLO folder or YOLO's `data.yaml`.

    Args:
        root: The image folder. VOC uses it to find pictures, and YOLO needs their sizes.

    Raises:
        DataError: With every problem found.
    """
    problems = Problems()
    table = read_table(Path(path), None if root is None else Path(root), problems, split)
    return assemble(table, Path(path), problems)


def read_table(
    path: Path, root: Path | None, problems: Problems, split: str | None = None
) -> Table:
    if not path.exists():
        raise DataError(path, ["There is no such annotation file or folder."])
    if split is not None and path.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"split={split} needs a data.yaml as annFile.")
    if path.is_dir():
        if names := list_files(path, [".xml"]):
            return read_voc(path, names, root, problems)
        if label_files(path):
            return read_yolo(layout_of_folder(path, root), problems)
        advice = "For COCO, give the JSON file itself."
        raise DataError(path, [f"It holds no VOC .xml and no YOLO .txt files. {advice}"])
    if path.suffix.lower() in (".yaml", ".yml"):
        return read_yolo(layout_of_settings(path, root, split), problems)
    if path.suffix.lower() in (".xml", ".txt"):
        raise DataError(path, ["For VOC and YOLO, give the folder that holds these files."])
    return read_coco(path, problems)
