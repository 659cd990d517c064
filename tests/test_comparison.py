"""The table for readers, its paired differences and its curves."""

import csv
import io
import json
import shutil
import xml.dom.minidom
from functools import partial

import numpy as np
import pytest

import mart
from mart import attacks
from mart.evaluation.intervals import Bootstrap
from mart.report.__main__ import main
from tests.helpers import results_of
from tests.tiny import CLASSES, Tiny, picture

COUNT = 20  # from which a class that is in every image needs no margin
SAMPLES = [picture(number) for number in range(COUNT)]
NAMES = ["=1+1", r"_<b>$\input{a}$, 5%"]
NAMED = "--names", f'{NAMES[0]},"{NAMES[1]}"'
PGD_8 = "pgd (L-inf eps 8) map"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`plain` and `weak` are two detectors under two seeds; `elsewhere` saw other images."""
    folder, weak = tmp_path_factory.mktemp("runs"), Tiny()
    weak.weight.data[2:] *= 3  # its boxes are looser
    both = {f"pgd_eps{eps}": attacks.pgd(eps=eps, steps=1) for eps in (2, 8)}
    one = {"pgd": attacks.pgd(eps=8, steps=1)}
    evaluate = partial(mart.evaluate, class_names=CLASSES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mart.evaluation.call.Bootstrap", lambda: Bootstrap(resamples=40))
        evaluate(Tiny(), SAMPLES, both, output_dir=folder / "plain")
        evaluate(weak, SAMPLES, one, seed=1, output_dir=folder / "weak")
        evaluate(Tiny(), SAMPLES[1:], one, output_dir=folder / "elsewhere")
    return folder


def table(capsys, *arguments):
    assert main([*map(str, arguments), "--format", "csv"]) == 0
    printed = capsys.readouterr()
    return list(csv.DictReader(io.StringIO(printed.out))), printed.err


def test_a_row_for_each_run_and_a_column_for_each_budget(runs, capsys):
    (plain, weak), _ = table(capsys, runs / "plain", runs / "weak", "--metrics", "map,map_75")
    stored = results_of(runs / "plain")
    assert float(plain[PGD_8]) == stored["metrics"]["test_metrics/pgd_eps8/map"]
    bounds = [float(plain[f"{PGD_8} {bound}"]) for bound in ("low", "high")]
    assert bounds == stored["intervals"]["test_metrics/pgd_eps8/map"]
    other = results_of(runs / "weak")["metrics"]
    assert float(weak[f"{PGD_8}_75"]) == other["test_metrics/pgd/map_75"]
    assert weak["pgd (L-inf eps 2) map"] == ""


def test_a_difference_is_paired_whatever_the_runs_seeds(runs, capsys):
    (_, _, difference), _ = table(capsys, runs / "weak", "--baseline", runs / "plain")

    def score(name, draw):
        found = json.loads((runs / name / "test_prediction.json").read_text())
        metric = mart.metrics.MeanAveragePrecision()
        for number in sorted(draw):
            own = [each for each in found if each["image_id"] == number]
            boxes = np.array([each["bbox"] for each in own])
            boxes[:, 2:] += boxes[:, :2]
            scores, labels = (np.array([each[k] for each in own]) for k in ("score", "category_id"))
            truth = {key: SAMPLES[number][1][key] for key in ("boxes", "labels")}
            metric.update([{"boxes": boxes, "scores": scores, "labels": labels}], [truth])
        return metric.compute()["map"].item()

    draws = [range(COUNT), *np.random.default_rng(0).integers(COUNT, size=(40, COUNT))]
    whole, *gaps = (score("weak", draw) - score("plain", draw) for draw in draws)
    assert difference["run"] == "weak minus plain"
    assert whole < -0.05
    found = [float(difference[f"clean map{part}"]) for part in ("", " low", " high")]
    assert found == pytest.approx([whole, *np.quantile(gaps, [0.025, 0.975])])


@pytest.mark.parametrize("flaw", ["other images", "no resamples", "another run's resamples"])
def test_runs_that_cant_be_paired_get_no_interval(flaw, runs, tmp_path, capsys):
    other = shutil.copytree(
        runs / ("elsewhere" if flaw == "other images" else "weak"), tmp_path / "o"
    )
    if flaw == "no resamples":
        (other / "resamples.json").unlink()
    elif flaw == "another run's resamples":
        shutil.copy(runs / "plain" / "resamples.json", other)
    (*_, difference), notes = table(capsys, other, "--baseline", runs / "plain")
    assert difference["clean map"] and not difference["clean map low"]
    assert ("differ in their test data" if flaw == "other images" else "no resamples") in notes


def test_names_stay_text_in_every_table_and_plot(runs, tmp_path):
    files = {kind: tmp_path / f"a.{kind}" for kind in ("csv", "html", "md", "pdf", "svg", "tex")}
    outputs = [word for path in files.values() for word in ("-o", path)]
    words = runs / "plain", runs / "weak", "--baseline", runs / "plain", *NAMED, *outputs
    assert main(list(map(str, words))) == 0
    assert files.pop("pdf").read_bytes().startswith(b"%PDF")
    text = {kind: path.read_text() for kind, path in files.items()}
    rows = list(csv.reader(io.StringIO(text["csv"])))
    assert [row[0] for row in rows[1:3]] == [f"'{NAMES[0]}", NAMES[1]]
    assert float(rows[3][1]) < 0  # a negative number is no formula
    assert "<b>" not in text["html"]
    assert r">_&lt;b&gt;$\input{a}$, 5%: pgd</text>" in text["html"]
    assert r"\_\textless{}b\textgreater{}\$\textbackslash{}input\{a\}\$, 5\%" in text["tex"]
    assert r"\_\<b\>\$\\input" in text["md"]
    assert not xml.dom.minidom.parseString(text["svg"]).getElementsByTagName("b")


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (("--names", "a,b"), "There are 3: weak, plain, elsewhere"),
        (("--names", "a,a,b"), "a name of its own"),
        (("--metrics", "mAP"), "--metrics mAP is no figure"),
        (("--baseline", "nowhere"), "holds no results.json"),
    ],
)
def test_a_slip_is_named(slip, words, runs, capsys):
    assert main([str(runs), *slip]) == 2
    assert words in capsys.readouterr().err
