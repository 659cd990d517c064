"""What the attacks did, in sentences that can be forwarded alone.

So each percentage has its counts, its threshold and its control beside it.
"""

from collections.abc import Iterator

from mart.report.checks import FALSE_MARK, false_rows
from mart.report.losses import Loss, loss_of, own_loss
from mart.report.rows import (
    MAIN_FIGURE,
    AttackRow,
    Row,
    attack_rows,
    count_shown,
    patch_rows,
    percent,
    shown,
)
from mart.storage.results import RunResults
from mart.types import CLEAN


def headline(results: RunResults) -> list[str]:
    return [
        *_score_floor_sentences(results),
        *_half_lost_sentences(results),
        *_attack_sentences(results),
        *(patch_sentence(results, row) for row in patch_rows(results)),
        *_corruption_sentences(results),
    ]


def strongest_by_budget(results: RunResults) -> list[AttackRow]:
    """Each patch, and the strongest attack under each budget and aim."""
    return [*(_strongest(rivals) for rivals in _rivals(results)), *patch_rows(results)]


def patch_sentence(results: RunResults, row: AttackRow) -> str:
    patch = row.threat.patch
    assert patch is not None
    what = "a patch made for this detector" if patch.gradients else "a given picture"
    sentence = (
        f"In a simulation, {row.name} puts {what} on each object{_of_classes(row)}, as wide as "
        f"{100 * patch.size:g}% of the object's diagonal."
    )
    return _with_losses(results, row, sentence)


def _score_floor_sentences(results: RunResults) -> Iterator[str]:
    """A model may have a cut-off of its own, as an export with NMS or `box_score_thresh` has."""
    floor = results.score_floor
    if floor is None:
        return
    score = f"{floor.score:.3g}"
    if floor.source == "settings":
        sentence = f"The detector reports nothing below a score of {score}, so its mAP"
    else:
        sentence = (
            f"The detector reported nothing below a score of {score}. If it cuts off there, its mAP"
        )
    sentence += " may be lower than that of the same weights without this cut"
    if results.threshold < floor.score:
        sentence += f", and the threshold of {results.threshold:g} acts as one of {score}"
    yield f"{sentence}."


def _rivals(results: RunResults) -> list[list[AttackRow]]:
    """Group the attacks that may be ranked: those of one budget and one aim."""
    groups: dict[tuple[str, bool, str], list[AttackRow]] = {}
    for row in attack_rows(results):
        if not row.is_control and row.threat.patch is None and row.figure() is not None:
            groups.setdefault((row.budget or row.name, row.hides, row.aim), []).append(row)
    return list(groups.values())


def _strongest(rivals: list[AttackRow]) -> AttackRow:
    if rivals[0].hides:
        return max(rivals, key=_lost_share)
    return min(rivals, key=lambda row: row.figure() or 0)


def _lost_share(row: AttackRow) -> float:
    return own_loss(row).share or 0


def _attack_sentences(results: RunResults) -> Iterator[str]:
    """Say what the strongest attack of each budget does, and which one loses more, if any."""
    for rivals in _rivals(results):
        row = _strongest(rivals)
        if not row.budget:
            subject = f"The attack {row.name}"
        elif len(rivals) > 1:
            subject = f"Under the budget {row.budget}, the strongest attack, {row.name},"
        else:
            subject = f"Under the budget {row.budget}, {row.name}"
        if row.hides:  # what it leaves of the mAP is no bound, since it doesn't aim at that
            yield _with_losses(
                results, row, f"{subject} tries to hide the objects{_of_classes(row)}."
            )
            continue
        left, clean = shown(row.figure()), shown(Row(results, CLEAN).figure())
        sentence = f"{subject} leaves an mAP of {left}, where clean images give {clean}."
        yield _with_losses(results, row, sentence)
        other = max(rivals, key=_lost_share)
        if _lost_share(other) > _lost_share(row):
            sentence = f"Under the budget {row.budget}, {other.name} loses more objects."
            yield _with_losses(results, other, sentence)


def _with_losses(results: RunResults, row: AttackRow, sentence: str) -> str:
    return f"{sentence} {_losses(results, row)}".strip() + _doubt(results, row)


def _doubt(results: RunResults, row: AttackRow) -> str:
    return f" These figures {FALSE_MARK}." if row.name in false_rows(results) else ""


def _of_classes(row: AttackRow) -> str:
    names = row.threat.classes
    if not names:
        return ""
    return f" of the {'class' if len(names) == 1 else 'classes'} {', '.join(names)}"


