"""The runs that are compared: where they are, what they are called, and whether they compare."""

import json
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mart.errors import UserError, first_few
from mart.report.checks import false_figure_signs
from mart.report.results import (
    RESAMPLES_FILE,
    Results,
    is_synthetic,
    read_results,
    rows_of,
    training_stages,
)


@dataclass
class Run:
    name: str
    folder: Path
    results: Results

    @property
    def test_data(self) -> list[object]:
        """What tells one test from another. Without labels, the truth is the detector's own."""
        test = self.results["data"]["test"]
        own_truth = test.get("unlabelled") and [
            self.results["weights"]["sha256"],
            self.results["defense"],
        ]
        return [test["annotations_sha256"], test["pixels_sha256"], own_truth or None]

    def resamples(self, key: str) -> NDArray[np.float64] | None:
        """The figure on each resample, if the run stored those that its interval came from."""
        bounds, values = self.results["intervals"].get(key), self._resamples.get(key)
        if not bounds or not values or None in bounds:
            return None
        array = np.array(values, dtype=float)
        return array if np.allclose(middle_95(array), bounds) else None

    @cached_property
    def _resamples(self) -> dict[str, list[float | None]]:
        try:
            return dict(json.loads((self.folder / RESAMPLES_FILE).read_bytes()))
        except (OSError, ValueError):  # release 0.1.0 wrote none
            return {}


def middle_95(values: NDArray[np.float64]) -> list[float]:
    return [float(bound) for bound in np.nanquantile(values, [0.025, 0.975])]


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Take run folders, and folders of them such as a sweep's."""
    runs = []
    for path in paths:
        folder = path.parent if path.name == "results.json" else path
        inside = [file.parent for file in folder.glob("*/results.json")]
        if (folder / "results.json").is_file():
            runs.append(folder)
        elif inside:
            runs += sorted(inside, key=lambda run: (len(run.name), run.name))
        else:
            raise UserError(
                f"{path} holds no results.json. Give a finished run's or sweep's folder."
            )
    return list(dict.fromkeys(run.resolve() for run in runs))


def load_runs(folders: Sequence[Path], names: Sequence[str] | None = None) -> list[Run]:
    """Without `names`, each run is called by the part of its path that tells it from the others."""
    if names is None:
        shared = os.path.commonpath([folder.parent for folder in folders])
        names = [str(folder.relative_to(shared)) for folder in folders]
    elif not len(folders) == len(names) == len(set(names) - {""}):
        raise UserError(
            f"--names {','.join(names)} must give each run a name of its own. There are "
            f"{len(folders)}: {first_few((folder.name for folder in folders), 10)}."
        )
    return [Run(name, each, read_results(each)) for name, each in zip(names, folders, strict=True)]


def differing_settings(runs: Sequence[Run]) -> dict[str, str]:
    """Give each run's own overrides, less those that the table's columns and notes show."""
    left_out = ["hydra.", "fit=", "attack="]
    for split in ("train", "val", "test"):
        used = [run.results["data"][split] for run in runs if split in run.results["data"]]
        if len({(data["root"], data["annotations_sha256"]) for data in used}) == 1:
            left_out += [f"datamodule.{split}_dataset.{key}=" for key in ("root", "annFile")]
    words = {run.name: shlex.split(run.results["command"]) for run in runs}
    common = set.intersection(*map(set, words.values()))
    return {
        name: " ".join(w for w in own if w not in common and not w.startswith(tuple(left_out)))
        for name, own in words.items()
    }


def cautions(runs: Sequence[Run]) -> Iterator[str]:
    """Say why the runs' figures may not compare."""
    tested = [run for run in runs if rows_of(run.results)]
    if untested := [run.name for run in runs if not rows_of(run.results)]:
        yield f"Left out, having run no test: {first_few(sorted(untested))}."
    aspects: dict[str, Callable[[Run], object]] = {
        "test data": lambda run: run.test_data,
        "metric": lambda run: [
            run.results["metric"],
            max(run.results["model"].get("detections_per_image") or 100, 100),
        ],
    }
    for aspect, read in aspects.items():
        if groups := _groups({run.name: read(run) for run in tested}):
            yield f"These runs differ in their {aspect} and can't be compared: {groups}."
    attacked = {run.name: rows_of(run.results)[1:] for run in tested if run.results["attacks"]}
    if groups := _groups({n: sorted({row.budget for row in own}) for n, own in attacked.items()}):
        yield f"These runs differ in budget; figures of different budgets don't compare: {groups}."
    versions = {
        name: sorted({row.version or 0 for row in own} - {0}) for name, own in attacked.items()
    }
    if groups := _groups({name: own for name, own in versions.items() if own}):
        yield f"These runs differ in their version of standard: {groups}."
    if doubtful := [run.name for run in tested if any(false_figure_signs(run.results))]:
        yield f"These runs show signs of a false figure; see their reports: {first_few(doubtful)}."
    trainings = {
        r.name: ", then ".join(training_stages(r.results, with_data=False)) for r in tested
    }
    if len(set(trainings.values())) > 1:
        yield from (f"{name} was trained for {how}." for name, how in trainings.items() if how)
    if synthetic := [run.name for run in tested if is_synthetic(run.results)]:
        yield f"On synthetic images: {first_few(synthetic)}."


def _groups(values: Mapping[str, object]) -> str:
    """Name the runs that share a value; empty if all do."""
    groups: dict[str, list[str]] = {}
    for name, value in values.items():
        groups.setdefault(repr(value), []).append(name)
    return " against ".join(map(first_few, groups.values())) if len(groups) > 1 else ""
