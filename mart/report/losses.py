"""How many of the objects that were found clean an attack loses, of the classes that it aims at."""

from collections.abc import Sequence
from dataclasses import dataclass

from mart.report.rows import LOST_RATE, PER_CLASS, AttackRow
from mart.storage.results import Figure, RunResults
from mart.types import CLEAN


@dataclass
class Loss:
    """The lost objects at the threshold. Over several views or parts, the counts are means.

    Attributes:
        share: Of the objects found clean. None if there are none.
        counts: The objects that are lost and those found clean, if the run stored them.
        bounds: The share's 95% interval.
    """

    share: Figure
    counts: tuple[float, float] | None
    bounds: tuple[Figure, Figure] = (None, None)


def loss_of(row: AttackRow, classes: Sequence[str]) -> Loss:
    """Count the objects of these classes, or of all if none is given."""
    keys = [f"{LOST_RATE}{PER_CLASS}/{name}" for name in classes]
    if row.threat.patch is not None or not keys:  # a patch's own rate is of its classes already
        keys = [LOST_RATE]
    if len(keys) == 1:
        (key,) = keys
        return Loss(row.figure(key), row.counts(key) or _diagnosed(row, key), row.bounds(key))
    counts = [row.counts(key) or (0, 0) for key in keys]
    lost, found = sum(each[0] for each in counts), sum(each[1] for each in counts)
    return Loss(lost / found if found else None, (lost, found))


def own_loss(row: AttackRow) -> Loss:
    return loss_of(row, row.threat.classes)


def _diagnosed(row: AttackRow, key: str) -> tuple[float, float] | None:
    """A run without `counts` has those of all classes together in its diagnosis."""
    results = row.results
    if key != LOST_RATE or not isinstance(results, RunResults) or results.diagnosis is None:
        return None
    lost = results.diagnosis.counts[row.name].get("lost")
    found = results.diagnosis.counts[CLEAN].get("found")
    return None if lost is None or found is None else (lost, found)
