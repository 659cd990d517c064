"""Measure speed beside the peers: processes of their own, alternating turns, medians.

python -m scripts.measures.speed attack|training|map

The steps run on a GPU if there is one.
"""

import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

import torch

from mart.runtime.devices import cpu_has_bf16, device_name
from scripts.measures.output import Figures, parser_with_output, write_figures
from scripts.measures.turns import side

BACKBONE = "hf:timm/resnet50.a1_in1k"
DETECTIONS = {"images": 5000, "classes": 80, "objects": 7}
CURRENT_PYTHON = Path(sys.prefix).with_name(".venv-current") / "bin" / "python"
ROUNDS = 5
# A side whose turns take longer than this gets only as many as fit, and at least one.
LONGEST_TOTAL_S = 60

Sides = dict[str, tuple]  # by name, the arguments of `side`


def alternate(sides: Sides) -> dict[str, Figures]:
    turns: dict[str, list[Figures]] = {name: [] for name in sides}
    with ExitStack() as stack:
        started = {name: stack.enter_context(side(*given)) for name, given in sides.items()}
        for _ in range(ROUNDS):
            for name, turn in started.items():
                seconds = [each["seconds"] for each in turns[name]]
                if sum(seconds) + max(seconds, default=0) < LONGEST_TOTAL_S:
                    turns[name].append(turn())
    return {
        name: {
            "seconds": statistics.median(turn["seconds"] for turn in own),
            "turns": [round(turn["seconds"], 3) for turn in own],
            "peak_mib": round(own[-1]["peak_mib"]),
            "check": own[-1]["check"],
        }
        for name, own in turns.items()
    }


def precisions(device: str) -> dict[str, str]:
    """bf16 is measured only where the device has instructions for it."""
    if device == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bf16 = cpu_has_bf16()
    return {"float32": "32", "bf16": "bf16"} if has_bf16 else {"float32": "32"}


def attack_sides(device: str) -> Sides:
    work = {"device": device, "backbone_weights": BACKBONE}
    sides = {"ART's `loss_gradient`, float32": ("art_attack", work)}
    for name, precision in precisions(device).items():
        sides[f"mart, {name}"] = "mart_attack", work | {"precision": precision}
    return sides


def training_sides(device: str) -> Sides:
    work, sides = {"device": device, "backbone_weights": BACKBONE, "batch_size": 2}, {}
    for name, precision in precisions(device).items():
        settings = work | {"precision": precision}
        sides[f"A plain torchvision loop, {name}"] = "plain_training", settings
        sides[f"mart, {name}"] = "mart_training", settings
    return sides


def map_sides(device: str) -> Sides:
    return {
        "torchmetrics 0.6.0": ("torchmetrics_map", DETECTIONS),
        "torchmetrics 1.9 with faster-coco-eval": ("torchmetrics_map", DETECTIONS, CURRENT_PYTHON),
        "mart": ("mart_map", DETECTIONS),
    }


WORKS = {"attack": attack_sides, "training": training_sides, "map": map_sides}


def main() -> None:
    parser = parser_with_output(__doc__)
    parser.add_argument("work", choices=WORKS)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() and options.work != "map" else "cpu"
    sides = alternate(WORKS[options.work](device))
    write_figures(options.output, {"device": device_name(torch.device(device)), "sides": sides})


if __name__ == "__main__":
    main()
