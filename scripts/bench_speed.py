"""Measure speed beside the peers: processes of their own, alternating turns, medians.

make bench ARGS="--rows attack training"
make bench ARGS="--rows figure --runs RUN [RUN ...] --root IMAGES --annotations FILE"
"""

import argparse
import json
import platform
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch

from mart.data import synthesize
from mart.storage.files import write_json
from scripts.time_to_figure import CAPS, Race, race
from scripts.turns import Row, side

BACKBONE = "hf:timm/resnet50.a1_in1k"
MAP_SHAPES = {
    "5000 images, 80 classes": {"images": 5000, "classes": 80, "objects": 7},
    "1200 images, 2 classes": {"images": 1200, "classes": 2, "objects": 40},
}
# A side whose turns take longer than this gets only as many as fit, and at least one.
LONGEST_TOTAL_S = 100


def alternate(sides: dict[str, tuple], options: argparse.Namespace) -> dict[str, Row]:
    """Let the sides take turns. Each is given as the arguments of `side`."""
    turns: dict[str, list[Row]] = {name: [] for name in sides}
    with ExitStack() as stack:
        started = {name: stack.enter_context(side(*given)) for name, given in sides.items()}
        for _ in range(options.rounds):
            for name, turn in started.items():
                seconds = [each["seconds"] for each in turns[name]]
                if sum(seconds) + max(seconds, default=0) < LONGEST_TOTAL_S:
                    turns[name].append(turn())
    return {
        name: {
            "median_s": statistics.median(turn["seconds"] for turn in own),
            "all_s": [round(turn["seconds"], 3) for turn in own],
            "peak_mib": round(own[-1]["peak_mib"]),
            "check": own[-1]["check"],
        }
        for name, own in turns.items()
    }


def ratios(work: str, measured: dict[str, Row]) -> Iterator[Row]:
    for ours in (name for name in measured if name.startswith("mart")):
        for peer in (name for name in measured if not name.startswith("mart")):
            ratio = measured[peer]["median_s"] / measured[ours]["median_s"]
            yield {
                "work": work,
                "ratio": round(ratio, 2),
                ours: measured[ours],
                peer: measured[peer],
            }


def precisions(options: argparse.Namespace) -> list[str]:
    if options.device == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    if not has_bf16:
        print("This device has no native bf16, so the bf16 rows are skipped.")
    return ["32", "bf16"] if has_bf16 else ["32"]


def figure_rows(options: argparse.Namespace) -> Iterator[Row]:
    if not options.runs:
        print("The time to ART's figures is skipped: it needs --runs, --root and --annotations.")
    for run in options.runs:
        settings = Race(
            run=run,
            root=options.root,
            annotations=options.annotations,
            images=options.images,
            eps=options.eps,
            device=options.device,
        )
        yield race(settings, options.art_step_shares, options.caps, options.rounds)


def attack_rows(options: argparse.Namespace) -> Iterator[Row]:
    work = {"device": options.device, "backbone_weights": BACKBONE}
    sides = {f"mart {p}": ("mart_attack", work | {"precision": p}) for p in precisions(options)}
    sides["ART 32"] = "art_attack", work
    yield from ratios("one attack step", alternate(sides, options))


def training_rows(options: argparse.Namespace) -> Iterator[Row]:
    work = {"device": options.device, "backbone_weights": BACKBONE, "batch_size": 2}
    sides = {
        f"{name} {precision}": (f"{name}_training", work | {"precision": precision})
        for precision in precisions(options)
        for name in ("mart", "plain")
    }
    yield from ratios("one training step", alternate(sides, options))


def map_rows(options: argparse.Namespace) -> Iterator[Row]:
    for title, shape in MAP_SHAPES.items():
        sides = {
            "mart": ("mart_map", shape),
            "torchmetrics 0.6.0": ("torchmetrics_map", shape),
            "torchmetrics 1.9": ("torchmetrics_map", shape, options.current_python),
        }
        yield from ratios(f"mAP, {title}", alternate(sides, options))


def time_budget(folder: Path, options: argparse.Namespace, *overrides: str) -> dict[str, float]:
    trainer = "gpu" if options.device == "cuda" else "default"
    common = f"paths.data_dir={folder.parent}", f"hydra.run.dir={folder}", f"trainer={trainer}"
    command = [sys.executable, "-m", "mart", *overrides, *common, "test=false"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads((folder / "results.json").read_text())["time_budget_seconds"]


def overhead_rows(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        seconds = time_budget(Path(scratch, "run"), options, "experiment=demo")
    share = (seconds["metrics"] + seconds["monitors"]) / sum(seconds.values())
    yield {"work": "metrics and monitors in the demo's training", "share": share, **seconds}


def carla_rows(options: argparse.Namespace) -> Iterator[Row]:
    """The detection pass for training mAP costs what the model's time grows by with it."""
    command = (
        "experiment=ArmoryCarlaOverObjDet_TorchvisionFasterRCNN trainer.max_steps=50 "
        "+trainer.limit_val_batches=0 model.min_size=144 model.max_size=192"
    )
    choices = "model.training_metrics=false", "metric=average_precision", "metric=torchmetrics_map"
    with tempfile.TemporaryDirectory() as scratch:
        synthesize(scratch, images=100)
        for number, choice in enumerate(choices):
            seconds = time_budget(Path(scratch, str(number)), options, *command.split(), choice)
            yield {"work": f"50 CARLA steps at 192x144, {choice}", **seconds}


ROWS = {
    "figure": figure_rows,
    "attack": attack_rows,
    "training": training_rows,
    "map": map_rows,
    "overhead": overhead_rows,
    "carla": carla_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--current-python", default=".venv-current/bin/python", help="has torchmetrics 1.9"
    )
    parser.add_argument("--output", type=Path, default=Path("logs/bench/speed.json"))
    figure = parser.add_argument_group("the time to ART's figures")
    figure.add_argument("--runs", nargs="+", default=[], help="finished runs of a Faster R-CNN")
    figure.add_argument("--root", help="the folder of the pictures")
    figure.add_argument("--annotations", help="their COCO file")
    figure.add_argument("--images", type=int, default=10, help="this many, evenly spread")
    figure.add_argument("--eps", type=int, default=2)
    figure.add_argument(
        "--caps", type=int, nargs="+", default=CAPS, help="`standard`'s max_gradients"
    )
    figure.add_argument(
        "--art-step-shares", type=float, nargs="+", default=[1 / 8, 1 / 4, 1 / 2, 1], help="of eps"
    )
    options = parser.parse_args()
    if options.runs and not (options.root and options.annotations):
        parser.error("--runs needs --root and --annotations.")
    device = torch.cuda.get_device_name() if options.device == "cuda" else platform.machine()
    report: Row = {"device": device, "threads": torch.get_num_threads(), "rows": []}
    for name in options.rows:
        for row in ROWS[name](options):
            print(json.dumps(row), flush=True)
            report["rows"].append(row)
            write_json(options.output, report, indent=2)


if __name__ == "__main__":
    main()
