"""Match a detector's labels to a data set's categories."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from mart.class_names import match_names
from mart.data.annotations import Category
from mart.errors import UserError, first_few, warn
from mart.storage.checkpoints import MOST_CLASSES

# The names of labels 1, 2, ...; None where a label stands for no class.
ClassNames = list[str | None]
# COCO's ids run up to 90, with gaps.
_COCO_NAMES: ClassNames = [
    None if name == "N/A" else name
    for name in FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]
]


class HasCategories(Protocol):
    """What is read here of `Annotations`. Data that is given in Python has it too."""

    @property
    def source(self) -> Path | str: ...

    @property
    def categories(self) -> list[Category]: ...

    @property
    def ids_are_ours(self) -> bool: ...


class Numbering(NamedTuple):
    """One way in which a detector's labels may stand for a data set's categories."""

    first_label: int  # 1, or 0 where that is a class too
    names: ClassNames  # from the first label on


def labels_by_name(annotations: HasCategories, class_names: Sequence[str | None]) -> list[int]:
    """Give each category's label. One that has neither boxes nor a label gets one past the head."""
    categories = annotations.categories
    matched = match_names([category.name for category in categories], class_names)
    labels, unknown = [], []
    for position, (category, label) in enumerate(zip(categories, matched, strict=True), start=1):
        labels.append(label or len(class_names) + position)
        if not label and category.boxes:
            unknown.append(category.name)
    if unknown:
        named = [name for name in class_names if name is not None]
        raise UserError(
            f"The detector has {len(named)} classes ({first_few(named, 6)}), but "
            f"{annotations.source} has {len(categories)}, with boxes of {first_few(unknown, 6)}. "
            "Classes match by name: rename them in the file, use weights for these classes, or say "
            f"which count as which with model.class_map={{{unknown[0]}:[...]}}."
        )
    return labels


def names_for_unnamed_head(
    annotations: HasCategories,
    outputs: int,
    *,
    may_lack_background: bool = False,
    mapped: Collection[str] = (),
) -> ClassNames:
    """Name the labels of weights that carry no names. `outputs` counts the background.

    A label is the category id where that fits the head, else the position in sorted id order. A
    head of COCO's size gets COCO's names, if the data uses any of them under another id.

    Args:
        may_lack_background: Output 0 may be a class, so there may be a name for every output.
        mapped: Names that the user expects the weights to have.
    """
    categories = annotations.categories
    real = _without_background(categories)
    if outputs - 1 == len(_COCO_NAMES) != len(real) and _suggests_coco(real, mapped):
        warn(
            f"The weights have COCO's {outputs} outputs and no names, so they get COCO's. If they "
            "were trained on other classes, set model.class_names=[...]."
        )
        return list(_COCO_NAMES)
    if not categories:  # pictures without labels
        return [str(label) for label in range(1, outputs)]
    if annotations.ids_are_ours and len(categories) == outputs - 1:
        return [category.name for category in categories]  # also where the first has no box
    if all(0 < category.number < outputs for category in real):
        by_id = {category.number: category.name for category in real}
        if len(real) < outputs - 1:
            warn(
                f"The weights have {outputs - 1} classes and the data {len(real)}; labels are "
                "taken to be category ids. If they are not, set model.class_names=[...]."
            )
        return [by_id.get(label) for label in range(1, outputs)]
    if may_lack_background and len(real) == outputs:
        return [category.name for category in real]
    for fitting in (categories, real):
        if len(fitting) == outputs - 1:
            return [category.name for category in fitting]
    raise UserError(
        f"The weights have {outputs} outputs ({outputs - 1} classes and the background), but "
        f"{annotations.source} has {len(categories)} classes, with ids "
        f"{first_few((category.id for category in categories), 6)}. Give the weights' label order "
        "as model.class_names=[...], or use weights for these classes."
    )


def numberings_of(annotations: HasCategories, mapped: Collection[str] = ()) -> list[Numbering]:
    """List the numberings that a head of unknown size may have, the likeliest first.

    They are those of `names_for_unnamed_head`, in the order of its rules.
    """
    if any(name in _COCO_NAMES for name in mapped):
        return [Numbering(1, list(_COCO_NAMES))]
    categories = annotations.categories
    real = _without_background(categories)
    by_id = {category.number: category.name for category in real}
    found = []
    if by_id and min(by_id) >= 0 and max(by_id) <= MOST_CLASSES:
        first = min(1, *by_id)
        found.append(Numbering(first, [by_id.get(n) for n in range(first, max(by_id) + 1)]))
    if _suggests_coco(real, ()):
        found.append(Numbering(1, list(_COCO_NAMES)))
    for first, listed in ((1, real), (1, categories), (0, real)):
        found.append(Numbering(first, [category.name for category in listed]))
    return [each for place, each in enumerate(found) if each not in found[:place]]


def _without_background(categories: Sequence[Category]) -> list[Category]:
    """Leave out a category 0 without boxes, which some tools write for the background."""
    return [category for category in categories if category.number != 0 or category.boxes]


def _suggests_coco(categories: Sequence[Category], mapped: Collection[str]) -> bool:
    """Whether COCO's names suit a head of COCO's size better than the data's own ids do.

    Only COCO's own words count. Such a head is often fine-tuned on a class like `traffic_light`.
    """
    ids = {name: label for label, name in enumerate(_COCO_NAMES, start=1)}
    moved = any(ids.get(each.name.casefold(), each.number) != each.number for each in categories)
    return moved or not categories or any(name in ids for name in mapped)
