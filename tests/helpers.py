"""Run the command line, in this process or as a real one, and read what it leaves."""

import contextlib
import csv
import io
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mart.__main__ import main

CHECKOUT = Path(__file__).parents[1]
COCO_FIGURES = (
    *("map", "map_50", "map_75", "map_small", "map_medium", "map_large"),
    *("mar_1", "mar_10", "mar_100", "mar_small", "mar_medium", "mar_large"),
)
QUICK = ("bootstrap.resamples=0", "callbacks=[]")


def run(folder, *overrides):
    """Run in this process, which saves the seconds that importing takes. Gives the results."""
    assert main([*map(str, overrides), f"hydra.run.dir={folder}"]) == 0
    return results_of(folder)


def refusal(capsys, folder, *overrides):
    """Give the one message of a run that must exit with 2."""
    capsys.readouterr()
    assert main([*map(str, overrides), f"hydra.run.dir={folder}"]) == 2
    printed = capsys.readouterr().err
    assert "Traceback" not in printed
    assert "Error executing job" not in printed
    return printed.rpartition("mart: ")[2]


def start(*arguments, cwd, env=None, launcher=()):
    """Start a real `python -m mart` in a process group of its own."""
    environment = {**os.environ, **(env or {})}
    environment["PYTHONPATH"] = os.pathsep.join([str(CHECKOUT), environment.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, *map(str, launcher), "-m", "mart", *map(str, arguments)],
        cwd=cwd,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, code=0):
    """Wait for the expected exit code, and give the output."""
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
    assert process.returncode == code, output
    return output


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def checkpoint_of(folder, name="last"):
    return torch.load(folder / "checkpoints" / f"{name}.ckpt", weights_only=True)


def files_in(folder, but=None):
    """Give each file's content by its name, leaving out the sub-folder `but`."""
    names = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {str(name): path.read_bytes() for name, path in names.items() if name.parts[0] != but}


def logged(folder, key):
    """Give `{step: value}` from the run's CSV logs."""
    values = {}
    for path in sorted(folder.glob("csv/*/metrics.csv")):
        with path.open() as file:
            values |= {
                int(row["step"]): float(row[key]) for row in csv.DictReader(file) if row.get(key)
            }
    return values


def pixels(path):
    with Image.open(path) as picture:
        return np.array(picture).astype(np.int64)


def first_images(annotations, count, destination):
    """Write a COCO file with only the images of the lowest ids."""
    content = json.loads(annotations.read_text())
    content["images"] = sorted(content["images"], key=lambda image: image["id"])[:count]
    ids = {image["id"] for image in content["images"]}
    content["annotations"] = [box for box in content["annotations"] if box["image_id"] in ids]
    destination.write_text(json.dumps(content))
    return destination


def pycocotools_figures(truth, detections):
    """The twelve figures and each category's AP, with None where undefined."""
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {"info": {}, **truth}
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(detections) if detections else COCO(), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    figures = dict(zip(COCO_FIGURES, evaluation.stats, strict=True))
    for index, category in enumerate(evaluation.params.catIds):
        precision = evaluation.eval["precision"][:, :, index, 0, -1]
        figures[f"map_per_class/{coco.cats[category]['name']}"] = precision.mean()
    return {key: None if value < 0 else float(value) for key, value in figures.items()}
