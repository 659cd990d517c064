"""What each kind of error costs: the `map_50` that mending it would bring back."""

from mart.metrics.diagnosis import error_costs
from mart.metrics.figures.base import Figure, MatchedSet
from mart.types import Figures


def _costs(matched: MatchedSet) -> Figures:
    return error_costs(matched.records, matched.limit, matched.matches)


def _error(kind: str, label: str) -> Figure:
    return Figure(
        f"errors/{kind}", label, "lower", lambda matched: matched.once(_costs)[kind], "errors"
    )


FIGURES = [
    _error("class", "a good box with the wrong class"),
    _error("localization", "the right class in a badly placed box"),
    _error("both", "the wrong class in a badly placed box"),
    _error("duplicate", "a second box on one object"),
    _error("background", "a box where there is no object"),
    _error("missed", "an object without a box"),
]
