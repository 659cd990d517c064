"""How often the 95% intervals hold the true value, in samples of a made-up population."""

import json
import math
from collections import defaultdict
from functools import cache

import numpy as np
import pytest
import torch

import mart
from mart.errors import UserError
from mart.evaluation.intervals import Bootstrap, find_intervals
from mart.metrics import MeanAveragePrecision, bootstrap_intervals
from mart.metrics.bootstrap import class_scores, resampled_scores
from mart.metrics.matches import match
from tests.helpers import refusal
from tests.tiny import CLASSES, Tiny, picture

POPULATION = 4000
# For each class, the share of the pictures that hold it and the log-odds that it is found; and
# by how much an attack lowers those.
WORLDS = {
    "a weak rare class": ([(0.9, 2), (0.08, -0.5)], 1.5),
    "a strong rare class": ([(0.9, 0), (0.08, 2.5)], 0.3),
    "a strong attack": ([(0.9, 2), (0.6, 1.5), (0.08, 0.5)], 3),
    "only a rare class": ([(0.08, 1)], 1.5),
    "many rare classes": ([(0.6, 2), *((0.08, 2 - n / 5) for n in range(15))], 1.5),
    "no rare class": ([(0.9, 2), (0.7, 1)], 1.5),
}


@cache
def population(world):
    """Give the clean and the attacked records, which share their luck."""
    (classes, harm), rng = WORLDS[world], np.random.default_rng(0)
    truth, found = [], {"clean": [], "pgd": []}
    for image in range(POPULATION):
        ease = rng.normal(scale=0.7)
        for label, (share, skill) in enumerate(classes, start=1):
            for place in range(1 + rng.poisson(0.7) if rng.random() < share else 0):
                truth.append((image, label, 100 * place, 1))
                luck, slip, score = rng.logistic(), abs(rng.normal(scale=3)), rng.normal(1)
                for rows, loss in zip(found.values(), (0, harm), strict=True):
                    if skill + ease + luck > loss:
                        left = 100 * place + slip * (1 + loss / 2)
                        rows.append((image, label, left, score + (skill - loss) / 2))
            if rng.random() < 0.25:  # a false box
                score = rng.normal(-1)
                for rows, loss in zip(found.values(), (0, harm), strict=True):
                    rows.append((image, label, 5000, score + loss / 2))
    return {name: records_of(rows, truth) for name, rows in found.items()}


def records_of(found, truth):
    def by_image(rows):
        images, labels, lefts, logits = torch.tensor(rows, dtype=torch.float64).T
        counts = images.long().bincount(minlength=POPULATION).tolist()
        boxes = lefts[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 40, 40])
        columns = (each.split(counts) for each in (boxes, labels.long(), logits.sigmoid()))
        return [{"boxes": b, "labels": n, "scores": s} for b, n, s in zip(*columns, strict=True)]

    metric = MeanAveragePrecision()
    metric.update(by_image(found), by_image(truth))
    return metric.gather()


def true_values(world):
    clean, attacked = (class_scores(each, match(each)) for each in population(world).values())
    rarest = f"map_per_class/{clean.shape[1]}"
    values = {rarest: clean[0, -1], f"pgd/{rarest}": attacked[0, -1]}
    for key, own, left in zip(("map", "map_50"), clean.mean(1), attacked.mean(1), strict=True):
        values |= {key: own, f"pgd/{key}": left, f"pgd/{key}_drop": own - left}
    return values


def samples_of(world, pictures, count):
    rng = np.random.default_rng(1)
    for _ in range(count):
        chosen = np.sort(rng.choice(POPULATION, pictures, replace=False))
        yield {name: each.select(chosen) for name, each in population(world).items()}


def coverage(world, pictures, samples, resamples):
    """Give, by key, the share of the intervals given that hold the true value."""
    truths, holds = true_values(world), defaultdict(list)
    names = {label: str(label) for label in range(1, len(WORLDS[world][0]) + 1)}
    for sample in samples_of(world, pictures, samples):
        found = find_intervals(sample, Bootstrap(resamples), 100, names)
        for key, truth in truths.items():
            low, high = found.bounds.get(f"test_metrics/{key}", [math.nan] * 2)
            if not math.isnan(low):
                holds[key].append(low <= truth <= high)
            elif "per_class" not in key:
                assert found.why_none[f"test_metrics/{key}"]
    return {key: float(np.mean(each)) for key, each in holds.items()}


