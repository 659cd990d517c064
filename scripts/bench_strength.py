"""Compare `standard` and `patch` with ART's attacks, at equal gradient evaluations.

    python -m scripts.bench_strength --root IMAGES --annotations FILE --eps 8 RUN [RUN ...]

Each RUN is a finished run of a Faster R-CNN. Both sides get its weights, the same images and the
same budget, and are scored on 8-bit images by the same code. ART's row is the best of several step
sizes on the scored images themselves, which favours it.
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from art.attacks.evasion import AdversarialPatchPyTorch, ProjectedGradientDescent
from art.estimators.object_detection import PyTorchFasterRCNN
from torch import Tensor

from mart import attacks, detectors
from mart.boxes import learnable_target
from mart.checkpoints import load_checkpoint
from mart.data import CocoDetection
from mart.files import write_json
from mart.metrics import MeanAveragePrecision
from mart.pixels import from_levels, to_levels
from mart.types import Target

Attacker = Callable[[Tensor, Target], Tensor]
BUILDERS = {
    "small_faster_rcnn": detectors.small_faster_rcnn,
    "torchvision_faster_rcnn": detectors.faster_rcnn,
}


def art_inputs(model: torch.nn.Module, image: Tensor, target: Target) -> tuple:
    estimator = PyTorchFasterRCNN(
        model=model, input_shape=tuple(image.shape), clip_values=(0, 1), device_type="cpu"
    )
    truth = {key: value.numpy() for key, value in learnable_target(target, image).items()}
    return estimator, image[None].numpy(), [truth | {"scores": np.ones(len(truth["labels"]))}]


def art_pgd(
    model: torch.nn.Module, eps: int, steps: int, step: float, image: Tensor, target: Target
) -> Tensor:
    estimator, pixels, truth = art_inputs(model, image, target)
    attack = ProjectedGradientDescent(
        estimator, eps=eps / 255, eps_step=step / 255, max_iter=steps, verbose=False
    )
    attacked = to_levels(torch.from_numpy(attack.generate(pixels, truth)[0]))
    if (attacked.int() - to_levels(image)).abs().max() > eps:
        raise RuntimeError("ART left its budget.")
    return from_levels(attacked)


def art_patch(
    model: torch.nn.Module, size: float, steps: int, step: float, image: Tensor, target: Target
) -> Tensor:
    estimator, pixels, truth = art_inputs(model, image, target)
    place = attacks.Patch(placement="center", size=size).places(attacks.Scene(image, target))
    (left, top), _, (right, _), _ = place[0].int().tolist()
    attack = AdversarialPatchPyTorch(
        estimator,
        rotation_max=0.0,
        learning_rate=step / 255,
        max_iter=steps,
        patch_shape=(3, right - left, right - left),
        patch_location=(left, top),
        patch_type="square",
        targeted=False,
        verbose=False,
    )
    attack.generate(pixels, truth)
    attacked = to_levels(torch.from_numpy(attack.apply_patch(pixels, scale=1.0)[0]))
    changed = (attacked != to_levels(image)).any(dim=0)
    inside = changed[top : top + right - left, left:right]
    if min(inside.float().mean(), inside.sum() / changed.sum()) < 0.95:
        raise RuntimeError("ART's patch is not where ours is.")
    return from_levels(attacked)


def rows_of(run: Path, options: argparse.Namespace) -> Iterator[dict[str, object]]:
    checkpoint = load_checkpoint(run / "checkpoints" / "last.ckpt")
    names = checkpoint.class_names
    build = partial(BUILDERS[checkpoint.architecture], num_classes=len(names) + 1)
    detector = build(**checkpoint.model_settings)
    detector.model.load_state_dict(checkpoint.state_dict)
    stock = copy.deepcopy(detector.model).requires_grad_(False)
    dataset = CocoDetection(options.root, options.annotations, class_names=names)
    spread = np.linspace(0, len(dataset), options.images, endpoint=False, dtype=int).tolist()
    samples = [dataset[index] for index in spread]

    def score(attacker: Attacker) -> dict[str, float]:
        metric = MeanAveragePrecision()
        torch.manual_seed(0)
        for image, target in samples:
            metric.update(detector([attacker(image, target)]).detections, [target])
        return {key: metric.compute()[key].item() for key in ("map", "map_50")}

    def ours(attack: attacks.Attack) -> dict[str, float]:
        return score(lambda image, target: attack.run(detector, image, target).image)

    def best_of(attacker: Callable[..., Tensor], step_sizes: list[float]) -> dict[str, object]:
        tried = [score(partial(attacker, step)) | {"step_size": step} for step in step_sizes]
        return {**min(tried, key=lambda each: each["map"]), "tried": tried}

    yield {"run": run.name, "attack": "clean", "mart": score(lambda image, _: image)}
    eps, size = options.eps, options.patch_size
    for steps in options.gradients:
        contests = {
            f"L-inf eps {eps}": {
                "mart": partial(ours, attacks.standard(eps=eps, max_gradients=steps)),
                "art": partial(
                    best_of, partial(art_pgd, stock, eps, steps), [eps / 8, eps / 4, eps / 2, eps]
                ),
            },
            f"patch {size}": {
                "mart": partial(ours, attacks.patch(placement="center", size=size, steps=steps)),
                "art": partial(best_of, partial(art_patch, stock, size, steps), [32, 96, 255]),
            },
        }
        for threat, sides in contests.items():
            row = {"run": run.name, "gradients": steps, "attack": threat}
            yield row | {side: sides[side]() for side in options.sides}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--root", required=True)
    parser.add_argument("--annotations", required=True)
    parser.add_argument("--images", type=int, default=10, help="this many, evenly spread")
    parser.add_argument("--eps", type=int, default=8)
    parser.add_argument("--patch-size", type=float, default=0.25)
    parser.add_argument("--gradients", type=int, nargs="+", default=[10, 40])
    parser.add_argument("--sides", nargs="+", choices=["mart", "art"], default=["mart", "art"])
    parser.add_argument("--output", type=Path, default=Path("logs/bench/strength.json"))
    options = parser.parse_args()
    rows = []
    for run in options.runs:
        for row in rows_of(run, options):
            print(row, flush=True)
            rows.append(row)
            write_json(options.output, rows, indent=2)


if __name__ == "__main__":
    main()
