"""Signs that a run's figures are false, the checks that it lacks, and where it wastes its time.

A failed attack makes a detector look robust. The comparisons between attacks here are the signs of
masked gradients that Athalye et al. list in "Obfuscated Gradients Give a False Sense of Security"
(2018). They are worked out from the stored results, both when a run ends and when it is read.
"""

from collections.abc import Iterator, Mapping
from itertools import permutations

from mart.errors import HOW_TO_GET_A_GRADIENT, first_few
from mart.report.effort import limits_of
from mart.report.losses import loss_of, own_loss
from mart.report.results import prefix_of
from mart.report.rows import (
    LOST_RATE,
    AttackRow,
    Row,
    attack_rows,
    patch_rows,
    row_of,
    rows_of,
    shown,
)
from mart.storage.results import FalseFigureSign, Probe, Scores
from mart.types import CLEAN

FALSE_MARK = "may be false"
BROKEN_MAP = 0.01  # a clean figure below this leaves an attack nothing to take
_TOLERANCE = 0.005  # differences in mAP below this are rounding and luck
_CLEAR_DIFFERENCE = 0.02
_NEARLY_ALL = 0.9  # a patch that loses this share makes no detector look robust
_WASTEFUL_SHARE = 0.1
_SHORTEST_JUDGED_RUN_S = 60


def self_checks(results: Scores) -> Iterator[str]:
    """Give the warnings that follow from the attacks' figures."""
    for sign in _signs_in_the_figures(results):
        yield sign.reason
    false = false_rows(results)
    for row in attack_rows(results):
        if row.hides and row.name not in false:
            yield from _ties_with_a_control(row)
        if row.checks.dead_gradient_images and not _has_many_dead_gradients(row):
            yield f"{_dead_gradients(row)}."
        empty = row.checks.empty_mask_images
        if empty:
            yield (
                f"{row.name}: {len(empty)} of {row.checks.images} images have no area to attack "
                f"({first_few(empty)}), and were scored clean."
            )


def time_warnings(seconds: Mapping[str, float]) -> Iterator[str]:
    """Name the activities that took a large share of a long run, and what would shorten them."""
    total = sum(seconds.values())
    advice = {
        "metrics": "Use metric=average_precision, or fewer bootstrap.resamples.",
        "data": "Raise datamodule.num_workers.",
    }
    for activity, fix in advice.items():
        if total >= _SHORTEST_JUDGED_RUN_S and seconds[activity] > _WASTEFUL_SHARE * total:
            yield f"{seconds[activity] / total:.0%} of the time went to {activity}. {fix}"


def false_figure_signs(results: Scores) -> list[FalseFigureSign]:
    """Those that the run warned of while it worked, and those that its figures show."""
    return [*results.false_figures, *_signs_in_the_figures(results)]


def reasons_against(results: Scores, key: str) -> list[str]:
    """Give the reasons for which the run calls the figure of this full key false."""
    if not key.startswith(prefix_of(CLEAN)):
        return []
    signs = false_figure_signs(results)
    names = [*results.attacks, *(sign.attack for sign in signs)]
    row = row_of(key.removeprefix(prefix_of(CLEAN)), names)
    return [sign.reason for sign in signs if sign.attack in (CLEAN, row)]


def false_rows(results: Scores) -> set[str]:
    """The names of the rows whose figures may be false."""
    named = {sign.attack for sign in false_figure_signs(results)}
    return {row.name for row in rows_of(results) if CLEAN in named or row.name in named}


def control_budgets(results: Scores) -> set[str]:
    """The budgets for which the user chose a control. Corruptions are blind, but have no budget."""
    controls = [row for row in attack_rows(results) if row.is_control and not row.is_corruptions]
    return {row.budget for row in controls if row.figure() is not None and not row.is_patch_control}


def skipped_checks(results: Scores) -> Iterator[str]:
    """Name each check that could have shown a false figure, and was not made.

    A run without any control didn't ask for that comparison.
    """
    if (Row(results, CLEAN).figure() or 0) < BROKEN_MAP:
        yield "all that compare figures, since the detector finds next to nothing in clean images"
    attacks = [row for row in attack_rows(results) if not row.is_control and row.threat.eps != 0]
    controls = control_budgets(results)
    alone = [row.name for row in attacks if row.budget not in controls and not row.threat.patch]
    if controls and alone:
        yield f"the comparison of {first_few(alone, 10)} with a control of the same budget"
    idle = [row.name for row in attacks if row.hides and own_loss(row).share is None]
    if idle:
        yield f"those of {first_few(idle, 10)}, since no object to hide is found in clean images"
    if results.probe is None and any(map(_follows_gradients, attacks)):
        yield "the probe of the detector's gradient"


