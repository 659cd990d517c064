"""`--at-least` and `--at-most`: whether a run's figures are good enough for a build to pass."""

import difflib
import math
from dataclasses import dataclass
from typing import Literal

from mart.errors import UserError
from mart.report.checks import reasons_against
from mart.report.results import prefix_of
from mart.report.rows import Row, count_shown, is_at_threshold, row_of
from mart.storage.results import FigureDescription, Scores
from mart.types import CLEAN

FAILED = 3  # the exit code

Side = Literal["least", "most"]
_EXAMPLES = {"least": "test_metrics/standard/map=0.2", "most": "test_metrics/pgd/lost_rate=0.5"}


@dataclass
class Limit:
    """The least or the most that is accepted of a figure. Its key may leave out `test_metrics/`."""

    side: Side
    key: str
    value: float

    def allows(self, figure: float) -> bool:
        return figure >= self.value if self.side == "least" else figure <= self.value


def parse_limit(side: Side, text: str) -> Limit:
    key, _, number = text.rpartition("=")  # a class's name may hold the sign too
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if not key or not math.isfinite(value):
        raise UserError(
            f"--at-{side} {text} is not KEY=NUMBER, such as {_EXAMPLES[side]}. "
            f"The runs go before --at-{side}."
        )
    return Limit(side, key, value)


def judge(results: Scores, limit: Limit) -> tuple[bool, str]:
    """Say whether a figure passes, and why. One that is undefined, missing or false never does."""
    key = limit.key
    if key not in results.metrics:
        key = f"test_metrics/{key.removeprefix('test_metrics/')}"
    if key not in results.metrics:
        near = difflib.get_close_matches(key, results.metrics)
        hint = f" The nearest keys are {', '.join(near)}." if near else ""
        return False, f"{limit.key} is undefined: this run has no such figure.{hint}"

    figure = results.metrics[key]
    if figure is None:
        return False, f"{key} is undefined, and must be at {limit.side} {limit.value}."
    printed = round(figure, 4)
    reasons = reasons_against(results, key)
    if reasons:
        return False, f"{key} is {printed}, but the run calls it false: {' '.join(reasons)}"

    passes = limit.allows(figure)
    if limit.allows(printed) != passes:  # rounding must not make the sentence untrue
        printed = figure
    stands = f"at {limit.side}"
    if not passes:
        stands = "below" if limit.side == "least" else "above"
    sentence = f"{key} is {printed}, {stands} {limit.value}."
    return passes, sentence + _wrong_way(results, key, limit.side) + _evidence(results, key)


def _evidence(results: Scores, key: str) -> str:
    """Give a test figure's counts, threshold and interval, as far as it has them."""
    if not key.startswith(prefix_of(CLEAN)):
        return ""
    row = Row(results, row_of(key.removeprefix(prefix_of(CLEAN)), results.attacks))
    own_key, facts = key.removeprefix(row.prefix), []
    counts, figure = row.counts(own_key), _description(results, key)
    if counts is not None:
        mean = f" on average over {row.parts} views or parts" if row.parts > 1 else ""
        facts.append(f"counts {count_shown(counts[0])}/{count_shown(counts[1])}{mean}")
    if figure is not None and is_at_threshold(results, figure.key):
        facts.append(f"threshold {results.threshold:g}")
    if row.interval(own_key):
        facts.append(f"95% interval {row.interval(own_key)}")
    return f" ({'; '.join(facts)})" if facts else ""


def _wrong_way(results: Scores, key: str, side: Side) -> str:
    """Point out a limit that a worse detector meets more easily. It may be meant for the attack."""
    figure = _description(results, key)
    if figure is None:
        return " This run doesn't say which way is better for this figure."
    fitting_side = "least" if figure.better == "higher" else "most"
    if side == fitting_side:
        return ""
    return (
        f" For this figure {figure.better} is better, so a worse detector passes more easily. "
        f"Did you mean --at-{fitting_side}?"
    )


def _description(results: Scores, key: str) -> FigureDescription | None:
    """Find the first figure that a flat key names, since a class may be called like another."""
    places = [(f"{key}/".find(f"/{figure.key}/"), figure) for figure in results.figures]
    named = [(place, figure) for place, figure in places if place >= 0]
    return min(named, key=lambda each: each[0])[1] if named else None
