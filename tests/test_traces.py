"""The attacks make the pixels, and the metrics give the figures, that `traces/` has on record.

A failure means that results have changed. If that is meant, write the records anew with
`python -m tests.test_traces [NAME ...]`, and say so in the changelog. If the pixels of `standard`,
`standard_patch` or `transfer` have changed, first raise its version or revision.
"""

import hashlib
import json
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import mart
from mart import attacks, detectors
from mart.attacks.methods.universal import read_picture
from mart.types import Candidates, DetectorOutput
from tests.tiny import Tiny, picture

TRACES = Path(__file__).parent / "traces"


class Wavy(Tiny):
    """`Tiny` is so nearly linear that the first round of an attack leaves nothing to the others."""

    def candidates(self, images):
        return super().candidates([each + (150 * each.double()).sin() / 100 for each in images])


class Rounding(Wavy):
    """Hides its gradient, and gives log-odds far larger than usual."""

    def candidates(self, images):
        found = super().candidates([(each * 63).round() / 63 for each in images])
        return [Candidates(each.boxes, 8 * each.logits) for each in found]


class Misleading(Wavy):
    """At whole levels it detects what `Wavy` does, but its gradient points the other way."""

    def candidates(self, images):
        turns = [255 * torch.pi * each.double() for each in images]
        return super().candidates([(each - (2 * each).sin()) / (255 * torch.pi) for each in turns])


class WithoutGradient(Wavy):
    def detect(self, found):
        return {key: torch.tensor(each.numpy()) for key, each in super().detect(found).items()}


class OnlyDetections(torch.nn.Module):
    """It adds 0 to the pictures, or mart would take the model inside it."""

    def __init__(self, kind=WithoutGradient):
        super().__init__()
        self.tiny = kind()

    def forward(self, images):
        return self.tiny([each + 0 for each in images])


class OnlyLosses(OnlyDetections):
    def forward(self, images, targets=None, *, detect=True):
        return self.tiny([each + 0 for each in images], targets, detect=detect)


class Watched(Wavy):
    """Keeps the last version that it saw of each picture, which is the one that is scored."""

    def __init__(self, data):
        super().__init__()
        self.clean, self.last_seen = torch.stack([image for image, _ in data]), {}

    def forward(self, images, targets=None, *, detect=True):
        for image in images:
            if image.shape == self.clean.shape[1:]:
                nearest = (self.clean - image).abs().flatten(1).amax(dim=1).argmin().item()
                self.last_seen[nearest] = (image.detach() * 255).round().byte().numpy()
        return super().forward(images, targets, detect=detect)


def pictures(count, first=1):
    """Every third has no green object in its truth, so that the classes differ in weight."""
    data = [picture(number, width=24, height=16) for number in range(first, first + count)]
    for _, target in data[2::3]:
        target["boxes"], target["labels"] = target["boxes"][:1], target["labels"][:1]
    return data


def among_crowds(target):
    """The left two thirds are a crowd of the red class, and the upper half one of the green."""
    return target | {
        "boxes": torch.cat([target["boxes"], torch.tensor([[0.0, 0, 16, 16], [0, 0, 24, 8]])]),
        "labels": torch.cat([target["labels"], torch.tensor([1, 2])]),
        "iscrowd": torch.tensor([0] * len(target["labels"]) + [1, 1]),
    }


def saved_pictures(folder):
    paths = sorted((folder / "attacks/attack/images").iterdir(), key=lambda path: int(path.stem))
    return [np.array(Image.open(path)).transpose(2, 0, 1) for path in paths]


def trace(folder, attack, count=2, *, first=1, model=None, defense=None, crowds=False):
    data = pictures(count, first)
    model = model or Watched(data)
    if crowds:
        data = [(image, among_crowds(target)) for image, target in data]
    results = mart.evaluate(model, data, {"attack": attack}, defense=defense, output_dir=folder)
    attacked = saved_pictures(folder)
    if len(attacked) < count:  # only the first are saved
        seen = [model.last_seen[index] for index in range(count)]
        assert np.array_equal(seen[: len(attacked)], attacked)
        attacked = seen
    described, probe = results.content["attacks"]["attack"], results.content["probe"] or {}
    return {
        "probe": {key: probe.get(key) for key in ("random", "gradient", "logit_scale")},
        "rounds": [each["gradients"] for each in described["threat"].get("members", [])],
        "gradients": described["checks"]["gradients"],
        "queries": described["checks"]["queries"],
        "objective": described["progress"],
        "pixels": [hashlib.sha256(levels.tobytes()).hexdigest()[:8] for levels in attacked],
        "clean map": results.metrics["test_metrics/map"],
        "map": results.metrics["test_metrics/attack/map"],
    }


