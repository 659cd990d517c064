"""Did it help? What a difference from the baseline shows, and of what."""

from collections.abc import Mapping, Sequence

from mart.report.compare.columns import Heading
from mart.report.compare.estimates import Estimate
from mart.report.compare.groups import Group
from mart.report.effort import first_figure
from mart.types import CLEAN


def verdict(
    group: Group, baseline: Group, differences: Mapping[Heading, Estimate], keys: Sequence[str]
) -> list[str]:
    """Judge the first figure by its intervals. Those that may be false show nothing."""
    if len({(each.results.metric, each.results.detection_limit) for each in (group, baseline)}) > 1:
        return []
    key = first_figure(keys)
    places: dict[str, list[str]] = {"a higher": [], "a lower": [], "no clearly different": []}
    for heading, found in differences.items():
        if heading.key != key or found.low is None or found.high is None or found.is_false:
            continue
        if found.low > 0:
            places["a higher"].append(heading.row)
        elif found.high < 0:
            places["a lower"].append(heading.row)
        else:
            places["no clearly different"].append(heading.row)
    findings = [f"{way} {key} {_where(own)}" for way, own in places.items() if own]
    if not findings:
        return []

    listed = ", and ".join(findings)
    if group.is_a_recipe and baseline.is_a_recipe:
        return [
            f"Against {baseline.name}, the recipe {group.name} gives {listed}. This holds over "
            "both seeds and images."
        ]
    single = " and ".join(each.name for each in (group, baseline) if not each.is_a_recipe)
    return [
        f"Against {baseline.name}, the weights of {group.name} give {listed}. This "
        f"holds for these weights alone: another training seed for {single} could change it."
    ]


def _where(rows: Sequence[str]) -> str:
    attacks = ", ".join(name for name in rows if name != CLEAN)
    places = ["on clean images" if CLEAN in rows else "", f"under {attacks}" if attacks else ""]
    return " and ".join(filter(None, places))
