"""A run's answer, in sentences."""

from collections.abc import Iterator

from mart.report.checks import false_rows
from mart.report.results import Results, rows_of, shown
from mart.report.verdict import FALSE_MARK, strongest_by_budget


def corruption_sentences(results: Results) -> Iterator[str]:
    for row in rows_of(results)[1:]:
        kinds, _ = row.corruptions
        if not kinds or (mean := row.figure("map")) is None:
            continue
        share = row.figure("relative_map")
        relative = "" if share is None else f", which is {share:.0%} of the clean figure (rPC)"
        left, worst = min((row.figure(f"{kind}/map") or 0, kind) for kind in kinds)
        kind = f" The worst kind is {worst}, with {left:.3f}." if len(kinds) > 1 else ""
        yield f"Under {row.name} ({row.budget}), the mean mAP is {mean:.3f} (mPC){relative}.{kind}"


def attack_sentences(results: Results) -> Iterator[str]:
    """One for each threat model and budget, since attacks compare only within those."""
    rows, false = rows_of(results), false_rows(results)
    for row in strongest_by_budget(results):
        rivals = sum(each.budget == row.budget and not each.is_control for each in rows[1:])
        who = f"the strongest attack, {row.name}," if row.budget and rivals > 1 else row.name
        where = f"Under the budget {row.budget}, " if row.budget else "The attack "
        share = row.figure("lost_rate")
        lost = "" if share is None else f", and {share:.0%} of the objects found clean are lost"
        doubt = f" This figure {FALSE_MARK}." if row.name in false else ""
        yield f"{where}{who} leaves {shown(row.figure('map'))}{lost}.{doubt}"
