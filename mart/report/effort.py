"""How hard an attack searched. Within one budget, figures compare only at the same effort."""

from collections.abc import Sequence
from typing import Any

from mart.report.results import Results, Row, rows_of

# Where a run doesn't name one of these, it had this value.
_UNNAMED = {"max_gradients": None, "restarts": 1, "draws": None}
# The budget and the version say these already, or they change no figure.
_NO_EFFORT = {"_target_", "builder", "eps", "version", "save_images", "picture"}
_WHOLE_STANDARD = 60  # gradients, on a deterministic detector


def column_of(row: Row) -> tuple[str, str]:
    """Give the name and the budget under which an attack meets its like in other runs."""
    if not row.attack:
        return row.name, row.budget
    column = row.attack["family"], row.budget
    others = [each for each in rows_of(row.results)[1:] if each.name != row.name]
    is_taken = any((each.attack["family"], each.budget) == column for each in others)
    return (row.name, row.budget) if is_taken else column


def efforts_in(runs: Sequence[Results]) -> list[dict[str, str]]:
    """Give each run the `efforts` of its rows, by their names."""
    columns: dict[tuple[str, str], list[tuple[int, Row]]] = {}
    for place, results in enumerate(runs):
        for row in rows_of(results):
            columns.setdefault(column_of(row), []).append((place, row))
    found: list[dict[str, str]] = [{} for _ in runs]
    for members in columns.values():
        rows = [row for _, row in members]
        for (place, row), effort in zip(members, efforts(rows), strict=True):
            found[place][row.name] = effort
    return found


def efforts(rows: Sequence[Row]) -> list[str]:
    """Of one attack in several runs, give the settings that tell each search from the others.

    A `standard` that was cut short always says so, since it goes by the name of the whole one.
    """
    searches = [_search_of(row) for row in rows]
    keys = dict.fromkeys(key for search in searches for key in search)
    telling = [
        key
        for key in keys
        if key == "max_gradients" or len({repr(each[key]) for each in searches if key in each}) > 1
    ]
    return [
        ", ".join(f"{key}={search[key]}" for key in telling if search.get(key) is not None)
        for search in searches
    ]


def _search_of(row: Row) -> dict[str, Any]:
    settings = {key: value for key, value in row.settings.items() if key not in _NO_EFFORT}
    search: dict[str, Any] = _UNNAMED | (settings or _search_from_what_was_spent(row))
    if search["draws"] == 1:  # the default, until it followed the probe
        search["draws"] = None
    return {key: int(value) if _is_whole(value) else value for key, value in search.items()}


def _search_from_what_was_spent(row: Row) -> dict[str, Any]:
    """For an attack that was made in Python, and whose settings weren't stored."""
    if not row.attack or row.is_control:
        return {}
    threat, checks = row.attack.get("threat", {}), row.attack["checks"]
    if "max_gradients" in threat:
        return {"max_gradients": threat["max_gradients"]}
    if members := threat.get("members"):
        planned = sum(member["gradients"] for member in members)
        whole = _WHOLE_STANDARD
        if (probe := row.results.get("probe")) and row.version == 3:
            whole = whole * (4 if probe["random"] else 1) + (10 if probe["defenses"] else 0)
        return {"max_gradients": planned} if row.version is None or planned < whole else {}
    images = max(checks["images"], 1)
    if checks["gradients"]:
        return {"steps": round(checks["gradients"] / images / (threat.get("draws") or 1))}
    if checks.get("queries"):
        return {"queries": round(checks["queries"] / images)}
    return {}


def _is_whole(value: object) -> bool:
    return isinstance(value, float) and value.is_integer()
