"""The process of one side of the speed benchmark, which `turns.side` starts.

python -m scripts.measures.speed_sides SIDE SETTINGS_AS_JSON
"""

import json
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

if sys.argv[1].startswith("mart"):
    from mart.cli.launch import tune_process

    tune_process()  # as `python -m mart` does, before torch loads

import torch

from scripts.measures import steps
from scripts.measures.made_detections import detections
from scripts.measures.turns import Turns


def stepping(side: Callable[[steps.Work, steps.Turn], None], **settings: Any) -> None:
    work = steps.Work(**settings)
    side(work, Turns(torch.device(work.device)))


def scoring(make: Callable[[], Any], images: int, classes: int, objects: int) -> None:
    """Time the updates, eight images each, and one compute."""
    pairs, turn = detections(images, classes, objects), Turns(torch.device("cpu"))
    turn()
    while True:
        metric = make()
        for first in range(0, len(pairs), 8):
            metric.update(*map(list, zip(*pairs[first : first + 8], strict=True)))
        turn(metric.compute()["map"].item)


def our_metric() -> Any:
    from mart.metrics import MeanAveragePrecision

    return MeanAveragePrecision()


def their_metric() -> Any:
    """Each release with its defaults, so without the per-class figures that ours also gives."""
    import torchmetrics

    if hasattr(torchmetrics, "MAP"):
        return torchmetrics.MAP()
    return torchmetrics.detection.MeanAveragePrecision(backend="faster_coco_eval")


SIDES = {
    "mart_attack": partial(stepping, steps.mart_attack),
    "art_attack": partial(stepping, steps.art_attack),
    "mart_training": partial(stepping, steps.mart_training),
    "plain_training": partial(stepping, steps.plain_training),
    "mart_map": partial(scoring, our_metric),
    "torchmetrics_map": partial(scoring, their_metric),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    SIDES[sys.argv[1]](**json.loads(sys.argv[2]))
