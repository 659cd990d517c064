"""What the table, the page, comparisons and the gate say of the figures at the threshold."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import pytest

import mart
from mart import attacks
from mart.report.__main__ import main
from mart.report.charts import size_plots, threshold_plots
from mart.report.checks import false_rows, self_checks
from mart.report.headline import headline
from mart.report.results import read_results
from mart.report.rows import percent
from tests.helpers import results_of
from tests.tiny import Tiny, picture, write_pictures

RED = "=<b>red"
LEAD = "test_metrics/sticker/lost_rate_minus_random"
SAMPLES = [picture(number) for number in range(5)]
TRAINING = [picture(number) for number in range(10, 14)]


def evaluate(folder, chosen, detector=None, **options):
    options = {"threshold": 0.35, "resamples": 20, "class_names": [RED, "green"], **options}
    return mart.evaluate(detector or Tiny(), SAMPLES, chosen, output_dir=folder, **options)


@pytest.fixture(scope="module")
def budgets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("budgets")
    chosen = {f"pgd_eps{eps}": attacks.pgd(eps=eps, steps=2) for eps in (1, 16, 32)}
    evaluate(folder, chosen | {"noise": attacks.noise(eps=32)})
    return folder


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patched")
    patch = attacks.standard_patch(classes=[RED], size=0.35, max_gradients=60, width_cm=12)
    evaluate(folder, {"sticker": patch, "fgsm": attacks.fgsm(eps=16)}, fit_data=TRAINING)
    return folder


def report(*words):
    return main([*map(str, words)])


def with_lost(folder, lost):
    """Read a run as if these rows had lost so many of 100 objects."""
    results = read_results(folder)
    for name, count in lost.items():
        patch = results.attacks[name].threat.patch
        views = patch.views if patch else 1
        results.metrics[f"test_metrics/{name}/lost_rate"] = count / 100
        results.counts[f"test_metrics/{name}/lost_rate"] = count * views, 100 * views
    return results


def copy_with(source, folder, change):
    content = results_of(source)
    change(content)
    folder.mkdir()
    (folder / "results.json").write_text(json.dumps(content))
    return folder


def filled_columns(capsys, *arguments):
    """Give, by the heading of each figure's column, which runs have a value in it."""
    capsys.readouterr()
    assert report(*arguments, "--format=csv") == 0
    printed = capsys.readouterr()
    rows = list(csv.DictReader(io.StringIO(printed.out)))
    names = [name for name in rows[0] if f"{name} low" in rows[0]]
    return {name: [bool(row[name]) for row in rows] for name in names}, printed.err


def test_a_lost_share_has_its_counts_its_threshold_and_its_control(budgets):
    counts = results_of(budgets)["diagnosis"]["counts"]
    found, lost, by_noise = (
        counts["clean"]["found"],
        *(counts[n]["lost"] for n in ("pgd_eps32", "noise")),
    )
    assert lost > by_noise
    results = mart.Results.load(budgets)
    for text in str(results), results._repr_html_(), (budgets / "report.html").read_text():
        sentence = re.search("Under the budget L-inf eps 32.*", text)[0]
        assert f"threshold of 0.35, the detector finds {found} of 10 objects" in sentence
        assert f"loses {lost} of those ({lost / found:.0%}; 95% interval " in sentence
        assert f"against {by_noise} ({by_noise / found:.0%}) under the control noise" in sentence
        assert "No control of this budget was run." in text
        assert "score 0.5" not in text


def test_a_patch_is_set_beside_the_random_patch_of_its_size(tmp_path):
    chosen = {
        "patch": attacks.patch(placement="objects", size=0.9, steps=2),
        "random": attacks.random_patch(placement="objects", size=0.9),
        "small": attacks.random_patch(placement="objects", size=0.4),
    }
    results = evaluate(tmp_path, chosen, resamples=0)
    (sentence,) = [each for each in headline(read_results(tmp_path)) if "patch leaves" in each]
    share = results.metrics["test_metrics/random/lost_rate"]
    assert f"({share:.0%}) under the control random." in sentence
    assert "small" not in sentence