def _losses(results: RunResults, row: AttackRow) -> str:
    """Say how many objects were found clean and how many of them are lost, beside the controls."""
    loss, start = own_loss(row), f"At a threshold of {results.threshold:g}"
    if loss.counts is None or results.diagnosis is None:
        return ""
    by_label = results.diagnosis.objects.by_label
    labels = [str(label) for label in row.threat.labels] or list(by_label)
    objects = sum(by_label.get(label, 0) for label in labels)
    found, images = count_shown(loss.counts[1]), "the clean images"
    if results.data["test"].unlabelled:  # its own detections are the truth, so it misses none
        images += ", which have no labels"
    else:
        found += f" of {objects:,}"
    sentence = f"{start}, the detector finds {found} objects{_of_classes(row)} in {images}"
    if loss.share is None:
        return f"{sentence}, so none can be lost."

    sentence += f", and under attack loses {_amount(loss, of=' of those')}"
    if row.parts > 1:
        sentence += f" on average over {row.parts} {'views' if row.threat.patch else 'parts'}"
    controls = [
        f"{_amount(loss_of(control, row.threat.classes))} under {_control_name(control)}"
        for control in row.controls
    ]
    if not controls:
        return f"{sentence}. No control of this budget was run."
    return f"{sentence}, against {' and '.join(controls)}."


def _control_name(control: AttackRow) -> str:
    if control.is_patch_control:
        return f"a {control.name.rpartition('/')[2]} control square"
    return f"the control {control.name}"


def _amount(loss: Loss, of: str = "") -> str:
    """Such as `3 (43%)`. The attack's own amount, which has an `of`, also has its interval."""
    if loss.counts is None or loss.share is None:
        return "an unknown number"
    share, (low, high) = percent(loss.share), loss.bounds
    if of and low is not None and high is not None:
        share += f"; 95% interval {percent(low)} to {percent(high)}"
    return f"{count_shown(loss.counts[0])}{of} ({share})"


def _half_lost_sentences(results: RunResults) -> Iterator[str]:
    """For each threat model with several budgets, say where half of the objects are lost."""
    series: dict[tuple[str, str, frozenset[str]], dict[float, AttackRow]] = {}
    for row in attack_rows(results):
        if row.is_control or row.scale is None or own_loss(row).share is None:
            continue
        kind, setting, amount = row.scale
        worst = series.setdefault((kind, setting, frozenset(row.threat.classes)), {})
        worst[amount] = max(worst.get(amount, row), row, key=_lost_share)
    for (kind, setting, _), worst in series.items():
        if len(worst) > 1:
            yield _half_lost(results, kind, setting, dict(sorted(worst.items())))


def _half_lost(results: RunResults, kind: str, setting: str, rows: dict[float, AttackRow]) -> str:
    """`rows` has the attack that loses most at each amount, the smallest amount first."""

    def at(amount: float) -> str:
        row = rows[amount]
        loss = own_loss(row)
        if loss.counts is None:
            return f"{setting} {amount:g}"
        lost, found = map(count_shown, loss.counts)
        counts = f"{'on average ' if row.parts > 1 else ''}{lost} of {found} lost"
        controls = [loss_of(control, row.threat.classes).counts for control in row.controls]
        by_controls = [each[0] for each in controls if each is not None]
        if by_controls:
            counts += f", against {count_shown(max(by_controls))} under a control"
        return f"{setting} {amount:g} ({counts})"

    amounts = list(rows)
    half = f"half of the objects{_of_classes(rows[amounts[0]])} found clean"
    first = next((amount for amount in amounts if _lost_share(rows[amount]) >= 0.5), None)
    if first is None:
        finding = f"no attack that was tried loses {half}, up to {at(amounts[-1])}"
    elif first == amounts[0]:
        finding = f"even the smallest budget, {at(first)}, loses at least {half}"
    else:
        finding = f"{half} are lost between {at(amounts[amounts.index(first) - 1])} and {at(first)}"
    doubts = [_doubt(results, rows[each]) for each in amounts if first is None or each <= first]
    under = f"Under {kind}"
    if rows[amounts[0]].threat.patch is not None:
        under = "Under a simulated patch, whose size is a share of the object's diagonal"
    return f"{under}, at a threshold of {results.threshold:g}, {finding}.{max(doubts)}"


def _corruption_sentences(results: RunResults) -> Iterator[str]:
    """Give the mPC and rPC of Michaelis et al. (2019, arXiv:1907.07484), and the worst kind."""
    for row in attack_rows(results):
        mean, kinds = row.figure(), row.threat.kinds
        if not kinds or mean is None:
            continue
        sentence = f"Under {row.name} ({row.budget}), the mean mAP is {mean:.3f} (mPC)"
        share = row.figure("relative_map")
        if share is not None:
            sentence += f", which is {share:.0%} of the clean figure (rPC)"
        if len(kinds) > 1:
            left, worst = min((row.figure(f"{kind}/{MAIN_FIGURE}") or 0, kind) for kind in kinds)
            sentence += f". The worst kind is {worst}, with {left:.3f}"
        yield f"{sentence}."
