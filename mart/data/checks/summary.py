"""What `python -m mart.data check` reports: what a run would read, and every problem at once."""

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
from mart.data.checks.pictures import PictureCheck
from mart.data.checks.problems import DataError, Problems, unreadable
from mart.data.checks.repeats import join_repeats
from mart.data.formats.folders import role_of
from mart.data.formats.reading import read_table
from mart.data.formats.splits import WHOLE, Split
from mart.data.image_folders import ImageFolders, carla_modalities
from mart.data.images import PageError, SizeError, ValueRange
from mart.errors import UserError


@dataclass
class Summary:
    """One split's counts and faults. The counts are None if its annotations can't be read."""

    images: int | None = None
    boxes: int | None = None
    categories: int | None = None
    per_class: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


@dataclass
class SummaryBySplit(Summary):
    """The counts add up the splits, apart from one that joins others, as `trainval` does."""

    splits: dict[str, Summary] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)  # for a run's command line


@dataclass
class _Checked:
    summary: Summary = field(default_factory=Summary)
    folders: ImageFolders | None = None
    pictures: list[Picture] = field(default_factory=list)  # those that can be read


def check_data(
    path: Path,
    root: Path | None = None,
    modalities: Sequence[str] | None = None,
    *,
    split: str | None = None,
    value_range: ValueRange | None = None,
) -> Summary:
    """Check one split. With `root` or `split`, every picture is decoded too."""
    return _check(path, root, modalities, split, value_range).summary


def check_splits(
    top: Path, splits: dict[str, Split], value_range: ValueRange | None = None
) -> SummaryBySplit:
    """Check each of the splits that `find_splits` found in `top`, and what any two share."""
    checked = {}
    for name, split in splits.items():
        modalities = carla_modalities(split.path.parent)
        if modalities:
            checked[name] = _check(split.path, split.path.parent, modalities, None, value_range)
        else:
            checked[name] = _check(top, None, None, name, value_range)
    found = SummaryBySplit(splits={name: each.summary for name, each in checked.items()})
    for name, summary in found.splits.items():
        prefix = "" if name == WHOLE else f"{name}: "
        found.warnings += [prefix + warning for warning in summary.warnings]
        found.errors += [prefix + error for error in summary.errors]
    roles = {role_of(name) for name in splits}
    parts = [name for name in splits if role_of(name) != "trainval" or "train" not in roles]
    for first, second in combinations(sorted(parts, key=_training_first), 2):
        overlap = describe_overlap(first, checked[first].pictures, second, checked[second].pictures)
        if overlap:
            found.warnings.append(overlap)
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
        folders = checked[name].folders
        if folders:
            found.keys += _keys(use, top, name, splits[name], folders)
    return found


def _training_first(name: str) -> bool:
    return role_of(name) not in ("train", "trainval")


def _uses(names: Sequence[str]) -> dict[str, str]:
    """Choose a run's three splits. Where there is no test split, `val` is tested on."""
    by_role = {role_of(name): name for name in reversed(names)}
    train = by_role.get("train") or by_role.get("trainval")
    test = by_role.get("test") or by_role.get("val") or by_role.get(None)
    val = by_role.get("val") if train and "test" in by_role else None
    return {use: name for use, name in (("train", train), ("val", val), ("test", test)) if name}


def _keys(use: str, top: Path, name: str, split: Split, folders: ImageFolders) -> list[str]:
    """Give the overrides that make the split `name` a run's `use`: train, val or test."""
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
    """Quote text for Hydra's command line, where it needs that."""
    text = str(value)
    if re.fullmatch(r"[a-zA-Z/][\w./-]*", text, re.ASCII):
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
    summary = checked.summary
    try:
        folders = None if root is None else ImageFolders(root, modalities, value_range)
        table = read_table(path, folders.colours if folders else None, problems, split)
        if folders is None and split is not None:
            if table.root is None:
                problems.add("Pictures that are not found; give their folder as root", str(path))
            else:
                folders = ImageFolders(table.root, None, value_range)
        # The counts are the file's, so they include the records that could not be read.
        summary.images = len(table.image_ids) + problems.count(unreadable("image"))
        summary.boxes = len(table.boxes) + problems.count(unreadable("annotation"))
        summary.categories = len(table.category_ids) + problems.count(unreadable("category"))
        if folders is not None:
            checked.folders = folders
            checked.pictures, summary.errors = _read_pictures(table, folders)
        annotations = join_repeats(assemble(table, path, problems))
        summary.images, summary.boxes = len(annotations), len(annotations.boxes)
        summary.per_class = {category.name: category.boxes for category in annotations.categories}
        summary.warnings = list(annotations.warnings)
        if folders is not None:
            picture_check = PictureCheck(annotations, folders.colours)
            summary.warnings += picture_check.warnings
            summary.warnings += picture_check.check_contrast(value_range)
    except UserError as error:
        errors = [str(error)]
        if isinstance(error, DataError) and str(error).startswith(f"{path}: "):
            errors = error.problems  # the command prints the path before each
        summary.errors = errors + summary.errors
    return checked


def _read_pictures(table: Table, folders: ImageFolders) -> tuple[list[Picture], list[str]]:
    """Give the pictures that can be read, and the problems of the others."""
    readable, problems = [], Problems()
    for index in trange(len(table.file_names), desc="Reading", disable=None, leave=False):
        name = table.file_names[index].replace("\\", "/")
        width, height = table.image_sizes[index].tolist()
        frame = table.frames[index] if table.frames and table.frames[index] >= 0 else None
        if folders.note_missing(name, problems):
            continue
        try:
            folders.stored(name, (width, height), frame)
        except PageError:
            continue  # `PictureCheck` reports that
        except UserError as error:
            is_size = isinstance(error, SizeError)
            kind = "Pictures of another size" if is_size else "Unreadable pictures"
            problems.add(kind, str(error).removeprefix(f"{folders.root}/").removesuffix("."))
        else:
            readable.append(Picture(folders.colours / name, frame))
    return readable, problems.lines()
