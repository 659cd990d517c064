"""Whether a run's attacked figures can be believed, in a few sentences."""

from collections.abc import Iterator

from mart.report.checks import false_figure_signs
from mart.report.results import Results, Row, rows_of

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
    """What `standard` spent, what the probe found, and how the checks went."""
    attacks = [row for row in rows_of(results)[1:] if not row.is_control]
    if not attacks:
        return []
    signs = [f"Sign of a false figure: {sign}" for sign in false_figure_signs(results)]
    passed = "The checks passed." if results.get("probe") else "The checks passed, without a probe."
    return [*_spending(attacks), *_findings(results), *(signs or [passed])]


def strongest_by_budget(results: Results) -> list[Row]:
    """The attack that leaves least under each threat model and budget. Others don't compare."""
    best: dict[str, Row] = {}
    for row in rows_of(results)[1:]:
        if not row.is_control and (left := row.figure("map")) is not None:
            budget = row.budget or row.name
            if budget not in best or left < (best[budget].figure("map") or 0):
                best[budget] = row
    return list(best.values())


def _spending(attacks: list[Row]) -> Iterator[str]:
    for row in attacks:
        if row.version is not None:
            checks = row.attack["checks"]
            kind = "version" if row.name.startswith("standard") else "standard, version"
            yield (
                f"{row.name} ({kind} {row.version}) spent {checks['gradients']:,} gradients "
                f"and {checks.get('queries', 0):,} queries."
            )


def _findings(results: Results) -> Iterator[str]:
    if not (probe := results.get("probe")):
        return
    kind, scale = "random" if probe["random"] else "deterministic", probe["logit_scale"]
    scaled = "" if scale == 1 else f", and log-odds about {scale:g} times the usual size"
    yield f"The probe found a {kind} detector with {_GRADIENTS[probe['gradient']]}{scaled}."
    for each in probe["defenses"] if probe["gradient"] != "absent" else ():
        yield f"Attacks pass through {each['name']} with {_THROUGH[each['gradient']]}."
