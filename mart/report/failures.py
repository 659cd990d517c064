"""The tables that say why a detector fails."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mart.report.results import Results, Row

ERROR_KINDS = {
    "class": "a good box with the wrong class",
    "localization": "the right class in a badly placed box",
    "both": "the wrong class in a badly placed box",
    "duplicate": "a second box on one object",
    "background": "a box where there is no object",
    "missed": "an object without a box",
}
_SIZES = {"small": "up to 32 x 32 pixels", "medium": "up to 96 x 96", "large": "above that"}
_PER_CLASS, _NOTHING = "test_metrics/map_per_class/", "none"
_CLASSES_IN_A_MATRIX, _MIX_UPS = 8, 5
_NEGLIGIBLE_COST = 0.005


@dataclass
class Group:
    """Objects of one size or class. Runs of release 0.1.0 didn't count them."""

    name: str
    key: str
    objects: int | None
    note: str = ""


@dataclass
class Confusion:
    """Each row is an object's class, and each column a detection's. The last ones are nothing."""

    names: list[str]
    counts: list[list[float]]
    has_others: bool  # whether the last name stands for several classes
    mix_ups: list[tuple[str, str, float]]  # the commonest


def costliest_errors(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        cost, kind = max((row.figure(f"errors/{kind}") or 0, kind) for kind in ERROR_KINDS)
        if cost >= _NEGLIGIBLE_COST:
            when = f"Under {row.name}" if row.attack else "On clean images"
            yield (
                f"{when}, the costliest error is {ERROR_KINDS[kind]}: mending those would add "
                f"{cost:.3f} to map_50."
            )


def size_groups(results: Results) -> list[Group]:
    counts = (results.get("diagnosis") or {}).get("objects", {}).get("by_size", {})
    return [Group(size, f"map_{size}", counts.get(size), note) for size, note in _SIZES.items()]


def class_groups(rows: Sequence[Row]) -> list[Group]:
    """The classes that have objects. Those whose objects together lose most come first."""
    results, counts = rows[0].results, Counter[str]()
    if diagnosis := results.get("diagnosis"):
        for label, count in diagnosis["objects"]["by_label"].items():
            counts[diagnosis["names"].get(label, label)] += count
    names = [
        key.removeprefix(_PER_CLASS)
        for key, figure in results["metrics"].items()
        if key.startswith(_PER_CLASS) and figure is not None
    ]
    groups = [Group(name, f"map_per_class/{name}", counts.get(name)) for name in names]

    def loss(group: Group) -> float:
        drops = [row.drop(group.key) or 0 for row in rows[1:]]
        return max(drops, default=1 - (rows[0].figure(group.key) or 0)) * (group.objects or 1)

    return sorted(groups, key=loss, reverse=True)


def confusion_of(row: Row) -> Confusion:
    """Among many classes, those with the most errors keep their place, and the rest share one."""
    diagnosis = row.results["diagnosis"]
    pairs = [
        (true, seen, count)
        for true, own in diagnosis["confusion"][row.name].items()
        for seen, count in own.items()
    ]
    errors = Counter[str]()
    for true, seen, count in pairs:
        errors.update({true: count, seen: count} if true != seen else {true: 0})
    del errors[_NOTHING]
    has_others = len(errors) > _CLASSES_IN_A_MATRIX + 1
    labels = [
        label for label, _ in errors.most_common(_CLASSES_IN_A_MATRIX if has_others else None)
    ]
    labels.sort(key=int)

    def name(label: str) -> str:
        return str(diagnosis["names"].get(label, label))

    names = [*map(name, labels), *([f"{len(errors) - len(labels)} others"] if has_others else [])]
    places = {label: place for place, label in enumerate(labels)} | {_NOTHING: len(names)}
    counts = [[0.0] * (len(names) + 1) for _ in range(len(names) + 1)]
    for true, seen, count in pairs:
        counts[places.get(true, len(labels))][places.get(seen, len(labels))] += count
    wrong = [(name(a), name(b), n) for a, b, n in pairs if a != b and _NOTHING not in (a, b)]
    commonest = sorted(wrong, key=lambda each: -each[2])[:_MIX_UPS]
    return Confusion(names, counts, has_others, commonest)
