"""A figure is described once, and is then computed, resampled, shown, compared and gated."""

import json

import numpy as np
import pytest
import torch

import mart
from mart import attacks
from mart.errors import UserError
from mart.evaluation.scoreboard import Outcome, Scoreboard
from mart.metrics import DetectionMetric, MeanAveragePrecision
from mart.metrics.figures import FIGURES
from mart.metrics.figures.base import Figure, Ratio
from mart.report.__main__ import main as report
from tests.helpers import refusal
from tests.tiny import CLASSES, Tiny, picture

IMAGES = 6


def found_share(matched, label=None):
    records = matched.records
    wanted = records.is_object if label is None else records.truth_labels == label
    found = records.truths_by_image(matched.diagnosis.found & wanted)
    return Ratio(found, records.truths_by_image(wanted))


def found_by_class(matched):
    return {name: found_share(matched, label) for label, name in matched.class_names.items()}


ADDED = [
    Figure("found_share", "share of the objects that are found", "higher", found_share),
    Figure("found_per_class", "Found by class", "higher", found_by_class, "classes"),
    Figure("boxes", "count of boxes", "lower", lambda each: len(each.records.detection_scores)),
]


@pytest.fixture
def added_figures():
    FIGURES.extend(ADDED)
    yield
    del FIGURES[-len(ADDED) :]


def evaluate(chosen, **options):
    data = [picture(number, height=32) for number in range(IMAGES)]
    return mart.evaluate(Tiny(), data, chosen, class_names=CLASSES, **options)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs with the added figures, which are gone again before anything reads the runs."""
    folder = tmp_path_factory.mktemp("figures")
    FIGURES.extend(ADDED)
    try:
        for name, seed in (("first", 0), ("second", 1)):
            chosen = {"pgd": attacks.pgd(eps=12, steps=5)}
            evaluate(chosen, seed=seed, output_dir=folder / name)
    finally:
        del FIGURES[-len(ADDED) :]
    return folder / "first", folder / "second"


def stored(run):
    return json.loads((run / "results.json").read_text())


def test_an_added_figure_is_in_the_results_with_its_description(runs):
    results = stored(runs[1])
    metrics, found = results["metrics"], results["diagnosis"]["counts"]["pgd"]["found"]
    assert 0 < metrics["test_metrics/pgd/found_share"] == found / (2 * IMAGES) < 1
    by_class = [metrics[f"test_metrics/pgd/found_per_class/{name}"] for name in CLASSES]
    assert np.mean(by_class) == pytest.approx(found / (2 * IMAGES))
    assert {
        "key": "boxes",
        "label": "count of boxes",
        "better": "lower",
        "group": "summary",
    } in results["figures"]


def test_a_ratio_is_resampled_with_the_draws_of_map(runs):
    with (runs[1] / "images.csv").open() as file:
        table = np.genfromtxt(file, delimiter=",", names=True, deletechars="")
    draws = np.random.default_rng(0).integers(IMAGES, size=(1000, IMAGES))
    clean, attacked = (table[f"{name}/found"][draws].mean(axis=1) / 2 for name in ("clean", "pgd"))
    intervals = stored(runs[1])["intervals"]
    for key, values in (("pgd/found_share", attacked), ("pgd/found_share_drop", clean - attacked)):
        expected = np.quantile(values, [0.025, 0.975])
        assert intervals[f"test_metrics/{key}"] == pytest.approx(expected)
    assert "test_metrics/pgd/found_per_class/red" in intervals
    assert "test_metrics/boxes" not in intervals


def test_an_added_figure_is_in_the_table_and_the_page(runs):
    results = mart.Results.load(runs[1])
    low, high = results.intervals["test_metrics/pgd/found_share"]
    assert report([str(runs[1])]) == 0
    page = (runs[1] / "report.html").read_text()
    for text in (str(results), page):
        assert "found_share" in text
        assert f"{low:.3f} to" in text
        assert f"{high:.3f}" in text
    assert "share of the objects that are found" in page
    assert "Found by class" in page


def test_an_added_figure_is_compared_in_pairs(runs, capsys):
    first, second = map(str, runs)
    assert report([first, second, "--format", "csv"]) == 0
    assert "found_share" in capsys.readouterr().out.splitlines()[0]

    options = "--each", "--metrics", "found_share", "--format", "csv"  # only their seeds differ
    assert report([second, "--baseline", first, *options]) == 0
    difference, low, high = map(float, capsys.readouterr().out.splitlines()[-1].split(",")[-3:])
    before, after = (stored(run)["metrics"]["test_metrics/pgd/found_share"] for run in runs)
    assert low <= difference <= high
    assert difference == pytest.approx(after - before)


def test_an_added_figure_is_gated(runs):
    assert report([str(runs[1]), "--at-least", "pgd/found_share=0.01"]) == 0
    assert report([str(runs[1]), "--at-least", "pgd/found_share=1"]) == 3


def test_an_attack_in_parts_gets_the_mean_of_an_added_figure(added_figures):
    results = evaluate({"weather": attacks.corruptions(kinds=["fog"], severities=[1, 5])})
    parts = [results.metrics[f"test_metrics/weather/fog/{each}/found_share"] for each in (1, 5)]
    low, high = results.intervals["test_metrics/weather/found_share"]
    assert results.metrics["test_metrics/weather/found_share"] == pytest.approx(np.mean(parts))
    assert low <= np.mean(parts) <= high


@pytest.mark.parametrize("name", ["map", "map_drop", "errors", "lost_rate", "found_share"])
def test_no_attack_takes_a_figures_name(name, added_figures):
    with pytest.raises(UserError, match="can't name an attack"):
        evaluate({name: attacks.noise()})


def test_every_figure_of_a_test_is_described():
    described = {figure.key for figure in FIGURES}
    assert len(described) == len(FIGURES)
    keys = {key.removeprefix("test_metrics/") for key in evaluate({}).metrics}
    by_class = {f"{key}_per_class" for key in ("map", "recall", "precision", "false_per_image")}
    assert keys - described == {f"{key}/{name}" for key in by_class for name in CLASSES}
    assert described - keys == {*by_class, "lost_rate_per_class", "relative_map"}


def test_a_users_own_metric_gives_its_own_figures():
    class CountingBoxes(DetectionMetric):
        def score(self, records):
            return {"boxes": {"all": float(len(records.detection_scores))}}

    class Extended(MeanAveragePrecision):
        def score(self, records):
            return super().score(records) | {"images": float(len(records))}

    for metric, key in ((CountingBoxes, "boxes/all"), (Extended, "images")):
        board = Scoreboard("test", [], metric)
        _, target = picture(0)
        board.add("clean", target, Outcome({**target, "scores": torch.ones(2)}))
        figures = board.close()
        assert figures[f"test_metrics/{key}"] > 0
        assert figures["test_metrics/true_positive_rate"] == 1


def test_the_means_over_parts_are_known_before_the_run(demo, tmp_path, capsys):
    fog = (
        "attack=corruptions",
        "attack.corruptions.kinds=[fog]",
        "attack.corruptions.severities=[1]",
    )
    message = refusal(capsys, tmp_path / "run", *demo, *fog, "optimized_metric=unknown")
    assert "test_metrics/corruptions/fog/map" in message
