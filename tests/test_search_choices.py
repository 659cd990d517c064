"""Where a search starts, and when it stops."""

import torch

from mart import attacks
from mart.attacks.search.best_iterate import BestIterate
from tests.tiny import Tiny, picture


def test_restarts_begin_at_random_even_if_the_first_run_does_not():
    starts = []

    class Watched(Tiny):
        def candidates(self, images):
            starts.extend(image.detach() for image in images if image.requires_grad)
            return super().candidates(images)

    image, target = picture(1)
    attacks.pgd(steps=1, restarts=3, random_start=False).run(Watched(), image, target)
    first, second, third = starts
    torch.testing.assert_close(first, image)
    assert not torch.allclose(second, image)
    assert not torch.allclose(third, second)


def test_a_random_detector_is_defeated_only_if_every_sample_is():
    image, target = picture(1)
    right = {"boxes": target["boxes"], "labels": target["labels"], "scores": torch.ones(2)}
    wrong = right | {"labels": target["labels"].flip(0)}

    def is_defeated(*samples):
        best_iterate = BestIterate(target, sampling_seed=0)
        best_iterate.offer(image, samples)
        return best_iterate.best.defeated

    assert is_defeated(wrong, wrong)
    assert not is_defeated(wrong, right)
    assert not is_defeated(right, wrong)