def _signs_in_the_figures(results: Scores) -> Iterator[FalseFigureSign]:
    for row in filter(_is_in_doubt, patch_rows(results)):
        for reason in _against_a_patch(row):
            yield FalseFigureSign(row.name, reason)
    attacks = [row for row in attack_rows(results) if row.threat.patch is None]
    for row in attacks:
        if results.probe is not None and row.threat.eps != 0:
            for reason in _against_the_probe(row, results.probe):
                yield FalseFigureSign(row.name, reason)
        if _has_many_dead_gradients(row):
            reason = f"{_dead_gradients(row)}, so the attack may be too weak."
            yield FalseFigureSign(row.name, reason)
        for reason in _against_a_fit(row):
            yield FalseFigureSign(row.name, reason)
    for row, other in permutations(attacks, 2):
        for reason in _against_another(row, other):
            yield FalseFigureSign(row.name, reason)


def _is_in_doubt(row: AttackRow) -> bool:
    """Whether a better fit could have lost many more objects. A given picture is what it is."""
    is_fitted = row.threat.patch is not None and row.threat.patch.gradients > 0
    share = own_loss(row).share
    return is_fitted and share is not None and share < _NEARLY_ALL


def _ties_with_a_control(row: AttackRow) -> Iterator[str]:
    """A tie alone is no sign of a false figure: a detector that resists the attack gives one."""
    shares = {each.name: loss_of(each, row.threat.classes).share or 0 for each in row.controls}
    share, patch = own_loss(row).share, row.threat.patch
    if share is None or not shares or row.threat.eps == 0:
        return
    name = max(shares, key=lambda each: shares[each])
    if share > shares[name] + _TOLERANCE:
        return
    tie = f"{row.name} loses no more objects than {name} ({share:.3f} against {shares[name]:.3f})"
    if patch is None:
        if share < _NEARLY_ALL:
            yield f"{tie}. The detector may resist this budget. To be surer, try more steps."
    elif _is_in_doubt(row):
        yield (
            f"{tie}. The detector may resist a patch of this size. To be surer, try a larger "
            "max_gradients and a larger size."
        )
    elif shares[name]:
        yield f"{tie}: covering the objects does the harm, and the picture adds nothing."


def _against_a_fit(row: AttackRow) -> Iterator[str]:
    if row.threat.dead_in_fit is None:
        return
    dead, total = row.threat.dead_in_fit
    probe = row.results.probe
    if row.threat.patch is not None:  # it counts single images, and each step has several
        is_weak = dead > total / 2
    elif probe is not None and probe.follows_detections:  # those near the picture may be gone
        is_weak = dead == total
    else:
        is_weak = dead > 0
    if is_weak:
        yield (
            f"{row.name}: {dead} of the {total} gradients of its fit were zero or not finite, so "
            "the attack may be too weak."
        )


def _against_a_patch(row: AttackRow) -> Iterator[str]:
    yield from _against_a_fit(row)
    for control in row.controls:
        _, highest_lead = row.bounds(f"{LOST_RATE}_minus_{control.name.rpartition('/')[2]}")
        if highest_lead is not None and highest_lead < 0:
            yield (
                f"{control.name} loses clearly more objects than {row.name} "
                f"({shown(control.figure(LOST_RATE))} against {shown(row.figure(LOST_RATE))}), so "
                "the fit has failed. Try a larger max_gradients, or more training images."
            )
    probe = row.results.probe
    if probe is not None and probe.gradient in ("useless", "absent"):
        yield (
            f"The probe found no sound gradient to fit {row.name} along, so a patch that is made "
            "for this detector may lose more objects."
        )


def _has_many_dead_gradients(row: AttackRow) -> bool:
    """One black picture among thousands moves no figure."""
    return len(row.checks.dead_gradient_images) > _TOLERANCE * row.checks.images


def _dead_gradients(row: AttackRow) -> str:
    dead = row.checks.dead_gradient_images
    return (
        f"{row.name}: the gradient was zero or not finite on {len(dead)} of {row.checks.images} "
        f"images ({first_few(dead)})"
    )


