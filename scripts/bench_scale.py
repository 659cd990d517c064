"""How reading annotations, the metric's memory and the intervals grow, each in a fresh process.

python -m scripts.bench_scale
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
    from scripts.made_detections import detections

    pairs, metric = detections(500, classes=80, objects=7), MeanAveragePrecision()
    before = resident_mib()
    for index in range(images):
        pred, target = pairs[index % len(pairs)]
        metric.update([pred], [target])
    kept = resident_mib() - before
    metric.compute()
    return {"kept_mib": kept, "peak_mib": peak_mib() - before}


def interval_seconds(images: int, resamples: int = 1000) -> dict[str, float]:
    """One row's intervals, against copying the images and rescoring, which is timed on 5 draws."""
    from mart.metrics import MeanAveragePrecision, bootstrap_intervals
    from mart.metrics.average_precision import map_and_map_50
    from scripts.made_detections import detections

    metric = MeanAveragePrecision()
    metric.update(*zip(*detections(images, classes=80, objects=7), strict=True))
    records, start = metric.gather(), time.perf_counter()
    bootstrap_intervals(records, {}, resamples=resamples)
    middle = time.perf_counter()
    for draw in np.random.default_rng(0).integers(images, size=(5, images)):
        map_and_map_50(records.select(np.sort(draw)), 100)
    return {"mart": middle - start, "rescoring": (time.perf_counter() - middle) / 5 * resamples}


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "coco.json")
        for images, boxes in ((11_800, 86_000), (118_000, 860_000)):
            write_coco(path, images, boxes)
            sides = ("mart", "pycocotools")
            rounds = [[in_fresh_process(read, side, path) for side in sides] for _ in range(ROUNDS)]
            for side, own in zip(sides, zip(*rounds, strict=True), strict=True):
                medians = {key: round(statistics.median(r[key] for r in own), 2) for key in own[0]}
                print(
                    f"{side}, {boxes} boxes, {path.stat().st_size / 1e6:.0f} MB: {medians}",
                    flush=True,
                )
    for images in (5_000, 50_000):
        print(f"metric, {images} images: {in_fresh_process(metric_memory, images)}", flush=True)
    print(f"intervals, 5000 images: {in_fresh_process(interval_seconds, 5_000)}")


if __name__ == "__main__":
    main()
