"""How reading annotations, the metric's memory and the intervals grow, each in a fresh process.

python -m scripts.measures.scale opening|memory|intervals
"""

import contextlib
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from scripts.measures.output import Figures, parser_with_output, write_figures

ROUNDS = 3


def write_coco(path: Path, images: int, boxes: int) -> None:
    """A file like COCO's train2017: 80 classes, and a polygon of 24 points on each object."""
    rng = np.random.default_rng(0)
    outlines = [json.dumps(row) for row in (rng.random((1000, 48)) * 480).round(2).tolist()]
    rows = zip(
        rng.integers(images, size=boxes).tolist(),
        (rng.random((boxes, 4)) * 200 + 1).round(2).tolist(),
        strict=True,
    )
    annotations = ",".join(
        f'{{"segmentation":[{outlines[n % 1000]}],"area":{box[2] * box[3] / 2:.4f},"iscrowd":0,'
        f'"image_id":{image},"bbox":{box},"category_id":{n % 80 + 1},"id":{n + 1}}}'
        for n, (image, box) in enumerate(rows)
    )
    head = {
        "images": [
            {"id": n, "file_name": f"{n:012}.jpg", "width": 640, "height": 480}
            for n in range(images)
        ],
        "categories": [{"id": n, "name": f"class {n}"} for n in range(1, 81)],
    }
    path.write_text(f'{json.dumps(head)[:-1]}, "annotations": [{annotations}]}}')


def resident_mib() -> float:
    return psutil.Process().memory_info().rss / 2**20


def peak_mib() -> float:
    """Linux's own mark: `getrusage` would start from the parent's."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def read(side: str, path: Path) -> dict[str, float]:
    if side == "mart":
        from mart.data.formats.reading import read_annotations as reader
    else:
        from pycocotools.coco import COCO as reader
    before, start = resident_mib(), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        kept = reader(str(path))
    figures = {"seconds": time.perf_counter() - start, "peak_mib": peak_mib() - before}
    figures["kept_mib"] = resident_mib() - before
    del kept
    return figures


def metric_memory(images: int) -> dict[str, float]:
    from mart.metrics import MeanAveragePrecision
    from scripts.measures.made_detections import detections

    pairs, metric = detections(500, classes=80, objects=7), MeanAveragePrecision()
    before = resident_mib()
    for index in range(images):
        pred, target = pairs[index % len(pairs)]
        metric.update([pred], [target])
    kept = resident_mib() - before
    metric.compute()
    return {"kept_mib": kept, "peak_mib": peak_mib() - before}


def interval_seconds(images: int, classes: int) -> float:
    """The time of all intervals of a test without attacks, those of each class too."""
    from mart.evaluation.intervals import Bootstrap, board_intervals
    from mart.evaluation.scoreboard import Scoreboard
    from mart.metrics import MeanAveragePrecision
    from mart.types import CLEAN
    from scripts.measures.made_detections import detections

    names = {label: f"class {label}" for label in range(classes)}
    board = Scoreboard("test", (), lambda: MeanAveragePrecision(class_names=names))
    board.metrics[CLEAN].update(*zip(*detections(images, classes, objects=7), strict=True))
    board.close()
    start = time.perf_counter()
    board_intervals(board, Bootstrap())
    return time.perf_counter() - start


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def opening(pictures: int) -> Figures:
    boxes, turns = 7 * pictures, {"mart": [], "pycocotools": []}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "coco.json")
        write_coco(path, pictures, boxes)
        megabytes = path.stat().st_size / 1e6
        for _ in range(ROUNDS):
            for side, own in turns.items():
                own.append(in_fresh_process(read, side, path))
    medians = {
        side: {key: statistics.median(turn[key] for turn in own) for key in own[0]}
        for side, own in turns.items()
    }
    return {"boxes": boxes, "megabytes": megabytes, "sides": medians}


def memory(pictures: int) -> Figures:
    return in_fresh_process(metric_memory, pictures)


def intervals(pictures: int) -> Figures:
    seconds = {count: in_fresh_process(interval_seconds, pictures, count) for count in (80, 1200)}
    return {"seconds_by_classes": seconds}


WORKS = {"opening": opening, "memory": memory, "intervals": intervals}


def main() -> None:
    parser = parser_with_output(__doc__)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("--pictures", type=int, default=5000)
    options = parser.parse_args()
    figures = WORKS[options.work](options.pictures)
    write_figures(options.output, {"pictures": options.pictures, **figures})


if __name__ == "__main__":
    main()
