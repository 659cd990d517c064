"""`standard` reads only those of a Faster R-CNN's proposals that can matter."""

import pytest
import torch
from torchvision.ops import box_iou

from mart.attacks.probe.bpda import WithBPDA
from mart.detectors import small_faster_rcnn
from mart.types import candidates_near_objects

# The model doubles this picture's size, and the object lies far from its origin.
IMAGE = torch.rand(3, 64, 80, generator=torch.Generator().manual_seed(0))
TARGET = {"boxes": torch.tensor([[55.0, 40, 71, 56]]), "labels": torch.tensor([1])}
NO_OBJECTS = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}


def built(fast_paths=True):
    """Its box head leaves each proposal where it is."""
    torch.manual_seed(0)
    detector = small_faster_rcnn(num_classes=2, min_size=128, fast_paths=fast_paths).eval()
    detector.model.rpn._post_nms_top_n["testing"] = 1000
    for weight in detector.model.roi_heads.box_predictor.bbox_pred.parameters():
        weight.data.zero_()
    return detector


@pytest.mark.parametrize("fast_paths", [True, False])
@torch.no_grad()
def test_the_likeliest_and_the_best_fitting_are_read(fast_paths):
    detector = built(fast_paths)
    (every,) = detector.candidates([IMAGE])
    near, alone = candidates_near_objects(detector, [IMAGE] * 2, [TARGET, NO_OBJECTS])
    likeliest = len(alone.logits)
    assert likeliest < len(near.logits) < len(every.logits) / 2
    torch.testing.assert_close(alone.logits, every.logits[:likeliest], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(near.logits[:likeliest], alone.logits, atol=1e-4, rtol=1e-3)

    def best_fits(candidates):
        return box_iou(candidates.boxes[likeliest:, 0], TARGET["boxes"])[:, 0].topk(5).values

    assert best_fits(every).min() > 0
    torch.testing.assert_close(best_fits(near), best_fits(every), atol=1e-3, rtol=0)


@pytest.mark.parametrize("place", ["", "model"])
@torch.no_grad()
def test_all_are_read_where_the_objects_may_have_moved(place):
    detector = built()
    hooked = detector.get_submodule(place)
    hooked.register_forward_pre_hook(lambda _, given: ([each.flip(2) for each in given[0]],))
    (found,) = candidates_near_objects(detector, [IMAGE], [TARGET])
    assert len(found.logits) == len(detector.candidates([IMAGE])[0].logits)


@torch.no_grad()
def test_a_wrapper_that_hands_on_every_name_is_not_skipped():
    detector = built()
    (found,) = candidates_near_objects(WithBPDA(detector, False, 4), [IMAGE], [TARGET])
    torch.testing.assert_close(4 * found.logits, detector.candidates([IMAGE])[0].logits)


@torch.no_grad()
def test_a_pass_searches_the_model_for_alterations_only_once(monkeypatch):
    detector, searches = built(), []
    monkeypatch.setattr(detector, "alterations", lambda: searches.append(1) or [])
    candidates_near_objects(detector, [IMAGE], [TARGET])
    assert len(searches) == 1
