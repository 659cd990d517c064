"""The runs that are compared: where they are, and what they are called."""

import math
import os
from collections.abc import Sequence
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
            marks += [self.weights_sha256, self.results.defense, self.results.threshold]
        return marks

    @property
    def weights_sha256(self) -> str:
        return self.results.weights.sha256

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
        folder = _folder_of(path)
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


def load_runs(folders: Sequence[Path], named: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """Give the runs, each called by the part of its path that tells it from the others.

    One that is unfinished or damaged gets a note in its place. But a damaged one is an error if it
    is among the `named` paths, or if no other is left.
    """
    finished = [folder for folder in folders if is_finished(folder)]
    unfinished = [folder.name for folder in folders if folder not in finished]
    notes = [f"Left out, being unfinished: {first_few(unfinished, 10)}."] if unfinished else []
    asked_for = {_folder_of(path).resolve() for path in named}
    runs = []
    for name, folder in zip(_folder_names(finished), finished, strict=True):
        try:
            runs.append(Run(name, folder, read_to_publish(folder)))
        except UserError as error:
            if folder in asked_for or (folder == finished[-1] and not runs):
                raise
            notes.append(f"Left out, being damaged: {name}. {without_home(str(error))}")
    return runs, notes


def _folder_of(path: Path) -> Path:
    return path.parent if path.name == RESULTS_FILE else path


def _folder_names(folders: Sequence[Path]) -> list[str]:
    paths = [Path("/", without_home(str(folder))) for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    names = [printable(str(path.relative_to(shared))) for path in paths]
    if len(set(names)) < len(names):  # they differ only in what was left out
        return [f"{name} ({number})" for number, name in enumerate(names, start=1)]
    return names
