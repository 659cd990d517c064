"""The notes under a comparison, on why its figures may not compare."""

from collections.abc import Iterator, Mapping, Sequence

from mart.errors import first_few
from mart.report.compare.groups import Group
from mart.report.results import RESAMPLES_FILE
from mart.report.rows import MAIN_FIGURE, attack_rows
from mart.report.sentences import training_stages


def cautions(groups: Sequence[Group]) -> Iterator[str]:
    """Say why the runs' figures may not compare."""
    tested = [group for group in groups if group.results.has_test]
    untested = [group.name for group in groups if not group.results.has_test]
    if untested:
        yield f"Left out, having run no test: {first_few(sorted(untested))}."
    yield from unlike_tests(tested)
    yield from _unlike_origins(tested)
    doubtful = [group.name for group in tested if group.false_rows]
    if doubtful:
        yield f"These runs show signs of a false figure; see their reports: {first_few(doubtful)}."
    yield from _trainings(tested)
    synthetic = [group.name for group in tested if group.results.is_synthetic]
    if synthetic:
        yield f"On synthetic images: {first_few(synthetic)}."


def unlike_tests(groups: Sequence[Group]) -> Iterator[str]:
    """Say where the runs were not tested alike."""
    aspects: dict[str, dict[str, object]] = {
        "their test data and can't be compared": {group.name: group.test_data for group in groups},
        "their metric and can't be compared": {
            group.name: (group.results.metric, group.results.detection_limit) for group in groups
        },
        "their threshold, so the figures that depend on it have columns of their own": {
            group.name: group.results.threshold for group in groups
        },
        "budget; figures of different budgets don't compare": _linked_budgets(groups),
        "their version of standard": _versions(groups, of_patch=False),
        "their version of standard_patch": _versions(groups, of_patch=True),
        "their revision of transfer": _transfer_revisions(groups),
    }
    for aspect, values in aspects.items():
        yield from _unlike(aspect, values)


def _unlike(aspect: str, values: Mapping[str, object]) -> Iterator[str]:
    """`values` are by the groups' names."""
    names_by_value: dict[str, list[str]] = {}
    for name, value in values.items():
        names_by_value.setdefault(repr(value), []).append(name)
    if len(names_by_value) > 1:
        sides = " against ".join(first_few(names) for names in names_by_value.values())
        yield f"These runs differ in {aspect}: {sides}."


def _unlike_origins(groups: Sequence[Group]) -> Iterator[str]:
    """Say where own code or a backbone's weights differ, among the runs that recorded them."""
    hashes: dict[str, dict[str, object]] = {}
    pythons = {group.results.versions.get("python", "").rpartition(".")[0] for group in groups}
    unsure = ", or only in the Python that compiled it" if len(pythons) > 1 else ""
    for group in groups:
        for part, code in group.results.own_code.items():
            commit = f" (commit {code.git_commit[:10]})" if code.git_commit else ""
            aspect = f"the user's own code in the {part.replace('/', ' ')}{unsure}"
            hashes.setdefault(aspect, {})[group.name + commit] = code.sha256
        backbone = group.results.weights.backbone
        if backbone is not None:
            own = f"{group.name} ({backbone.name})"
            hashes.setdefault("their backbone's first weights", {})[own] = backbone.sha256
    for aspect, values in hashes.items():
        yield from _unlike(aspect, values)


def _trainings(groups: Sequence[Group]) -> Iterator[str]:
    """Say how each was trained, if not all alike. Even seeds differ, by their best checkpoints."""
    trainings: dict[str, list[str]] = {}
    for group in groups:
        each = (", then ".join(training_stages(run.results, with_data=False)) for run in group.runs)
        trainings[group.name] = list(dict.fromkeys(each))
    if len({how for own in trainings.values() for how in own}) > 1:
        for name, own in trainings.items():
            if any(own):
                yield f"{name} was trained for {', or '.join(own)}."


def unpaired(groups: Sequence[Group]) -> Iterator[str]:
    runs = [run for group in groups for run in group.runs]
    names = [run.name for run in runs if run.resampled(f"test_metrics/{MAIN_FIGURE}") is None]
    if names:
        yield (
            f"These runs have no resamples, or a damaged {RESAMPLES_FILE}, so their differences "
            f"have no interval: {first_few(names)}. Testing again with resume=RUN fit=false "
            "stores them."
        )


def _linked_budgets(groups: Sequence[Group]) -> dict[str, object]:
    """Give runs that share a budget the same value, since they compare in its columns."""
    budgets = {group.name: {row.budget for row in attack_rows(group.results)} for group in groups}
    linked: list[set[str]] = []
    for own in budgets.values():
        joined = own.union(*(each for each in linked if each & own))
        linked = [*(each for each in linked if not each & own), joined]
    return {name: sorted(each) for name, own in budgets.items() for each in linked if each & own}


def _versions(groups: Sequence[Group], *, of_patch: bool) -> dict[str, object]:
    found: dict[str, object] = {}
    for group in groups:
        rows = [row for row in attack_rows(group.results) if bool(row.threat.patch) == of_patch]
        versions = sorted({row.version for row in rows if row.version})
        if versions:
            found[group.name] = versions
    return found


def _transfer_revisions(groups: Sequence[Group]) -> dict[str, object]:
    found: dict[str, object] = {}
    for group in groups:
        revisions = {row.revision for row in attack_rows(group.results) if row.threat.blind}
        if revisions:
            found[group.name] = sorted(revisions)
    return found
