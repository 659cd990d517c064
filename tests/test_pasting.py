"""`paste` shows a picture as a camera would, and `verify_inside` knows the pixels it may reach."""

import pytest
import torch
import torch.nn.functional as F

from mart.attacks.scene import Scene
from mart.attacks.threats.base import BudgetError
from mart.attacks.threats.patches import jitter, paste, verify_inside

NOTHING = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long()}
BLACK = torch.zeros(3, 40, 48)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def square(left, top, side):
    return (torch.tensor([[0.0, 0], [1, 0], [1, 1], [0, 1]]) * side + torch.tensor([left, top]))[
        None
    ]


def turned(places):
    return jitter(places, shift=torch.full((len(places), 2), 3.0), scale=0.3, degrees=180)


def test_a_picture_at_its_own_resolution_is_copied():
    picture = torch.randint(256, (3, 9, 9))
    pasted = (paste(picture / 255, BLACK, square(5, 7, 9)) * 255).round()
    assert torch.equal(pasted, F.pad(picture, (5, 34, 7, 24)).float())


@pytest.mark.parametrize(
    ("resolution", "error"), [(14, 1e-5), (56, 1e-5), (64, 0.02), (700, 0.002)]
)
def test_each_pixel_is_the_mean_of_the_picture_over_its_area(resolution, error):
    picture = torch.rand(3, resolution, resolution)
    finer = picture.repeat_interleave(7, dim=1).repeat_interleave(7, dim=2)
    pasted = paste(picture, BLACK, square(5, 7, 7))
    assert (pasted[:, 7:14, 5:12] - F.avg_pool2d(finer, resolution)).abs().max() < error


def test_a_pixel_on_the_rim_is_blended_by_its_coverage():
    pasted = paste(torch.ones(3, 2, 2), BLACK + 0.2, square(1.25, 1.5, 2))
    covered = torch.outer(torch.tensor([0, 0.5, 1, 0.5, 0]), torch.tensor([0, 0.75, 1, 0.25, 0]))
    torch.testing.assert_close(pasted[0, :5, :5], 0.2 + 0.8 * covered)


@pytest.mark.parametrize("resolution", [1, 8, 64])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_turned_place_gets_as_much_light_as_it_has_area(resolution, mirrored):
    for _ in range(10):
        place = turned(square(18, 14, 9))
        area = (place[0, 0] - place[0, 1]).square().sum().item()
        place = place.flip(1) if mirrored else place
        light = paste(torch.ones(3, resolution, resolution), BLACK, place)[0].sum()
        assert light.item() == pytest.approx(area, rel=0.02)


def test_every_pixel_of_the_picture_gets_a_like_share_of_the_gradient():
    picture = torch.rand(3, 64, 64, requires_grad=True)
    paste(picture, BLACK, turned(square(18, 14, 7))).sum().backward()
    assert picture.grad.max() < 2 * picture.grad.min()


def test_a_place_far_larger_than_the_image_or_off_it_needs_no_more_than_the_image():
    picture = torch.full((3, 4, 4), 0.5)
    torch.testing.assert_close(paste(picture, BLACK, square(-5e4, -5e4, 1e5)), BLACK + 0.5)
    for places in square(100, 100, 9), square(5, 5, 0), torch.zeros(0, 4, 2):
        assert torch.equal(paste(picture, BLACK, places), BLACK)


@pytest.mark.parametrize("resolution", [2, 64])
def test_what_is_pasted_lies_inside(resolution):
    for _ in range(30):
        places = turned(torch.cat([square(-2, -2, 7), square(20, 15, 3), square(35, 25, 15)]))
        places += torch.rand(places.shape) / 2  # in perspective
        pasted = paste(torch.ones(3, resolution, resolution), BLACK, places)
        verify_inside(pasted, Scene(BLACK, NOTHING), places)


def test_one_level_in_a_pixel_that_no_place_reaches_is_refused():
    diamond = torch.tensor([[[10.0, 5], [15, 10], [10, 15], [5, 10]]])
    for places, row, column in (square(5, 7, 9), 7, 14), (diamond, 6, 7), (diamond[:0], 9, 9):
        attacked = paste(torch.ones(3, 4, 4), BLACK, places)
        attacked[0, row, column] = 1 / 255
        with pytest.raises(BudgetError, match="1 pixels changed outside"):
            verify_inside(attacked, Scene(BLACK, NOTHING), places)
