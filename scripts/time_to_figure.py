"""How much sooner `standard` reaches the `map` and `map_50` that ART's best 40-step PGD leaves."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

import mart
from mart.attacks.methods.standard.attack import STANDARD_VERSION
from mart.detectors.adapters.torchvision.two_stage import FasterRCNNDetector
from scripts.steps import as_stock
from scripts.trained import Sample, figures_of, trained_detector_and_samples
from scripts.turns import Row, Turns, side

ART_STEPS = 40
CAPS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 15, 20, 30, 40, 60)
_FIGURES = ("map", "map_50")


@dataclass
class Race:
    """What both sides get: the weights of a finished run, the pictures and the budget."""

    run: str
    root: str
    annotations: str
    images: int
    eps: int
    device: str


def race(settings: Race, step_shares: Sequence[float], caps: Sequence[int], rounds: int) -> Row:
    """Time ART at each step size, and `standard` at the lowest cap that does as much harm.

    The times are those of one attack on all the pictures: neither search for a setting counts.
    `ratio` is of the attacks alone, and `whole_ratio` also counts the scoring, and for mart the
    rest of `mart.evaluate`, such as its intervals. Both are null if no cap is enough.
    """
    with side("art_figure", asdict(settings)) as art, side("mart_figure", asdict(settings)) as ours:
        theirs = [art([ART_STEPS, share]) for share in step_shares]
        goal, searched = min((turn["check"] for turn in theirs), key=lambda each: each["map"]), []
        for cap in caps:
            searched.append(ours([cap]))
            if reached := all(searched[-1]["check"][key] <= goal[key] for key in _FIGURES):
                break
        own = [searched[-1], *(ours([cap]) for _ in range(rounds - 1))]
    art_times, own_times = _medians(theirs), _medians(own)
    ratio, whole_ratio = (
        round(art_times[key] / own_times[key], 1) if reached else None for key in own_times
    )
    return {
        "work": "time to ART's figures",
        **asdict(settings),
        "version": STANDARD_VERSION,
        "ratio": ratio,
        "whole_ratio": whole_ratio,
        "mart": {**own[0]["check"], **own_times, "tried": [turn["check"] for turn in searched]},
        "ART": {**goal, **art_times, "tried": [turn["check"] for turn in theirs]},
    }


def _medians(turns: list[Row]) -> dict[str, float]:
    return {
        "attack_s": statistics.median(turn["check"]["attack_s"] for turn in turns),
        "whole_s": statistics.median(turn["seconds"] for turn in turns),
    }


def attacking(attack: Callable[..., Row], **given: Any) -> None:
    """One side's process. Each turn attacks all the pictures with the settings that it is sent."""
    settings = Race(**given)
    detector, samples = trained_detector_and_samples(
        settings.run, settings.root, settings.annotations, settings.images
    )
    detector.to(settings.device)
    attack(settings, detector, samples[:1], 1)
    turn = Turns(torch.device(settings.device))
    request = turn()
    while True:
        request = turn(attack(settings, detector, samples, *request).copy)


def by_standard(
    settings: Race, detector: FasterRCNNDetector, samples: list[Sample], cap: int
) -> Row:
    """The attack's time has all that it asks of the detector, its probe and its checks too."""
    standard = mart.attacks.standard(eps=settings.eps, max_gradients=cap)
    results = mart.evaluate(detector, samples, {"standard": standard})
    return {
        "max_gradients": cap,
        **{key: results.metrics[f"test_metrics/standard/{key}"] for key in _FIGURES},
        **{f"clean_{key}": results.metrics[f"test_metrics/{key}"] for key in _FIGURES},
        "attack_s": results.content["time_budget_seconds"]["attack"],
        "time_budget_seconds": results.content["time_budget_seconds"],
    }


def by_art(
    settings: Race,
    detector: FasterRCNNDetector,
    samples: list[Sample],
    steps: int,
    step_share: float = 1,
) -> Row:
    from scripts.art_attacks import art_pgd

    samples = [(image.to(settings.device), target) for image, target in samples]
    model, eps = as_stock(detector), settings.eps
    torch.manual_seed(0)
    started = time.perf_counter()
    attacked = [art_pgd(model, eps, steps, step_share * eps, *sample) for sample in samples]
    seconds = time.perf_counter() - started
    clean = figures_of(detector.eval(), [image for image, _ in samples], samples)
    return {
        "step_share": step_share,
        **figures_of(detector, attacked, samples),
        **{f"clean_{key}": figure for key, figure in clean.items()},
        "attack_s": seconds,
    }
