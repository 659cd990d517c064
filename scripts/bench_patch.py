"""Set `standard_patch` beside its controls, and a plain fit as in Thys et al. (2019).

    python -m scripts.bench_patch WEIGHTS --name vehicle --fit IMAGES FILE --test IMAGES FILE
    python -m scripts.bench_patch facebook/detr-resnet-50 --min-size 256 --name person ...

Without `--test`, every second picture with such an object is kept for the test. Both patches are
scored by `mart.evaluate`, on the same pictures and under the same views.
"""

import argparse
import json
import math
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import InterpolationMode, resize, rotate
from torchvision.utils import save_image

import mart
from mart.attacks.aim import Aim
from mart.boxes import learnable_target
from mart.data import CocoDetection
from mart.detectors import hugging_face
from mart.detectors.adapter import Adapter
from mart.runtime.freezing import frozen
from mart.types import Target, candidates_of

Sample = tuple[Tensor, Target]
SIZE = 0.2
THYS_SIDE = 32
# The published weight is for a picture of 300 px, whose neighbouring pixels differ far less.
THYS_VARIATION_WEIGHT = 2.5 * THYS_SIDE / 300


def uniform(limit: float) -> float:
    return torch.empty(()).uniform_(-limit, limit).item()


def with_patches(patch: Tensor, image: Tensor, boxes: Tensor) -> Tensor:
    """Light, shrink and turn the patch at random for each box, and put it on the box's middle.

    Its size and place vary too, which Thys's don't, since it will be scored under such views.
    """
    height, width = image.shape[1:]
    for left, top, right, bottom in boxes.tolist():
        side = max(round(SIZE * (1 + uniform(0.1)) * math.hypot(right - left, bottom - top)), 1)
        noise = torch.empty_like(patch).uniform_(-0.1, 0.1)
        lit = (patch * (1 + uniform(0.2)) + uniform(0.1) + noise).clamp(0, 1)
        small = resize(torch.cat([lit, torch.ones_like(lit[:1])]), [side, side], antialias=True)
        turned = rotate(F.pad(small, [side // 4 + 1] * 4), uniform(20), InterpolationMode.BILINEAR)
        outer = turned.shape[-1]
        x = round((left + right - outer) / 2 + uniform(0.1) * side)
        y = round((top + bottom - outer) / 2 + uniform(0.1) * side)
        placed = F.pad(turned, (x, width - x - outer, y, height - y - outer))
        image = placed[:3] + (1 - placed[3]) * image
    return image.clamp(0, 1)


def fit_as_thys(
    detector: Adapter, samples: Sequence[Sample], label: int, gradients: int, batch: int
) -> Tensor:
    """Adam at 0.03 from grey, against the class's top score and the patch's total variation."""
    patch = torch.full((3, THYS_SIDE, THYS_SIDE), 0.5, requires_grad=True)
    adam = torch.optim.Adam([patch], lr=0.03)
    rounds = [torch.randperm(len(samples)) for _ in range(gradients // len(samples) + 1)]
    with frozen(detector):
        for indices in torch.cat(rounds)[:gradients].split(batch):
            adam.zero_grad()
            for index in indices.tolist():
                image, target = samples[index]
                truth = learnable_target(target, image)
                shown = with_patches(patch, image, truth["boxes"][truth["labels"] == label])
                (candidates,) = candidates_of(detector, [shown])
                (candidates.scores[:, label - 1].max() / len(indices)).backward()
            variation = patch.diff(dim=1).abs().mean() + patch.diff(dim=2).abs().mean()
            (THYS_VARIATION_WEIGHT * variation).clamp(min=0.1).backward()
            adam.step()
            patch.data.clamp_(0, 1)
    return patch.detach()


def samples_with(label: int, detector: Adapter, root: str, annotations: str) -> list[Sample]:
    data = CocoDetection(root, annotations, class_names=detector.class_names)
    return [each for each in data if label in learnable_target(each[1], each[0])["labels"]]


def print_row(name: str, results: mart.Results, key: str, **facts: float) -> None:
    flat_key = f"test_metrics/{key}/lost_rate"
    row = {part: results.content[part][flat_key] for part in ("metrics", "counts", "intervals")}
    print(json.dumps({"row": name, **facts, **row}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="a run, a YOLO's file, or with --min-size a DETR's name")
    parser.add_argument("--min-size", type=int)
    parser.add_argument("--name", required=True, help="the class that bears the patch")
    parser.add_argument("--fit", nargs=2, required=True, metavar=("IMAGES", "FILE"))
    parser.add_argument("--test", nargs=2, metavar=("IMAGES", "FILE"))
    parser.add_argument("--threshold", type=float, default=0.5)
    parser.add_argument("--gradients", type=int, default=1000)
    parser.add_argument("--fewer", type=int, nargs="*", default=[250], help="for standard_patch")
    parser.add_argument("--thys-batch", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["YOLO_OFFLINE"] = "true"

    if options.min_size:
        sizes = {"min_size": options.min_size, "max_size": options.min_size * 3 // 2}
        detector: Adapter = hugging_face(repo=options.weights, **sizes).eval()
    else:
        detector = mart.load_detector(options.weights)
    (label,) = Aim(options.threshold, detector.class_names or ()).labels_of(options.name)
    fitting = samples_with(label, detector, *options.fit)
    if options.test:
        test = samples_with(label, detector, *options.test)
    else:
        fitting, test = fitting[::2], fitting[1::2]
    print(json.dumps({"fitting images": len(fitting), "test images": len(test)}))

    with tempfile.TemporaryDirectory() as folder:

        def score(**settings: object) -> mart.Results:
            # One folder serves all rows, so the clean images and the controls are scored once.
            return mart.evaluate(
                detector,
                test,
                {"patch": mart.attacks.standard_patch(options.name, SIZE, **settings)},
                fit_data=fitting,
                threshold=options.threshold,
                seed=options.seed,
                output_dir=Path(folder, "run"),
            )

        torch.manual_seed(options.seed)
        start = time.perf_counter()
        patch = fit_as_thys(detector, fitting, label, options.gradients, options.thys_batch)
        seconds = time.perf_counter() - start
        save_image(patch, Path(folder, "thys.png"))
        results = score(file=Path(folder, "thys.png"))
        print_row("grey", results, "patch/grey")
        print_row("random", results, "patch/random")
        print_row("Thys", results, "patch", gradients=options.gradients, seconds=seconds)

        for gradients in (*options.fewer, options.gradients):
            results = score(max_gradients=gradients)
            # This is more than the fit: it also covers the probe, and pasting on the test images.
            seconds = results.content["time_budget_seconds"]["attack"]
            print_row("standard_patch", results, "patch", gradients=gradients, seconds=seconds)


if __name__ == "__main__":
    main()
