"""A run's answer, in sentences."""

from collections.abc import Iterator

from mart.report.results import Results, rows_of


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
