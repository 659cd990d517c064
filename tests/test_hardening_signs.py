"""The signs of a failed hardening, on each side of their limits."""

import msgspec
import pytest

from mart.report.hardening import failure_signs
from mart.storage.results import AttackChecks, Change, Scores

CHECKS = {name: [] if name.endswith("_images") else 1 for name in AttackChecks.__struct_fields__}
LINF = {"kind": "L-inf", "eps": 4, "control": False}
PATCH = {
    **{"kind": "patch", "eps": None, "control": False, "classes": ["car"]},
    "patch": {"size": 0.2, "views": 4},
}
BEFORE = {"map": 0.4, "recall": 0.8, "recall_per_class/car": 0.5}
SOUND = {**BEFORE, "standard/map": 0.1, "fgsm/map": 0.2}


def scores(figures, threats):
    settings = {"size": 0.2} if threats[0][1] is PATCH else {"eps": 4}
    empty = {"settings": settings, "checks": CHECKS, "progress": [], "progress_by_member": []}
    content = {
        "metrics": {f"test_metrics/{key}": value for key, value in figures.items()},
        "attacks": {name: {"family": name, "threat": each, **empty} for name, each in threats},
        **{"figures": [], "warnings": [], "false_figures": []},
    }
    return msgspec.convert(content, Scores)


def change(attack, key, before, after, margin):
    gain = None if after is None else after - before
    interval = (None, None) if None in (gain, margin) else (gain - margin, gain + margin)
    return Change(
        attack=attack, key=key, before=before, after=after, difference=gain, interval=interval
    )


def assert_only(signs, expected):
    assert len(signs) == (expected is not None), signs
    assert all(expected in sign and " try " in sign.lower() for sign in signs)


@pytest.mark.parametrize(
    ("figures", "margin", "expected"),
    [
        ({}, 0.01, None),
        ({"map": 0.31}, 0.01, None),
        ({"map": 0.29}, 0.01, "Clean accuracy has collapsed"),
        ({"recall": 0.49}, 0.01, None),
        ({"recall": 0.47}, 0.01, "clean recall at the threshold of 0.5 has collapsed"),
        ({"standard/map": 0.021, "fgsm/map": 0.04}, 0.01, None),
        ({"standard/map": 0.019, "fgsm/map": 0.04}, 0.01, "next to nothing"),
        ({"fgsm/map": 0.29}, 0.01, None),
        ({"fgsm/map": 0.31}, 0.01, "catastrophic overfitting"),
        ({"standard/map": 0.03, "fgsm/map": 0.105}, 0.01, None),
        ({"standard/map": 0.03, "fgsm/map": 0.115}, 0.01, "catastrophic overfitting"),
        ({}, 0.09, None),
        ({}, 0.11, "No clear gain"),
        ({}, None, None),
    ],
)
def test_a_hardening_against_small_changes(figures, margin, expected):
    threats, after = [("standard", LINF), ("fgsm", LINF)], SOUND | figures
    changes = [change("standard", "map", 0.001, after["standard/map"], margin)]
    signs = failure_signs(scores(BEFORE, threats), scores(after, threats), changes, "linf", 4)
    assert_only(signs, expected)


def test_a_loss_is_named_also_without_intervals():
    results = scores(SOUND, [("standard", LINF)])
    changes = [change("standard", "map", 0.12, 0.1, None)]
    assert_only(failure_signs(results, results, changes, "linf", 4), "changed by -0.020")


@pytest.mark.parametrize(
    ("figures", "lost", "margin", "expected"),
    [
        ({}, 0.39, 0.1, None),
        ({}, 0.41, 0.05, "about as many objects"),
        ({}, 0.39, 0.12, "No clear gain"),
        ({"recall_per_class/car": 0.31}, 0.0, 0.1, None),
        ({"recall_per_class/car": 0.29}, 0.0, 0.1, "recall_per_class/car"),
    ],
)
def test_a_hardening_against_a_patch(figures, lost, margin, expected):
    threats = [("standard_patch", PATCH)]
    changes = [change("standard_patch", "lost_rate", 0.5, lost, margin)]
    before, after = scores(BEFORE, threats), scores(BEFORE | figures, threats)
    assert_only(failure_signs(before, after, changes, "patch", 0.2), expected)


@pytest.mark.parametrize(("grey", "expected"), [(0.09, None), (0.11, "missed the best patch")])
def test_a_fitted_patch_that_a_control_beats_overstates_the_gain(grey, expected):
    results = scores(BEFORE, [("standard_patch", PATCH)])
    changes = [
        change("standard_patch", "lost_rate", 0.9, 0.05, 0.1),
        change("standard_patch/grey", "recall", 0.5, 0.6, 0.1),
        change("standard_patch/grey", "lost_rate", 0.3, grey, 0.1),
    ]
    assert_only(failure_signs(results, results, changes, "patch", 0.2), expected)


def test_a_detector_that_finds_nothing_does_not_look_good():
    threats = [("standard_patch", PATCH)]
    changes = [change("standard_patch", "lost_rate", 0.5, None, None)]
    before, after = scores(BEFORE, threats), scores(BEFORE | {"recall": 0.0}, threats)
    collapse, no_gain = failure_signs(before, after, changes, "patch", 0.2)
    assert "has collapsed" in collapse
    assert "No gain is shown" in no_gain


def test_a_gain_that_may_be_false_is_no_success():
    results, gain = scores(SOUND, [("standard", LINF)]), change("standard", "map", 0, 0.1, 0.01)
    gain.is_false = True
    assert_only(failure_signs(results, results, [gain], "linf", 4), "may be false")


@pytest.mark.parametrize(("clean", "expected"), [(0.011, None), (0.009, "The given weights")])
def test_weights_that_found_nothing_at_first_are_named(clean, expected):
    threats = [("standard", LINF)]
    before, after = scores(BEFORE | {"map": clean}, threats), scores(SOUND, threats)
    changes = [change("standard", "map", 0, 0.1, 0.01)]
    assert_only(failure_signs(before, after, changes, "linf", 4), expected)
