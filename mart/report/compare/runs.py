"""The runs that are compared: where they are, what they are called, and whether they compare."""

import math
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from mart.errors import UserError, first_few
from mart.report.checks import false_rows
from mart.report.results import (
    MARGINS_SUFFIX,
    RESAMPLES_FILE,
    RESULTS_FILE,
    read_json,
    read_to_publish,
)
from mart.report.rows import attack_rows
from mart.report.sentences import training_stages
from mart.report.text import printable
from mart.storage.migrations.results import migrate_resamples
from mart.storage.privacy import without_home
from mart.storage.results import Figure, RunResults

if TYPE_CHECKING:
    from mart.metrics.bootstrap import Resampled

_SIGNS_OF_WORK = (".hydra", ".mart-lock", "journal", "checkpoints/last.ckpt")


@dataclass
class Run:
    """A finished run, under the name that it has in the comparison."""

    name: str
    folder: Path
    results: RunResults

    @property
    def test_data(self) -> list[object]:
        """What tells one test from another. Without labels, the truth is the detector's own."""
        test = self.results.data["test"]
        marks: list[object] = [test.annotations_sha256, test.pixels_sha256]
        if test.unlabelled:
            marks += [self.results.weights.sha256, self.results.defense, self.results.threshold]
        return marks

    @cached_property
    def false_rows(self) -> set[str]:
        return false_rows(self.results)

    def resampled(self, key: str) -> "Resampled | None":
        """The figure on each resample, if the run stored those that its interval came from."""
        from mart.metrics.bootstrap import Resampled  # takes seconds, and few commands need it

        low, high = self.results.intervals.get(key, (None, None))
        values = self._resamples.get(key)
        if low is None or high is None or not values:
            return None
        margins = self._resamples.get(key + MARGINS_SUFFIX, [])
        if len(margins) not in (3, 4):
            return None
        figure, below, above = margins[:3]
        highest = margins[3] if len(margins) == 4 else 1  # None for a figure without a bound
        if figure is None or below is None or above is None:
            return None
        found = Resampled(
            figure,
            np.array(values, dtype=float),
            below,
            above,
            highest=math.inf if highest is None else highest,
        )
        is_this_runs = np.allclose(found.interval(), (low, high))
        return found if is_this_runs else None

    @cached_property
    def _resamples(self) -> dict[str, list[Figure]]:
        try:
            stored = read_json(self.folder / RESAMPLES_FILE)
            migrated = migrate_resamples(stored, self.results.metrics)
            return msgspec.convert(migrated, dict[str, list[Figure]])
        except ValueError:  # missing or damaged, which the table's notes will say
            return {}


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Take run folders, finished or not, and folders of them such as a sweep's.

    The results that a run has moved aside, in `earlier/<n>/`, count only where they are named.
    """
    runs = []
    for path in paths:
        folder = path.parent if path.name == RESULTS_FILE else path
        # A volume's lost+found, for one, can't be entered.
        inside = [each for each in folder.glob("*") if os.access(each, os.X_OK) and _is_run(each)]
        if _is_run(folder):
            runs.append(folder)
        elif inside:
            runs += sorted(inside, key=lambda run: (len(run.name), run.name))  # 2 before 10
        else:
            raise UserError(
                f"{path} holds no results.json. Give a finished run's or sweep's folder."
            )
    return list(dict.fromkeys(run.resolve() for run in runs))


def is_finished(folder: Path) -> bool:
    return (folder / RESULTS_FILE).is_file()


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
        used = [run.results.data[split] for run in runs if split in run.results.data]
        if len({(data.root, data.annotations_sha256) for data in used}) == 1:
            left_out += [f"datamodule.{split}_dataset.{key}=" for key in ("root", "annFile")]
    commands = {run.name: shlex.split(run.results.command) for run in runs}
    common = set.intersection(*map(set, commands.values()))
    settings = {}
    for name, words in commands.items():
        own = [word for word in words if word not in common]
        settings[name] = " ".join(word for word in own if not word.startswith(tuple(left_out)))
    return settings


def cautions(runs: Sequence[Run]) -> Iterator[str]:
    """Say why the runs' figures may not compare."""
    tested = [run for run in runs if run.results.has_test]
    untested = [run.name for run in runs if not run.results.has_test]
    if untested:
        yield f"Left out, having run no test: {first_few(sorted(untested))}."
    yield from unlike_tests(tested)
    doubtful = [run.name for run in tested if run.false_rows]
    if doubtful:
        yield f"These runs show signs of a false figure; see their reports: {first_few(doubtful)}."
    trainings = {
        run.name: ", then ".join(training_stages(run.results, with_data=False)) for run in tested
    }
    if len(set(trainings.values())) > 1:
        yield from (f"{name} was trained for {how}." for name, how in trainings.items() if how)
    synthetic = [run.name for run in tested if run.results.is_synthetic]
    if synthetic:
        yield f"On synthetic images: {first_few(synthetic)}."


def unlike_tests(runs: Sequence[Run]) -> Iterator[str]:
    """Say where the runs were not tested alike."""
    aspects: dict[str, dict[str, object]] = {
        "their test data and can't be compared": {run.name: run.test_data for run in runs},
        "their metric and can't be compared": {
            run.name: (run.results.metric, run.results.detection_limit) for run in runs
        },
        "their threshold, so the figures that depend on it have columns of their own": {
            run.name: run.results.threshold for run in runs
        },
        "budget; figures of different budgets don't compare": _budget_groups(runs),
        "their version of standard": _versions(runs, of_patch=False),
        "their version of standard_patch": _versions(runs, of_patch=True),
    }
    for aspect, values in aspects.items():
        groups: dict[str, list[str]] = {}
        for name, value in values.items():
            groups.setdefault(repr(value), []).append(name)
        if len(groups) > 1:
            sides = " against ".join(first_few(names) for names in groups.values())
            yield f"These runs differ in {aspect}: {sides}."


def _budget_groups(runs: Sequence[Run]) -> dict[str, object]:
    """Give runs that share a budget the same value, since they compare in its columns."""
    budgets = {run.name: {row.budget for row in attack_rows(run.results)} for run in runs}
    groups: list[set[str]] = []
    for own in budgets.values():
        joined = own.union(*(group for group in groups if group & own))
        groups = [*(group for group in groups if not group & own), joined]
    return {name: sorted(group) for name, own in budgets.items() for group in groups if group & own}


def _versions(runs: Sequence[Run], *, of_patch: bool) -> dict[str, object]:
    found: dict[str, object] = {}
    for run in runs:
        rows = [row for row in attack_rows(run.results) if bool(row.threat.patch) == of_patch]
        versions = sorted({row.version for row in rows if row.version})
        if versions:
            found[run.name] = versions
    return found
