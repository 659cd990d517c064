"""`--at-least`: whether a run's figures are high enough for a build to pass."""

import difflib
import math
from dataclasses import dataclass

from mart.errors import UserError
from mart.report.checks import reasons_against
from mart.storage.results import Scores

FAILED = 3  # the exit code


@dataclass
class Floor:
    """The lowest value that is accepted of a figure. Its key may leave out `test_metrics/`."""

    key: str
    value: float


def parse_floor(text: str) -> Floor:
    key, _, number = text.rpartition("=")  # a class's name may hold the sign too
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if not key or not math.isfinite(value):
        raise UserError(
            f"--at-least {text} is not KEY=NUMBER, such as test_metrics/standard/map=0.2. "
            "The runs go before --at-least."
        )
    return Floor(key, value)


def judge(results: Scores, floor: Floor) -> tuple[bool, str]:
    """Say whether a figure passes, and why. One that is undefined, missing or false never does."""
    key = floor.key
    if key not in results.metrics:
        key = f"test_metrics/{key.removeprefix('test_metrics/')}"
    if key not in results.metrics:
        near = difflib.get_close_matches(key, results.metrics)
        hint = f" The nearest keys are {', '.join(near)}." if near else ""
        return False, f"{floor.key} is undefined: this run has no such figure.{hint}"

    figure = results.metrics[key]
    if figure is None:
        return False, f"{key} is undefined, and must be at least {floor.value}."
    printed = round(figure, 4)
    reasons = reasons_against(results, key)
    if reasons:
        return False, f"{key} is {printed}, but the run calls it false: {' '.join(reasons)}"

    passes = figure >= floor.value
    if (printed >= floor.value) != passes:  # rounding must not make the sentence untrue
        printed = figure
    sentence = f"{key} is {printed}, {'at least' if passes else 'below'} {floor.value}."
    if any(each.better == "lower" and f"/{each.key}/" in f"{key}/" for each in results.figures):
        sentence += " For this figure lower is better, so a worse detector passes more easily."
    return passes, sentence
