"""What the page says, on a detector that needs no training."""

import json
import re

import pytest
from msgspec.structs import replace

import mart
from mart import attacks
from mart.evaluation.intervals import Bootstrap
from mart.report.charts import progress_plots
from mart.report.examples import load_examples
from mart.report.failures import confusion_of
from mart.report.page import write_report
from mart.report.pictures import place_labels
from mart.report.results import read_results
from mart.storage.examples import ExampleBox
from mart.storage.results import Member
from tests.helpers import results_of
from tests.tiny import Tiny, picture

NAME = "<i>red"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    chosen = {
        "idle": attacks.fgsm(eps=4, step_size=1),
        "standard": attacks.standard(eps=4, max_gradients=25),
        "large": attacks.fgsm(eps=32),
        "noise": attacks.noise(eps=4),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mart.evaluation.call.Bootstrap", lambda: Bootstrap(resamples=0))
        data = [picture(1), picture(2)]
        mart.evaluate(Tiny(), data, chosen, class_names=[NAME, "green"], output_dir=folder)
    return folder


def test_the_headline_has_the_strongest_attack_of_each_budget(folder):
    page = (folder / "report.html").read_text()
    small, large = re.findall("<li>(Under the budget[^<]*)", page)
    left = results_of(folder)["metrics"]["test_metrics/standard/map"]
    assert f"eps 4, the strongest attack, standard, leaves an mAP of {left:.3f}" in small
    assert "eps 32, large leaves" in large
    assert NAME not in page


def test_the_gallery_has_scores_and_no_control(folder):
    page = (folder / "report.html").read_text()
    assert {*re.findall(r"<h3>(\w+) <small>", page)} == {"idle", "standard", "large"}
    example = load_examples(folder, "standard")[0]
    number = int(example.file_name[:6]) + 1
    (found,) = Tiny()([picture(number)[0]]).detections
    score = found["scores"][found["labels"] == 1].max()
    assert f">&lt;i&gt;red {score:.2f}</text>" in page


def test_no_line_of_progress_joins_two_members(folder):
    results = read_results(folder)
    attack = results.attacks["standard"]
    members = [Member("Erode", 10), Member("Outrank", 10), Member("Erode", 5)]
    attack.threat = replace(attack.threat, members=members)
    attack.progress_by_member = [[0.5] * member.gradients for member in members]
    plots = {plot.title.split()[1]: plot for plot in progress_plots(results)}
    (erode,), (outrank,) = plots["Erode"].lines, plots["Outrank"].lines
    steps = [None if value is None else step for step, value in erode.points]
    assert steps == [None, *range(10), None, *range(20, 25)]
    assert [step for step, _ in outrank.points[1:]] == list(range(10, 20))


def test_each_round_of_standard_has_its_progress(folder):
    attack = read_results(folder).attacks["standard"]
    assert len(attack.progress_by_member) == len(attack.threat.members) > 1
    assert len(attack.progress_by_member[0]) == attack.threat.members[0].gradients


def test_more_figures_widen_the_table_and_get_no_empty_column(folder):
    content = results_of(folder)
    content["intervals"] = {"test_metrics/map": [0.1, 0.9]}
    for number in range(6):
        key = f"a_new_figure_{number}"
        content["figures"].append({"key": key, "label": "", "better": "lower", "group": "summary"})
        content["metrics"][f"test_metrics/{key}"] = 12.0
    results = mart.Results(content, {})
    _, headings, _, clean, *_ = str(results).splitlines()
    assert headings.count("a_new_figure_") == clean.count("12.000") == 6
    assert "0.100 to 0.900" in clean
    assert headings.count("95% interval") == results._repr_html_().count("95% interval") == 1


@pytest.mark.parametrize("attacked", [False, True])
@pytest.mark.parametrize(("better", "worst"), [("higher", "b"), ("lower", "a")])
def test_the_worst_class_comes_first_whichever_way_is_better(
    better, worst, attacked, folder, tmp_path
):
    content = results_of(folder)
    content["attacks"] = {"large": content["attacks"]["large"]} if attacked else {}
    content["figures"].append({"key": "new", "label": "New", "better": better, "group": "classes"})
    for name, clean, under_attack in ("middle", 0.5, 0.5), ("a", 0.6, 0.9), ("b", 0.4, 0.1):
        content["metrics"][f"test_metrics/new/{name}"] = clean
        content["metrics"][f"test_metrics/large/new/{name}"] = under_attack
    (tmp_path / "results.json").write_text(json.dumps(content))
    table = write_report(tmp_path).read_text().partition("<h3>New")[2].partition("</table>")[0]
    assert re.findall(r"<tr><th>(\w+)<td>", table)[:2] == [worst, "middle"]
    assert ("lower is better" in table) == ("heat harm" in table) == (better == "lower")


def test_eighty_classes_make_a_small_matrix_that_loses_no_count(folder):
    diagnosis = read_results(folder).diagnosis
    diagnosis.confusion["clean"] = {
        str(label): {str(label): 100, "1": label} for label in range(2, 81)
    } | {"none": {"80": 7}}
    confusion = confusion_of(diagnosis, "clean")
    assert confusion.names == [NAME, *map(str, range(74, 81)), "72 others"]
    assert sum(map(sum, confusion.counts)) == sum(range(2, 81)) + 7900 + 7
    assert (confusion.counts[7][0], confusion.counts[-1][7]) == (80, 7)
    assert confusion.mix_ups[0] == ("80", NAME, 80)


def test_labels_stay_apart_and_inside():
    box = ExampleBox(verdict="found", box=(290, 0, 300, 20), class_name="car", score=0.9)
    above, below = place_labels([box] * 5, (300, 200))
    assert (above.top, below.top) == (0, 20)
    assert above.left + above.width == pytest.approx(300)
