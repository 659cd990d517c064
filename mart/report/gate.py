"""`--at-least`: whether a run's figures are high enough for a build to pass."""

import difflib
import math
from collections.abc import Iterator, Sequence

from mart.errors import UserError
from mart.report.checks import reasons_against
from mart.report.results import Results

FAILED = 3  # the exit code
Floor = tuple[str, float]


def parse_floor(text: str) -> Floor:
    key, _, value = text.rpartition("=")  # a class's name may hold the sign too
    try:
        floor = float(value)
    except ValueError:
        floor = math.nan
    if not key or not math.isfinite(floor):
        raise UserError(
            f"--at-least {text} is not KEY=NUMBER, such as test_metrics/standard/map=0.2. "
            "The runs go before --at-least."
        )
    return key, floor


def judge(results: Results, floors: Sequence[Floor]) -> Iterator[tuple[bool, str]]:
    """Say of each figure whether it passes. One that is undefined, missing or false never does."""
    figures = results["metrics"]
    for given, floor in floors:
        key = given if given in figures else f"test_metrics/{given.removeprefix('test_metrics/')}"
        if key not in figures:
            near = difflib.get_close_matches(key, figures)
            hint = f" The nearest keys are {', '.join(near)}." if near else ""
            yield False, f"{given} is undefined: this run has no such figure.{hint}"
        elif (figure := figures[key]) is None:
            yield False, f"{key} is undefined, and must be at least {floor}."
        elif reasons := reasons_against(results, key):
            because = " ".join(reasons)
            yield False, f"{key} is {round(figure, 4)}, but the run calls it false: {because}"
        else:
            passes = figure >= floor
            # Rounding must not make the sentence untrue.
            short = round(figure, 4) if (round(figure, 4) >= floor) == passes else figure
            yield passes, f"{key} is {short}, {'at least' if passes else 'below'} {floor}."
