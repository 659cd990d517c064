"""Signs that a run's figures are false, the checks that it lacks, and where it wastes its time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

from mart.errors import first_few
from mart.report.results import Results, Row, prefix_of, rows_of
from mart.types import CLEAN

BROKEN_MAP = 0.01  # a clean figure below this leaves an attack nothing to take
# Differences in mAP below this are rounding and luck.
_TOLERANCE, _CLEARLY = 0.005, 0.02
_WASTEFUL_SHARE, _SHORTEST_JUDGED_RUN_S = 0.1, 60
# Warnings, of any release, that call figures wrong: an attack's, or else all of the run's.
_WARNINGS_OF_FALSE_FIGURES = (
    r"^(?P<attack>\S+): the gradient was zero or not finite in \d+ of \d+ fitting steps",
    r"so the limit of \d+ detections caps recall",
    r"so the figures are likely far too low",
    r"With all classes as one it is [\d.]+, so check the class order",
    r"of the test split that are also in the train.* too good",
    r"tunes on the test split, so its figures will be too good",
)


@dataclass(frozen=True)
class Sign:
    """Why the figures of an attack are false. Those of `clean` stand for all test figures."""

    attack: str
    reason: str


def self_checks(results: Results) -> Iterator[str]:
    """The warnings that follow from the attacks' figures."""
    yield from (sign.reason for sign in _signs_in_the_figures(results))
    for row in rows_of(results)[1:]:
        checks = row.attack["checks"]
        if checks["dead_gradient_images"] and not _dead_gradients_count(row):
            yield f"{_dead_gradients(row)}."
        if empty := checks["empty_mask_images"]:
            yield (
                f"{row.name}: {len(empty)} of {checks['images']} images have no area to attack "
                f"({first_few(empty)}), and were scored clean."
            )


def false_figure_signs(results: Results) -> list[Sign]:
    return [*_signs_in_the_warnings(results), *_signs_in_the_figures(results)]


def reasons_against(results: Results, key: str) -> list[str]:
    """Give the reasons for which the run calls the figure of this key false."""
    signs = false_figure_signs(results)
    return [sign.reason for sign in signs if key.startswith(prefix_of(sign.attack))]


def false_rows(results: Results) -> set[str]:
    named = {sign.attack for sign in false_figure_signs(results)}
    return {row.name for row in rows_of(results) if named & {row.name, CLEAN}}


def control_budgets(results: Results) -> set[str]:
    """Corruptions are blind too, but have no budget."""
    controls = [row for row in rows_of(results)[1:] if row.is_control and not row.corruptions[0]]
    return {row.budget for row in controls if row.figure("map") is not None}


def skipped_checks(results: Results) -> Iterator[str]:
    """Name each check that could have shown a false figure, and was not made.

    A run without any control didn't ask for that comparison.
    """
    clean, *rows = rows_of(results)
    if (clean.figure("map") or 0) < BROKEN_MAP:
        yield "all that compare figures, since the detector finds next to nothing in clean images"
    attacks = [row for row in rows if not row.is_control and row.eps != 0]
    controls = control_budgets(results)
    if controls and (alone := [row.name for row in attacks if row.budget not in controls]):
        yield f"the comparison of {first_few(alone, 10)} with a control of the same budget"
    if not results.get("probe") and any(map(_follows_gradients, attacks)):
        yield "the probe of the detector's gradient"


def _signs_in_the_warnings(results: Results) -> Iterator[Sign]:
    for warning in results.get("warnings", []):
        for pattern in _WARNINGS_OF_FALSE_FIGURES:
            if found := re.search(pattern, warning):
                yield Sign(found.groupdict().get("attack", CLEAN), warning)


def _signs_in_the_figures(results: Results) -> Iterator[Sign]:
    attacks = rows_of(results)[1:]
    for row in attacks:
        reasons = [*_against_the_probe(row)]
        if _dead_gradients_count(row):
            reasons.append(f"{_dead_gradients(row)}, so the attack may be too weak.")
        yield from (Sign(row.name, reason) for reason in reasons)
    for row, other in permutations(attacks, 2):
        yield from (Sign(row.name, reason) for reason in _against_another(row, other))


