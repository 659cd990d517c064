"""Local gradient smoothing, the defence against patches."""

import math

import pytest
import torch

from mart import attacks
from mart.detectors import Defended, LocalGradientSmoothing
from mart.errors import UserError
from tests.helpers import results_of, run
from tests.tiny import Tiny, picture


def with_a_patch(height, width):
    """A smooth picture with noise in its last corner, which the regular windows may not reach."""
    generator = torch.Generator().manual_seed(height * width)
    colours = torch.linspace(0.4, 0.6, width).expand(3, height, width).double()
    colours += 0.01 * torch.rand(colours.shape, generator=generator)
    corner = colours[:, -9:, -9:]
    corner.copy_(torch.rand(corner.shape, generator=generator))
    return colours


def by_a_plain_loop(colours, strength=2.3, window=15, overlap=5, threshold=0.1):
    _, height, width = colours.shape
    magnitude = torch.zeros(height, width, dtype=colours.dtype)
    for y in range(height):
        for x in range(width):
            above, left = max(min(y, height - 2), 0), max(min(x, width - 2), 0)
            down = colours[:, min(above + 1, height - 1), x] - colours[:, above, x]
            across = colours[:, y, min(left + 1, width - 1)] - colours[:, y, left]
            magnitude[y, x] = math.hypot(*down.tolist(), *across.tolist())
    if magnitude.max() > magnitude.min():
        magnitude = (magnitude - magnitude.min()) / (magnitude.max() - magnitude.min())

    def starts(size):
        last = max(size - window, 0)
        return [*range(0, last, window - overlap), last]

    result = colours.clone()
    for top in starts(height):
        for left in starts(width):
            area = (..., slice(top, top + window), slice(left, left + window))
            if magnitude[area].mean() > threshold:
                result[area] = colours[area] * (1 - strength * magnitude[area]).clamp(0, 1)
    return result


@pytest.mark.parametrize("size", [(35, 45), (34, 43), (15, 16), (7, 40), (5, 4), (1, 20), (1, 1)])
@pytest.mark.parametrize(
    "settings", [{}, {"strength": 1, "window": 4, "overlap": 0, "threshold": 0.3}], ids=str
)
def test_it_agrees_with_a_plain_loop(size, settings):
    colours = with_a_patch(*size)
    expected = by_a_plain_loop(colours, **settings)
    torch.testing.assert_close(LocalGradientSmoothing(**settings)(colours), expected)


def test_it_darkens_a_patch_at_the_edge_and_leaves_the_rest():
    colours = with_a_patch(44, 54)
    smoothed = LocalGradientSmoothing()(colours)
    assert smoothed[:, -4:, -4:].mean() < 0.2 * colours[:, -4:, -4:].mean()
    assert smoothed[:, :20].equal(colours[:, :20])


def test_its_gradient_is_true_and_is_the_one_that_attacks_get():
    colours = with_a_patch(12, 13).requires_grad_()
    assert torch.autograd.gradcheck(LocalGradientSmoothing(window=4, overlap=1), colours)
    for size in (24, 32), (200, 300):
        found = Defended(Tiny(), LocalGradientSmoothing()).examine(torch.zeros(3, *size))
        assert found == {"name": "LocalGradientSmoothing", "gradient": "true", "random": False}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("has_patch", [False, True])
def test_flat_areas_have_a_finite_gradient(dtype, has_patch):
    colours = torch.full((3, 30, 30), 0.5)
    if has_patch:
        colours[:, -9:, -9:] = with_a_patch(9, 9)
    colours = colours.to(dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        smoothed = LocalGradientSmoothing()(colours)
    smoothed.sum().backward()
    assert smoothed.dtype == dtype
    assert colours.grad.isfinite().all()
    assert (colours.grad[:, :5, :5] == 1).all()


@pytest.mark.parametrize(
    "settings",
    [{"strength": -1}, {"window": 0}, {"window": 2.5}, {"overlap": 15}, {"threshold": 2}],
)
def test_a_bad_setting_is_named(settings):
    ((key, value),) = settings.items()
    with pytest.raises(UserError, match=f"{key}={value} must"):
        LocalGradientSmoothing(**settings)


def test_an_attack_gets_through_it():
    defended = Defended(Tiny(), LocalGradientSmoothing(strength=0.2))
    attack = attacks.pgd(eps=24, objective="hide", keep="last", random_start=False)
    result = attack.run(defended, *picture(0))
    assert result.checks["dead_gradients"] == 0
    assert result.progress[-1] > result.progress[0] / 4


@pytest.mark.slow
def test_the_command_puts_it_in_front(tmp_path, evaluate, on_val_images):
    run(tmp_path, *evaluate, *on_val_images(2), "defense=lgs", "attack=fgsm")
    (defense,) = results_of(tmp_path)["probe"]["defenses"]
    assert (defense["name"], defense["gradient"]) == ("LocalGradientSmoothing", "true")
