"""Several runs' test figures in one table, and the reasons why they may not compare."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mart.errors import UserError, first_few
from mart.report.results import Results, is_synthetic, read_results, rows_of, training_stages

Cell = str | float | None
_HEADINGS = ("run", "settings", "attack", "budget", "map", "map 95%", "map_50", "map_50 95%")


@dataclass
class Comparison:
    lines: list[Sequence[Cell]]  # the headings first
    notes: list[str]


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


def compare(folders: Sequence[Path]) -> Comparison:
    shared = os.path.commonpath([folder.parent for folder in folders])
    runs = {str(folder.relative_to(shared)): read_results(folder) for folder in folders}
    differing = _differing_settings(runs)
    lines: list[Sequence[Cell]] = [_HEADINGS]
    for name, results in runs.items():
        for position, row in enumerate(rows_of(results)):
            cells = [(row.figure(key), row.interval(key)) for key in ("map", "map_50")]
            settings = "" if position else differing[name]
            lines.append([name, settings, row.name, row.budget, *cells[0], *cells[1]])
    return Comparison(lines, list(_notes(runs)))


def _differing_settings(runs: Mapping[str, Results]) -> dict[str, str]:
    """Give each run's own overrides, less those that the table's columns and notes show."""
    left_out = ["hydra.", "fit=", "attack="]
    for split in ("train", "val", "test"):
        used = [results["data"][split] for results in runs.values() if split in results["data"]]
        if len({(data["root"], data["annotations_sha256"]) for data in used}) == 1:
            left_out += [f"datamodule.{split}_dataset.{key}=" for key in ("root", "annFile")]
    words = {name: shlex.split(results["command"]) for name, results in runs.items()}
    common = set.intersection(*map(set, words.values()))
    return {
        name: " ".join(w for w in own if w not in common and not w.startswith(tuple(left_out)))
        for name, own in words.items()
    }


def _notes(runs: Mapping[str, Results]) -> Iterator[str]:
    tested = {name: results for name, results in runs.items() if rows_of(results)}
    if untested := runs.keys() - tested.keys():
        yield f"Left out, having run no test: {first_few(sorted(untested))}."
    aspects: dict[str, Callable[[Results], object]] = {
        "test data": lambda r: [
            r["data"]["test"][f"{k}_sha256"] for k in ("annotations", "pixels")
        ],
        "metric": lambda r: [r["metric"], max(r["model"].get("detections_per_image", 100), 100)],
    }
    for aspect, read in aspects.items():
        if groups := _groups({name: read(results) for name, results in tested.items()}):
            yield f"These runs differ in their {aspect} and can't be compared: {groups}."
    budgets = {
        name: sorted({row.budget for row in rows_of(results)[1:]})
        for name, results in tested.items()
        if results["attacks"]
    }
    if groups := _groups(budgets):
        yield f"These runs differ in budget; rows of different budgets can't be compared: {groups}."
    trainings = {n: ", then ".join(training_stages(r, with_data=False)) for n, r in tested.items()}
    if len(set(trainings.values())) > 1:
        yield from (f"{name} was trained for {how}." for name, how in trainings.items() if how)
    if synthetic := [name for name, results in tested.items() if is_synthetic(results)]:
        yield f"On synthetic images: {first_few(synthetic)}."


def _groups(values: Mapping[str, object]) -> str:
    """Name the runs that share a value; empty if all do."""
    groups: dict[str, list[str]] = {}
    for name, value in values.items():
        groups.setdefault(repr(value), []).append(name)
    return " against ".join(map(first_few, groups.values())) if len(groups) > 1 else ""
