"""What a figure is: its description, what it is computed from, and the values it may take."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from mart.metrics.diagnosis import Diagnosis
from mart.metrics.matches import Matches
from mart.metrics.ratios import Ratio
from mart.metrics.records import Array, Records
from mart.types import Figures


@dataclass(frozen=True)
class MatchedSet:
    """The test images with their detections, clean or under one attack.

    Attributes:
        records: The detections and the truth.
        limit: The detections of a class that count in an image.
        matches: Which detection found which object, at any score.
        class_names: By label.
        diagnosis: Which objects were found, and which detections are false, at the threshold.
        clean: The same for the clean images.
        at_stake: (M,) bool, the objects whose loss counts: those that bear the patch, or all.
    """

    records: Records
    limit: int
    matches: Matches
    class_names: Mapping[int, str]
    diagnosis: Diagnosis
    clean: Diagnosis
    at_stake: Array
    _shared: dict[object, Figures] = field(default_factory=dict, repr=False)

    def once(self, compute: Callable[["MatchedSet"], Figures]) -> Figures:
        """Keep the result of a computation that gives several figures at a time."""
        if compute not in self._shared:
            self._shared[compute] = compute(self)
        return self._shared[compute]


Value: TypeAlias = float | Ratio
Group: TypeAlias = Literal[
    "summary", "threshold", "coco", "sizes", "classes", "errors", "armory", "attack"
]


@dataclass(frozen=True)
class Figure:
    """The description of one figure.

    Attributes:
        key: What follows `test_metrics/[<attack>/]` in its flat key.
        label: A short phrase that says what it is.
        better: Which way is better for the detector.
        compute: Gives its value, or NaN where it is undefined. A figure of the group `classes`
            gives a value for each class name. It is None where the value comes from elsewhere,
            as COCO's figures come from the run's metric.
        group: Where it is shown. A `summary` figure is a column of the main tables. A
            `threshold` figure counts detections at the user's threshold, and an `attack` figure
            sets an attack against the clean images.
    """

    key: str
    label: str
    better: Literal["higher", "lower"]
    compute: Callable[[MatchedSet], Value | Mapping[str, Value]] | None
    group: Group = "summary"


def compute_figures(figures: Iterable[Figure], matched: MatchedSet) -> dict[str, Value]:
    """Give the values by key, with those of a class under `<key>/<class name>`."""
    values: dict[str, Value] = {}
    for figure in figures:
        if figure.compute is None:
            continue
        value = figure.compute(matched)
        if isinstance(value, Mapping):
            values |= {f"{figure.key}/{name}": own for name, own in value.items()}
        else:
            values[figure.key] = value
    return values
