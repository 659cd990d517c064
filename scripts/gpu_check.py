"""Try mart on this machine's GPU, with no network and no data, and write a JSON summary.

    make gpu-check
    make gpu-check ARGS=--tiny

It runs the GPU tests, the CARLA command in fp16 on synthetic scenes, and attack and training steps
at batch 1 and 8 beside their peers. A part that fails doesn't stop the others, and gives exit 1.
"""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from itertools import pairwise, product
from pathlib import Path

import torch
from defusedxml import ElementTree

from mart.__main__ import main as mart
from mart.callbacks.speed import peak_flops
from mart.data import synthesize
from mart.errors import UserError
from mart.models.flops import FlopCounts
from mart.runtime.devices import device_name, require_working, rounding_settings
from mart.storage.files import write_json
from scripts.measures import steps
from scripts.measures.output import Figures
from scripts.measures.steps import Turn, Work
from scripts.measures.turns import clock

# Of each side. A slow card gets fewer steps, so that the whole check stays short.
MOST_STEPS, LONGEST_S = 10, 5


def gpu_tests(work: Work, scratch: Path) -> Figures:
    report = scratch / "tests.xml"
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py", f"--junitxml={report}"]
    passed = subprocess.run(command, check=False).returncode == 0
    suite = ElementTree.parse(report).find("testsuite")
    counts = {key: int(suite.get(key)) for key in ("tests", "skipped", "failures", "errors")}
    return {"passed": passed, **counts}


def carla_command(work: Work, scratch: Path) -> Figures:
    """Train from random weights and attack. It shows that the path works, not what it learns."""
    overrides = [
        "experiment=ArmoryCarlaOverObjDet_TorchvisionFasterRCNN",
        f"trainer={'gpu' if work.device == 'cuda' else 'default'}",
        "trainer.precision=16",
        "model.backbone_weights=null",
        "attack=[mask,patch]",
        "callbacks=[speed_monitor]",
        f"paths.data_dir={scratch}",
        f"hydra.run.dir={scratch / 'run'}",
    ]
    if work.tiny:
        synthesize(scratch, width=64, height=48, images=4, val_images=1, dev_images=2)
        overrides += ["model=small_faster_rcnn", "model.min_size=48", "model.max_size=64"]
        overrides += ["datamodule.num_workers=0", "bootstrap.resamples=0"]
    else:
        synthesize(scratch, width=1280, height=960, images=16, val_images=4, dev_images=8)
    training_steps, attack_steps = (2, 1) if work.tiny else (50, 5)
    overrides += [f"trainer.max_steps={training_steps}"]
    overrides += [f"attack.{name}.steps={attack_steps}" for name in ("mask", "patch")]
    if mart(overrides) != 0:
        return {"passed": False}
    results = json.loads((scratch / "run" / "results.json").read_text())
    checks = {name: attack["checks"] for name, attack in results["attacks"].items()}
    return {
        "passed": not any(each["dead_gradient_images"] for each in checks.values()),
        "checks": checks,
        **{key: results[key] for key in ("precision", "numerics", "time_budget_seconds")},
    }


def benchmarks(work: Work, scratch: Path) -> Figures:
    precisions = ["32", "16"] if work.device == "cuda" else ["32"]
    rows = []
    for precision, batch_size in product(precisions, (1, 8)):
        each = replace(work, precision=precision, batch_size=batch_size)
        plain = "a plain torchvision loop"
        peer = ("ART, in float32", steps.art_attack) if find_spec("art") else None
        rows += [
            compared("attack_step", each, steps.mart_attack, *peer or (plain, steps.plain_attack)),
            compared("train", each, steps.mart_training, plain, steps.plain_training),
        ]
    return {"passed": True, "rows": rows}


Side = Callable[[Work, Turn], None]


def compared(kind: str, work: Work, our_side: Side, peer_name: str, peer_side: Side) -> Figures:
    """A time is null where the batch doesn't fit, and `mfu` where the card's peak is unknown."""
    ours, theirs = step_seconds(our_side, work), step_seconds(peer_side, work)
    (image,), targets = replace(work, batch_size=1).frames()
    flops = work.batch_size * FlopCounts(work.detector()).of(kind, [image.to(work.device)], targets)
    peak = peak_flops(device_name(torch.device(work.device)), work.precision)
    row = {
        "work": {"attack_step": "attack step", "train": "training step"}[kind],
        "precision": work.precision,
        "batch_size": work.batch_size,
        "seconds": ours,
        "peer": peer_name,
        "peer_seconds": theirs,
        "ratio": ours and theirs and theirs / ours,
        "flops_per_second": ours and flops / ours,
        "mfu": ours and peak and flops / ours / peak,
    }
    print(json.dumps(row), flush=True)
    return row


class _Enough(Exception):
    """Ends a side's loop."""


def step_seconds(side: Side, work: Work) -> float | None:
    """The median time of a step, after those that warm up."""
    (warm_up, most), times = (1, 1) if work.tiny else (3, MOST_STEPS), []

    def turn() -> None:
        times.append(clock(torch.device(work.device)))
        timed = times[warm_up - 1 :]
        if len(timed) > most or (timed and timed[-1] - timed[0] > LONGEST_S):
            raise _Enough

    gc.collect()  # the last side's model and graph
    torch.cuda.empty_cache()
    with suppress(_Enough, torch.OutOfMemoryError):
        side(work, turn)
    seconds = [after - before for before, after in pairwise(times[warm_up - 1 :])]
    return statistics.median(seconds) if seconds else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, on any device")
    parser.add_argument("--output", type=Path, default=Path("logs/gpu-check.json"))
    options = parser.parse_args()
    work = Work(
        "cuda" if torch.cuda.is_available() or not options.tiny else "cpu", tiny=options.tiny
    )
    device = torch.device(work.device)
    try:
        require_working(device, instead="ARGS=--tiny, which needs no GPU")
    except UserError as error:
        parser.exit(2, f"{error}\n")
    summary = {"device": device_name(device), "torch": torch.__version__, "tiny": work.tiny}
    summary |= rounding_settings(device)
    failed = []
    for part in gpu_tests, benchmarks, carla_command:
        started = time.perf_counter()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                outcome = part(work, Path(scratch))
        except Exception as error:
            traceback.print_exc()
            outcome = {"passed": False, "error": repr(error)}
        summary[part.__name__] = {"seconds": round(time.perf_counter() - started, 1), **outcome}
        failed += [] if outcome["passed"] else [part.__name__]
        write_json(options.output, summary, indent=2)
    print(f"Failed: {', '.join(failed)}." if failed else "All passed.", f"See {options.output}.")
    return int(bool(failed))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(main())
