"""A run in words: what was tested, and whether its figures can be believed."""

from collections.abc import Iterator

from mart.errors import first_few
from mart.report.checks import control_budgets, false_figure_signs, skipped_checks
from mart.report.effort import efforts
from mart.report.rows import MAIN_FIGURE, AttackRow, attack_rows, patch_rows, rows_of
from mart.storage.results import PatchDescription, Probe, RunResults, TrainingStage

_GRADIENTS = {
    "sound": "a gradient that agrees with finite differences",
    "hidden": "a gradient that a detach or a rounding hides",
    "useless": "a gradient that doesn't agree with finite differences",
    "absent": "no gradient",
}
_GRADIENTS_OF_DEFENSES = {
    "true": "its true gradient",
    "straight_through": "a straight-through gradient",
    "unmasked": "its gradient without the roundings",
}


def tested_images(results: RunResults) -> str:
    """Say what the figures are of, such as `a sample of 20 of 500 test images`."""
    test = results.data["test"]
    count = str(test.scored_images)
    if test.images_before_limit > test.images:
        count = f"a sample of {count} of {test.images_before_limit}"
    kind = "synthetic test" if results.is_synthetic else "test"
    noun = "image" if count == "1" else "images"
    against = " without labels, against the clean detections" if test.unlabelled else ""
    return f"{count} {kind} {noun}{against}"


def training_stages(results: RunResults, *, with_data: bool = True) -> list[str]:
    """Say how the weights were trained, the oldest stage first. Empty where that is not known."""
    return [_training_stage(stage, with_data) for stage in results.weights.recipe]


def _training_stage(stage: TrainingStage, with_data: bool) -> str:
    words = [f"{stage.last_step - stage.first_step} steps"]
    for key in stage.settings:
        if not key.endswith("._target_"):
            continue
        group, name = key.split(".")[:2]
        if group == "train_attack":
            eps = stage.settings.get(f"{group}.{name}.eps")
            words.append(f"against {name}" if eps is None else f"against {name} eps {eps}")
        elif group == "defense":
            words.append(f"behind {name}")
    if with_data:
        words.append(f"on {stage.settings.get('datamodule.train_dataset.annFile')}")
        if stage.weights and not stage.first_step:
            words.append(f"from {stage.weights}")
    return " ".join(dict.fromkeys(words))


def why_no_intervals(results: RunResults) -> list[str]:
    reason = results.why_no_interval.get(f"test_metrics/{MAIN_FIGURE}")
    return [f"There are no intervals. {reason}"] if reason else []


def table_notes(results: RunResults) -> Iterator[str]:
    """Say what the table at the threshold can't show of its own counts."""
    if any(row.parts > 1 for row in attack_rows(results)):
        yield "The counts of an attack with several views or parts are means over those."
    if any(row.aim for row in patch_rows(results)):
        yield "The lost_rate of a patch and its controls counts only the objects that bear it."
    aimed = [
        row.name for row in attack_rows(results) if row.threat.classes and not row.threat.patch
    ]
    if aimed:
        names = first_few(aimed, 10)
        yield f"The lost_rate of {names} counts all classes, and not only those aimed at."


def verdict(results: RunResults) -> list[str]:
    """Say what was recalled and spent, what the probe found, and how the checks went."""
    attacks = [row for row in attack_rows(results) if not row.is_control]
    signs = [f"Sign of a false figure: {sign.reason}" for sign in false_figure_signs(results)]
    sentences = list(_recall_sentences(results))
    if not attacks:
        return sentences + signs

    sentences += [_work_sentence(results, row) for row in attacks if row.version]
    if results.probe is not None:
        sentences += _probe_sentences(results.probe)
    skipped = [f"Check skipped: {check}." for check in skipped_checks(results)]
    if signs:
        return sentences + signs + skipped
    if skipped:
        return [*sentences, *skipped, "The other checks found nothing."]
    alone = [row.name for row in attacks if not row.controls]
    if control_budgets(results) or not alone:
        return [*sentences, "The checks passed."]
    if len(alone) < len(attacks):  # the others are patches, which bring their own
        return [*sentences, f"The checks passed, without a control for {first_few(alone, 10)}."]
    return [*sentences, "The checks passed, without a control."]


def _recall_sentences(results: RunResults) -> Iterator[str]:
    rows = [row for row in rows_of(results) if row.recalled]
    if rows:
        images = results.data["test"].scored_images
        what = first_few((f"{row.name} on {row.recalled} of {images} images" for row in rows), 10)
    elif results.recalled_outcomes:  # it is not known whose they were
        what = f"{results.recalled_outcomes} outcomes of single images"
    else:
        return
    yield (
        f"Recalled from the journal, and not computed in this run: {what}. "
        "recall=false computes all anew."
    )


def _work_sentence(results: RunResults, row: AttackRow) -> str:
    """Say what work is behind a `standard`, and whether this run did it."""
    if row.threat.patch is not None:
        return _patch_work_sentence(row, row.threat.patch)
    about = f"version {row.version}"
    if not row.name.startswith("standard"):
        about = f"standard, {about}"
    about = ", ".join(filter(None, [about, row.aim, *efforts([row])]))
    work = f"{row.checks.gradients:,} gradients and {row.checks.queries:,} queries"
    may_be_recalled = results.recalled_outcomes and not results.recalled
    if row.recalled >= row.checks.images > 0:
        return f"{row.name} ({about}) rests on {work}, all of an earlier run."
    if row.recalled or may_be_recalled:
        return f"{row.name} ({about}) rests on {work}, with those of what was recalled."
    return f"{row.name} ({about}) spent {work}."


def _patch_work_sentence(row: AttackRow, patch: PatchDescription) -> str:
    about = f"version {row.version}"
    if not row.name.startswith("standard_patch"):
        about = f"standard_patch, {about}"
    if not patch.gradients:
        return f"{row.name} ({about}) tests a given picture, which this run did not fit."
    return f"{row.name} ({about}) rests on a fit of {patch.gradients:,} gradients."


def _probe_sentences(probe: Probe) -> Iterator[str]:
    if probe.follows_detections and probe.agreement is None:
        yield "The probe could not try the gradient, since nothing was detected in its images."
        return
    kind = "random" if probe.random else "deterministic"
    found = f"a {kind} detector with {_GRADIENTS[probe.gradient]}"
    if probe.logit_scale != 1:
        found += f", and log-odds about {probe.logit_scale:g} times the usual size"
    yield f"The probe found {found}."
    if probe.gradient == "absent":
        return
    if probe.follows_detections:
        yield "It shows only its final detections, so attacks follow the gradient of those."
    for defense in probe.defenses:
        gradient = _GRADIENTS_OF_DEFENSES[defense.gradient]
        yield f"Attacks pass through {defense.name} with {gradient}."
