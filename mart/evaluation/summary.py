"""Describe a finished run, as `results.json` has it."""

import platform
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any, TypedDict

import numpy as np

from mart.attacks.summary import progress_by_member, summarize_attack
from mart.errors import warn
from mart.evaluation.chosen import ChosenAttack
from mart.evaluation.failures import describe_failures, write_image_table
from mart.evaluation.intervals import Bootstrap, find_intervals
from mart.evaluation.parts import by_whole, mean_array, pooled
from mart.evaluation.scoreboard import Scoreboard
from mart.evaluation.store.folder import RunFolder
from mart.metrics import Records, precision_at_recalls
from mart.metrics.average_precision import COCO_LIMIT, map_and_map_50
from mart.report.checks import BROKEN_MAP, self_checks, time_warnings
from mart.report.results import RESULTS_FORMAT
from mart.runtime.stopwatch import Stopwatch
from mart.types import CLEAN, Figures, History
from mart.version import __version__

_LIBRARIES = ("torch", "torchvision", "pytorch-lightning", "torchmetrics", "hotcoco", "hydra-core")
_ACTIVITIES = ("data", "model", "attack", "metrics", "saving", "monitors", "other")


class RunFacts(TypedDict):
    """The parts of `results.json` that only the engine's client knows."""

    task_name: str
    tags: list[Any]
    command: str
    seed: int
    device: str
    ranks: int
    precision: str
    numerics: dict[str, Any]
    model: dict[str, Any]
    class_names: list[str | None]
    defense: dict[str, Any]
    metric: str
    weights: dict[str, Any]
    data: dict[str, Any]  # the splits other than the test's
    history: History


def describe_run(
    facts: RunFacts,
    figures: Figures,
    board: Scoreboard,
    folder: RunFolder | None,
    stopwatch: Stopwatch,
    bootstrap: Bootstrap,
) -> dict[str, Any]:
    """Call on rank 0, with the test's closed `board`. Findings are raised as warnings."""
    limit = board.detection_limit
    with stopwatch.during("metrics"):
        names = board.metrics[CLEAN].class_names
        intervals = find_intervals(board.records, bootstrap, limit, names)
        curves = {name: precision_at_recalls(each, limit) for name, each in board.records.items()}
    data = dict(facts["data"])
    if folder is not None:
        data["test"] = folder.split.describe()
        if board.records:
            intervals.write_resamples(folder.path)
            write_image_table(folder, board)
            data["test"]["scored_images"] = len(board.records[CLEAN])
            data["test"]["pixels_sha256"] = folder.pixels_sha256
            for finding in _baseline_checks(board.records[CLEAN], folder.split.unlabelled, figures):
                warn(finding)
    chosen = folder.attacks if folder else {}
    attacks = {
        whole: _describe_attack(chosen[names[0]], names, board)
        for whole, names in by_whole(chosen).items()
    }
    seconds = stopwatch.seconds()
    results = {
        "format": RESULTS_FORMAT,
        "metrics": figures,
        "intervals": intervals.bounds,
        "why_no_interval": intervals.why_none,
        **facts,
        "numerics": {**facts["numerics"], "float32_retries": board.float32_retries},
        "versions": {
            "mart": __version__,
            "python": platform.python_version(),
            **{name: version(name) for name in _LIBRARIES},
        },
        "data": data,
        "attacks": attacks,
        "probe": board.probe_result and vars(board.probe_result),
        "recalled_outcomes": folder.recalled if folder else 0,
        "recalled": folder.recalled_by_name if folder else {},
        "detection_limit": limit,
        "diagnosis": describe_failures(folder, board) if folder and board.records else None,
        "precision_at_recall": pooled(curves, lambda parts: mean_array(parts).tolist()),
        "time_budget_seconds": {activity: seconds.get(activity, 0.0) for activity in _ACTIVITIES},
    }
    for finding in (*self_checks(results), *time_warnings(results)):
        warn(finding)
    return results


def _describe_attack(chosen: ChosenAttack, names: list[str], board: Scoreboard) -> dict[str, Any]:
    """`names` are those of its parts, or its own alone."""
    own = board.descriptions.get(names[0]) or chosen.attack.describe()
    threat = chosen.whole.describe() if chosen.whole else own
    logs = [log for name in names for log in board.attack_logs.get(name, [])]
    steps = [member["gradients"] for member in threat.get("members", [])]
    return {
        "family": chosen.family,
        "settings": chosen.settings,
        "threat": threat,
        **summarize_attack(logs),
        "progress_by_member": progress_by_member(logs, steps),
    }


def _baseline_checks(clean: Records, unlabelled: bool, figures: Figures) -> Iterator[str]:
    """An attacked figure means nothing beside a clean one that is broken."""
    if not len(clean.truth_labels):
        yield (
            "The detector is confident of nothing in these pictures, so no mAP is defined."
            if unlabelled
            else "The test data has no boxes, so no mAP is defined. To measure against the clean "
            "detections, set datamodule.test_dataset.unlabelled=true."
        )
        return
    one_class = replace(
        clean,
        detection_labels=np.ones_like(clean.detection_labels),
        truth_labels=np.ones_like(clean.truth_labels),
    )
    if (found := figures.get("test_metrics/map", 1.0)) < BROKEN_MAP:
        blind_to_classes = map_and_map_50(one_class, COCO_LIMIT)[0]
        hint = f" With all classes as one it is {blind_to_classes:.3f}, so check the class order."
        yield (
            f"The clean map is {found:.3f}, so the attacked figures say nothing. Likely causes: "
            "the weights were trained at another size (model.min_size, model.max_size), their "
            "class order is another (model.class_names), or they are untrained."
        ) + (hint if blind_to_classes >= 5 * BROKEN_MAP else "")
