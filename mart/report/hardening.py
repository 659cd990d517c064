"""Signs that a hardening has failed, each with what to try, and how its outcome is shown."""

from collections.abc import Iterator, Sequence

from mart.report.checks import BROKEN_MAP, FALSE_MARK
from mart.report.rows import LOST_RATE, MAIN_FIGURE, PER_CLASS, AttackRow, Row, attack_rows, shown
from mart.storage.results import Change, Hardening, Scores
from mart.types import CLEAN

# Shares of the same figure before the hardening.
LEAST_CLEAN_MAP = 0.75
LEAST_CLEAN_RECALL = 0.6
MOST_STILL_LOST = 0.8
# Shares of the clean map after it.
LEAST_MAP_LEFT = 0.05
LEAST_FGSM_LEAD = 0.2
# A soundly hardened detector keeps up to about twice as much under one step as under `standard`.
MOST_FGSM_RATIO = 3
# A share of the objects: by how much a control may beat the fitted patch.
MOST_CONTROL_LEAD = 0.05

_TRAIN_LONGER = "a longer training (trainer.max_steps)"


def failure_signs(
    before: Scores, after: Scores, changes: Sequence[Change], threat: str, budget: float
) -> list[str]:
    """Judge a hardening by its two tests. `budget` is the threat's `eps` or `size`."""
    family = "standard_patch" if threat == "patch" else "standard"
    smaller = f"a smaller harden.{'size' if threat == 'patch' else 'eps'}"
    judge = _row_of(after, family, budget)
    assert judge is not None
    given = Row(before, CLEAN).figure() or 0
    if given < BROKEN_MAP:
        return [
            f"The given weights had a clean map of only {given:.3f}, so the comparison says "
            "nothing. Check their picture size and class order, or try other weights."
        ]
    signs = list(_collapse(Row(before, CLEAN), Row(after, CLEAN), judge.threat.classes, smaller))

    key = LOST_RATE if judge.hides else MAIN_FIGURE
    change = next((each for each in changes if (each.attack, each.key) == (judge.name, key)), None)
    if change is None or change.before is None or change.after is None:
        return [*signs, f"No gain is shown, since a test has no {key} under {judge.name}."]
    if change.is_false:
        signs.append(
            f"The figures under {judge.name} {FALSE_MARK}, so they prove no gain. The checks in "
            "report.html or before/report.html say why, and what to try instead."
        )
    if judge.hides:
        weakness = list(_still_lost(judge, change.before, change.after, smaller))
        signs += _beaten_by_a_control(change, changes)
    else:
        weakness = list(_nothing_left(judge, change.after, smaller))
        weakness += _catastrophic_overfitting(judge, _row_of(after, "fgsm", budget))
    return signs + (weakness or list(_no_clear_gain(change, is_lower_better=judge.hides)))


def _row_of(results: Scores, family: str, budget: float) -> AttackRow | None:
    for row in attack_rows(results):
        settings = row.attack.settings
        if row.attack.family == family and settings.get("eps", settings.get("size")) == budget:
            return row
    return None


def _collapse(before: Row, after: Row, classes: Sequence[str], smaller: str) -> Iterator[str]:
    first, second = before.figure() or 0, after.figure() or 0
    if second < LEAST_CLEAN_MAP * first:
        yield (
            f"Clean accuracy has collapsed: the map fell from {first:.3f} to {second:.3f}. Try a "
            f"lower model.hardening_lr, {_TRAIN_LONGER}, or {smaller}."
        )
        return
    # Adversarial training lowers the scores, which mAP doesn't feel.
    for key in ("recall", *(f"recall{PER_CLASS}/{name}" for name in classes)):
        first, second = before.figure(key) or 0, after.figure(key) or 0
        if second < LEAST_CLEAN_RECALL * first:
            yield (
                f"The clean {key} at the threshold of {after.results.threshold:g} has collapsed, "
                f"from {first:.3f} to {second:.3f}. That also flatters {LOST_RATE}, which counts "
                "only the objects that are found clean. Hardening lowers the scores, so try a "
                "lower threshold, here and in your application."
            )
            return