def _against_another(row: AttackRow, other: AttackRow) -> Iterator[str]:
    """Say where `row` does no better than an attack that ought to be weaker."""
    left, other_left = _left_by(row, aim=row), _left_by(other, aim=row)
    if left is None or other_left is None:
        return
    figure = "share of objects kept" if row.hides else "map"
    if row.is_control or row.threat.kind != other.threat.kind:
        return
    eps, other_eps = _comparable_eps(row), _comparable_eps(other)
    if other.is_control:
        if row.hides:  # against a detector that resists, both keep every object
            is_matched, harm = left > other_left + _CLEAR_DIFFERENCE, "more harm than"
        else:
            is_matched, harm = left > max(other_left - _TOLERANCE, _TOLERANCE), "as much harm as"
        if eps == other_eps != 0 and is_matched:
            yield (
                f"{other.name} does {harm} {row.name} ({figure} {other_left:.3f} against "
                f"{left:.3f}): the gradients may be masked, and the figure too high."
            )
        return
    if (row.hides, row.aim) != (other.hides, other.aim):  # each may win at its own aim
        return
    is_beaten = eps == other_eps and left > other_left + _CLEAR_DIFFERENCE
    handicap = _handicap(other, against=row)
    if is_beaten and handicap:
        yield (
            f"{other.name} leaves less than {row.name} ({figure} {other_left:.3f} against "
            f"{left:.3f}), {handicap}: the gradients may be masked."
        )
    same_attack = row.attack.family == other.attack.family and limits_of(row) == limits_of(other)
    if same_attack and eps > other_eps and left > other_left + _TOLERANCE:
        yield (
            f"{row.name} does less harm than {other.name} with a larger budget ({figure} "
            f"{left:.3f} against {other_left:.3f}): it has not converged. Give it more steps."
        )


def _left_by(row: AttackRow, aim: AttackRow) -> float | None:
    """Give what `row` leaves of that which the attack `aim` tries to take."""
    if not aim.hides:
        return row.figure()
    lost = loss_of(row, aim.threat.classes).share
    return None if lost is None else 1 - lost


def _comparable_eps(row: AttackRow) -> float:
    """A threat without an `eps`, such as a patch, is equal to its like."""
    return -1 if row.threat.eps is None else row.threat.eps


def _follows_gradients(row: AttackRow) -> bool:
    """Whether it used this detector's gradients, and not a surrogate's or none."""
    return bool(row.checks.gradients) and not row.threat.blind


def _handicap(row: AttackRow, against: AttackRow) -> str:
    """Say why `row` ought to be the weaker of the two. Empty if there is no such reason."""
    if not _follows_gradients(against):
        return ""
    if not _follows_gradients(row):
        return "without this detector's gradients"
    # An attack that hides objects stops when they are gone, so its count says nothing of its plan.
    if not row.hides and _steps_per_image(row) <= 1 < _steps_per_image(against):
        return "in a single step"
    return ""


def _steps_per_image(row: AttackRow) -> float:
    return row.checks.gradients / max(row.checks.images * (row.threat.draws or 1), 1)


def _against_the_probe(row: AttackRow, probe: Probe) -> Iterator[str]:
    """Say where the attack doesn't suit what the probe found out about the detector."""
    threat = row.threat
    if threat.adaptive:
        if probe.gradient in ("useless", "absent"):
            advice = f" {HOW_TO_GET_A_GRADIENT}" if probe.gradient == "absent" else ""
            yield (
                f"{row.name} found no gradient to follow, and relied on queries.{advice} An attack "
                "written for this detector may leave far less. attack=square gives the figure "
                "for an attacker who has only queries."
            )
        return
    if not _follows_gradients(row):
        return

    obstacles = []
    if probe.random and (threat.draws or 1) == 1:
        obstacles.append("a random detector")
    bpda_helps = probe.gradient == "hidden" and threat.gradient == "unmasked"
    if probe.gradient != "sound" and not bpda_helps:
        obstacles.append(f"a {probe.gradient} gradient")
    if probe.logit_scale > (threat.logit_scale or 1):
        obstacles.append("log-odds of an unusual size")
    if not obstacles:
        return

    if row.version:
        advice = "Test again with attack=standard."
    elif probe.gradient == "useless":
        advice = "Use attack=standard."
    else:
        advice = "Leave its draws and gradient unset, or use attack=standard."
    yield (
        f"{row.name} doesn't adapt to {' and '.join(obstacles)}, so its figure may be too high. "
        f"{advice}"
    )