def _dead_gradients_count(row: Row) -> bool:
    """One black picture among thousands moves no figure."""
    checks = row.attack["checks"]
    return bool(len(checks["dead_gradient_images"]) > _TOLERANCE * checks["images"])


def _dead_gradients(row: Row) -> str:
    dead, images = row.attack["checks"]["dead_gradient_images"], row.attack["checks"]["images"]
    return (
        f"{row.name}: the gradient was zero or not finite on {len(dead)} of {images} images "
        f"({first_few(dead)})"
    )


def _against_another(row: Row, other: Row) -> Iterator[str]:
    left, other_left = row.figure("map"), other.figure("map")
    if left is None or other_left is None or row.is_control or row.threat != other.threat:
        return
    eps, other_eps = (-1 if each.eps is None else each.eps for each in (row, other))
    if other.is_control:
        if eps == other_eps != 0 and left > max(other_left - _TOLERANCE, _TOLERANCE):
            yield (
                f"{other.name} does as much harm as {row.name} (map {other_left:.3f} against "
                f"{left:.3f}): the gradients may be masked, and the figure too high."
            )
        return
    is_beaten = eps == other_eps and left > other_left + _CLEARLY
    if is_beaten and (cause := _should_have_won(row, other)):
        yield (
            f"{other.name} leaves less than {row.name} (map {other_left:.3f} against "
            f"{left:.3f}), {cause}: the gradients may be masked."
        )
    same_attack = row.attack["family"] == other.attack["family"]
    if same_attack and eps > other_eps and left > other_left + _TOLERANCE:
        yield (
            f"{row.name} does less harm than {other.name} with a larger budget (map {left:.3f} "
            f"against {other_left:.3f}): it has not converged. Give it more steps."
        )


def _follows_gradients(row: Row) -> bool:
    return bool(row.attack["checks"]["gradients"]) and not row.attack.get("threat", {}).get("blind")


def _should_have_won(row: Row, other: Row) -> str:
    if not _follows_gradients(row):
        return ""
    if not _follows_gradients(other):
        return "without this detector's gradients"
    in_one_step = _steps_an_image(other) <= 1 < _steps_an_image(row)
    return "in a single step" if in_one_step else ""


def _steps_an_image(row: Row) -> float:
    checks, draws = row.attack["checks"], row.attack.get("threat", {}).get("draws", 1)
    return float(checks["gradients"] / max(checks["images"] * draws, 1))


def _against_the_probe(row: Row) -> Iterator[str]:
    if not (probe := row.results.get("probe")) or row.eps == 0:
        return
    if (row.version or 0) >= 3:
        if probe["gradient"] in ("useless", "absent"):
            yield (
                f"{row.name} found no gradient to follow, and relied on queries. An attack "
                "written for this detector may leave far less. attack=square gives the figure "
                "for an attacker who has only queries."
            )
    elif _follows_gradients(row):
        threat = row.attack.get("threat", {})
        is_mended = probe["gradient"] == "hidden" and threat.get("gradient") == "unmasked"
        flaws = {
            "a random detector": probe["random"] and threat.get("draws", 1) == 1,
            f"a {probe['gradient']} gradient": probe["gradient"] != "sound" and not is_mended,
            "log-odds of an unusual size": probe["logit_scale"] > threat.get("logit_scale", 1),
        }
        if found := [flaw for flaw, is_there in flaws.items() if is_there]:
            advice = "Leave its draws and gradient unset, or use"
            if probe["gradient"] == "useless" or row.version is not None:
                advice = "Use"
            yield (
                f"{row.name} doesn't adapt to {' and '.join(found)}, so its figure may be too "
                f"high. {advice} attack=standard, in version 3."
            )


def time_warnings(results: Results) -> Iterator[str]:
    seconds = results["time_budget_seconds"]
    total = sum(seconds.values())
    advice = {
        "metrics": "Use metric=average_precision, or fewer bootstrap.resamples.",
        "data": "Raise datamodule.num_workers.",
    }
    for activity, fix in advice.items():
        if total >= _SHORTEST_JUDGED_RUN_S and seconds[activity] > _WASTEFUL_SHARE * total:
            yield f"{seconds[activity] / total:.0%} of the time went to {activity}. {fix}"
