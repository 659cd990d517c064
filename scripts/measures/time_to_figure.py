"""How much sooner `standard` reaches the `map` and `map_50` that ART's best 40-step PGD leaves.

    python -m scripts.measures.time_to_figure RUN CROPS --eps 2 --art-step 0.5 --output art
    python -m scripts.measures.time_to_figure RUN CROPS --eps 2 --against art ...

The first command runs ART with one step size. The second takes the folders of such commands, and
raises the `max_gradients` of `standard` until it does as much harm as the best of them.
"""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import mart
from mart.boxes import learnable_target
from mart.data import CocoDetection
from mart.detectors.adapter import Adapter
from mart.metrics import MeanAveragePrecision
from mart.pixels import from_levels, to_levels
from mart.types import Target
from scripts.measures.output import Figures, parser_with_output, read_figures, write_figures
from scripts.measures.steps import as_stock

Sample = tuple[Tensor, Target]
ART_STEPS = 40
CAPS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 18, 24)
TURNS = 3  # of `standard` at the cap that is enough
KEYS = ("map", "map_50")


def art_pgd(model: torch.nn.Module, sample: Sample, eps: int, step: float, steps: int) -> Tensor:
    """The Adversarial Robustness Toolbox's attack on one image. `eps` and `step` count levels."""
    from art.attacks.evasion import ProjectedGradientDescent
    from art.estimators.object_detection import PyTorchFasterRCNN

    image, target = sample
    estimator = PyTorchFasterRCNN(model, tuple(image.shape), clip_values=(0, 1), device_type="cpu")
    truth = {key: value.numpy() for key, value in learnable_target(target, image).items()}
    truth["scores"] = np.ones(len(truth["labels"]))
    attack = ProjectedGradientDescent(
        estimator, eps=eps / 255, eps_step=step / 255, max_iter=steps, verbose=False
    )
    attacked = to_levels(torch.from_numpy(attack.generate(image[None].numpy(), [truth])[0]))
    if (attacked.int() - to_levels(image)).abs().max() > eps:
        raise RuntimeError("ART left its budget.")
    return from_levels(attacked)


@torch.no_grad()
def scored(detector: Adapter, images: Sequence[Tensor], samples: Sequence[Sample]) -> Figures:
    metric = MeanAveragePrecision()
    for image, (_, target) in zip(images, samples, strict=True):
        metric.update(detector([image]).detections, [target])
    figures = metric.compute()
    return {key: figures[key].item() for key in KEYS}


def by_art(
    detector: Adapter, samples: Sequence[Sample], eps: int, step: float, steps: int = ART_STEPS
) -> Figures:
    """The whole call also scores the clean and the attacked pictures, as `mart.evaluate` does."""
    model = as_stock(detector)
    art_pgd(model, samples[0], eps, step, steps=1)  # to warm up
    torch.manual_seed(0)
    start = time.perf_counter()
    attacked = [art_pgd(model, sample, eps, step, steps) for sample in samples]
    attack_seconds = time.perf_counter() - start
    clean = scored(detector.eval(), [image for image, _ in samples], samples)
    left = scored(detector, attacked, samples)
    whole_seconds = time.perf_counter() - start
    return {"step": step, "clean": clean, **left} | times(attack_seconds, whole_seconds)


def by_standard(detector: Adapter, samples: Sequence[Sample], eps: int, cap: int) -> Figures:
    """The attack's time has all that it asks of the detector, its probe and its checks too."""
    standard = mart.attacks.standard(eps=eps, max_gradients=cap)
    start = time.perf_counter()
    results = mart.evaluate(detector, samples, {"standard": standard})
    whole_seconds = time.perf_counter() - start
    left = {key: results.metrics[f"test_metrics/standard/{key}"] for key in KEYS}
    attack_seconds = results.content["time_budget_seconds"]["attack"]
    return {"max_gradients": cap, **left} | times(attack_seconds, whole_seconds)


def times(attack_seconds: float, whole_seconds: float) -> Figures:
    return {"attack_seconds": attack_seconds, "whole_seconds": whole_seconds}


def median_times(turns: Sequence[Figures]) -> Figures:
    return times(
        statistics.median(turn["attack_seconds"] for turn in turns),
        statistics.median(turn["whole_seconds"] for turn in turns),
    )


def race(detector: Adapter, samples: Sequence[Sample], eps: int, art: Sequence[Figures]) -> Figures:
    """The times are of one attack on all the pictures, so neither search for a setting counts."""
    goal, tried = min(art, key=lambda turn: turn["map"]), []
    by_standard(detector, samples[:1], eps, cap=1)  # to warm up
    for cap in CAPS:
        tried.append(by_standard(detector, samples, eps, cap))
        print(tried[-1], flush=True)
        reached = all(tried[-1][key] <= goal[key] for key in KEYS)
        if reached:
            break
    turns = tried[-1:]
    if reached:
        turns += [by_standard(detector, samples, eps, cap) for _ in range(TURNS - 1)]
    return {
        "reached": reached,
        "art_steps": [turn["step"] for turn in art],
        "art": {key: goal[key] for key in ("step", *KEYS)} | median_times(art),
        "standard": tried[-1] | median_times(turns),
        "tried": tried,
    }


def main(arguments: list[str] | None = None) -> None:
    parser = parser_with_output(__doc__)
    parser.add_argument("run", type=Path, help="a finished run of a Faster R-CNN")
    parser.add_argument("crops", type=Path, help="a folder of pictures, with annotations.json")
    parser.add_argument("--limit", type=int, help="the number of pictures")
    parser.add_argument("--eps", type=int, required=True)
    side = parser.add_mutually_exclusive_group(required=True)
    side.add_argument("--art-step", type=float, help="in levels")
    side.add_argument("--against", type=Path, nargs="+", metavar="FOLDER")
    options = parser.parse_args(arguments)

    detector, crops = mart.load_detector(options.run), options.crops
    samples = list(CocoDetection(crops, crops / "annotations.json", limit=options.limit))
    if options.against:
        art = [read_figures(folder) for folder in options.against]
        figures = race(detector, samples, options.eps, art)
    else:
        figures = by_art(detector, samples, options.eps, options.art_step)
    write_figures(options.output, {"pictures": len(samples), "eps": options.eps, **figures})


if __name__ == "__main__":
    main()
