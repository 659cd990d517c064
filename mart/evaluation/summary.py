"""Gather a finished run's results, check them, and write them to its folder."""

import math
import platform
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import msgspec
import numpy as np

from mart.attacks.summary import mean_progress, progress_by_member, summarize_checks
from mart.detectors.verification import precision_used
from mart.distributed import world_size
from mart.errors import MartWarning, warn
from mart.evaluation.failures import count_failures, write_image_table
from mart.evaluation.intervals import board_intervals
from mart.evaluation.parts import mean_array
from mart.evaluation.run import RunRecord
from mart.evaluation.score_floor import find_score_floor
from mart.evaluation.scoreboard import Scoreboard
from mart.evaluation.store.folder import RunFolder
from mart.metrics.average_precision import COCO_LIMIT, map_and_map_50, precision_at_recalls
from mart.metrics.figures import FIGURES
from mart.metrics.records import Records
from mart.report.checks import BROKEN_MAP, self_checks, time_warnings
from mart.report.results import RESULTS_FILE, prefix_of
from mart.runtime.devices import device_name, rounding_settings
from mart.runtime.stopwatch import Stopwatch
from mart.storage.checkpoints import tensors_sha256
from mart.storage.files import as_plain, write_json
from mart.storage.privacy import private
from mart.storage.results import (
    AttackResults,
    FalseFigureSign,
    FigureDescription,
    Probe,
    RunResults,
    TrainingStage,
    WeightsDescription,
)
from mart.types import CLEAN, Figures, History
from mart.version import __version__

_LIBRARIES = ("torch", "torchvision", "pytorch-lightning", "torchmetrics", "hotcoco", "hydra-core")
_ACTIVITIES = ("data", "model", "attack", "metrics", "saving", "monitors", "other")
# The fields of `results.json` that may hold a path, or a value from the environment.
_FROM_SETTINGS = ("task_name", "tags", "model", "defense", "weights", "data", "warnings")


@dataclass(kw_only=True)
class Training:
    """Where a run's weights came from. The defaults are those of a model that is given as it is.

    Attributes:
        started_from: The file of weights, or the checkpoint, that the run opened.
        numerics: The loss scale of float16 training, and the steps that it skipped.
    """

    started_from: str | None = None
    step: int = 0
    recipe: list[TrainingStage] = field(default_factory=list)
    history: History = field(default_factory=dict)
    numerics: dict[str, float | None] = field(default_factory=dict)


