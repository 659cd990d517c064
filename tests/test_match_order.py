"""An image's matches belong to the right detections, in whatever order a detector gives those."""

from itertools import permutations

import torch

from mart.metrics.matches import UNMATCHED, match_image


def test_each_detection_keeps_its_match_in_every_order():
    boxes = torch.tensor([[left, 0.0, left + 10, 10] for left in (0, 20, 40)])
    labels, scores = torch.tensor([1, 1, 1]), torch.tensor([0.9, 0.8, 0.7])
    target, expected = {"boxes": boxes[:2], "labels": labels[:2]}, [0, 1, UNMATCHED]
    for order in map(list, permutations(range(3))):
        detections = {"boxes": boxes[order], "scores": scores[order], "labels": labels}
        assert match_image(detections, target)[:, 0].tolist() == [expected[at] for at in order]