def _nothing_left(judge: AttackRow, left: float, smaller: str) -> Iterator[str]:
    clean = Row(judge.results, CLEAN).figure() or 0
    if left < max(LEAST_MAP_LEFT * clean, BROKEN_MAP):
        yield (
            f"{judge.name} still leaves next to nothing: a map of {left:.3f}, against {clean:.3f} "
            f"on clean images. Try {_TRAIN_LONGER}, more training images, or {smaller}."
        )


def _still_lost(judge: AttackRow, before: float, after: float, smaller: str) -> Iterator[str]:
    if after > MOST_STILL_LOST * before:
        yield (
            f"{judge.name} loses about as many objects as before, or more: {after:.0%} against "
            f"{before:.0%}. Try {_TRAIN_LONGER}, more training images, or {smaller}."
        )


def _beaten_by_a_control(fitted: Change, changes: Sequence[Change]) -> Iterator[str]:
    """A detector may learn to take a colourful sticker for a cue, which leads a fit astray."""
    lost = fitted.after or 0
    for control in changes:
        is_control = control.attack.startswith(f"{fitted.attack}/") and control.key == LOST_RATE
        if is_control and (control.after or 0) > lost + MOST_CONTROL_LEAD:
            yield (
                f"{control.attack} loses {control.after:.0%} of the objects, and the fitted patch "
                f"only {lost:.0%}. So the fit has missed the best patch, and the true gain is "
                "smaller than it shows. Quote the larger share, and try a larger max_gradients."
            )
            return


def _catastrophic_overfitting(judge: AttackRow, fgsm: AttackRow | None) -> Iterator[str]:
    """As Wong et al. describe it in "Fast is better than free" (2020)."""
    if fgsm is None:
        return
    left, after_one_step = judge.figure() or 0, fgsm.figure() or 0
    clean = Row(judge.results, CLEAN).figure() or 0
    has_clear_lead = after_one_step - left > max(LEAST_FGSM_LEAD * clean, BROKEN_MAP)
    if has_clear_lead and after_one_step > MOST_FGSM_RATIO * left:
        yield (
            f"One step of {fgsm.name} leaves a map of {after_one_step:.3f}, and {judge.name} only "
            f"{left:.3f}. That is a sign of catastrophic overfitting: the detector has learned to "
            "mislead one-step attacks. Try train_attack=pgd train_attack.pgd.steps=3, or a lower "
            "model.hardening_lr."
        )


def _no_clear_gain(change: Change, *, is_lower_better: bool) -> Iterator[str]:
    low, high = change.interval
    if low is None or high is None:
        low = high = change.difference or 0
    least_gain = -high if is_lower_better else low
    if least_gain <= 0:
        bounds = f" ({_interval(change)})" if _interval(change) else ""
        yield (
            f"No clear gain is shown: the {change.key} under {change.attack} changed by "
            f"{_signed(change.difference)}{bounds}. Try more test images, or {_TRAIN_LONGER}."
        )


def change_lines(hardening: Hardening) -> list[list[str]]:
    """The comparison's cells, with the headings first."""
    lines = [["attack", "figure", "before", "after", "change", "95% interval"]]
    for change in hardening.changes:
        name = f"{change.attack} ({FALSE_MARK})" if change.is_false else change.attack
        figures = [shown(change.before), shown(change.after), _signed(change.difference)]
        lines.append([name, change.key, *figures, _interval(change)])
    return lines


def verdict_of(hardening: Hardening) -> list[str]:
    signs = [f"Sign of a failed hardening: {sign}" for sign in hardening.failure_signs]
    return signs or ["No sign of a failed hardening was found."]


def _signed(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:+.3f}"


def _interval(change: Change) -> str:
    low, high = change.interval
    return "" if low is None else f"{_signed(low)} to {_signed(high)}"
