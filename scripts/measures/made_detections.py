"""Detections and their truth, for the benchmarks of the metric."""

import torch


def detections(images: int, classes: int, objects: int) -> list[tuple[dict, dict]]:
    """100 detections an image: one near each object, and the rest at random."""
    torch.manual_seed(0)
    pairs = []
    for _ in range(images):
        corners, sides = torch.rand(100, 2) * 500, 16 + torch.rand(100, 2) * 130
        boxes, labels = torch.cat([corners, corners + sides], 1), torch.randint(classes, (100,))
        scores = torch.rand(100) + 0.5 * (torch.arange(100) < objects)
        pred = {
            "boxes": boxes + torch.rand(100, 4) * 10 - 5,
            "scores": scores / 1.5,
            "labels": labels,
        }
        pairs.append((pred, {"boxes": boxes[:objects], "labels": labels[:objects]}))
    return pairs
