"""Bring an earlier release's `results.json`, resamples and examples into today's format.

All releases wrote format 1, and later ones only added keys. So each step looks for what is missing,
and changes nothing in a file of today's.
"""

import copy
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mart.storage.commands import repeatable
from mart.types import CLEAN

Json = dict[str, Any]  # as a file has it, before any check

# The figures that 0.1.0 and 0.2.0 showed, as key, label, which way is better, and group.
_FIGURES = (
    ("map", "mAP over overlaps from 0.5 to 0.95", "higher", "summary"),
    ("map_50", "mAP at an overlap of 0.5", "higher", "summary"),
    ("map_small", "up to 32 x 32 pixels", "higher", "sizes"),
    ("map_medium", "up to 96 x 96", "higher", "sizes"),
    ("map_large", "above that", "higher", "sizes"),
    ("map_per_class", "AP by class", "higher", "classes"),
    ("errors/class", "a good box with the wrong class", "lower", "errors"),
    ("errors/localization", "the right class in a badly placed box", "lower", "errors"),
    ("errors/both", "the wrong class in a badly placed box", "lower", "errors"),
    ("errors/duplicate", "a second box on one object", "lower", "errors"),
    ("errors/background", "a box where there is no object", "lower", "errors"),
    ("errors/missed", "an object without a box", "lower", "errors"),
    ("armory_map", "Armory's mAP", "higher", "armory"),
    ("true_positive_rate", "objects found", "higher", "armory"),
    ("misclassification_rate", "objects given the wrong class", "lower", "armory"),
    ("disappearance_rate", "objects without a box", "lower", "armory"),
    ("hallucinations_per_image", "boxes on no object", "lower", "armory"),
    ("lost_rate", "share of the objects found clean that are lost", "lower", "attack"),
)
# How those releases worded the warnings that call figures false: an attack's, or else all.
_WARNINGS_OF_FALSE_FIGURES = (
    r"^(?P<attack>\S+): the gradient was zero or not finite in \d+ of \d+ fitting steps",
    r"so the limit of \d+ detections caps recall",
    r"so the figures are likely far too low",
    r"With all classes as one it is [\d.]+, so check the class order",
    r"of the test split that are also in the train.* too good",
    r"tunes on the test split, so its figures will be too good",
)
_FIRST_ADAPTIVE_VERSION = 3  # of `standard`; the versions before it were fixed cascades
_COCO_LIMIT = 100


def migrate_results(stored: Json) -> Json:
    """Give a migrated copy. What is damaged stays as it is, for the reader's check to name."""
    results = copy.deepcopy(stored)
    steps = (
        _add_defaults,
        _add_figures,
        _add_false_figures,
        _add_detection_limit,
        _complete_splits,
        _spell_class_names,
        _complete_probe,
        _complete_attacks,
        _reword_advice,
        _make_command_repeatable,
    )
    for step in steps:
        with suppress(LookupError, TypeError, AttributeError, ValueError, ArithmeticError):
            step(results)
    return results


def migrate_example(stored: Json, attack: str) -> Json:
    """The first examples named neither their attack nor their key in the journal."""
    return {"attack": attack, "key": stored.get("file_name"), **stored}


def migrate_resamples(stored: Json, figures: Mapping[str, float | None]) -> Json:
    """The first resamples had no margins beside them, which is the same as margins of 0."""
    margins = {f"{key}_margins": [figures[key], 0, 0] for key in stored if key in figures}
    return margins | stored


def _add_defaults(results: Json) -> None:
    results.setdefault("why_no_interval", {})
    results.setdefault("numerics", {})
    results.setdefault("diagnosis", None)
    results.setdefault("recalled_outcomes", 0)


def _add_figures(results: Json) -> None:
    fields = ("key", "label", "better", "group")
    results.setdefault("figures", [dict(zip(fields, each, strict=True)) for each in _FIGURES])


