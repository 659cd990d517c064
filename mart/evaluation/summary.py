"""Describe a finished run, as `results.json` has it."""

import math
import platform
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any, TypedDict

import msgspec
import numpy as np

from mart.attacks.summary import mean_progress, progress_by_member, summarize_checks
from mart.errors import MartWarning, warn
from mart.evaluation.failures import count_failures, write_image_table
from mart.evaluation.intervals import Bootstrap, board_intervals
from mart.evaluation.parts import mean_array
from mart.evaluation.scoreboard import Scoreboard
from mart.evaluation.store.folder import RunFolder
from mart.metrics.average_precision import COCO_LIMIT, map_and_map_50, precision_at_recalls
from mart.metrics.figures import FIGURES
from mart.metrics.records import Records
from mart.report.checks import BROKEN_MAP, self_checks, time_warnings
from mart.runtime.stopwatch import Stopwatch
from mart.storage.results import (
    AttackResults,
    FalseFigureSign,
    FigureDescription,
    Probe,
    RunResults,
    Settings,
    SplitDescription,
    WeightsDescription,
    as_plain,
)
from mart.types import CLEAN, Figures, History
from mart.version import __version__

_LIBRARIES = ("torch", "torchvision", "pytorch-lightning", "torchmetrics", "hotcoco", "hydra-core")
_ACTIVITIES = ("data", "model", "attack", "metrics", "saving", "monitors", "other")


class RunFacts(TypedDict):
    """The fields of `RunResults` that only the engine's client knows."""

    task_name: str
    tags: list[Any]  # as the user gave them
    command: str
    seed: int
    device: str
    ranks: int
    precision: str
    numerics: dict[str, float | bool | None]
    model: Settings
    class_names: list[str | None]
    defense: Settings
    metric: str
    weights: WeightsDescription
    data: dict[str, SplitDescription]  # the test's is added here
    history: History


def describe_run(
    facts: RunFacts,
    figures: Figures,
    board: Scoreboard,
    folder: RunFolder | None,
    stopwatch: Stopwatch,
    bootstrap: Bootstrap,
    warnings: Sequence[MartWarning],
) -> RunResults:
    """Gather the results, and warn of what the self-checks find in them. Call on rank 0.

    It also writes `resamples.json` and `images.csv`. An undefined figure is still NaN here, and
    becomes null in the file.

    Args:
        board: That of the test, closed.
        folder: None if the run made no test.
        warnings: The list that is recording the run's warnings, and so gets those raised here too.
    """
    limit = board.detection_limit
    with stopwatch.during("metrics"):
        intervals = board_intervals(board, bootstrap)
        curves = {name: precision_at_recalls(each, limit) for name, each in board.records.items()}
        curves = board.parts.pooled(curves, lambda parts: mean_array(parts).tolist())

    data, diagnosis = dict(facts["data"]), None
    if folder is not None:
        data["test"] = folder.split.describe()
    if folder is not None and board.records:
        intervals.write_resamples(folder.path)
        write_image_table(folder, board)
        data["test"].scored_images = len(board.records[CLEAN])
        data["test"].pixels_sha256 = folder.pixels_sha256
        diagnosis = count_failures(folder, board)
        _check_clean_figure(board.records[CLEAN], figures, unlabelled=folder.split.unlabelled)

    seconds = stopwatch.seconds()
    results = RunResults(
        metrics=dict(figures),
        intervals={key: (low, high) for key, (low, high) in intervals.bounds.items()},
        why_no_interval=intervals.why_none,
        figures=[
            FigureDescription(each.key, each.label, each.better, each.group) for each in FIGURES
        ],
        attacks=_describe_attacks(folder, board) if folder else {},
        probe=msgspec.convert(as_plain(board.probe_result), Probe) if board.probe_result else None,
        recalled=folder.recalled_by_name if folder else {},
        recalled_outcomes=folder.recalled if folder else 0,
        warnings=[],
        false_figures=[],
        task_name=facts["task_name"],
        tags=facts["tags"],
        command=facts["command"],
        seed=facts["seed"],
        device=facts["device"],
        ranks=facts["ranks"],
        precision=facts["precision"],
        numerics={**facts["numerics"], "float32_retries": board.float32_retries},
        model=facts["model"],
        class_names=facts["class_names"],
        defense=facts["defense"],
        metric=facts["metric"],
        weights=facts["weights"],
        data=data,
        history={
            key: [(step, value) for step, value in points]
            for key, points in facts["history"].items()
        },
        versions=_versions(),
        detection_limit=limit,
        diagnosis=diagnosis,
        precision_at_recall={name: list(curve) for name, curve in curves.items()},
        time_budget_seconds={activity: seconds.get(activity, 0.0) for activity in _ACTIVITIES},
    )

    for finding in (*self_checks(results), *time_warnings(results.time_budget_seconds)):
        warn(finding)
    for warning in warnings:
        results.warnings.append(str(warning))
        if warning.false_figures_of is not None:
            results.false_figures.append(FalseFigureSign(warning.false_figures_of, str(warning)))
    return results


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in _LIBRARIES}
    return {"mart": __version__, "python": platform.python_version(), **libraries}


def _describe_attacks(folder: RunFolder, board: Scoreboard) -> dict[str, AttackResults]:
    """An attack that was scored in parts is described once, over all of them."""
    described = {}
    for row, names in folder.parts.by_row(folder.attacks).items():
        chosen = folder.attacks[names[0]]
        if chosen.part:
            threat = chosen.part.whole.describe()
        else:  # the board's description is of the attack as it ran, adapted to the probe
            threat = board.descriptions.get(row) or chosen.attack.describe()
        logs = [log for name in names for log in board.attack_logs.get(name, [])]
        steps = [member.gradients for member in threat.members]
        described[row] = AttackResults(
            family=chosen.family,
            settings=chosen.settings,
            threat=threat,
            checks=summarize_checks(logs),
            progress=list(mean_progress(logs)),
            progress_by_member=[list(own) for own in progress_by_member(logs, steps)],
        )
    return described


def _check_clean_figure(clean: Records, figures: Figures, *, unlabelled: bool) -> None:
    """Warn if the clean mAP is undefined or next to nothing, since then no attack can show."""
    if not len(clean.truth_labels):
        if unlabelled:
            warn("The detector is confident of nothing in these pictures, so no mAP is defined.")
        else:
            warn(
                "The test data has no boxes, so no mAP is defined. To measure against the clean "
                "detections, set datamodule.test_dataset.unlabelled=true."
            )
        return
    found = figures.get("test_metrics/map", math.nan)
    if math.isnan(found) or found >= BROKEN_MAP:
        return

    message = (
        f"The clean map is {found:.3f}, so the attacked figures say nothing. Likely causes: "
        "the weights were trained at another size (model.min_size, model.max_size), their "
        "class order is another (model.class_names), or they are untrained."
    )
    one_class = replace(
        clean,
        detection_labels=np.ones_like(clean.detection_labels),
        truth_labels=np.ones_like(clean.truth_labels),
    )
    without_classes, _ = map_and_map_50(one_class, COCO_LIMIT)
    if without_classes < 5 * BROKEN_MAP:
        warn(message)
        return
    # The boxes are right and only their classes are wrong, so the figures are not the detector's.
    hint = f"With all classes as one it is {without_classes:.3f}, so check the class order."
    warn(f"{message} {hint}", false_figures_of=CLEAN)
