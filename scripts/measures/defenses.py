"""Set `standard`, told nothing but `eps`, against an attack written for each defence.

    python -m scripts.measures.defenses RUN CROPS jpeg --eps 2

RUN holds a Faster R-CNN. A written attack knows its defence: it takes its gradients from a twin of
the defended detector that hides nothing, and averages them over fresh draws where that is random.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import mart
from mart import attacks
from mart.attacks.base import Attack, AttackStats, Needs
from mart.attacks.scene import Scene
from mart.attacks.search.requests import Search, gradients_from
from mart.data import CocoDetection
from mart.detectors import BitDepth, Blur, Defended, Jpeg, Median, Noise, RandomResize
from mart.detectors.adapter import Adapter
from mart.types import Detector
from scripts.measures.output import Figures, parser_with_output, write_figures

STEPS, DRAWS = 20, 3


@dataclass
class Case:
    defended: Detector
    twin: Detector
    random: bool = False


class Written(Attack):
    def __init__(self, case: Case, eps: float) -> None:
        self._case = case
        self._attack = attacks.pgd(
            eps=eps,
            objective="erode",
            stepper="annealed",
            steps=STEPS,
            draws=DRAWS if case.random else 1,
            random_start=False,
            keep="last" if case.random else "damage",
        )
        self.threat = self._attack.threat

    @property
    def needs(self) -> Needs:
        return Needs(gradients=self._attack.needs.gradients)

    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        scene.is_random = self._case.random
        return gradients_from(self._case.twin, self._attack.search(detector, scene, stats))


class BeforeBackbone(nn.Module):
    """A defence as users build it into their model, where nothing declares it."""

    def __init__(self, backbone: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.backbone, self.change = backbone, change

    def forward(self, pixels: Tensor) -> Any:
        return self.backbone(self.change(pixels))


def _coarse(pixels: Tensor) -> Tensor:
    """Round the normalised colours to about 4 levels, outside torch."""
    return torch.from_numpy(np.round(pixels.detach().cpu().numpy() * 14) / 14).to(pixels)


def cases(plain: Adapter) -> dict[str, Case]:
    def behind(*layers: tuple[Any, str], random: bool = False) -> Case:
        defended = twin = plain
        for transform, gradient in reversed(layers):
            defended, twin = Defended(defended, transform), Defended(twin, transform, gradient)
        return Case(defended, twin, random)

    def inside(change: Callable[[Tensor], Tensor]) -> Adapter:
        model = copy.deepcopy(plain.network)
        model.backbone = BeforeBackbone(model.backbone, change)
        return mart.as_detector(model, class_names=plain.class_names)

    saturated = copy.deepcopy(plain)
    for weight in saturated.network.roi_heads.box_predictor.cls_score.parameters():
        weight.data *= 30
    return {
        "blur": behind((Blur(1), "true")),
        "median": behind((Median(3), "true")),
        "jpeg": behind((Jpeg(75), "straight_through")),
        "bit_depth": behind((BitDepth(5), "straight_through")),
        "detach_inside": Case(inside(Tensor.detach), plain),
        "numpy_inside": Case(inside(_coarse), inside(lambda x: x + (_coarse(x) - x).detach())),
        "saturated_logits": Case(saturated, plain),
        "noise": behind((Noise(8), "true"), random=True),
        "random_resize": behind((RandomResize(0.8), "true"), random=True),
        "noise_jpeg_blur": behind(
            (Noise(4), "true"), (Jpeg(75), "straight_through"), (Blur(0.7), "true"), random=True
        ),
    }


def measure(case: Case, data: CocoDetection, attack: Attack) -> Figures:
    results = mart.evaluate(case.defended, data, {"attack": attack}, resamples=0)
    return {
        "clean_map": results.metrics["test_metrics/map"],
        "map": results.metrics["test_metrics/attack/map"],
        "gradients": results.content["attacks"]["attack"]["checks"]["gradients"] / len(data),
        "attack_seconds": results.content["time_budget_seconds"]["attack"],
    }


def main(arguments: list[str] | None = None) -> None:
    parser = parser_with_output(__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("crops", type=Path, help="a folder of pictures, with annotations.json")
    parser.add_argument("defense")
    parser.add_argument("--limit", type=int, help="the number of pictures")
    parser.add_argument("--min-size", type=int, help="in place of the run's model.min_size")
    parser.add_argument("--eps", type=float, default=2)
    options = parser.parse_args(arguments)

    detector = mart.load_detector(options.run)
    if options.min_size:
        detector.network.transform.min_size = (options.min_size,)
    case = cases(detector)[options.defense]
    data = CocoDetection(options.crops, options.crops / "annotations.json", limit=options.limit)
    figures = {
        "pictures": len(data),
        "written": measure(case, data, Written(case, options.eps)),
        "standard": measure(case, data, attacks.standard(eps=options.eps)),
    }
    write_figures(options.output, figures)


if __name__ == "__main__":
    main()
