"""Say what a run would read, with every problem at once."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from tqdm import trange

from mart.data.annotations import Table, assemble
from mart.data.checks.overlap import Picture, describe_overlap
from mart.data.checks.pictures import Survey
from mart.data.checks.problems import DataError, Problems, unreadable
from mart.data.checks.repeats import join_repeats
from mart.data.formats.folders import role_of
from mart.data.formats.reading import read_table
from mart.data.formats.splits import WHOLE, Split
from mart.data.image_folders import ImageFolders, carla_modalities
from mart.data.images import PageError, ValueRange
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


@dataclass
class FindingsBySplit(Findings):
    """The counts add up the splits, apart from one that joins others, as `trainval` does."""

    splits: dict[str, Findings] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)  # for a run's command line


@dataclass
class _Checked:
    findings: Findings = field(default_factory=Findings)
    folders: ImageFolders | None = None
    pictures: list[Picture] = field(default_factory=list)  # those that can be read


def check_data(
    path: Path,
    root: Path | None = None,
    modalities: Sequence[str] | None = None,
    *,
    split: str | None = None,
    value_range: ValueRange | None = None,
) -> Findings:
    """With `root` or `split`, every picture is decoded too."""
    return _check(path, root, modalities, split, value_range).findings


def check_splits(
    top: Path, splits: dict[str, Split], value_range: ValueRange | None = None
) -> FindingsBySplit:
    checked = {}
    for name, split in splits.items():
        modalities = carla_modalities(split.path.parent)
        root = split.path.parent if modalities else None
        path, chosen = (split.path, None) if root else (top, name)
        checked[name] = _check(path, root, modalities, chosen, value_range)
    found = FindingsBySplit(splits={name: each.findings for name, each in checked.items()})
    for name, findings in found.splits.items():
        prefix = "" if name == WHOLE else f"{name}: "
        found.warnings += [prefix + warning for warning in findings.warnings]
        found.errors += [prefix + error for error in findings.errors]
    roles = {role_of(name) for name in splits}
    parts = [name for name in splits if role_of(name) != "trainval" or "train" not in roles]
    for first, second in combinations(sorted(parts, key=_trained_on_first), 2):
        pictures = checked[first].pictures, checked[second].pictures
        found.warnings += filter(None, [describe_overlap(first, pictures[0], second, pictures[1])])
    per_class: Counter[str] = Counter()
    for name in parts:
        per_class.update(found.splits[name].per_class)
    found.images = sum(found.splits[name].images or 0 for name in parts)
    found.boxes = sum(found.splits[name].boxes or 0 for name in parts)
    found.per_class = dict(per_class)
    found.categories = max(
        len(per_class), *(each.categories or 0 for each in found.splits.values())
    )
    usable = [name for name in parts if found.splits[name].boxes and not found.splits[name].errors]
    for use, name in _uses(usable).items():
        if folders := checked[name].folders:
            found.keys += _keys(use, top, name, splits[name], folders)
    return found


def _trained_on_first(name: str) -> bool:
    return role_of(name) not in ("train", "trainval")


def _uses(names: Sequence[str]) -> dict[str, str]:
    """The split for each of a run's three. Where there is no test split, `val` is tested on."""
    by_role = {role_of(name): name for name in reversed(names)}
    train = by_role.get("train") or by_role.get("trainval")
    test = by_role.get("test") or by_role.get("val") or by_role.get(None)
    val = by_role.get("val") if train and "test" in by_role else None
    return {use: name for use, name in (("train", train), ("val", val), ("test", test)) if name}


def _keys(use: str, top: Path, name: str, split: Split, folders: ImageFolders) -> list[str]:
    values = {"root": _quoted(folders.root)}
    if folders.colours != folders.root:
        values |= {"annFile": _quoted(split.path), "modalities": "[rgb]"}
    elif name == WHOLE:
        values |= {"annFile": _quoted(split.path)}
    else:
        values |= {"annFile": _quoted(top), "split": _quoted(name)}
    if folders.value_range:
        values["value_range"] = "[{:g},{:g}]".format(*folders.value_range)
    return [shlex.quote(f"datamodule.{use}_dataset.{key}={text}") for key, text in values.items()]


def _quoted(value: object) -> str:
    """As Hydra's command line takes text."""
    if re.fullmatch(r"[a-zA-Z/][\w./-]*", text := str(value), re.ASCII):
        return text
    return '"' + text.replace('"', r"\"").replace("${", r"\${") + '"'


def _check(
    path: Path,
    root: Path | None,
    modalities: Sequence[str] | None,
    split: str | None,
    value_range: ValueRange | None,
) -> _Checked:
    checked, problems = _Checked(), Problems()
    findings = checked.findings
    try:
        folders = None if root is None else ImageFolders(root, modalities, value_range)
        table = read_table(path, folders.colours if folders else None, problems, split)
        if folders is None and split is not None:
            if table.root is None:
                problems.add("Pictures that are not found; give their folder as root", str(path))
            else:
                folders = ImageFolders(table.root, None, value_range)
        # The counts are the file's, so they include the records that could not be read.
        findings.images = len(table.image_ids) + problems.count(unreadable("image"))
        findings.boxes = len(table.boxes) + problems.count(unreadable("annotation"))
        findings.categories = len(table.category_ids) + problems.count(unreadable("category"))
        if folders is not None:
            checked.folders = folders
            checked.pictures, findings.errors = _read_pictures(table, folders)
        annotations = join_repeats(assemble(table, path, problems))
        findings.images, findings.boxes = len(annotations), len(annotations.boxes)
        findings.per_class = {category.name: category.boxes for category in annotations.categories}
        findings.warnings = list(annotations.warnings)
        if folders is not None:
            survey = Survey(annotations, folders.colours)
            findings.warnings += survey.warnings
            findings.warnings += survey.check_contrast(value_range)
    except UserError as error:
        is_own = isinstance(error, DataError) and str(error).startswith(f"{path}: ")
        findings.errors[:0] = getattr(error, "problems", []) if is_own else [str(error)]
    return checked


def _read_pictures(table: Table, folders: ImageFolders) -> tuple[list[Picture], list[str]]:
    """Give the pictures that can be read, and the problems of the others."""
    readable, problems = [], Problems()
    for index in trange(len(table.file_names), desc="Reading", disable=None, leave=False):
        name = table.file_names[index].replace("\\", "/")
        width, height = table.image_sizes[index].tolist()
        frame = table.frames[index] if table.frames and table.frames[index] >= 0 else None
        if not folders.note_missing(name, problems):
            try:
                folders.stored(name, (width, height), frame)
                readable.append(Picture(folders.colours / name, frame))
            except PageError:
                continue  # the survey reports that
            except UserError as error:
                wrong_size = "its annotation says" in str(error)
                kind = "Pictures of another size" if wrong_size else "Unreadable pictures"
                problems.add(kind, str(error).removeprefix(f"{folders.root}/").removesuffix("."))
    return readable, problems.lines()
