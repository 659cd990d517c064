"""Signs that a run's attacked figures are too good, or that it wastes its time."""

from collections.abc import Iterator
from itertools import permutations

from mart.errors import first_few
from mart.report.results import Results, Row, rows_of

# Differences in mAP below this are rounding and luck.
_TOLERANCE, _CLEARLY = 0.005, 0.02
_WASTEFUL_SHARE, _SHORTEST_JUDGED_RUN_S = 0.1, 60


def self_checks(results: Results) -> Iterator[str]:
    yield from false_figure_signs(results)
    for row in rows_of(results)[1:]:
        checks = row.attack["checks"]
        if empty := checks["empty_mask_images"]:
            yield (
                f"{row.name}: {len(empty)} of {checks['images']} images have no area to attack "
                f"({first_few(empty)}), and were scored clean."
            )


def false_figure_signs(results: Results) -> Iterator[str]:
    attacks = rows_of(results)[1:]
    for row in attacks:
        checks = row.attack["checks"]
        yield from _against_the_probe(row)
        if dead := checks["dead_gradient_images"]:
            yield (
                f"{row.name}: the gradient was zero or not finite on {len(dead)} of "
                f"{checks['images']} images ({first_few(dead)}), so the attack may be too weak."
            )
    for row, other in permutations(attacks, 2):
        left, other_left = row.figure("map"), other.figure("map")
        if left is None or other_left is None or row.is_control or row.threat != other.threat:
            continue
        eps, other_eps = (-1 if each.eps is None else each.eps for each in (row, other))
        if (
            other.is_control
            and eps == other_eps != 0
            and left > max(other_left - _TOLERANCE, _TOLERANCE)
        ):
            yield (
                f"{other.name} does as much harm as {row.name} (map {other_left:.3f} against "
                f"{left:.3f}): the gradients may be masked, and the figure too high."
            )
        is_beaten = eps == other_eps and left > other_left + _CLEARLY and not other.is_control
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
    checks = other.attack["checks"]
    in_one_step = checks["gradients"] <= checks["images"] < row.attack["checks"]["gradients"]
    return "in a single step" if in_one_step else ""


def _against_the_probe(row: Row) -> Iterator[str]:
    if not (probe := row.results.get("probe")):
        return
    if row.version == 3:
        if probe["gradient"] in ("useless", "absent"):
            yield (
                f"{row.name} found no gradient to follow, and relied on queries. An attack "
                "written for this detector may leave far less."
            )
    elif _follows_gradients(row):
        flaws = {
            "a random detector": probe["random"] and row.attack["threat"].get("draws", 1) == 1,
            f"a {probe['gradient']} gradient": probe["gradient"] != "sound",
            "log-odds of an unusual size": probe["logit_scale"] > 1,
        }
        if found := [flaw for flaw, is_there in flaws.items() if is_there]:
            yield (
                f"{row.name} doesn't adapt to {' and '.join(found)}, so its figure may be too "
                "high. Use attack=standard, in version 3."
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
