"""The rows of a comparison. Runs that differ only in their seed are repeats, and share a row."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mart.errors import UserError, first_few
from mart.report.compare.runs import Run
from mart.report.compare.settings import (
    Settings,
    as_overrides,
    is_resumed,
    recorded_settings,
    settings_of,
    telling_settings,
    training_seeds,
    typed_settings,
)
from mart.storage.results import RunResults


@dataclass
class Group:
    """One run, or several with the same settings, attacks and test data."""

    name: str
    runs: list[Run]

    @property
    def results(self) -> RunResults:
        """Those of the first run, for whatever all of them share."""
        return self.runs[0].results

    @property
    def test_data(self) -> list[object]:
        return self.runs[0].test_data

    @property
    def false_rows(self) -> set[str]:
        """One false figure makes a mean false."""
        return {name for run in self.runs for name in run.false_rows}

    @property
    def is_a_recipe(self) -> bool:
        """Whether it has several trainings, and not only several tests of the same weights."""
        return len({run.weights_sha256 for run in self.runs}) > 1


def each_alone(runs: Sequence[Run]) -> list[Group]:
    return [Group(run.name, [run]) for run in runs]


def by_seed(runs: Sequence[Run]) -> tuple[list[Group], list[str]]:
    """Give the groups, named by what tells them apart, and notes on the runs that stay apart."""
    alike: dict[object, list[Run]] = {}
    for run in runs:
        alike.setdefault(_compared(run, settings_of(run.results)), []).append(run)
    notes = _take_in_resumed(list(alike.values()))
    groups = []
    for members in filter(None, alike.values()):
        if _are_independent(members):
            groups.append(Group(members[0].name, members))
            continue
        # A run that is there twice would make the spread look smaller than it is.
        groups += each_alone(members)
        if len(set(_seeds(members))) > 1:
            notes.append(
                "These runs have the same settings, but some also have the same seed, so each has "
                f"a row of its own: {first_few((run.name for run in members), 10)}."
            )
    if len(groups) == len(runs):
        return each_alone(runs), notes
    return _named_by_settings(groups), notes


def _compared(run: Run, settings: Settings) -> frozenset[tuple[str, str]]:
    """Weights that are known by their hash are the same wherever their file lay."""
    left_out = "weights" if "weights.sha256" in settings else None
    return frozenset(item for item in settings.items() if item[0] != left_out)


def _take_in_resumed(alike: Sequence[list[Run]]) -> list[str]:
    """Move each resumed run to the one list of runs whose missing seed it is, and say so.

    Its command lacks the words that theirs have, which alone would keep it apart.
    """
    whole = [members for members in alike if not is_resumed(members[0].results)]
    resumed = [(run, members) for members in alike for run in members if is_resumed(run.results)]
    notes = []
    for run, own in resumed:
        fitting = [members for members in whole if _is_further_seed(run, members)]
        if len(fitting) == 1:
            own.remove(run)
            fitting[0].append(run)
            notes.append(
                f"{run.name} was resumed, and counts as a repeat of {fitting[0][0].name}, since "
                "all that it recorded agrees."
            )
    return notes


def _is_further_seed(run: Run, members: Sequence[Run]) -> bool:
    first = members[0]
    recorded = {_compared(each, recorded_settings(each.results)) for each in (run, first)}
    own, theirs = (_compared(each, settings_of(each.results)) for each in (run, first))
    return len(recorded) == 1 and own <= theirs and _are_independent([*members, run])


def _are_independent(runs: Sequence[Run]) -> bool:
    """In the first stage in which any seeds differ, all must: runs on one base share its luck."""
    for stage in zip(*_seeds(runs), strict=True):
        if len(set(stage)) > 1:
            return len(set(stage)) == len(runs)
    return len(runs) == 1


def _seeds(runs: Sequence[Run]) -> list[tuple[str, ...]]:
    """Those of the training's stages, or where all have the same weights, that of the test."""
    if len({run.weights_sha256 for run in runs}) == 1:
        return [(str(run.results.seed),) for run in runs]
    return [tuple(map(str, training_seeds(run.results))) for run in runs]


def _named_by_settings(groups: Sequence[Group]) -> list[Group]:
    if len(groups) == 1:
        return [Group(str(groups[0].results.model["name"]), groups[0].runs)]
    typed = [key for group in groups for key in typed_settings(group.results)]
    telling = telling_settings([settings_of(group.results) for group in groups], typed)
    names = [as_overrides(settings) or "default" for settings in telling]
    counts = Counter(names)
    return [
        Group(name if counts[name] == 1 else f"{name} ({group.name})", group.runs)
        for name, group in zip(names, groups, strict=True)
    ]


def renamed(groups: Sequence[Group], names: Sequence[str]) -> list[Group]:
    if not len(groups) == len(names) == len(set(names) - {""}):
        raise UserError(
            f"--names {','.join(names)} must give each row a name of its own. There are "
            f"{len(groups)}: {first_few((group.name for group in groups), 10)}."
        )
    return [Group(name, group.runs) for name, group in zip(names, groups, strict=True)]
