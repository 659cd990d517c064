"""`objective=hide`: lose the objects of some classes at a threshold."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import mart
from mart import attacks
from mart.attacks import Aim, Hide
from mart.attacks.declared import declared_settings, journal_settings
from mart.attacks.probe.result import ProbeResult
from mart.attacks.steppers import SignStep
from mart.detectors import Defended, Noise
from mart.errors import UserError
from mart.metrics.diagnosis import judge_boxes
from mart.storage.checkpoints import load_checkpoint
from mart.types import Candidates
from tests.helpers import refusal, run
from tests.tiny import CLASSES, Tiny, picture

RED, GREEN = 1, 2


class Named(Tiny):
    class_names = CLASSES


def found(detector, image, target, threshold=0.5):
    """The labels of the objects that a test counts as found."""
    judged = judge_boxes(detector([image]).detections[0], target, threshold=threshold)
    return {each.label for each in judged if each.verdict == "found"}


def only(label, number=0):
    image, target = picture(number)
    return image, {key: target[key][label - 1 : label] for key in ("boxes", "labels")}


def detections(*rows):
    """Each row is a box, its score and its label."""
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    return {"boxes": table[:, :4], "scores": table[:, 4], "labels": table[:, 5].long()}


BUILDERS = {
    "pgd": lambda **aim: attacks.pgd(eps=24, random_start=False, **aim),
    "fgsm": lambda **aim: attacks.fgsm(eps=24, **aim),
    "apgd": lambda **aim: attacks.apgd(eps=24, random_start=False, **aim),
    "pgd_l2": lambda **aim: attacks.pgd_l2(eps=300, **aim),
    "mask": lambda **aim: attacks.mask(**aim),
    "patch": lambda **aim: attacks.patch(placement="objects", size=0.5, **aim),
    "square": lambda **aim: attacks.square(eps=32, queries=200, **aim),
    "standard": lambda **aim: attacks.standard(eps=24, **aim),
    "transfer": lambda **aim: attacks.transfer(surrogate=Named(), eps=20, steps=10, **aim),
    "cascade": lambda **aim: attacks.Cascade([attacks.fgsm(eps=24, **aim), attacks.square(eps=24)]),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_each_attack_hides_the_class_that_it_is_given(name):
    detector, (image, target) = Named(), picture(0)
    if name == "mask":
        target["perturbable_mask"] = torch.ones(24, 32, dtype=torch.bool)
    attack = BUILDERS[name](objective="hide", classes=["Green"])
    result = attack.run(detector, image, target)
    assert found(detector, image, target) == {RED, GREEN}
    left = found(detector, result.image, target)
    assert GREEN not in left
    if name not in ("mask", "patch", "transfer"):  # whose starts or views reach both objects
        assert RED in left
    assert result.checks["dead_gradients"] == 0

    aimed = attack.aimed(Aim(0.3, CLASSES))
    assert aimed.needs.threshold
    assert (aimed.describe().classes, aimed.describe().labels) == (["green"], [GREEN])
    assert journal_settings(aimed) == journal_settings(attack) != attack
    with pytest.raises(UserError, match=r"classes=\[green\] has no object in the test data"):
        aimed.require_objects(torch.zeros(1, 4), torch.tensor([RED]), "the test data")


@pytest.mark.parametrize("name", BUILDERS)
def test_a_picture_without_such_objects_is_left_alone(name):
    image, target = only(RED)
    result = BUILDERS[name](objective="hide", classes="green").run(Named(), image, target)
    assert result.image.equal(image)
    assert result.checks["gradients"] == result.checks["queries"] == 0


@pytest.mark.parametrize("name", BUILDERS)
def test_without_hide_nothing_depends_on_the_aim(name):
    attack = BUILDERS[name]()
    assert attack.aimed(Aim(0.3, CLASSES)) is attack
    assert not attack.needs.threshold
    assert "classes" not in (declared_settings(attack) or {})
    with pytest.raises(UserError, match="only works with objective=hide"):
        BUILDERS[name](classes=["red"])


@pytest.mark.parametrize("builder", [attacks.square, attacks.standard])
def test_attacks_on_the_map_take_no_other_objective(builder):
    with pytest.raises(UserError, match=r"objective=vanish .* attack=pgd"):
        builder(objective="vanish")


def test_the_search_goes_on_until_the_threshold_is_passed_and_no_further():
    detector, (image, target) = Named(), picture(0)
    attack = attacks.pgd(eps=32, steps=64, step_size=0.5, objective="hide", random_start=False)
    high, low = (attack.aimed(Aim(each)).run(detector, image, target) for each in (0.8, 0.2))
    assert not found(detector, high.image, target, 0.8)
    assert not found(detector, low.image, target, 0.2)
    assert high.checks["gradients"] < low.checks["gradients"] < 64


def test_standard_also_loses_the_objects_whose_box_can_be_moved():
    # Within this budget the scores stay above the threshold, so Hide alone loses neither object.
    detector, (image, target) = Named(), picture(2)
    attack = attacks.standard(eps=12, objective="hide")
    assert not found(detector, attack.run(detector, image, target).image, target)


def test_the_last_aim_decides_the_threshold():
    attack = attacks.pgd(objective="hide").aimed(Aim(0.9)).aimed(Aim(0.2))
    assert attack.hiding().threshold == 0.2
    own = attacks.pgd(objective=Hide(threshold=0.9))
    assert own.aimed(Aim(0.2)).hiding().threshold == 0.2
    assert own.aimed_by_default(Tiny()).hiding().threshold == 0.9


def test_names_that_nothing_resolves_are_refused():
    with pytest.raises(UserError, match=r"Hide\(labels="):
        Hide(classes=["red"])(Named(), *picture(0))
    with pytest.raises(UserError, match="Give names as classes="):
        Hide(["red"])


@pytest.mark.parametrize("settings", [{}, {"objective": "hide", "classes": ["red", GREEN]}])
def test_the_detector_may_keep_its_names_in_an_array(settings):
    detector = Tiny()
    detector.class_names = np.array(CLASSES)
    assert attacks.fgsm(**settings).run(detector, *picture(0)).checks["gradients"] == 1


def test_the_iterate_with_the_fewest_objects_is_kept():
    class Overshoots(SignStep):
        def step(self, variable, gradient, value, index):
            return super().step(variable, gradient, value, index) * (index == 1)

    # One object lies outside the mask, so the search never ends early.
    detector, (image, target) = Named(), picture(0)
    left, top, right, bottom = target["boxes"][0].long().tolist()
    target["perturbable_mask"] = torch.zeros(24, 32, dtype=torch.bool)
    target["perturbable_mask"][top:bottom, left:right] = True
    search = {"steps": 4, "step_size": 16, "stepper": Overshoots, "objective": "hide"}
    for keep, expected in ("objective", {GREEN}), ("damage", {GREEN}), ("last", {RED, GREEN}):
        attack = attacks.pgd(eps=16, masked=True, keep=keep, **search)
        assert found(detector, attack.run(detector, image, target).image, target) == expected


def test_one_lost_object_outweighs_any_fall_of_the_scores():
    first, second, far = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]
    target = {"boxes": torch.tensor([first, second]).float(), "labels": torch.tensor([1, 1])}
    judge = Hide(threshold=0.35).judge
    both_weak = judge(detections([*first, 0.35, 1], [*second, 0.35, 1], [*far, 0.9, 1]), target)
    one_lost = judge(detections([*first, 1.0, 1], [*second, 0.349, 1]), target)
    barely = judge(detections([*first, 0.349, 1]), target)
    moved_or_renamed = judge(detections([0, 0, 10, 4, 0.9, 1], [*second, 0.9, 2]), target)
    assert both_weak[0] < one_lost[0] < barely[0] < judge(detections(), target)[0]
    assert moved_or_renamed[0] > -1
    assert [each[1] for each in (one_lost, barely, moved_or_renamed)] == [False, False, True]


@pytest.mark.parametrize("threshold", [0, 1])
def test_the_ends_of_the_threshold_have_a_gradient(threshold):
    attack = attacks.pgd(steps=2, objective="hide").aimed(Aim(threshold))
    result = attack.run(Named(), *picture(0))
    assert result.checks["dead_gradients"] == 0
    assert torch.tensor(result.progress).isfinite().all()


def test_detections_as_labels_are_those_that_reach_the_threshold():
    seen = []

    def objective(detector, image, target):
        seen.append(len(target["labels"]))
        return image.sum()

    image, target = picture(0)
    scores = Named()([image]).detections[0]["scores"]
    attack = attacks.fgsm(objective=objective, labels="detections")
    assert attack.needs.threshold
    for threshold in scores[:3].tolist():
        attack.aimed(Aim(threshold)).run(Named(), image, target)
    assert seen == [1, 2, 3]


def test_scaled_log_odds_meet_a_threshold_that_is_scaled_alike():
    attack = attacks.pgd(objective="hide").aimed(Aim(0.1))
    scaled = attack.adapted(ProbeResult(random=False, gradient="sound", logit_scale=8))
    target = {"boxes": torch.tensor([[0.0, 0, 9, 9]]), "labels": torch.tensor([1])}
    at_threshold = Candidates(target["boxes"][None], torch.tensor([[0.1]]).logit())
    divided = replace(at_threshold, logits=at_threshold.logits / 8)
    expected = attack.objective.of(at_threshold, target)
    torch.testing.assert_close(scaled.objective.of(divided, target), expected)


@pytest.mark.parametrize("keep", ["objective", "last"])
def test_it_follows_the_detections_of_a_function(keep):
    tiny = Tiny()

    def function(images):
        results = []
        for each in tiny.candidates(images):
            scores, columns = each.scores.float().max(dim=1)
            rows = scores > 0.3
            boxes = each.boxes[rows, 0].float()
            results.append({"boxes": boxes, "scores": scores[rows], "labels": columns[rows] + 1})
        return results

    detector, (image, target) = mart.as_detector(function, class_names=CLASSES), picture(0)
    attack = attacks.pgd(eps=24, objective="hide", classes=["red"], keep=keep, random_start=False)
    result = attack.run(detector, image, target)
    assert found(detector, result.image, target) == {GREEN}
    assert result.checks["dead_gradients"] == 0


def test_a_random_detector_gets_every_step():
    attack = attacks.pgd(eps=32, steps=6, objective="hide")
    assert attack.run(Defended(Tiny(), Noise()), *picture(0)).checks["gradients"] == 6 * 4


def test_shared_passes_give_the_same_pixels():
    images, targets = zip(picture(0), only(RED, 1), picture(2), strict=True)
    attack = attacks.pgd(eps=4, objective="hide", classes=[GREEN])
    alone, shared = (attack(Named(), images, targets, batch_size=size) for size in (1, 3))
    assert all(map(torch.equal, alone, shared))


def test_training_images_are_aimed_too():
    image, target = picture(0)
    attack = attacks.TrainingAttack(BUILDERS["pgd"](objective="hide", classes="red"))
    (mixed,) = attack(Named(), [image], [target], seed=0, step=0)
    assert found(Named(), mixed, target) == {GREEN}


def test_a_cascade_hides_one_set_of_classes():
    members = [attacks.pgd(objective="hide", classes=name) for name in CLASSES]
    with pytest.raises(UserError, match="same classes="):
        attacks.Cascade(members).aimed(Aim(0.5, CLASSES))


def test_classes_are_names_or_labels():
    aim = Aim(0.5, ["person", None, "potted plant"])
    assert aim.labels_of(None) == []
    assert aim.labels_of("Potted_Plant") == aim.labels_of(3) == [3]
    assert aim.labels_of(("potted plant", 1, "person")) == [1, 3]
    assert aim.labels_of(torch.tensor([3, 1])) == aim.labels_of({"person", 3}) == [1, 3]
    assert Aim(0.5).labels_of([7]) == [7]
    assert Aim(0.5, ["0", "1"]).labels_of("1") == [2]


@pytest.mark.parametrize(
    ("names", "classes", "message"),
    [
        (CLASSES, ["red", "blue"], "no class 'blue'. Choose from: red, green"),
        (CLASSES, 0, "no label 0"),
        (CLASSES, [3], "no label 3"),
        (CLASSES, [], "names no class"),
        (CLASSES, [1.5], "names or the labels"),
        (CLASSES, True, "names or the labels"),
        ([], "red", "have no names"),
        (["0", "1"], 1, "also the name of the class with label 2"),
    ],
)
def test_classes_that_are_unknown_or_ambiguous_are_refused(names, classes, message):
    with pytest.raises(UserError, match=message):
        Aim(0.5, names).labels_of(classes)


@pytest.mark.parametrize("builder", [attacks.universal_patch, attacks.universal_perturbation])
def test_a_universal_attack_is_fitted_to_hide(builder):
    settings = {"placement": "objects", "size": 0.8}
    if builder is attacks.universal_perturbation:
        settings = {"eps": 32, "resolution": 8}
    attack = builder(steps=20, objective="hide", classes=["green"], **settings)
    stats = attack.fit(Named(), [picture(number) for number in range(1, 5)])
    image, target = picture(0)
    assert GREEN not in found(Named(), attack.run(Named(), image, target).image, target)
    assert stats.dead_gradients == 0


@pytest.mark.slow
def test_the_command_hides_one_class_and_scores_all(tmp_path, capsys, evaluate, on_val_images):
    command = (*evaluate, *on_val_images(3), "attack=pgd", "attack.pgd.objective=hide")
    message = refusal(capsys, tmp_path / "unknown", *command, "attack.pgd.classes=[Lorry]")
    assert "no class 'Lorry'" in message

    settings = "threshold=0.35", "attack.pgd.classes=[Vehicle]", "attack.pgd.eps=32"
    results = run(tmp_path / "run", *command, *settings)
    threat = results["attacks"]["pgd"]["threat"]
    assert (threat["hides"], threat["classes"]) == (True, ["vehicle"])
    assert results["metrics"]["test_metrics/pgd/lost_rate_per_class/vehicle"] == 1
    assert "test_metrics/pgd/recall_per_class/pedestrian" in results["metrics"]


@pytest.mark.slow
def test_training_and_validation_take_it(tmp_path, demo, trained):
    settings = [f"weights={trained}", "trainer.max_steps=2", "test=false", "threshold=0.3"]
    for group in "train_attack", "val_attack":
        own = "objective=hide", "classes=[vehicle]", "steps=2", "eps=32"
        settings += [f"{group}=pgd", *(f"{group}.pgd.{each}" for each in own)]
    run(tmp_path, *demo, *settings)
    stage = load_checkpoint(tmp_path / "checkpoints" / "last.ckpt").recipe[-1]
    assert stage["settings"]["train_attack.pgd.classes"] == ["vehicle"]
