"""Take a row's figures from the folder that its job wrote."""

from pathlib import Path

import mart
from scripts.measures.output import Figures, read_figures


def with_interval(results: mart.Results, key: str) -> Figures:
    key = f"test_metrics/{key}"
    return {"value": results.metrics[key], "interval": results.intervals[key]}


def about_the_test(results: mart.Results) -> Figures:
    """`doubts` has the reasons for which the run's own checks call a figure false."""
    return {
        "pictures": results.content["data"]["test"]["images"],
        "doubts": results.content["false_figures"],
    }


def read_strength(folder: Path) -> Figures:
    results = mart.Results.load(folder)

    def left(prefix: str) -> Figures:
        map_50 = results.metrics[f"test_metrics/{prefix}map_50"]
        return {"map": with_interval(results, f"{prefix}map"), "map_50": map_50}

    figures = about_the_test(results) | {"clean": left("")}
    for name, attack in results.content["attacks"].items():
        gradients = attack["checks"]["gradients"] / figures["pictures"]
        figures[name] = left(f"{name}/") | {"gradients": gradients}
    return figures


def read_sticker(folder: Path) -> Figures:
    results = mart.Results.load(folder)
    found, vehicles = results.content["counts"]["test_metrics/recall_per_class/Vehicle"]
    return about_the_test(results) | {
        "threshold": results.content["threshold"],
        "vehicles": vehicles,
        "found": found,
        "patch": with_interval(results, "standard_patch/lost_rate"),
        "grey": with_interval(results, "standard_patch/grey/lost_rate"),
        "random": with_interval(results, "standard_patch/random/lost_rate"),
    }


def read_counts(folder: Path) -> Figures:
    return {
        work: {"operators": counts["operators"], "syncs": counts["syncs"]}
        for work, counts in read_figures(folder).items()
    }
