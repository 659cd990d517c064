"""How hard an attack searched. Within one budget, figures compare only at the same effort."""

import math
from collections.abc import Sequence

from msgspec import UNSET

from mart.report.rows import MAIN_FIGURE, AttackRow
from mart.storage.keys import EFFORT_KEYS
from mart.storage.results import Figure, RunResults, Settings

WORK_KEYS = ("gradients", "queries", "seconds")  # which a table can show like figures
# Where an attack's settings don't name one of these, it had this value.
_DEFAULTS: Settings = {"max_gradients": None, "restarts": 1, "draws": None, "objective": None}
# The budget, the aim and the version say these already, or they change no figure.
_NO_EFFORT = {
    "_target_",
    "builder",
    "eps",
    "version",
    "save_images",
    "picture",
    "classes",
    "width_cm",
}


def work_per_image(results: RunResults, name: str, key: str) -> Figure:
    """Give what an attack spent of one of `WORK_KEYS`, with its fit. None if that is not known."""
    attack, images = results.attacks.get(name), results.data["test"].scored_images
    if attack is None or not images:
        return None
    fitted = attack.threat.patch.gradients if attack.threat.patch else 0
    gradients, queries = attack.checks.gradients + fitted, attack.checks.queries
    # The fit of a universal attack, for one, leaves no count.
    is_counted = gradients or queries or attack.threat.control or attack.threat.patch
    spent = {
        "gradients": gradients if is_counted else None,
        "queries": queries if is_counted else None,
        "seconds": results.attack_seconds.get(name),
    }[key]
    return None if spent is None else spent / images


def first_figure(keys: Sequence[str]) -> str:
    """Of a table's keys, give the one that its curves and verdicts are about."""
    return next((key for key in keys if key not in WORK_KEYS), MAIN_FIGURE)


def limits_of(row: AttackRow) -> list[float]:
    """Sorts the efforts of one attack as they were allowed, whatever each then spent."""
    limits = [row.attack.settings.get(key) for key in EFFORT_KEYS]
    return [limit if isinstance(limit, int | float) else math.inf for limit in limits]


def efforts(rows: Sequence[AttackRow]) -> list[str]:
    """Of one attack in several runs, give the settings that tell each search from the others.

    Each is a text such as `steps=50`, and may be empty. A `standard` that was cut short always says
    so, since it goes by the name of the whole one.
    """
    searches = [_search_of(row) for row in rows]
    telling = []
    for key in dict.fromkeys(key for search in searches for key in search):
        values = {repr(search[key]) for search in searches if key in search}
        if key == "max_gradients" or len(values) > 1:
            telling.append(key)
    return [
        ", ".join(f"{key}={search[key]}" for key in telling if search.get(key) is not None)
        for search in searches
    ]


def _search_of(row: AttackRow) -> Settings:
    """The settings of the search, spelled so that equal searches are equal."""
    if row.is_patch_control:  # it is the same square, however long its patch was fitted
        return dict(_DEFAULTS)
    settings = {key: value for key, value in row.attack.settings.items() if key not in _NO_EFFORT}
    search = _DEFAULTS | (settings or _search_from_work(row))
    if row.threat.patch is not None:
        search["picture"] = None if row.threat.patch.gradients else "given"
    if search["draws"] == 1:  # what leaving it unset gives on a deterministic detector
        search["draws"] = None
    for key, value in search.items():
        if isinstance(value, float) and value.is_integer():
            search[key] = int(value)
    return search


def _search_from_work(row: AttackRow) -> Settings:
    """Infer the search of an attack that was put together in Python, and so has no settings."""
    threat, checks = row.threat, row.checks
    if row.is_control:
        return {}
    if threat.max_gradients is not UNSET:
        return {"max_gradients": threat.max_gradients}
    if threat.members:
        return {"max_gradients": sum(member.gradients for member in threat.members)}
    images = max(checks.images, 1)
    if checks.gradients:
        return {"steps": round(checks.gradients / images / (threat.draws or 1))}
    if checks.queries:
        return {"queries": round(checks.queries / images)}
    return {}
