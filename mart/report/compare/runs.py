"""The runs that are compared: where they are, what they are called, and whether they compare."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mart.errors import UserError, first_few
from mart.report.checks import false_rows
from mart.report.results import (
    MARGINS_SUFFIX,
    RESAMPLES_FILE,
    Results,
    is_synthetic,
    read_to_publish,
    rows_of,
    training_stages,
)
from mart.report.shapes import Figure, read_json
from mart.report.text import printable
from mart.storage.privacy import without_home

if TYPE_CHECKING:
    from mart.metrics.bootstrap import Resampled

_SIGNS_OF_WORK = (".hydra", ".mart-lock", "journal", "checkpoints/last.ckpt")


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

    @cached_property
    def false_rows(self) -> set[str]:
        return false_rows(self.results)

    def resampled(self, key: str) -> "Resampled | None":
        """The figure on each resample, if the run stored those that its interval came from."""
        from mart.metrics.bootstrap import Resampled  # takes seconds, and few commands need it

        bounds, values = self.results["intervals"].get(key), self._resamples.get(key)
        if not bounds or not values or None in bounds:
            return None
        # Earlier releases had no margins.
        around = self._resamples.get(key + MARGINS_SUFFIX, [self.results["metrics"][key], 0, 0])
        if len(around) != 3 or None in around:
            return None
        figure, below, above = around
        found = Resampled(figure, np.array(values, dtype=float), below, above)
        return found if np.allclose(found.interval(), bounds) else None

    @cached_property
    def _resamples(self) -> dict[str, list[Any]]:
        try:
            return dict(read_json(self.folder / RESAMPLES_FILE, dict[str, list[Figure]]))
        except UserError:  # release 0.1.0 wrote none
            return {}


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Take run folders, finished or not, and folders of them such as a sweep's.

    The results that a run has moved aside, in `earlier/<n>/`, count only where they are named.
    """
    runs = []
    for path in paths:
        folder = path.parent if path.name == "results.json" else path
        # A volume's lost+found, for one, can't be entered.
        inside = [each for each in folder.glob("*") if os.access(each, os.X_OK) and _is_run(each)]
        if _is_run(folder):
            runs.append(folder)
        elif inside:
            runs += sorted(inside, key=lambda run: (len(run.name), run.name))
        else:
            raise UserError(
                f"{path} holds no results.json. Give a finished run's or sweep's folder."
            )
    return list(dict.fromkeys(run.resolve() for run in runs))


def is_finished(folder: Path) -> bool:
    return (folder / "results.json").is_file()


def _is_run(folder: Path) -> bool:
    return is_finished(folder) or any((folder / name).exists() for name in _SIGNS_OF_WORK)


def load_runs(folders: Sequence[Path], names: Sequence[str] | None = None) -> list[Run]:
    """Without `names`, each run is called by the part of its path that tells it from the others."""
    if names is None:
        names = _folder_names(folders)
    elif not len(folders) == len(names) == len(set(names) - {""}):
        raise UserError(
            f"--names {','.join(names)} must give each run a name of its own. There are "
            f"{len(folders)}: {first_few((folder.name for folder in folders), 10)}."
        )
    named = zip(names, folders, strict=True)
    return [Run(name, folder, read_to_publish(folder)) for name, folder in named]


def _folder_names(folders: Sequence[Path]) -> list[str]:
    paths = [Path("/", without_home(str(folder))) for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    names = [printable(str(path.relative_to(shared))) for path in paths]
    if len(set(names)) < len(names):  # they differ only in what was left out
        return [f"{name} ({number})" for number, name in enumerate(names, start=1)]
    return names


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
            run.results.get("detection_limit")
            or max(run.results["model"].get("detections_per_image") or 100, 100),
        ],
    }
    for aspect, read in aspects.items():
        if groups := _groups({run.name: read(run) for run in tested}):
            yield f"These runs differ in their {aspect} and can't be compared: {groups}."
    attacked = {run.name: rows_of(run.results)[1:] for run in tested if run.results["attacks"]}
    if groups := _groups({n: sorted({row.budget for row in own}) for n, own in attacked.items()}):
        yield f"These runs differ in budget; figures of different budgets don't compare: {groups}."
    versions = {
        name: sorted({row.full_version for row in own} - {""}) for name, own in attacked.items()
    }
    if groups := _groups({name: own for name, own in versions.items() if own}):
        yield f"These runs differ in their version of standard: {groups}."
    if doubtful := [run.name for run in tested if run.false_rows]:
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