def _add_false_figures(results: Json) -> None:
    if "false_figures" in results:
        return
    signs = results["false_figures"] = []
    for warning in results["warnings"]:
        for pattern in _WARNINGS_OF_FALSE_FIGURES:
            found = re.search(pattern, warning)
            if found:
                signs.append({"attack": found.groupdict().get("attack", CLEAN), "reason": warning})


def _add_detection_limit(results: Json) -> None:
    if "detection_limit" not in results:
        detectors_limit = results["model"].get("detections_per_image") or _COCO_LIMIT
        results["detection_limit"] = max(detectors_limit, _COCO_LIMIT)


def _complete_splits(results: Json) -> None:
    for split in results["data"].values():
        split.setdefault("images_before_limit", split["images"])
        split.setdefault("value_range", None)
        split.setdefault("unlabelled", False)


def _spell_class_names(results: Json) -> None:
    """A Python data set whose classes are named by numbers had them stored as numbers."""

    def spelled(name: object) -> object:
        return str(name) if isinstance(name, int) else name

    results["class_names"] = [spelled(name) for name in results["class_names"]]
    names = results["diagnosis"]["names"]
    names.update({label: spelled(name) for label, name in names.items()})


def _complete_probe(results: Json) -> None:
    probe = results.get("probe")
    if probe:
        probe.setdefault("step_levels", 1)
        probe.setdefault("cut_off", False)


def _complete_attacks(results: Json) -> None:
    for attack in results["attacks"].values():
        attack["checks"].setdefault("queries", 0)
        attack["checks"].setdefault("float32_retries", 0)
        attack.setdefault("progress_by_member", [])
        if "threat" not in attack:
            attack["threat"] = _threat_from_settings(attack["settings"])
        if attack["threat"].get("version") is not None:
            _complete_standard(attack["threat"], results.get("probe"))


def _threat_from_settings(settings: Json) -> Json:
    """The first results held only an attack's config, and not its description of itself."""
    builder = settings.get("_target_")
    kind = ""
    if "eps" in settings:
        kind = "L2" if settings.get("norm") == "l2" else "L-inf"
        if settings.get("masked"):
            kind += " in the mask"
    elif "placement" in settings:
        kind = f"patch {settings['placement']}"
        if settings["placement"] != "corners":
            kind += f" {settings.get('size', 0.25):g}"
    elif builder == "mart.attacks.mask":
        kind = "the mask"
    if settings.get("depth_eps_m"):
        kind += f", depth {settings['depth_eps_m']:g} m"

    is_control = builder == "mart.attacks.noise" or settings.get("steps") == 0
    threat = {"kind": kind, "eps": settings.get("eps"), "control": is_control}
    if builder == "mart.attacks.standard":
        threat["version"] = settings.get("version", 2)
    return threat


def _complete_standard(threat: Json, probe: Json | None) -> None:
    """Where its limit wasn't stored, a `standard` that planned less than the whole had one."""
    threat.setdefault("adaptive", threat["version"] >= _FIRST_ADAPTIVE_VERSION)
    if "max_gradients" in threat or not threat.get("members"):
        return
    whole = 60
    if probe and threat["adaptive"]:
        if probe["random"]:
            whole *= 4
        if probe["defenses"]:
            whole += 10
    planned = sum(member["gradients"] for member in threat["members"])
    threat["max_gradients"] = planned if planned < whole else None


def _reword_advice(results: Json) -> None:
    """The page leaves out a warning that its verdict repeats, so the two must read the same."""
    for place, warning in enumerate(results["warnings"]):
        if not warning.endswith("attack=standard, in version 3."):
            continue
        reworded = warning.replace(", in version 3.", ".")
        attack = results["attacks"][warning.partition(" doesn't adapt")[0]]
        if attack["threat"].get("version") is not None:
            reworded = reworded.replace("Use attack=standard.", "Test again with attack=standard.")
        results["warnings"][place] = reworded


def _make_command_repeatable(results: Json) -> None:
    """The first results held the command as it was given, with the run's own folder."""
    if isinstance(results["command"], str):  # shlex would read standard input for a null
        results["command"] = repeatable(results["command"])
