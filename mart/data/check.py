"""Say what a run would read, with every problem at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from mart.data.annotations import Table, assemble
from mart.data.layout import ImageFolders
from mart.data.problems import DataError, Problems, unreadable
from mart.data.reading import read_table
from mart.errors import UserError


@dataclass
class Findings:
    """The counts are None where the annotations can't be read at all."""

    images: int | None = None
    boxes: int | None = None
    categories: int | None = None
    per_class: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def check_data(
    path: Path, root: Path | None = None, modalities: Sequence[str] | None = None
) -> Findings:
    """With `root`, every picture is decoded too."""
    findings, problems = Findings(), Problems()
    try:
        folders = None if root is None else ImageFolders(root, modalities)
        table = read_table(path, folders.colours if folders else None, problems)
        # The counts are the file's, so they include the records that could not be read.
        findings.images = len(table.image_ids) + problems.count(unreadable("image"))
        findings.boxes = len(table.boxes) + problems.count(unreadable("annotation"))
        findings.categories = len(table.category_ids) + problems.count(unreadable("category"))
        if folders is not None:
            findings.errors = _picture_problems(table, folders)
        annotations = assemble(table, path, problems)
    except UserError as error:
        is_own = isinstance(error, DataError) and str(error).startswith(f"{path}: ")
        findings.errors[:0] = getattr(error, "problems", []) if is_own else [str(error)]
        return findings
    findings.per_class = {category.name: category.boxes for category in annotations.categories}
    findings.warnings = annotations.warnings
    return findings


def _picture_problems(table: Table, folders: ImageFolders) -> list[str]:
    problems = Problems()
    images = list(zip(table.file_names, table.image_sizes.tolist(), strict=True))
    for stated, (width, height) in tqdm(images, "Reading", unit="image", disable=None, leave=False):
        name = stated.replace("\\", "/")
        if not folders.note_missing(name, problems):
            try:
                folders.read(name, (width, height))
            except UserError as error:
                wrong_size = "its annotation says" in str(error)
                kind = "Pictures of another size" if wrong_size else "Unreadable pictures"
                problems.add(kind, str(error).removeprefix(f"{folders.root}/").removesuffix("."))
    return problems.lines()
