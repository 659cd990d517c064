"""The one way in for annotations: tell the format from the path, and call its reader."""

from dataclasses import replace
from pathlib import Path

from mart.data.annotations import Annotations, Table, assemble
from mart.data.checks.problems import DataError, FormatError, Problems
from mart.data.checks.repeats import join_repeats
from mart.data.formats.coco import read_coco
from mart.data.formats.folders import absolute, list_files, relative, subfolder
from mart.data.formats.split_lists import is_picture, read_entries
from mart.data.formats.splits import choose_split, find_splits
from mart.data.formats.voc import read_voc
from mart.data.formats.yolo import read_yolo
from mart.data.formats.yolo_layout import (
    is_yaml_file,
    label_files,
    layout_of_folder,
    layout_of_list,
    layout_of_yaml,
)
from mart.errors import UserError, first_few


def read_annotations(
    path: str | Path, *, root: str | Path | None = None, split: str | None = None
) -> Annotations:
    """Read and check COCO or kwcoco JSON, Pascal VOC or YOLO.

    Args:
        path: A JSON file, a folder of VOC or YOLO files, a list of pictures, YOLO's `data.yaml`,
            or a data set's top folder.
        root: The image folder, or one above it. By default it is looked for beside `path`.
        split: Which split of a `data.yaml` or a top folder.

    Raises:
        DataError: With every problem found.
    """
    problems = Problems()
    table = read_table(Path(path), None if root is None else Path(root), problems, split)
    return join_repeats(assemble(table, Path(path), problems))


def read_table(
    path: Path, root: Path | None, problems: Problems, split: str | None = None
) -> Table:
    """Read annotations without checking them. The file names start from `root`, if it is given."""
    if not path.exists():
        raise DataError(path, ["There is no such annotation file or folder."])
    if split is not None:
        table = _read_split(path, root, problems, str(split))
    elif path.is_dir():
        table = _read_folder(path, root, problems)
    else:
        table = _read_file(path, root, problems)
    if problems.lines() and not len(table.boxes):
        raise FormatError(path, problems.lines())
    if root is None or table.root is None:
        return replace(table, root=root or table.root)
    inner = relative(table.root, root)
    if inner is None:
        raise UserError(
            f"root={root} doesn't hold the pictures of {path}, which are in {table.root}. "
            "Set it to that folder, or to null."
        )
    if inner.parts:
        table.file_names = [f"{inner.as_posix()}/{name}" for name in table.file_names]
    return replace(table, root=root)


def _read_split(path: Path, root: Path | None, problems: Problems, name: str | None) -> Table:
    split = choose_split(path, name)
    if split.key is not None:
        return read_yolo(layout_of_yaml(split.path, root, split.key, problems), problems)
    # Each split has its own folder of pictures, and another's may use the same names.
    if split.path.is_file():
        return _read_file(split.path, root if split.path.suffix == ".txt" else None, problems)
    names = list_files(split.path, [".xml"])
    if names:
        return read_voc(split.path, names, None, problems)
    return read_yolo(layout_of_folder(split.path, None, ["_darknet.labels"]), problems)


def _read_folder(path: Path, root: Path | None, problems: Problems) -> Table:
    splits = find_splits(path)
    folder = subfolder(path, "annotations") or path
    is_top = subfolder(path, "labels") or any(path.glob("*/labels"))
    names = list_files(folder, [".xml"])
    if names:
        table = read_voc(folder, names, root, problems)
    elif label_files(path) and not (is_top and splits):
        table = read_yolo(layout_of_folder(path, root), problems)
    elif splits:
        return _read_split(path, root, problems, None)
    else:
        advice = "For COCO, give the JSON file itself."
        raise FormatError(path, [f"It holds no VOC .xml and no YOLO .txt files. {advice}"])
    if len(splits) > 1:
        advice = f"To read one of the splits {first_few(splits, 6)}, set split=."
        table.warnings = [*table.warnings, f"The whole folder is read. {advice}"]
    return table


def _read_file(path: Path, root: Path | None, problems: Problems) -> Table:
    if is_yaml_file(path):
        return read_yolo(layout_of_yaml(path, root, None, problems), problems)
    if path.suffix.lower() == ".txt":
        return _read_list(path, root, problems)
    if path.suffix.lower() == ".xml":
        advice = "For VOC, give the folder of these files, or a list in ImageSets."
        raise FormatError(path, [advice])
    try:
        return read_coco(path, problems, root)
    except DataError as error:
        if path.suffix.lower() == ".json":
            raise
        # Such as a spreadsheet, which advice on its encoding wouldn't mend.
        cause = "Its name doesn't end in .json, .yaml or .txt, and it can't be read as COCO's JSON."
        raise FormatError(path, [cause]) from error


def _read_list(path: Path, root: Path | None, problems: Problems) -> Table:
    """Read the pictures that a text file lists, as VOC or as YOLO.

    A data set may come in both formats. Then YOLO's lists are those that name picture files.
    """
    lists_files = is_picture(read_entries(path)[0])
    for above in absolute(path).parents[:3]:
        labels, folder = subfolder(above, "labels"), subfolder(above, "annotations")
        names = list_files(folder, [".xml"]) if folder else []
        if folder and names and not (labels and lists_files):
            return read_voc(folder, names, root, problems, listed=path)
        if labels:
            break
    if root is not None and not lists_files:
        names = list_files(root, [".xml"])
        if names:
            return read_voc(root, names, root, problems, listed=path)
    return read_yolo(layout_of_list(path, root, problems), problems)
