"""The page's tables that say why a detector fails: by kind of error, by size and by class."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mart.report.rows import PER_CLASS, AttackRow, Row, attack_rows, rows_of
from mart.storage.results import FailureCounts, FigureDescription, RunResults
from mart.types import CLEAN

_NOTHING = "none"  # the label of no object, or of no detection
_CLASSES_IN_A_MATRIX = 8
_MIX_UPS_NAMED = 5
_NEGLIGIBLE_COST = 0.005


@dataclass
class Group:
    """The objects of one size or class, as a line of a table."""

    name: str
    key: str  # of the figure on them
    objects: int | None  # None if the run didn't count them
    note: str = ""


@dataclass
class Confusion:
    """A confusion matrix that is small enough to read.

    Attributes:
        names: The classes of the rows and of the columns.
        counts: A row for each object's class and a column for each detection's, with a last row
            for no object and a last column for no detection.
        has_others: Whether the last name stands for several classes.
        mix_ups: The commonest wrong pairs, as true class, detected class and count.
    """

    names: list[str]
    counts: list[list[float]]
    has_others: bool
    mix_ups: list[tuple[str, str, float]]


def costliest_errors(rows: Sequence[Row]) -> Iterator[str]:
    """Name each row's costliest kind of error, of those of Bolya et al. (2020, TIDE)."""
    for row in rows:
        kinds = row.results.figures_in("errors")
        costs = [(row.figure(kind.key) or 0, kind.key, kind.label) for kind in kinds]
        cost, _, label = max(costs, default=(0, "", ""))
        if cost >= _NEGLIGIBLE_COST:
            when = f"Under {row.name}" if isinstance(row, AttackRow) else "On clean images"
            yield (
                f"{when}, the costliest error is {label}: mending those would add {cost:.3f} to "
                "map_50."
            )


def size_groups(results: RunResults) -> list[Group]:
    counts = results.diagnosis.objects.by_size if results.diagnosis else {}
    groups = []
    for figure in results.figures_in("sizes"):
        size = figure.key.removeprefix("map_")
        groups.append(Group(size, figure.key, counts.get(size), figure.label))
    return groups


def class_groups(results: RunResults, figure: FigureDescription) -> list[Group]:
    """The classes on which a figure is defined. Those whose objects lose most in all come first."""
    counts = Counter[str]()
    if results.diagnosis:
        for label, count in results.diagnosis.objects.by_label.items():
            counts[results.diagnosis.names.get(label, label)] += count
    clean, attacks = Row(results, CLEAN), attack_rows(results)
    names: dict[str, None] = {}
    for row in rows_of(results):  # a class that is never detected clean may be under attack
        prefix = f"{row.prefix}{figure.key}/"
        for key, value in results.metrics.items():
            if key.startswith(prefix) and value is not None:
                names[key.removeprefix(prefix)] = None
    groups = [Group(name, f"{figure.key}/{name}", counts.get(name)) for name in names]

    def loss(group: Group) -> float:
        """By how much the worst attack worsens the figure, or how bad it is without attacks."""
        drops = [row.drop(group.key) or 0 for row in attacks]
        own = clean.figure(group.key) or 0
        if figure.better == "higher":
            lost = max(drops, default=1 - own)
        else:
            lost = max((-drop for drop in drops), default=own)
        return lost * (group.objects or 1)

    return sorted(groups, key=loss, reverse=True)


def leading_classes(results: RunResults) -> list[str]:
    """The classes that have objects: those aimed at, and then those whose recall suffers most.

    A single class is left out, since its figures are those of the whole.
    """
    recalls = [each for each in results.figures if each.key == f"recall{PER_CLASS}"]
    names = [group.name for figure in recalls for group in class_groups(results, figure)]
    aimed = {name for row in attack_rows(results) for name in row.threat.classes}
    return sorted(names, key=lambda name: name not in aimed) if len(names) > 1 else []


def confusion_of(diagnosis: FailureCounts, row_name: str) -> Confusion:
    """Among many classes, those with the most errors keep their place, and the rest share one."""
    pairs = [
        (true, seen, count)
        for true, own in diagnosis.confusion[row_name].items()
        for seen, count in own.items()
    ]
    errors: dict[str, float] = {}
    for true, seen, count in pairs:
        for label in (true, seen):
            errors[label] = errors.get(label, 0) + (0 if true == seen else count)
    errors.pop(_NOTHING, None)

    labels = sorted(errors, key=errors.__getitem__, reverse=True)
    has_others = len(labels) > _CLASSES_IN_A_MATRIX + 1
    if has_others:
        labels = labels[:_CLASSES_IN_A_MATRIX]
    labels.sort(key=int)

    def name(label: str) -> str:
        return diagnosis.names.get(label, label)

    names = [name(label) for label in labels]
    if has_others:
        names.append(f"{len(errors) - len(labels)} others")
    places = {label: place for place, label in enumerate(labels)} | {_NOTHING: len(names)}
    others = len(labels)
    counts = [[0.0] * (len(names) + 1) for _ in range(len(names) + 1)]
    mix_ups = []
    for true, seen, count in pairs:
        counts[places.get(true, others)][places.get(seen, others)] += count
        if true != seen and _NOTHING not in (true, seen):
            mix_ups.append((name(true), name(seen), count))
    mix_ups.sort(key=lambda mix_up: -mix_up[2])
    return Confusion(names, counts, has_others, mix_ups[:_MIX_UPS_NAMED])