@pytest.mark.slow
@pytest.mark.parametrize("pictures", [12, 50])
def test_nine_in_ten_intervals_hold_the_truth_of_a_rare_class(pictures):
    shares = coverage("a weak rare class", pictures, samples=80, resamples=60)
    assert len(shares) == 8
    assert min(shares.values()) >= 0.9, shares


@pytest.mark.slow
@pytest.mark.parametrize("pictures", [12, 50])
@pytest.mark.parametrize("world", list(WORLDS)[:-1])
def test_the_same_in_other_worlds(world, pictures):
    shares = coverage(world, pictures, samples=200, resamples=100)
    assert min(shares.values()) >= 0.9, shares


def test_without_the_classes_names_a_small_set_may_lack_one():
    truth, holds = true_values("a weak rare class")["map"], []
    for sample in samples_of("a weak rare class", 12, 40):
        low, high = bootstrap_intervals(sample["clean"], {}, resamples=40)["map"]
        holds.append(low <= truth <= high)
    assert np.mean(holds) >= 0.9


def test_an_ordinary_set_keeps_the_plain_percentiles():
    (sample,) = samples_of("no rare class", 50, 1)
    values = resampled_scores(sample["clean"], match(sample["clean"]), 50)[:, 0]
    found = bootstrap_intervals(sample["clean"], {}, resamples=50, labels=[1, 2, 3])
    assert found["map"] == pytest.approx(np.quantile(values, [0.025, 0.975]))


def perfect(objects_by_image):
    metric = MeanAveragePrecision()
    for count in objects_by_image:
        boxes = 100 * torch.arange(count)[:, None] + torch.tensor([0.0, 0, 40, 40])
        truth = {"boxes": boxes, "labels": torch.ones(count, dtype=torch.long)}
        metric.update([truth | {"scores": torch.ones(count)}], [truth])
    return find_intervals({"clean": metric.gather()}, Bootstrap(10), 100, {1: "car"}).bounds


def test_many_objects_narrow_a_classes_margin_unless_they_are_in_very_few_images():
    def low(images, objects):
        return perfect([objects] * images)["test_metrics/map_per_class/car"][0]

    assert low(4, 5) == low(4, 1) < low(12, 1) < low(12, 5) < 1


@pytest.mark.parametrize("images", [12, 50])
def test_a_class_that_was_always_found_may_yet_be_missed(images):
    low, _ = perfect([1] * images)["test_metrics/map_per_class/car"]
    assert low**images == pytest.approx(0.05)  # the chance of no miss, if that is the true AP


def only(label, sample):
    image, target = sample
    return image, {key: target[key][label - 1 : label] for key in ("boxes", "labels")}


def test_what_rests_on_one_picture_is_null_with_its_reason(tmp_path):
    data = [only(1, picture(number)) for number in range(4)] + [only(2, picture(4))]
    some = mart.evaluate(Tiny(), data, class_names=CLASSES)
    assert None not in some.intervals["test_metrics/map_per_class/red"]
    assert some.intervals["test_metrics/map_per_class/green"] == [None, None]
    assert list(some.content["why_no_interval"]) == ["test_metrics/map_per_class/green"]

    none = mart.evaluate(Tiny(), data[3:], class_names=CLASSES, output_dir=tmp_path / "run")
    assert none.intervals["test_metrics/map"] == [None, None]
    for text in str(none), (tmp_path / "run" / "report.html").read_text():
        assert "No class is in more than one image." in text
    assert json.loads((tmp_path / "run" / "resamples.json").read_text())["test_metrics/map"] == []


def test_boundless_resamples_are_refused_before_any_work(demo, tmp_path, capsys):
    with pytest.raises(UserError, match="resamples=1000000000 is above the limit"):
        bootstrap_intervals(population("no rare class")["clean"], {}, resamples=10**9)
    message = refusal(capsys, tmp_path / "run", *demo, "bootstrap.resamples=1000000000")
    assert "bootstrap.resamples=1000000000 is above the limit of 100,000" in message
    assert not (tmp_path / "run" / "checkpoints").exists()
