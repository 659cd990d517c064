"""Attacks from plain PyTorch code."""

import copy
import gc
import math

import pytest
import torch
from torch import nn

from mart import attacks
from mart.attacks.objectives.classic import OBJECTIVES
from mart.attacks.search.damage import measure_damage
from mart.attacks.search.requests import detections_of
from mart.attacks.steppers import STEPPERS
from mart.errors import UserError
from mart.metrics.diagnosis import judge_boxes
from mart.pixels import from_levels, to_levels
from mart.types import Candidates, DetectorOutput
from tests.test_average_precision import B, found, truth
from tests.tiny import Tiny, picture


class Toy(nn.Module):
    """Has live BatchNorm and dropout, and finds nothing."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Tanh())
        self.scale = scale

    def forward(self, images, targets=None, *, detect=True):
        loss = sum((self.layers(image[None]) * self.scale).float().mean() for image in images)
        nothing = {
            "boxes": torch.empty(0, 4),
            "scores": torch.empty(0),
            "labels": torch.empty(0).long(),
        }
        return DetectorOutput({"loss": loss}, [nothing] * len(images))


def sample(height=20, width=24, **extras):
    levels = torch.randint(256, (3, height, width), generator=torch.Generator().manual_seed(0))
    return from_levels(levels), truth([2.0, 2, 12, 12], **extras)


def levels_changed(attacked, image):
    return to_levels(attacked).long() - to_levels(image).long()


THREATS = {
    "linf": lambda **search: attacks.pgd(eps=8, **search),
    "masked l2": lambda **search: attacks.pgd(eps=300, norm="l2", masked=True, **search),
    "mask": attacks.mask,
    "patch": lambda **search: attacks.patch(keep="objective", **search),
}


@pytest.mark.parametrize("stepper", STEPPERS)
@pytest.mark.parametrize("threat", THREATS)
def test_every_stepper_ascends_in_every_threat_model(threat, stepper):
    torch.manual_seed(0)
    toy, (image, target) = Toy().eval(), sample()

    def gain(**search):
        attacked = THREATS[threat](objective="loss", **search).run(toy, image, target).image
        return (toy([attacked]).losses["loss"] - toy([image]).losses["loss"]).item()

    # Against one plain step along the true gradient's sign, with the whole budget.
    pixels = image.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(toy([pixels]).losses["loss"], pixels)
    attack, scene = THREATS[threat](), attacks.Scene(image, target)
    gradient = gradient * attack.threat.region(scene)
    if threat in ("linf", "masked l2"):
        change = attack.threat.radius * (
            gradient.sign() if threat == "linf" else gradient / gradient.norm()
        )
    else:
        change = gradient.sign()
    plain = toy([(image + change).clamp(0, 1)]).losses["loss"] - toy([image]).losses["loss"]
    assert gain(stepper=stepper, steps=8) > 0.6 * plain.item() > 0


@pytest.mark.parametrize("objective", [*OBJECTIVES, ["loss_classifier"], attacks.Mislabel(label=1)])
def test_every_objective_ascends_and_does_its_kind_of_harm(objective, detector, dataset):
    image, target = dataset[0]
    keep = "last" if objective == "hide" else "objective"  # or it would stop after one step
    attack = attacks.pgd(eps=32, steps=10, objective=objective, stepper="annealed", keep=keep)
    result = attack.run(detector, image, target)
    assert max(result.progress) > result.progress[0]

    def count(picture, verdict):
        judged = judge_boxes(detector([picture]).detections[0], target)
        return sum(each[0] == verdict for each in judged)

    aims = {"vanish": "missed", "fabricate": "invented", "mislabel": "mislabelled"}
    if verdict := isinstance(objective, str) and aims.get(objective):
        assert count(result.image, verdict) > count(image, verdict)
    else:
        assert count(result.image, "found") < count(image, "found")


@pytest.mark.parametrize("threat", THREATS)
def test_an_attack_leaves_no_trace(threat):
    toy, (image, target) = Toy(), sample()
    toy.layers[2].eval()
    toy([image]).losses["loss"].backward()

    def state():
        modes = [(m.training, [p.requires_grad for p in m.parameters()]) for m in toy.modules()]
        grads = [parameter.grad for parameter in toy.parameters()]
        return copy.deepcopy((toy.state_dict(), grads, modes, image, target, torch.get_rng_state()))

    before = state()
    THREATS[threat](objective="loss", steps=2, restarts=2)(toy, [image], [target])
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_each_image_has_its_own_seeded_perturbation():
    toy, attack = Toy(), attacks.pgd(steps=1, step_size=1)
    pairs = [sample(20, 24, image_id=1), sample(9, 31, image_id=2), sample(20, 24, image_id=3)]
    batch = attack(toy, *zip(*pairs, strict=True), seed=4)
    assert [each.shape for each in batch] == [image.shape for image, _ in pairs]
    assert torch.equal(batch[2], attack.run(toy, *pairs[2], seed=4).image)
    assert not torch.equal(batch[2], batch[0])
    assert not torch.equal(batch[2], attack.run(toy, *pairs[2], seed=5).image)


@pytest.mark.parametrize("stepper", STEPPERS)
@pytest.mark.parametrize("scale", [0.0, math.nan, math.inf])
def test_dead_gradients_are_counted_and_the_image_stays_finite(scale, stepper):
    result = attacks.pgd(eps=200, norm="l2", steps=3, stepper=stepper).run(Toy(scale), *sample())
    assert result.image.isfinite().all()
    assert result.checks["dead_gradients"] == 3


def test_a_gradient_that_underflows_in_float16_is_redone_in_float32():
    with torch.autocast("cpu", torch.float16):
        result = attacks.pgd(steps=1, random_start=False, keep="last").run(Toy(1e-12), *sample())
    assert (result.checks["dead_gradients"], result.checks["linf_levels"]) == (0, 8)


@pytest.mark.parametrize("eps", [1, 2.5, 40])
def test_rounding_stays_inside_the_budget(eps):
    image, target = sample()
    change = levels_changed(attacks.pgd(eps=eps).run(Toy(), image, target).image, image)
    assert change.abs().max() == math.floor(eps)
    change = levels_changed(attacks.pgd(eps=eps, norm="l2").run(Toy(), image, target).image, image)
    assert 0 < change.square().sum() <= eps**2


def test_a_breach_fails_even_if_the_projection_is_wrong():
    class Leaky(attacks.L2Ball):
        def quantize(self, variable, scene):
            return from_levels(to_levels(scene.colours + 3 * variable))

    with pytest.raises(attacks.BudgetError, match="levels long"):
        attacks.GradientAttack(threat=Leaky(1.0)).run(Toy(), *sample())


def test_a_masked_l2_step_spends_its_whole_length_inside_the_mask():
    mask = torch.zeros(20, 24, dtype=torch.bool)
    mask[5:9, 5:9] = True
    _, target = sample(perturbable_mask=mask)
    grey = from_levels(torch.full((3, 20, 24), 128))
    attack = attacks.pgd(
        eps=100, norm="l2", masked=True, steps=1, step_size=100, random_start=False
    )
    attacked = attack.run(Toy(), grey, target).image
    assert torch.equal(attacked[:, ~mask], grey[:, ~mask])
    assert levels_changed(attacked, grey).float().norm() > 97


def test_without_a_mask_the_objects_are_spared_and_an_empty_mask_is_counted():
    image, target = sample()
    attacked = attacks.mask(steps=1).run(Toy(), image, target).image
    assert torch.equal(attacked[:, 2:12, 2:12], image[:, 2:12, 2:12])
    assert not torch.equal(attacked, image)
    result = attacks.mask().run(Toy(), image, target | {"perturbable_mask": torch.zeros(20, 24)})
    assert torch.equal(result.image, image)
    assert result.checks["empty_mask"] == 1


@pytest.mark.parametrize(
    ("placement", "corners", "expected"),
    [
        ("center", None, (slice(5, 15), slice(7, 17))),
        ("objects", None, (slice(4, 9), slice(4, 9))),
        ("auto", [[-10, -10], [6, -10], [6, 4], [-10, 4]], (slice(0, 4), slice(0, 6))),
        ("auto", [[-50, -50], [90, -50], [90, 90], [-50, 90]], (slice(0, 20), slice(0, 24))),
    ],
)
def test_a_patch_covers_its_place_cut_to_the_image(placement, corners, expected):
    image, target = sample(**({} if corners is None else {"patch_corners": torch.tensor(corners)}))
    attack = attacks.patch(placement=placement, size=0.5, steps=0, keep="last")
    covered = torch.zeros(20, 24, dtype=torch.bool)
    covered[expected] = True
    assert torch.equal(
        levels_changed(attack.run(Toy(), image, target).image, image).any(dim=0), covered
    )


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_no_labels_at_all_is_defined(objective, detector, dataset):
    detector.model.roi_heads.score_thresh = 1.0
    attack = attacks.pgd(steps=1, objective=objective, labels="detections")
    change = 0 if objective == "hide" else 8  # there is nothing to hide
    assert attack.run(detector, *dataset[0]).checks["linf_levels"] == change


def test_memory_does_not_grow_with_the_steps():
    def most_tensors(steps):
        seen = []

        def count():
            is_last = len(seen) == steps - 1
            seen.append(
                sum(type(each) is torch.Tensor for each in gc.get_objects()) if is_last else 0
            )

        gc.collect()
        attacks.pgd(steps=steps, stepper="apgd").run(Toy(), *sample(), on_step=count)
        return seen[-1]

    assert most_tensors(200) <= most_tensors(2) + 4  # the best iterate may be another than the last


def test_weights_get_gradients_after_an_attack_under_autocast(detector, dataset):
    image, target = dataset[0]
    with torch.autocast("cpu", torch.bfloat16):
        attack = attacks.TrainingAttack(attacks.pgd(steps=1, labels="detections"))
        attacked = attack(detector, [image], [target], seed=0, step=1)
        loss = sum(detector(attacked, [target]).losses.values())
    loss.backward()
    assert all(parameter.grad is not None for parameter in detector.parameters())


def test_a_warm_up_scales_the_perturbation():
    image, target = sample()
    attack = attacks.TrainingAttack(attacks.noise(eps=8), warmup_steps=4)
    sizes = [
        (attack(Toy(), [image], [target], seed=0, step=s)[0] - image).abs().max() for s in (0, 2, 9)
    ]
    assert [round(size.item() * 255) for size in sizes] == [0, 4, 8]


def test_standard_stops_on_a_defeated_image_and_keeps_a_cap(detector, dataset):
    attack = attacks.standard(eps=64)
    assert attack.run(detector, *dataset[0]).checks["gradients"] < attack.needs.gradients / 2
    assert (
        attacks.standard(eps=1, max_gradients=7).run(detector, *dataset[0]).checks["gradients"] == 7
    )


def test_damage_counts_false_detections():
    far = [100.0, 100, 140, 140]
    cases = [found((B, 0.9)), found((B, 0.9), (far, 0.95)), found(), found((far, 0.95))]
    damages = [measure_damage(each, truth(B)) for each in cases]
    assert [each.total for each in damages] == sorted({each.total for each in damages})
    assert [each.defeated for each in damages] == [False, False, False, True]


def test_a_loose_box_is_more_damage_than_a_tight_one():
    box, loose = [0.0, 0, 40, 40], [0.0, 0, 40, 30]
    left = [measure_damage(found((each, 0.8)), truth(box)).surviving for each in (box, loose)]
    assert left == pytest.approx([0.8, 0.6])


class Fixed:
    """Offers the given `(box, logit)` pairs, whatever the image."""

    def __init__(self, *pairs):
        self.boxes, self.logits = (
            torch.tensor(column)[:, None] for column in zip(*pairs, strict=True)
        )

    def __call__(self, images):
        raise AssertionError("These objectives read only the candidates.")

    def candidates(self, images):
        return [Candidates(boxes=self.boxes, logits=self.logits)]


def test_outrank_follows_average_precision():
    box, loose, far = [0.0, 0, 40, 40], [0.0, 0, 40, 25], [100.0, 100, 140, 140]

    def value(*pairs):
        return attacks.Outrank()(Fixed(*pairs), None, truth(box)).item()

    unharmed = value((box, 4.0), (far, -4.0))
    assert value((loose, 4.0), (far, -4.0)) > unharmed + 0.2
    assert value((box, -1.0), (far, -4.0)) > unharmed + 0.2
    assert value((box, 4.0), (far, 8.0)) > unharmed + 0.2
    assert value((box, 4.0), (far, 8.0), (far, 7.0)) == value((box, 4.0), (far, 8.0))  # NMS


def test_outrank_has_a_gradient_once_the_objects_are_gone():
    detector = Fixed(([100.0, 100, 140, 140], -4.0))
    detector.logits.requires_grad_()
    attacks.Outrank()(detector, None, truth([0.0, 0, 40, 40])).backward()
    assert detector.logits.grad > 0


@pytest.mark.parametrize("objective", [attacks.Erode(), attacks.Flood()])
def test_erode_and_flood_count_what_map_counts(objective):
    box, loose, far = [0.0, 0, 40, 40], [0.0, 0, 40, 25], [100.0, 100, 140, 140]

    def value(*pairs):
        return objective(Fixed(*pairs), None, truth(box)).item()

    unharmed = value((box, 20.0), (far, -20.0))
    assert unharmed == pytest.approx(-1, abs=0.05)
    # An IoU of 0.625 passes three of the ten thresholds.
    assert value((loose, 20.0), (far, -20.0)) == pytest.approx(-0.3, abs=0.02)
    assert value((box, -20.0), (far, -20.0)) == pytest.approx(0, abs=0.001)
    with_false = value((box, 20.0), (far, 20.0))
    assert with_false - unharmed == pytest.approx(objective.false_weight, abs=0.001)
    assert value((box, 20.0), (far, 20.0), (far, 19.0)) == with_false  # NMS


def test_flood_raises_a_class_that_the_image_does_not_hold():
    detector = Fixed(([100.0, 100, 140, 140], 0.0))
    detector.boxes = detector.boxes.expand(-1, 5, -1)
    detector.logits = torch.tensor([[-3.0, -2, 1, 0, -1]], requires_grad=True)
    attacks.Flood()(detector, None, truth([0.0, 0, 40, 40])).backward()
    assert (detector.logits.grad[0] > 0).tolist() == [True, False, True, True, False]


def test_patch_serves_a_detector_without_candidates():
    with pytest.warns(UserWarning, match="follows its loss"):
        result = attacks.patch(steps=4).run(Toy(), *sample())
    assert max(result.progress[1:]) > result.progress[0]


def test_an_attack_of_ones_own_is_a_search_and_gets_the_checks():
    class Brighten(attacks.Attack):
        def __init__(self, levels):
            self.threat, self.levels = attacks.LinfBall(8 / 255), levels

        def search(self, detector, scene, stats):
            yield from detections_of(scene.image)
            return from_levels((scene.levels.long() + self.levels).clamp(max=255))

    assert Brighten(8).run(Toy(), *sample()).checks["linf_levels"] == 8
    with pytest.raises(attacks.BudgetError, match="moved by 9 levels"):
        Brighten(9).run(Toy(), *sample())


def test_an_objective_s_own_call_counts_in_any_batch():
    class Negated(attacks.Erode):
        def __call__(self, detector, image, target):
            return -super().__call__(detector, image, target)

    def attacked(objective, batch_size):
        attack = attacks.pgd(steps=2, objective=objective)
        images, targets = zip(picture(1), picture(2), strict=True)
        return torch.stack(attack(Tiny(), images, targets, batch_size=batch_size))

    assert torch.equal(attacked(Negated(), 2), attacked(Negated(), 1))
    assert not torch.equal(attacked(Negated(), 2), attacked(attacks.Erode(), 2))


@pytest.mark.parametrize("in_a_cascade", [False, True])
def test_each_image_gets_the_depth_budget_of_its_data(in_a_cascade):
    class SeesDepth(Toy):
        def forward(self, images, targets=None, *, detect=True):
            return super().forward([image[:3] + image[3:] for image in images])

    attack = attacks.pgd(eps=0, steps=2, depth_eps_m="data")
    if in_a_cascade:
        attack = attacks.Cascade([attack])
    colours, target = sample()
    image = torch.cat([colours, torch.full((1, 20, 24), 0.5)])
    for metres in (3, 0.5):
        checks = attack.run(SeesDepth(), image, target | {"depth_eps_m": metres}).checks
        assert checks["depth_m"] == pytest.approx(metres, abs=0.001)
    with pytest.raises(UserError, match="Give metres instead"):
        attack.run(SeesDepth(), image, target)


def test_boxes_are_judged():
    second, third, far = ([x + shift for x in B] for shift in (100, 200, 300))
    pred = found((B, 0.9), (second, 0.8, 2), (far, 0.7), (third, 0.2))
    verdicts = [(verdict, box) for verdict, box, _ in judge_boxes(pred, truth(B, second, third))]
    assert verdicts == [("found", B), ("mislabelled", second), ("invented", far), ("missed", third)]
