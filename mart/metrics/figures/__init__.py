"""Every figure of a test, each described once.

The scoreboard computes the figures of `FIGURES`. Their descriptions go into `results.json`, from
where the closing table, the report, comparisons and the gate take them. To add a figure, describe
it in a new file of this package, and put it into the list below.
"""

from mart.metrics.figures import armory, coco, errors, threshold
from mart.metrics.figures.base import Figure

FIGURES: list[Figure] = [
    *coco.FIGURES,
    *threshold.FIGURES,
    *armory.FIGURES,
    *errors.FIGURES,
]


def summary_keys() -> list[str]:
    """Give the keys of the figures that sum a test up, such as `map` and `map_50`."""
    return [figure.key for figure in FIGURES if figure.group == "summary"]


def is_logged(key: str) -> bool:
    """Whether loggers get this flat key. Of the figures by class they get only the AP."""
    by_class = (figure.key for figure in threshold.FIGURES if figure.group == "classes")
    return not any(f"/{each}/" in key for each in by_class)


def is_figure_name(name: str) -> bool:
    """Whether a flat key has this word where an attack's name would stand, as `errors/missed`."""
    taken = {figure.key.partition("/")[0] for figure in FIGURES}
    return name in taken or name.removesuffix("_drop") in taken
