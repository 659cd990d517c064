"""Count the operators and syncs of Faster R-CNN ResNet-50 on a simulated GPU, and print JSON.

    MART_SIMULATED_CUDA=FILE python -m scripts.count_operators [WORK ...]

A sync is a point at which the host would wait for the device. Neither count depends on the images'
size, so they are small. Each is of a step that follows others, as nearly all steps do.
"""

import os
import runpy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback

from mart import attacks
from mart.attacks.search.batching import Batcher
from mart.detectors import faster_rcnn
from mart.models import LitModular
from mart.runtime.compat import trainer_arguments
from mart.runtime.freezing import frozen
from scripts.measures.output import parser_with_output, write_figures

if "MART_SIMULATED_CUDA" not in os.environ:
    raise SystemExit("Set MART_SIMULATED_CUDA to a simulator's file. See CONTRIBUTING.md.")
SIMULATOR = runpy.run_path(os.environ["MART_SIMULATED_CUDA"])
Counts = dict[str, Any]
Tick = Callable[[], None]


def last_step(work: Callable[[Tick], object]) -> Counts:
    """Give what `work` costs between the last two calls of the function that it is given."""
    steps = []

    def tick() -> None:
        steps.append(SIMULATOR["counts"]())
        SIMULATOR["reset"]()

    work(tick)
    return steps[-1]


def main() -> None:
    parser = parser_with_output(__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help="by default all")
    options = parser.parse_args()
    SIMULATOR["install"]()
    torch.manual_seed(0)
    detector = faster_rcnn(num_classes=3, min_size=32, max_size=48).cuda()
    image, boxes = torch.rand(3, 30, 40), torch.tensor([[2.0, 3, 20, 22], [15, 8, 38, 28]])
    target = {"boxes": boxes, "labels": torch.tensor([1, 2])}
    two_steps = {"steps": 2, "keep": "last"}

    def attack(chosen: attacks.Attack, tick: Tick, *, half: bool = False, images: int = 1) -> None:
        searches = [
            chosen.begin(detector, image.cuda(), target, on_step=None if index else tick)
            for index in range(images)
        ]
        with torch.autocast("cuda", enabled=half):
            Batcher(detector, torch.device("cuda", 0)).run(searches)

    def deterministic_patch(tick: Tick) -> None:
        torch.use_deterministic_algorithms(True)
        attack(attacks.patch(**two_steps), tick)
        torch.use_deterministic_algorithms(False)

    def detect(tick: Tick) -> None:
        images = [image.cuda()]
        with frozen(detector), torch.no_grad():
            for _ in range(2):
                detector(images)
                tick()

    def train(window: int | None, tick: Tick) -> None:
        Trainer(
            **trainer_arguments(accelerator="gpu", precision="32"),
            devices=1,
            max_steps=3,
            # The last step logs, so it is left out.
            callbacks=[LambdaCallback(on_train_batch_start=lambda *_: tick())],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(
            LitModular(detector, training_window=window),
            torch.utils.data.DataLoader([([image] * 2, [target] * 2)] * 3, batch_size=None),
        )

    def train_stock(tick: Tick) -> None:
        images, targets = [image.cuda()] * 2, [{k: v.cuda() for k, v in target.items()}] * 2
        for _ in range(2):
            sum(detector.model.cuda().train()(images, targets).values()).backward()
            tick()

    works: dict[str, Callable[[Tick], object]] = {
        "pgd step": partial(attack, attacks.pgd(steps=2)),
        "pgd step, fp16": partial(attack, attacks.pgd(steps=2), half=True),
        "pgd step, 8 images": partial(attack, attacks.pgd(**two_steps), images=8),
        "erode step": partial(attack, attacks.pgd(objective="erode", **two_steps)),
        "outrank step": partial(attack, attacks.pgd(objective="outrank", **two_steps)),
        "standard step": partial(attack, attacks.standard(max_gradients=2)),
        "standard step, 8 images": partial(attack, attacks.standard(max_gradients=2), images=8),
        "patch step": partial(attack, attacks.patch(**two_steps)),
        "patch step, deterministic": deterministic_patch,
        "detection pass": detect,
        "training step": partial(train, 100),
        "training step, no training mAP": partial(train, None),
        "training step, stock torchvision": train_stock,
    }
    write_figures(options.output, {name: last_step(works[name]) for name in options.works or works})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
