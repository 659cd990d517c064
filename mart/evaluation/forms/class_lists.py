"""Find the classes that a data set's labels stand for."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sized
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, TypeAlias

from torchvision import datasets

from mart.data import CocoDetection
from mart.data.annotations import Category
from mart.errors import UserError, first_few
from mart.evaluation.forms.targets import DONT_CARE, Label
from mart.evaluation.forms.torchvision_sets import is_torchvision, names_by_id

# The class of each label that a data set may give.
Classes: TypeAlias = dict[Label, Category]

_BACKGROUND = ("__background__", "_background_", "background", "bg", "n/a")
_ATTRIBUTES = ("classes", "CLASSES", "names", "id2label", "class_to_idx", "label2id")


@dataclass
class Part:
    """One of the data sets that the samples come from.

    Attributes:
        labels: Those of each sample, by its position in the whole data.
        names_in_files: For each sample of torchvision's data sets, the classes of the stored boxes.
        was_shifted: As `Truth` has it.
    """

    dataset: Any
    labels: dict[int, list[Label]] = field(default_factory=dict)
    names_in_files: dict[int, list[str]] = field(default_factory=dict)
    was_shifted: bool = False

    def counts(self) -> Counter[Label]:
        return Counter(label for labels in self.labels.values() for label in labels)


@dataclass(frozen=True)
class ClassList:
    """The classes of all parts. It follows `mart.data.classes.HasCategories`."""

    categories: list[Category]
    ids_are_ours: bool = False
    source: str = "the data"


def classes_of(part: Part) -> Classes | None:
    """Give None if nothing names the labels. They are then the detector's own."""
    counts = part.counts()
    if len({type(label) for label in counts}) > 1:
        raise UserError(f"The data's labels mix names and numbers: {first_few(counts, 6)}.")
    if any(isinstance(label, str) for label in counts) and not _are_ids(part.dataset, counts):
        classes: Classes | None = _of_names(part.dataset, counts)
    elif isinstance(part.dataset, CocoDetection):
        classes = _of_ours(part.dataset)
    elif getattr(part.dataset, "class_names", None) is not None:
        classes = _of_attribute(part, "class_names")
    else:
        classes = _of_files(part) or _of_attribute(part, _attribute(part))
    if classes is None:
        return None
    in_use = Counter(each.name for label, each in classes.items() if counts[label])
    repeated = [name for name, count in in_use.items() if count > 1]
    if repeated:
        raise UserError(
            f"Several of the data's labels are named {repeated[0]}. Rename or merge them."
        )
    return {label: replace(each, boxes=counts[label]) for label, each in classes.items()}


def joined(parts: Iterable[Classes]) -> ClassList:
    """List each name once. Where the parts number them differently, they are numbered anew."""
    found = [each for classes in parts for each in classes.values() if each.name != DONT_CARE]
    boxes: Counter[str] = Counter()
    for each in found:
        boxes[each.name] += each.boxes
    pairs = {(each.number, each.name) for each in found}
    if len(pairs) == len(boxes) == len({number for number, _ in pairs}):
        by_name = {each.name: replace(each, boxes=boxes[each.name]) for each in found}
        return ClassList(sorted(by_name.values(), key=lambda each: each.number))
    numbered = enumerate(boxes.items(), start=1)
    return ClassList(
        [Category(id=n, number=n, name=name, boxes=count) for n, (name, count) in numbered],
        ids_are_ours=True,
    )


def numbered(names: Mapping[Any, str | None], *, first: int = 1) -> Classes:
    """Give the classes of these labels. With `first=0`, the detector's are likely one higher."""
    classes: Classes = {}
    for rank, (label, name) in enumerate(names.items(), start=1):
        number = label + 1 - first if isinstance(label, int) else rank
        if name is not None:
            classes[label] = Category(id=label, number=number, name=name, boxes=0)
    return classes


def _are_ids(dataset: Any, labels: Iterable[Label]) -> bool:
    return is_torchvision(dataset) and set(labels) <= names_by_id(dataset).keys()


def _of_ours(dataset: CocoDetection) -> Classes:
    if dataset.unlabelled:
        raise UserError(
            "Give a data set with unlabelled=True itself, not a part or a loader of it. Its limit= "
            "takes a sample."
        )
    if dataset.class_names == [each.name for each in dataset.annotations.categories]:
        return dict[Label, Category](dataset.categories_by_label.items())
    return numbered(dict(enumerate(dataset.class_names, start=1)))  # the user's own order


def _of_names(dataset: Any, counts: Counter[Label]) -> Classes:
    """Order labels that are names: as the data set lists them, or else by the alphabet."""
    used = sorted(map(str, counts))
    if is_torchvision(dataset):
        known = _known_to_torchvision(dataset, used)
        if {each.name for each in known.values()} >= set(used):
            return {each.name: each for each in known.values()}
    lists = (getattr(dataset, key, None) for key in ("class_names", *_ATTRIBUTES))
    for listed in (each for each in lists if isinstance(each, list | tuple)):
        if all(name in listed for name in used):
            used = [name for name in listed if name in used or not _is_background(name)]
            break
    return {each.name: each for each in numbered(dict(enumerate(used, start=1))).values()}


