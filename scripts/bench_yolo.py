"""Set a YOLO in mart beside its own predictor, and attack it with a plain PGD on its own loss.

    python -m scripts.bench_yolo best.pt --root IMAGES --annotations FILE --limit 20

The pictures must need no resizing or padding, because the PGD shows them to the network as they
are. It stands in for ART's, whose wrapper fails on the losses of ultralytics 8.4.
"""

import argparse
import os
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert

import mart
from mart.boxes import learnable_target
from mart.data import CocoDetection
from mart.pixels import from_levels, to_levels
from mart.types import Target


@torch.no_grad()
def against_predictor(weights: str, detector: torch.nn.Module, data: CocoDetection) -> dict:
    """Give the largest differences between each of its detections and the nearest of ours."""
    from ultralytics import YOLO

    predictor, counts, gaps = YOLO(weights), np.zeros(2, int), []
    for index, (image, _) in enumerate(data):
        (ours,) = detector([image]).detections
        theirs = predictor(data.picture_path(index), conf=0.001, verbose=False)[0].boxes
        counts += len(ours["scores"]), len(theirs)
        distances = torch.cdist(theirs.xyxy, ours["boxes"], p=torch.inf)
        distances[theirs.cls[:, None] + 1 != ours["labels"]] = torch.inf
        pixels, nearest = distances.min(dim=1)
        gaps.append(torch.stack([pixels, (theirs.conf - ours["scores"][nearest]).abs()], dim=1))
    pixels, score = torch.cat(gaps).amax(dim=0).tolist()
    return {"detections, ours and its": counts.tolist(), "pixels": pixels, "score": score}


def plain_pgd(
    model: torch.nn.Module, eps: int, step: float, image: Tensor, target: Target
) -> Tensor:
    truth, extent = learnable_target(target, image), torch.tensor([*image.shape[:0:-1]] * 2)
    batch = {
        "batch_idx": torch.zeros(len(truth["labels"])),
        "cls": truth["labels"] - 1,
        "bboxes": box_convert(truth["boxes"], "xyxy", "cxcywh") / extent,
    }
    attacked = image.clone()
    for _ in range(40):
        loss = model.loss({"img": attacked.requires_grad_()[None], **batch})[0].sum()
        moved = attacked.detach() + step / 255 * torch.autograd.grad(loss, attacked)[0].sign()
        attacked = moved.clamp(image - eps / 255, image + eps / 255).clamp(0, 1)
    return from_levels(to_levels(attacked))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("--root", required=True)
    parser.add_argument("--annotations", required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--eps", type=int, default=2)
    parser.add_argument("--step-sizes", type=float, nargs="*", default=[0.25, 0.5, 1])
    options = parser.parse_args()
    os.environ["YOLO_OFFLINE"] = "true"
    detector = mart.load_detector(options.weights)
    data = CocoDetection(
        options.root, options.annotations, class_names=detector.class_names, limit=options.limit
    )
    print(against_predictor(options.weights, detector, data), flush=True)
    network = mart.load_detector(options.weights).network.requires_grad_(False)
    network.args = SimpleNamespace(**detector.gains)
    for step in options.step_sizes:
        attack = partial(plain_pgd, network, options.eps, step)
        figures = mart.evaluate(detector, [(attack(*pair), pair[1]) for pair in data]).metrics
        left = {key: figures[f"test_metrics/{key}"] for key in ("map", "map_50")}
        print({"step_size": step, **left}, flush=True)


if __name__ == "__main__":
    main()
