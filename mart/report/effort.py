"""How hard an attack searched. Within one budget, figures compare only at the same effort."""

from collections.abc import Sequence

from msgspec import UNSET

from mart.report.rows import AttackRow
from mart.storage.results import Settings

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
