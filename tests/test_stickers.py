"""`stickers`: where they lie, and that their steps harm the detector."""

import pytest
import torch

from mart import attacks
from mart.attacks import Aim
from mart.errors import UserError
from tests.tiny import CLASSES, Tiny, picture

AIM = Aim(0.5, CLASSES)
SEEDS = range(40)


def changed(attack, seed):
    """Give whether the red and the green object were touched, and the pixels changed elsewhere."""
    image, target = picture(3, width=96, height=64)
    (attacked,) = attack.aimed(AIM)(Tiny(), [image], [target], seed=seed)
    change = (attacked != image).any(dim=0)
    touched = []
    for left, top, right, bottom in target["boxes"].long().tolist():
        touched.append(bool(change[top + 3 : bottom - 3, left + 3 : right - 3].any()))
        change[top:bottom, left:right] = False
    return *touched, int(change.sum())


def test_they_lie_on_every_object_of_the_classes_and_nowhere_else():
    attack = attacks.stickers(classes="red", size=0.3, steps=1)
    assert {changed(attack, seed) for seed in SEEDS} == {(True, False, 0)}


def test_decoys_are_as_frequent_as_the_stickers_on_objects():
    attack = attacks.stickers(classes="red", size=0.3, steps=0, share=0.5, decoys=True)
    outcomes = {(red, bool(elsewhere)) for red, _, elsewhere in (changed(attack, s) for s in SEEDS)}
    assert len(outcomes) == 4  # so a sticker says nothing of whether an object is there
    on_objects = sum(changed(attack, seed)[0] for seed in SEEDS)
    elsewhere = sum(bool(changed(attack, seed)[2]) for seed in SEEDS)
    assert 12 <= on_objects <= 28
    assert 12 <= elsewhere <= 28


def test_each_step_hides_more():
    detector, (images, targets) = Tiny(), zip(*map(picture, range(8)), strict=True)

    def mean_best_logit(steps):
        attack = attacks.stickers(classes="red", size=0.4, steps=steps, objective="hide")
        found = detector.candidates(attack.aimed(AIM)(detector, images, targets))
        return torch.stack([each.logits[:, 0].max() for each in found]).mean()

    assert mean_best_logit(0) > mean_best_logit(1) > mean_best_logit(4)


@pytest.mark.parametrize("objective", ["loss", "hide"])
def test_an_image_without_such_an_object_stays_clean(objective):
    image, target = picture(0)
    only_green = {"boxes": target["boxes"][1:], "labels": target["labels"][1:]}
    attack = attacks.stickers(classes="red", decoys=True, objective=objective).aimed(AIM)
    assert torch.equal(attack(Tiny(), [image], [only_green])[0], image)


def test_stickers_too_small_to_show_a_picture_are_refused():
    _, target = picture(0)
    with pytest.raises(UserError, match=r"the patch is 1\.1 px wide"):
        attacks.stickers(size=0.1).require_objects(target["boxes"], target["labels"], "the data")
