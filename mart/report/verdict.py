"""Whether a run's attacked figures can be believed, in a few sentences."""

from collections.abc import Iterator

from mart.errors import first_few
from mart.report.checks import control_budgets, false_figure_signs, skipped_checks
from mart.report.effort import efforts
from mart.report.results import Results, Row, rows_of

FALSE_MARK = "may be false"
_GRADIENTS = {
    "sound": "a gradient that agrees with finite differences",
    "hidden": "a gradient that a detach or a rounding hides",
    "useless": "a gradient that doesn't agree with finite differences",
    "absent": "no gradient",
}
_THROUGH = {
    "true": "its true gradient",
    "straight_through": "a straight-through gradient",
    "unmasked": "its gradient without the roundings",
}


def verdict(results: Results) -> list[str]:
    """What was recalled and spent, what the probe found, and how the checks went."""
    attacks = [row for row in rows_of(results)[1:] if not row.is_control]
    signs = [f"Sign of a false figure: {sign.reason}" for sign in false_figure_signs(results)]
    if not attacks:
        return [*_recalling(results), *signs]
    skipped = [f"Check skipped: {check}." for check in skipped_checks(results)]
    without = "" if control_budgets(results) else ", without a control"
    outcome = [*signs, *skipped] or [f"The checks passed{without}."]
    if skipped and not signs:
        outcome.append("The other checks found nothing.")
    return [*_recalling(results), *_spending(attacks), *_findings(results), *outcome]


def why_no_intervals(results: Results) -> list[str]:
    reason = results.get("why_no_interval", {}).get("test_metrics/map")
    return [f"There are no intervals. {reason}"] if reason else []


def strongest_by_budget(results: Results) -> list[Row]:
    """The attack that leaves least under each threat model and budget. Others don't compare."""
    best: dict[str, Row] = {}
    for row in rows_of(results)[1:]:
        if not row.is_control and (left := row.figure("map")) is not None:
            budget = row.budget or row.name
            if budget not in best or left < (best[budget].figure("map") or 0):
                best[budget] = row
    return list(best.values())


def _recalling(results: Results) -> Iterator[str]:
    if rows := [row for row in rows_of(results) if row.recalled]:
        images = results["data"]["test"]["scored_images"]
        what = first_few((f"{row.name} on {row.recalled} of {images} images" for row in rows), 10)
    elif outcomes := results.get("recalled_outcomes"):  # earlier releases stored only this sum
        what = f"{outcomes} outcomes of single images"
    else:
        return
    yield (
        f"Recalled from the journal, and not computed in this run: {what}. "
        "recall=false computes all anew."
    )


def _spending(attacks: list[Row]) -> Iterator[str]:
    for row in attacks:
        if row.version is None:
            continue
        checks, results = row.attack["checks"], row.results
        kind = "version" if row.name.startswith("standard") else "standard, version"
        about = ", ".join(filter(None, [f"{kind} {row.full_version}", *efforts([row])]))
        work = f"{checks['gradients']:,} gradients and {checks.get('queries', 0):,} queries"
        may_be_recalled = "recalled" not in results and results.get("recalled_outcomes")
        if row.recalled >= checks["images"] > 0:
            yield f"{row.name} ({about}) rests on {work}, all of an earlier run."
        elif row.recalled or may_be_recalled:
            yield f"{row.name} ({about}) rests on {work}, with those of what was recalled."
        else:
            yield f"{row.name} ({about}) spent {work}."


def _findings(results: Results) -> Iterator[str]:
    if not (probe := results.get("probe")):
        return
    kind, scale = "random" if probe["random"] else "deterministic", probe["logit_scale"]
    scaled = "" if scale == 1 else f", and log-odds about {scale:g} times the usual size"
    yield f"The probe found a {kind} detector with {_GRADIENTS[probe['gradient']]}{scaled}."
    for each in probe["defenses"] if probe["gradient"] != "absent" else ():
        yield f"Attacks pass through {each['name']} with {_THROUGH[each['gradient']]}."