def _known_to_torchvision(dataset: Any, used: Iterable[str]) -> Classes:
    """A COCO file lists its classes. Of VOC's and KITTI's, only those that occur are known."""
    names = names_by_id(dataset)
    if not isinstance(dataset, datasets.CocoDetection):
        kept = {label: name for label, name in names.items() if name in used}
        return numbered(kept, first=0 if isinstance(dataset, datasets.Kitti) else 1)
    # Roboflow's parent class has no boxes, and may have the name of a class that has some.
    counts, ids_in_use = Counter(names.values()), dataset.coco.catToImgs
    for label, name in names.items():
        if counts[name] > 1 and not ids_in_use.get(label):
            names[label] = f"{name} ({label})"
    return numbered(names)


def _of_files(part: Part) -> Classes | None:
    """Give the files' classes, under the first numbering by which each sample agrees with them.

    A subclass or a transform often counts the classes from 0 or 1, in the order of their ids.
    """
    if not part.names_in_files:
        return None
    used = {name for names in part.names_in_files.values() for name in names}
    known = _known_to_torchvision(part.dataset, used)
    in_order = [each.name for each in known.values()]
    numberings = [known, *(numbered(dict(enumerate(in_order, n)), first=n) for n in (1, 0))]
    for shift in (-1, 1):
        ids = {label + shift: each.name for label, each in known.items() if isinstance(label, int)}
        numberings.append(numbered(ids, first=min(1, 1 + shift)))
    return next((each for each in numberings if _agrees(each, part)), None)


def _agrees(classes: Classes, part: Part) -> bool:
    """Whether each sample has the stored boxes' classes in their order, though maybe not all."""
    for position, labels in part.labels.items():
        remaining = iter(part.names_in_files[position])
        if not all(label in classes and classes[label].name in remaining for label in labels):
            return False
    return True


def _attribute(part: Part) -> str | None:
    """Give the name of the attribute that holds the data set's classes."""
    pictures = len(part.dataset) if isinstance(part.dataset, Sized) else len(part.labels)
    for key in _ATTRIBUTES:
        given: Any = getattr(part.dataset, key, None)
        if _by_label(given) is None:
            continue
        are_file_names = key == "names" and len(part.counts()) < len(given) == pictures
        if not are_file_names:
            return key
    return None


def _of_attribute(part: Part, key: str | None) -> Classes | None:
    """Read the classes under `key`.

    `class_names` is ours: a dict gives each name's label, and a list starts at 1. Under other keys
    a data set may well add 1 to what it lists from 0, so its labels must show where they start.
    """
    if key is None:
        return None
    given = getattr(part.dataset, key)
    names, counts = _by_label(given), part.counts()
    if names is None:
        if isinstance(given, Sized) and not len(given):
            return None
        raise UserError(
            f"The data's {key} is {given!r:.80}. Give a list of names, or a dict of them by label."
        )
    from_one = {label + 1: name for label, name in names.items()}
    if part.was_shifted:
        return numbered(from_one)
    is_ours, is_a_dict, last = key == "class_names", isinstance(given, Mapping), len(names)
    if is_ours and not is_a_dict and 0 not in counts:
        # Some files have a class of that name. But it has no boxes, or is really label 0.
        is_label_0 = _is_background(names[0] or "") and 1 in counts and last not in counts
        if names[0] != "__background__" and not is_label_0:
            return numbered(from_one)
    if 0 in names and _is_background(names[0]):
        return numbered({label: name for label, name in names.items() if label})
    if is_a_dict and (is_ours or list(names) != list(range(last))):
        return numbered(names, first=0 if 0 in names else 1)
    if last in counts or not counts:
        return numbered(from_one)
    if 0 in counts:
        return numbered(names, first=0)
    raise UserError(
        f"The data's {key} lists {last} classes ({first_few(names.values())}), and its labels "
        f"({first_few(sorted(counts), 6)}) don't show whether they count from 0 or from 1. Give "
        "the data set a dict of the names by label, as class_names."
    )


def _by_label(given: Any) -> dict[int, str | None] | None:
    """Read a list of names, or a dict from labels to names or the other way. A list starts at 0."""
    if not isinstance(given, Collection) or isinstance(given, str | set | frozenset):
        return None
    if not isinstance(given, Mapping):
        given = dict(enumerate(given))
    if all(isinstance(label, Integral) for label in given.values()):
        given = {label: name for name, label in given.items()}
    are_labels = all(re.fullmatch("-?[0-9]+", str(label)) for label in given)  # JSON's are text
    if not (given and are_labels and all(isinstance(name, str | None) for name in given.values())):
        return None
    names = {
        int(label): None if name in (None, "N/A") else str(name) for label, name in given.items()
    }
    return dict(sorted(names.items()))


def _is_background(name: object) -> bool:
    return name is None or str(name).casefold() in _BACKGROUND