def test_the_headline_names_the_score_below_which_nothing_is_reported(detector, dataset, tmp_path):
    detector.model.roi_heads.score_thresh = 0.4
    folder = tmp_path / "run"
    mart.evaluate(detector.model, dataset, threshold=0.35, resamples=0, output_dir=folder)
    answer = (folder / "report.html").read_text().partition('id="answer"')[2].partition("</div>")[0]
    for text in answer, str(mart.Results.load(folder)):
        assert "The detector reports nothing below a score of 0.4" in text
        assert "the threshold of 0.35 acts as one of 0.4" in text


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        (
            (10, 49, 50),
            "between eps 16 (49 of 100 lost) and eps 32 (50 of 100 lost, against 99 under",
        ),
        ((10, 70, 40), "between eps 1 (10 of 100 lost) and eps 16 (70 of 100 lost)"),
        ((60, 70, 80), "even the smallest budget, eps 1 (60 of 100 lost), loses at least half"),
        ((1, 2, 30), "was tried loses half of the objects found clean, up to eps 32 (30 of 100"),
    ],
)
def test_the_headline_says_where_half_are_lost(lost, words, budgets):
    names = "pgd_eps1", "pgd_eps16", "pgd_eps32", "noise"
    sentences = headline(with_lost(budgets, dict(zip(names, (*lost, 99), strict=True))))
    (sentence,) = [each for each in sentences if "Under L-inf, at a threshold of 0.35" in each]
    assert words in sentence


def test_without_labels_the_headline_claims_no_recall(tmp_path):
    root, _ = write_pictures(tmp_path, range(3))
    images = mart.data.CocoDetection(root, unlabelled=True)
    chosen = {"fgsm": attacks.fgsm(eps=16)}
    results = mart.evaluate(Tiny(), images, chosen, class_names=["red", "green"], resamples=0)
    assert re.search(r"finds \d+ objects in the clean images, which have no labels", str(results))


def test_rounding_claims_neither_none_nor_all():
    assert list(map(percent, (0, 0.004, 0.996, 1))) == ["0%", "under 1%", "over 99%", "100%"]


def test_the_closing_table_has_counts_intervals_and_classes(budgets):
    results = mart.Results.load(budgets)
    lines = str(results).split("\n\n")[1].splitlines()
    at = next(at for at, line in enumerate(lines) if line.startswith("pgd_eps16"))
    figures, intervals, *classes = lines[at : at + 4]
    for key in ("recall", "precision", "false_per_image", "lost_rate"):
        flat = f"test_metrics/pgd_eps16/{key}"
        count, total = results.content["counts"][flat]
        assert f"{count / total:.3f} {count}/{total}" in figures
        assert "{:.3f} to {:.3f}".format(*results.intervals[flat]) in intervals
        count, total = results.content["counts"][f"{flat}_per_class/green"]
        assert not total or any(f" {count}/{total}" in line for line in classes)
    assert {line.split()[0] for line in classes} == {RED, "green"}


@pytest.mark.parametrize("name", ["sticker", "standard_patch_size0.35"])
def test_the_tables_fit_a_terminal_with_the_controls_under_their_patch(name, patched):
    content = json.loads((patched / "results.json").read_text().replace("sticker", name))
    content["attacks"] = dict(sorted(content["attacks"].items(), key=lambda each: len(each[0])))
    for table in str(mart.Results(content, {})).split("\n\n")[:2]:
        assert max(map(len, table.splitlines())) <= 80
        names = re.findall(r"^(?:st\S+|fgsm)", table, re.MULTILINE)
        assert names == ["fgsm", name, f"{name}/grey", f"{name}/random"]


def test_recall_is_plotted_against_the_threshold(budgets):
    results = read_results(budgets)
    (plot,) = threshold_plots(results)
    assert plot.mark == 0.35
    lines = {line.label: dict(line.points) for line in plot.lines}
    assert lines["clean"][0.35] == results.metrics["test_metrics/recall"]
    assert lines["pgd_eps16"][0.35] == results.metrics["test_metrics/pgd_eps16/recall"]
    assert "Recall against the threshold" in (budgets / "report.html").read_text()


def test_a_patchs_headline_counts_its_own_class_over_its_views(patched):
    results = read_results(patched)
    views = results.attacks["sticker"].threat.patch.views
    (sentence,) = [each for each in headline(results) if each.startswith("In a simulation")]
    lost, found = results.counts["test_metrics/sticker/lost_rate"]
    assert f"finds {found // views} of 5 objects of the class {RED} in the clean" in sentence
    assert f"loses {round(lost / views, 1):g} of those" in sentence
    assert f"on average over {views} views" in sentence
    assert "a patch made for this detector" in sentence
    assert "as wide as 35% of the object's diagonal" in sentence
    assert re.search(
        r"%\) under a grey control square and .*%\) under a random control square", sentence
    )