def standard(count, *, first=1, model=None, defense=None, crowds=False, **settings):
    return lambda folder: trace(
        folder,
        attacks.standard(**settings),
        count,
        first=first,
        model=model and model(),
        defense=defense,
        crowds=crowds,
    )


def cascade(folder):
    members = [
        attacks.pgd(eps=4, steps=5),
        attacks.pgd(eps=4, steps=10, objective="outrank", random_start=False, keep="damage"),
    ]
    return trace(folder, attacks.Cascade(members))


def transfer(folder):
    surrogate = Wavy()
    with torch.no_grad():
        surrogate.weight += surrogate.weight.flip(-1) / 4
    return trace(folder, attacks.transfer(surrogate=surrogate, eps=6, steps=8))


def fitted(folder, attack):
    images, targets = zip(*pictures(4, first=100), strict=True)
    batches = cycle([(images[:2], targets[:2]), (images[2:], targets[2:])])
    attack.fit(mart.as_detector(Wavy()), batches, device=torch.device("cpu"))
    return trace(folder, attack)


def standard_patch(folder):
    """Mean levels stand for the pixels, since another CPU rounds a few of so many otherwise."""

    def means(levels, side):
        return F.avg_pool2d(levels.double(), side).flatten().tolist()

    data, settings = pictures(1), {"classes": [1], "size": 0.5}
    chosen = {"attack": attacks.standard_patch(max_gradients=18, **settings)}
    fitting = pictures(5, first=100)
    results = mart.evaluate(Tiny(), data, chosen, fit_data=fitting, resamples=0, output_dir=folder)
    file = folder / "attacks/attack/picture.png"
    levels = read_picture(file).double()
    found = {
        "version": results.content["attacks"]["attack"]["threat"]["version"],
        "picture": means(levels, 16),
        "roughness": means((levels - levels.roll(1, dims=2)).abs(), 32),
    }
    patch, (image, target) = attacks.standard_patch(file=file, **settings), data[0]
    for row, whole in {"patch": patch, **patch.controls()}.items():
        for name, view in whole.parts().items():
            change = 255 * (view.run(Tiny(), image, target).image - image)
            found[f"{row}/{name}"] = means(change.abs(), 8)
    return found


class Scripted(torch.nn.Module):
    """Gives the detections that were written for a picture, and worse ones once it is changed."""

    def __init__(self, scripts):
        super().__init__()
        self.scripts = scripts

    def forward(self, images):
        found = []
        for image in images:
            clean, attacked = self.scripts[round((image.mean().item() * 255 - 20) / 10)]
            found.append(clean if image.min() == image.max() else attacked)
        return DetectorOutput(detections=found)


def random_boxes(rng, count):
    corners = rng.integers(0, 40, (count, 2))
    sides = rng.choice([12, 24, 50, 70, 110], (count, 1)) + rng.integers(0, 9, (count, 2))
    return np.concatenate([corners, corners + sides], axis=1).astype(float)


def scripted_detections(rng, boxes, labels, crowds, sloppiness):
    """Loose, doubled, mislabelled, missing and invented boxes, and some inside the crowds."""
    rows = np.repeat(np.arange(len(boxes)), rng.choice(3, len(boxes), p=[0.15, 0.65, 0.2]))
    sides = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    near = boxes[rows] + sides[rows] * rng.uniform(-sloppiness, sloppiness, (len(rows), 4))
    is_confused = rng.random(len(rows)) < sloppiness
    named = np.where(is_confused, rng.integers(1, 5, len(rows)), labels[rows])
    inside = [boxes[crowds] + sides[crowds] * shift for shift in ([0, 0, -0.6, -0.5], [0.5] * 4)]
    false = random_boxes(rng, int(rng.integers(0, 1 + 20 * sloppiness)))
    boxes = np.concatenate([near, *inside, false]).clip(0, 160)
    labels = np.concatenate([named, labels[crowds], labels[crowds], rng.integers(1, 5, len(false))])
    return {
        "boxes": torch.tensor(boxes).float(),
        "scores": torch.tensor(rng.integers(10, 33, len(boxes)) / 32).float(),  # with ties
        "labels": torch.tensor(labels),
    }


