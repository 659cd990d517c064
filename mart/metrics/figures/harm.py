"""The figures that set an attack against the clean images."""

from mart.metrics.figures.base import Figure, MatchedSet


def _lost_rate(matched: MatchedSet) -> float:
    return matched.diagnosis.lost_rate(matched.clean)


FIGURES = [
    Figure(
        "lost_rate", "share of the objects found clean that are lost", "lower", _lost_rate, "attack"
    ),
    # Only an attack in parts has this one, which is computed where the parts are pooled.
    Figure("relative_map", "share of the clean map that is left (rPC)", "higher", None, "attack"),
]