def test_the_patchs_section(patched):
    page = (patched / "report.html").read_text()
    section = page.partition("<h2>The patch</h2>")[2].partition("<h2>")[0]
    for words in ("nothing was printed", "data:image/png", 'class="picture"', "grey square"):
        assert words in section
    assert 'href="attacks/sticker/print.pdf"' in section
    assert "12 cm wide" in section
    assert "sticker/grey" not in page.partition("Why it fails")[2].partition("Self-checks")[0]
    assert RED not in page
    assert "over all classes, including any that an attack" in page
    assert "The checks passed, without a control for fgsm." in page

    results = read_results(patched)
    (plot,) = size_plots(results)
    for line, name in zip(plot.lines, ("sticker", "sticker/grey", "sticker/random"), strict=True):
        assert line.points == [(0, 0), (0.35, results.metrics[f"test_metrics/{name}/lost_rate"])]


def test_no_picture_comes_from_outside_the_folder(patched, tmp_path):
    folder = shutil.copytree(patched, tmp_path / "run")
    path = folder / "attacks/sticker/picture.png"
    path.symlink_to(path.rename(tmp_path / "private.png"))
    assert report(folder) == 0
    assert "data:image/png" not in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("lost", "lead", "words", "false"),
    [
        ((30, 10, 20), (-0.1, 0.3), None, set()),
        ((20, 10, 20), (-0.1, 0.1), "sticker loses no more objects than sticker/random", set()),
        ((15, 10, 20), (-0.15, 0.05), "The detector may resist a patch of this size", set()),
        ((0, 0, 0), (None, None), "The detector may resist a patch of this size", set()),
        ((5, 5, 40), (-0.5, -0.2), "sticker/random loses clearly more objects", {"sticker"}),
        ((96, 97, 50), (0.3, 0.6), "covering the objects does the harm", set()),
    ],
)
def test_a_patch_is_checked_by_its_lost_objects(lost, lead, words, false, patched):
    names = "sticker", "sticker/grey", "sticker/random"
    results = with_lost(patched, dict(zip(names, lost, strict=True)))
    results.metrics["test_metrics/sticker/map"] = results.metrics["test_metrics/map"]
    assert LEAD in results.intervals
    results.intervals[LEAD] = lead
    warnings = list(self_checks(results))
    assert [words in each for each in warnings] == ([True] if words else [])
    assert false_rows(results) == false


def test_a_patch_fails_the_gate_only_on_evidence_of_a_failed_fit(patched, tmp_path, capsys):
    def beaten(content):
        content["metrics"]["test_metrics/sticker/lost_rate"] = 0
        content["intervals"][LEAD] = [-0.5, -0.2]

    def masked(content):
        content["metrics"]["test_metrics/sticker/lost_rate"] = 0
        content["probe"]["gradient"] = "useless"

    def from_a_file(content):
        beaten(content)
        content["attacks"]["sticker"]["threat"]["patch"]["gradients"] = 0

    for change, code in (beaten, 3), (masked, 3), (from_a_file, 0):
        folder = copy_with(patched, tmp_path / change.__name__, change)
        assert report(folder, "--at-most", "sticker/lost_rate=1") == code
        assert report(folder, "--at-most", "sticker/grey/lost_rate=1") == 0
        assert "views or parts; threshold 0.35; 95% interval" in capsys.readouterr().err


def hiding_attacks():
    return {
        "sticker": attacks.standard_patch(size=0.27, max_gradients=2),
        "hide": attacks.pgd(eps=1, steps=2, objective="hide"),
        "noise": attacks.noise(eps=1),
    }


def test_a_tie_with_the_controls_warns_and_passes_the_gate(tmp_path):
    results = evaluate(tmp_path, hiding_attacks(), fit_data=TRAINING, threshold=0.06)
    assert report(tmp_path, "--at-most", "sticker/lost_rate=0", "hide/lost_rate=0") == 0
    assert ["The detector may resist" in each for each in results.warnings] == [True, True]


def test_no_check_speaks_of_an_undefined_figure(tmp_path):
    results = evaluate(tmp_path, hiding_attacks(), fit_data=TRAINING, threshold=0.9999)
    assert results.metrics["test_metrics/sticker/lost_rate"] is None
    assert not re.search(r"\bnan\b|loses", " ".join(results.warnings))
    assert "Check skipped: those of sticker, hide, since no object to hide" in str(results)
    assert report(tmp_path, "--at-most", "sticker/lost_rate=1") == 3