def figures(folder):
    """The first picture has no objects, and the fourth class has none anywhere."""
    rng, data, scripts = np.random.default_rng(0), [], []
    for number in range(20):
        boxes = random_boxes(rng, int(rng.integers(1, 7)) if number else 0)
        labels = rng.choice([1, 2, 3], len(boxes), p=[0.5, 0.35, 0.15])
        crowds = rng.random(len(boxes)) < 0.15
        scripts.append([scripted_detections(rng, boxes, labels, crowds, s) for s in (0.1, 0.25)])
        target = {
            "boxes": torch.tensor(boxes).float(),
            "labels": torch.tensor(labels),
            "iscrowd": torch.tensor(crowds).long(),
            "image_id": number,
        }
        data.append((torch.full((3, 160, 160), 20 + 10 * number, dtype=torch.uint8), target))
    results = mart.evaluate(
        Scripted(scripts),
        data,
        {"noise": attacks.noise(eps=2)},
        class_names=["car", "person", "bicycle", "bus"],
        output_dir=folder,
    )
    diagnosis = results.content["diagnosis"]
    return {
        **{f"metrics: {key}": value for key, value in results.metrics.items()},
        **{f"intervals: {key}": value for key, value in results.intervals.items()},
        **{f"diagnosis: {key}": value for key, value in diagnosis.items()},
        "images.csv": (folder / "images.csv").read_text().splitlines(),
    }


CASES = {
    "standard_on_a_small_set": standard(4, first=4, eps=12),
    # A calibration set of 24 goes first, and the others follow what it showed.
    "standard_on_a_large_set": standard(26, eps=6),
    "standard_with_little_map_left": standard(4, first=4, eps=14),
    "standard_with_a_cap": standard(3, eps=6, max_gradients=15),
    "standard_among_crowds": standard(3, first=4, eps=12, crowds=True),
    "standard_behind_noise": standard(1, first=3, eps=6, defense=detectors.Noise(1)),
    "standard_behind_noise_with_a_cap": standard(
        2, eps=6, max_gradients=45, defense=detectors.Noise(2)
    ),
    "standard_behind_fewer_bits": standard(1, first=3, eps=8, defense=detectors.BitDepth(5)),
    "standard_on_a_hidden_gradient": standard(2, eps=6, model=Rounding),
    # A round of queries follows those of the gradient.
    "standard_on_a_useless_gradient": standard(1, eps=6, max_gradients=12, model=Misleading),
    "standard_by_losses": standard(2, eps=6, model=OnlyLosses),
    "standard_by_detections": standard(2, eps=6, model=lambda: OnlyDetections(Wavy)),
    "standard_by_queries": standard(1, eps=6, model=OnlyDetections),
    "square": lambda folder: trace(folder, attacks.square(eps=8, queries=60)),
    "mask": lambda folder: trace(folder, attacks.mask(steps=6)),
    "pgd_l2": lambda folder: trace(folder, attacks.pgd_l2(eps=120, steps=6)),
    "cascade": cascade,
    "transfer": transfer,
    "universal_patch": lambda folder: fitted(
        folder, attacks.universal_patch(size=0.5, resolution=8, steps=8)
    ),
    "universal_perturbation": lambda folder: fitted(
        folder, attacks.universal_perturbation(eps=8, resolution=8, steps=8)
    ),
    "standard_patch": standard_patch,
    "figures": figures,
}
# By how much a record's floats may be off, where that is more than rounding alone.
TOLERANCES = {"standard_patch": 0.1}


def nearly(value, tolerance):
    """Allow every float in it the rounding of another CPU."""
    if isinstance(value, dict):
        return {key: nearly(part, tolerance) for key, part in value.items()}
    if isinstance(value, list):
        return [nearly(part, tolerance) for part in value]
    return pytest.approx(value, rel=1e-4, abs=tolerance) if isinstance(value, float) else value


@pytest.mark.parametrize("name", CASES)
def test_the_results_are_those_on_record(name, tmp_path):
    expected = json.loads((TRACES / f"{name}.json").read_text())
    assert CASES[name](tmp_path / "run") == nearly(expected, TOLERANCES.get(name, 1e-6))


def rewrite(name):
    with tempfile.TemporaryDirectory() as folder:
        exact = json.dumps(CASES[name](Path(folder)))
    found = json.loads(exact, parse_float=lambda text: float(f"{float(text):.7g}"))
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in found.items())
    (TRACES / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        rewrite(name)