def write_results(
    run: RunRecord,
    figures: Figures,
    board: Scoreboard,
    *,
    batch_size: int | None,
    training: Training,
    stopwatch: Stopwatch,
    warnings: Sequence[MartWarning],
) -> None:
    """Write `results.json`, `resamples.json` and `images.csv`. Call it on rank 0.

    It warns of what the self-checks find. An undefined figure, which is NaN here, becomes null.

    Args:
        board: That of the test, closed.
        batch_size: The images that shared a pass in the test.
        warnings: The list that is recording the run's warnings, and so gets those raised here too.
    """
    folder, limit = run.test, board.detection_limit
    with stopwatch.during("metrics"):
        intervals = board_intervals(board, run.bootstrap)
        curves = {name: precision_at_recalls(each, limit) for name, each in board.records.items()}
        curves = board.parts.pooled(curves, _mean_curve)
        recalls = {name: each.recalls for name, each in board.diagnoses.items()}
        recalls = board.parts.pooled(recalls, _mean_curve)

    data = {name: split.describe() for name, split in run.splits.items()}
    diagnosis = score_floor = None
    if folder is not None:
        data["test"] = folder.split.describe()
    if folder is not None and board.records:
        intervals.write_resamples(folder.path)
        write_image_table(folder, board)
        data["test"].scored_images = len(board.records[CLEAN])
        data["test"].pixels_sha256 = folder.pixels_sha256
        diagnosis = count_failures(folder, board)
        score_floor = find_score_floor(
            run.detector,
            board.records.values(),
            board.threshold,
            misses_objects=any(curve[0] < 1 for curve in recalls.values()),
        )
        _check_clean_figure(board.records[CLEAN], figures, unlabelled=folder.split.unlabelled)

    weights = WeightsDescription(
        sha256=tensors_sha256(run.network.state_dict()),
        started_from=training.started_from,
        step=training.step,
        recipe=training.recipe,
        backbone=run.backbone,
    )
    seconds = stopwatch.seconds()
    results = RunResults(
        metrics=dict(figures),
        intervals={key: (low, high) for key, (low, high) in intervals.bounds.items()},
        counts={
            prefix_of(row) + key: (round(ratio.counts[0]), round(ratio.counts[1]))
            for row, ratios in board.ratios.items()
            for key, ratio in ratios.items()
        },
        threshold=board.threshold,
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
        task_name=run.task_name,
        tags=list(run.tags),
        command=run.command,
        seed=run.seed,
        device=device_name(run.device),
        ranks=world_size(),
        precision=precision_used(run.detector, run.precision),
        numerics={
            **rounding_settings(run.device),
            "eval_batch_size": batch_size,
            **training.numerics,
            "float32_retries": board.float32_retries,
        },
        model=run.model,
        class_names=list(run.class_names),
        defense=run.defense,
        metric=run.metric,
        weights=weights,
        data=data,
        history={
            key: [(step, value) for step, value in points]
            for key, points in training.history.items()
        },
        versions=_versions(),
        detection_limit=limit,
        diagnosis=diagnosis,
        precision_at_recall={name: list(curve) for name, curve in curves.items()},
        recall_at_threshold={name: list(curve) for name, curve in recalls.items()},
        score_floor=score_floor,
        time_budget_seconds={activity: seconds.get(activity, 0.0) for activity in _ACTIVITIES},
        attack_seconds=dict(board.attack_seconds),
        own_code=run.own_code,
        throughput=dict(run.throughput),
        repeat=run.repeat,
    )

    for finding in (*self_checks(results), *time_warnings(results.time_budget_seconds)):
        warn(finding)
    for warning in warnings:
        results.warnings.append(str(warning))
        if warning.false_figures_of is not None:
            results.false_figures.append(FalseFigureSign(warning.false_figures_of, str(warning)))
    _write_privately(run.path / RESULTS_FILE, results, run.variables)


def _mean_curve(parts: list[list[float]]) -> list[float]:
    return list(mean_array(parts).tolist())


def _write_privately(path: Path, results: RunResults, variables: Mapping[str, str]) -> None:
    """People mail this file, so it must hold neither their home folder nor `variables`."""
    content = as_plain(results)
    for key in _FROM_SETTINGS:
        content[key] = private(content[key], variables)
    content["command"] = _private_command(results.command, variables)
    for key, command in results.repeat.items():
        content["repeat"][key] = _private_command(command, variables)
    for attack in content["attacks"].values():
        attack["settings"] = private(attack["settings"], variables)
        attack["threat"]["kind"] = private(attack["threat"]["kind"], variables)
    # The probe's other words are our own, even if a variable holds one of them, such as `true`.
    for defense in content["probe"]["defenses"] if content["probe"] else []:
        defense["name"] = private(defense["name"], variables)
    for sign in content["false_figures"]:
        sign["reason"] = private(sign["reason"], variables)
    write_json(path, content, indent=2)


def _private_command(command: str, variables: Mapping[str, str]) -> str:
    return shlex.join(private(shlex.split(command), variables))


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in _LIBRARIES}
    return {"mart": __version__, "python": platform.python_version(), **libraries}


def _describe_attacks(folder: RunFolder, board: Scoreboard) -> dict[str, AttackResults]:
    """An attack that was scored in parts is described once, over all of them."""
    described = {}
    for row, names in folder.parts.by_row(folder.attacks).items():
        chosen = folder.attacks[names[0]]
        whole = chosen.part.whole if chosen.part else chosen.attack
        # The board's description is of the attack as it ran: adapted to the probe, and fitted.
        threat = board.descriptions.get(row) or whole.describe()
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