def test_an_attack_that_hides_one_class_is_judged_by_that_class(tmp_path):
    hide = attacks.pgd(eps=32, steps=10, objective="hide", classes=["green"])
    chosen = {"hide": hide, "fgsm": attacks.fgsm(eps=32), "noise": attacks.noise(eps=32)}
    results = evaluate(tmp_path, chosen, resamples=0)
    assert results.metrics["test_metrics/hide/map"] > results.metrics["test_metrics/fgsm/map"] + 0.1
    assert not results.warnings
    lost, found = results.content["counts"]["test_metrics/hide/lost_rate_per_class/green"]
    sentence = re.search("hide tries to hide.*", str(results))[0]
    assert f"finds {found} of 5 objects of the class green" in sentence
    assert f"loses {lost} of those" in sentence
    assert "The lost_rate of hide counts all classes" in str(results)


def test_a_standard_that_hides_doesnt_pass_for_the_plain_one(tmp_path, capsys):
    chosen = {"standard": attacks.standard(eps=8, max_gradients=4, objective="hide")}
    results = evaluate(tmp_path, chosen, resamples=0)
    assert re.search(r"standard \(version [0-9.]+, hiding all classes", str(results))
    assert "The aim of standard is to hide objects" in str(results)
    columns, _ = filled_columns(capsys, tmp_path, "--metrics=map")
    assert any("eps 8, hiding all classes" in name for name in columns)


def test_an_extra_budget_casts_no_doubt_on_the_columns_that_agree(budgets, tmp_path, capsys):
    def only(name):
        def change(content):
            content["attacks"] = {name: content["attacks"][name]}

        return copy_with(budgets, tmp_path / name, change)

    small, large = only("pgd_eps1"), only("pgd_eps16")
    columns, notes = filled_columns(capsys, budgets, small, "--metrics=map")
    assert columns["pgd (L-inf eps 1) map"] == [True, True]
    assert "budget" not in notes
    assert "differ in budget" in filled_columns(capsys, small, large, "--metrics=map")[1]


def test_runs_at_other_thresholds_share_only_what_doesnt_depend_on_it(patched, tmp_path, capsys):
    other = copy_with(patched, tmp_path / "other", lambda content: content.update(threshold=0.6))
    columns, notes = filled_columns(capsys, patched, other, "--names=a,b")
    assert "differ in their threshold" in notes
    shared = {name for name, filled in columns.items() if all(filled)}
    assert {name for name in shared if "/" not in name} == {"clean map", "fgsm (L-inf eps 16) map"}
    assert not any(name.endswith("lost_rate") for name in shared)
    assert columns["clean (threshold 0.6) recall"] == [False, True]


@pytest.mark.parametrize("key", ["version", "classes", "size", "gradients"])
def test_unlike_patches_share_no_column(key, patched, tmp_path, capsys):
    def change(content):
        threat = content["attacks"]["sticker"]["threat"]
        where = threat["patch"] if key in ("size", "gradients") else threat
        where[key] = {"version": 99, "classes": ["green"], "size": 0.1, "gradients": 0}[key]

    other = copy_with(patched, tmp_path / "other", change)
    columns, notes = filled_columns(capsys, patched, other, "--metrics=lost_rate")
    own = [filled for name, filled in columns.items() if name.startswith("sticker (")]
    assert own == [[True, False], [False, True]]
    assert ("version of standard_patch" in notes) == (key == "version")


def test_comparisons_have_counts_and_paired_intervals(budgets, tmp_path, capsys):
    stored, key = results_of(budgets), "test_metrics/pgd_eps16/lost_rate"
    assert report(budgets, "--format=csv") == 0
    long = {row["attack"]: row for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}
    counts = [float(long["pgd_eps16"][f"lost_rate {part}"]) for part in ("count", "out of")]
    assert counts == stored["counts"][key]

    same = shutil.copytree(budgets, tmp_path / "same")
    assert report(same, "--baseline", budgets, "--format=csv") == 0
    first, _, difference = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert float(first["pgd (L-inf eps 16) lost_rate count"]) == stored["counts"][key][0]
    for name in "clean recall", "clean false_per_image", "pgd (L-inf eps 16) lost_rate":
        low, high = (float(difference[f"{name} {bound}"]) for bound in ("low", "high"))
        assert low <= float(difference[name]) == 0 <= high


def test_an_earlier_release_gets_counts_and_compares(budgets, capsys):
    released = Path(__file__).parent / "released" / "1b3845a" / "run"
    found = results_of(released)["diagnosis"]["counts"]["clean"]["found"]
    assert f"At a threshold of 0.5, the detector finds {found} of" in str(
        mart.Results.load(released)
    )
    columns, _ = filled_columns(capsys, released, budgets, "--names=old,new")
    assert columns["clean map"] == [True, True]
    assert columns["clean (threshold 0.35) recall"] == [False, True]
