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

import torch
from torch import Tensor

from mart import attacks
from mart.storage.files import write_json
from mart.types import Target
from scripts.art_attacks import art_patch, art_pgd
from scripts.trained import figures_of, trained_detector_and_samples

Attacker = Callable[[Tensor, Target], Tensor]


def rows_of(run: Path, options: argparse.Namespace) -> Iterator[dict[str, object]]:
    detector, samples = trained_detector_and_samples(
        run, options.root, options.annotations, options.images
    )
    stock = copy.deepcopy(detector.model).requires_grad_(False)

    def score(attacker: Attacker) -> dict[str, float]:
        torch.manual_seed(0)
        return figures_of(detector, [attacker(*sample) for sample in samples], samples)

    def ours(attack: attacks.Attack) -> dict[str, float]:
        return score(lambda image, target: attack.run(detector, image, target).image)

    def best_of(attacker: Callable[..., Tensor], step_sizes: list[float]) -> dict[str, object]:
        tried = [score(partial(attacker, step)) | {"step_size": step} for step in step_sizes]
        return {**min(tried, key=lambda each: each["map"]), "tried": tried}

    yield {"run": run.name, "attack": "clean", "mart": score(lambda image, _: image)}
    eps, size = options.eps, options.patch_size
    for steps in options.gradients:
        comparisons = {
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
        for threat, sides in comparisons.items():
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
