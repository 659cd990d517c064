"""Describe a finished run, as `results.json` has it."""

import platform
from importlib.metadata import version
from typing import Any

from mart import __version__
from mart.assembly.run import Run
from mart.attacks.summary import summarize_attack
from mart.callbacks.exports import Exports
from mart.checkpoints import tensors_sha256
from mart.console import say
from mart.errors import warn
from mart.metrics import bootstrap_intervals, precision_at_recalls
from mart.report.checks import self_checks, time_warnings
from mart.report.results import RESULTS_FORMAT
from mart.types import CLEAN

_LIBRARIES = ("torch", "torchvision", "pytorch-lightning", "torchmetrics", "hotcoco", "hydra-core")
_ACTIVITIES = ("data", "model", "attack", "metrics", "saving", "monitors", "other")


def describe_run(run: Run, exports: Exports | None, step: int) -> dict[str, Any]:
    """Call on rank 0. The self-checks' findings are raised as warnings."""
    config, board = run.job.config, run.model.scoreboards["test"]
    limit = getattr(board.metrics[CLEAN], "max_detections", 100)
    with run.model.stopwatch.during("metrics"):
        intervals = _intervals(run, limit)
        curves = {name: precision_at_recalls(each, limit) for name, each in board.records.items()}
    data = {
        split: {
            "root": str(dataset.root),
            "annotations": str(dataset.annotations.source),
            "annotations_sha256": dataset.annotations.sha256,
            "images": len(dataset),
            "boxes": len(dataset.annotations.boxes),
            "synthetic": dataset.annotations.synthetic,
        }
        for split, dataset in run.data.datasets.items()
    }
    if exports is not None and board.records:
        data["test"]["scored_images"] = len(board.records[CLEAN])
        data["test"]["pixels_sha256"] = exports.pixels_sha256
    attacks = {
        name: {
            "family": chosen.family,
            "settings": chosen.settings,
            **summarize_attack(board.attack_logs.get(name, [])),
        }
        for name, chosen in run.attacks.items()
    }
    seconds = run.model.stopwatch.seconds()
    results = {
        "format": RESULTS_FORMAT,
        "metrics": run.model.figures,
        "intervals": {f"test_metrics/{key}": bounds for key, bounds in intervals.items()},
        "task_name": config["task_name"],
        "tags": config["tags"],
        "command": run.job.command,
        "seed": config["seed"],
        "versions": {
            "mart": __version__,
            "python": platform.python_version(),
            **{name: version(name) for name in _LIBRARIES},
        },
        "device": run.hardware.device_name,
        "ranks": run.hardware.ranks.world_size,
        "precision": run.hardware.precision,
        "model": {"name": run.built.architecture, **run.built.travelling_settings},
        "class_names": run.built.class_names,
        "defense": config["defense"] or {},
        "metric": config["metric"]["_target_"],
        "weights": {
            "sha256": tensors_sha256(run.built.network.state_dict()),
            "started_from": str(run.start.weights[0]) if run.start.weights else None,
            "step": step,
        },
        "data": data,
        "attacks": attacks,
        "recalled_outcomes": exports.recalled if exports else 0,
        "precision_at_recall": curves,
        "history": run.model.history,
        "time_budget_seconds": {activity: seconds.get(activity, 0.0) for activity in _ACTIVITIES},
    }
    for finding in (*self_checks(results), *time_warnings(results)):
        warn(finding)
    return results


def _intervals(run: Run, limit: int) -> dict[str, list[float]]:
    settings, attacked = run.job.config["bootstrap"], dict(run.model.scoreboards["test"].records)
    clean = attacked.pop(CLEAN, None)
    if not clean or not settings["resamples"]:
        return {}
    if len(clean) > settings["max_images"]:
        say(f"For confidence intervals on this many images, add bootstrap.max_images={len(clean)}.")
        return {}
    return bootstrap_intervals(
        clean, attacked, resamples=settings["resamples"], seed=run.model.seed, max_detections=limit
    )
