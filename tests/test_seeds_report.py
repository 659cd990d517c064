"""One table and one figure from a sweep over seeds and recipes."""

import csv
import io
import json
import shutil
import subprocess
from math import hypot
from statistics import fmean, stdev

import pytest
from scipy import stats

import mart
from mart import attacks
from mart.__main__ import main as command
from mart.report.__main__ import main
from mart.report.compare.curves import group_plots
from mart.report.compare.groups import by_seed
from mart.report.compare.runs import find_runs, load_runs
from tests.helpers import results_of
from tests.tiny import CLASSES, Tiny, picture

pytestmark = pytest.mark.slow

ORDINARY, HARDENED = "train_attack=null", "train_attack=fgsm"
JOBS = {ORDINARY: (0, 1, 2), HARDENED: (3, 4, 5)}
PGD = "pgd_steps2 (L-inf eps 8)"


def run_sweep(folder, *overrides):
    assert command(["-m", *map(str, overrides), f"hydra.sweep.dir={folder}"]) == 0
    return folder


@pytest.fixture(scope="module")
def sweep(shared, demo, trained):
    base, lock = shared
    with lock:
        if not (base / "seeds" / "5" / "report.html").exists():
            run_sweep(
                base / "seeds",
                *(word for word in demo if not word.startswith(("attack=", "bootstrap."))),
                *(f"weights={trained}", "trainer.max_steps=3", "bootstrap.resamples=30"),
                *("train_attack=null,fgsm", "train_attack.fgsm.eps=2", "seed=0,1,2"),
                *("attack=[pgd,noise]", "attack.pgd.steps=[1,2]", "model.training_metrics=false"),
            )
    return base / "seeds"


@pytest.fixture
def copied(sweep, tmp_path):
    """Only what a comparison reads."""
    for job in range(6):
        (tmp_path / "sweep" / str(job)).mkdir(parents=True)
        for name in "results.json", "resamples.json":
            shutil.copy(sweep / str(job) / name, tmp_path / "sweep" / str(job))
    return tmp_path / "sweep"


def printed(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr()


def table(capsys, *arguments):
    return list(csv.DictReader(io.StringIO(printed(capsys, *arguments, "--format=csv").out)))


def figures(sweep, recipe, key):
    return [results_of(sweep / str(job))["metrics"][f"test_metrics/{key}"] for job in JOBS[recipe]]


def change(folder, **content):
    (folder / "results.json").write_text(json.dumps(results_of(folder) | content))


def test_each_recipe_is_a_row_with_its_mean_spread_and_seeds(sweep, capsys):
    rows = table(capsys, sweep, "--metrics=map")
    assert [(row["run"], row["seeds"]) for row in rows] == [(ORDINARY, "3"), (HARDENED, "3")]
    for row in rows:
        own = figures(sweep, row["run"], "map")
        assert float(row["clean map"]) == pytest.approx(fmean(own))
        assert float(row["clean map sd"]) == pytest.approx(stdev(own))
        assert stdev(own) > 0
    text = printed(capsys, sweep).out
    assert f"{fmean(own):.3f} ± {stdev(own):.3f}" in text
    assert "The figures are of 3 synthetic test images." in text


def test_a_difference_of_recipes_covers_their_seeds(copied, capsys):
    def difference():
        *_, row = table(capsys, copied, "--baseline", copied / "1")
        assert row["run"] == f"{HARDENED} minus {ORDINARY}"
        return [float(row[f"clean recall{part}"]) for part in ("", " low", " high")]

    value, _, _ = difference()
    assert value == pytest.approx(
        fmean(figures(copied, HARDENED, "recall")) - fmean(figures(copied, ORDINARY, "recall"))
    )

    def spread_seeds(by):
        """Keep each recipe's mean and resamples."""
        for recipe, jobs in JOBS.items():
            mean = fmean(figures(copied, recipe, "recall"))
            for job, shift in zip(jobs, (-by, 0, by), strict=True):
                metrics = results_of(copied / str(job))["metrics"]
                change(copied / str(job), metrics=metrics | {"test_metrics/recall": mean + shift})

    spread_seeds(0)
    _, low, high = difference()
    spread_seeds(0.1)
    sides = (figures(copied, recipe, "recall") for recipe in (HARDENED, ORDINARY))
    least, most = stats.ttest_ind(*sides, equal_var=False).confidence_interval()
    below, above = hypot(value - low, value - least), hypot(high - value, most - value)
    assert difference() == pytest.approx([value, value - below, value + above])


def test_with_one_seed_the_verdict_is_of_the_weights(sweep, capsys):
    text = printed(capsys, sweep, "--baseline", sweep / "0").out
    assert f"the recipe {HARDENED} gives no clearly different map on clean images" in text
    for runs in (sweep / "3", sweep / "4"), (sweep / "0", sweep / "3"):
        text = printed(capsys, *runs, "--baseline", sweep / "0").out
        assert "holds for these weights alone" in text
        assert "recipe" not in text
    text = printed(capsys, sweep / "1", "--baseline", sweep / "0").out
    assert "differ only in their seed" in text and "minus" not in text


def test_each_lists_the_single_runs(sweep, capsys):
    rows = table(capsys, sweep, "--each", "--metrics=map")
    assert [row["run"] for row in rows] == list("012345")
    assert {"seed=1", HARDENED} <= set(rows[4]["settings"].split())
    assert [row["run"] for row in table(capsys, sweep, "--names=a,b")] == ["a", "b"]
    assert len(table(capsys, sweep, "--names=a,b,c,d,e,f")) == 6


def test_the_long_form_has_the_seed_and_the_settings_on_every_line(sweep, capsys):
    lines = table(capsys, sweep)
    found = [(line["run"], line["seed"], line["train_attack"], line["group"]) for line in lines]
    assert found == [
        (str(job), str(seed), recipe.partition("=")[2], recipe)
        for recipe, jobs in JOBS.items()
        for seed, job in enumerate(jobs)
        for _attack in range(4)
    ]
    assert all(line["settings"] for line in lines)


def test_runs_that_are_tested_again_keep_their_seeds_and_recipes(sweep, tmp_path, capsys):
    folders = ",".join(str(sweep / job) for job in "0134")
    again = run_sweep(tmp_path / "again", f"resume={folders}", "fit=false", "attack=fgsm")
    rows = table(capsys, again, "--metrics=map")
    assert [(row["run"], row["seeds"]) for row in rows] == [(ORDINARY, "2"), (HARDENED, "2")]
    last = table(capsys, again, "--each", "--metrics=map")[-1]
    assert {"seed=1", HARDENED} <= set(last["settings"].split())
    assert [line["seed"] for line in table(capsys, again)[::2]] == list("0101")


def test_attacks_are_set_against_one_of_them_seed_by_seed(sweep, capsys):
    rows = table(capsys, sweep, "--baseline-attack=pgd_steps1", "--metrics=map,gradients,seconds")
    row = rows[2]
    assert row["run"] == f"{ORDINARY}: each attack minus pgd_steps1"
    sides = (fmean(figures(sweep, ORDINARY, f"pgd_steps{steps}/map")) for steps in (2, 1))
    value, low, high = (float(row[f"{PGD} map{part}"]) for part in ("", " low", " high"))
    assert low < value == pytest.approx(next(sides) - next(sides)) and value < high
    assert row["clean map"] == row["pgd_steps1 (L-inf eps 8) map"] == ""
    assert [float(each[f"{PGD} gradients"]) for each in rows] == [2, 2, 1, 1]
    seconds = [results_of(sweep / job)["attack_seconds"]["pgd_steps2"] for job in "012"]
    assert float(rows[0][f"{PGD} seconds"]) == pytest.approx(fmean(seconds) / 3)


@pytest.mark.parametrize(
    ("name", "words"),
    [("pgd", "Give one of pgd_steps1, pgd_steps2"), ("PGD", "is no attack of these runs")],
)
def test_an_unclear_baseline_attack_is_refused(name, words, sweep, capsys):
    assert main([str(sweep), "--baseline-attack", name]) == 2
    assert words in capsys.readouterr().err


def test_a_baseline_attack_meets_only_those_of_its_budget(tmp_path, capsys):
    chosen = {f"pgd_eps{eps}": attacks.pgd(eps=eps, steps=1) for eps in (2, 8)}
    chosen |= {f"fgsm_eps{eps}": attacks.fgsm(eps=eps) for eps in (4, 8)}
    samples = [picture(number) for number in range(3)]
    results = mart.evaluate(Tiny(), samples, chosen, class_names=CLASSES, output_dir=tmp_path)
    _, row = table(capsys, tmp_path, "--baseline-attack=pgd", "--metrics=map")
    fgsm, pgd = (results.metrics[f"test_metrics/{name}_eps8/map"] for name in ("fgsm", "pgd"))
    assert float(row["fgsm (L-inf eps 8) map"]) == pytest.approx(fgsm - pgd)
    assert row["fgsm (L-inf eps 4) map"] == ""


def test_the_curves_are_means_with_a_band(sweep, tmp_path, capsys):
    groups, _ = by_seed(load_runs(find_runs([sweep]), named=[])[0])
    by_budget, by_effort = group_plots(groups, "map")
    assert [line.label for line in by_budget.lines[:2]] == [
        f"{ORDINARY}: pgd steps={steps}" for steps in (1, 2)
    ]
    line = by_effort.lines[1]
    assert (by_effort.x_label, line.label) == ("gradients an image", f"{HARDENED}: pgd")
    for steps, (x, y), (low, high) in zip((1, 2), line.points, line.band, strict=True):
        own = figures(sweep, HARDENED, f"pgd_steps{steps}/map")
        assert (x, y) == pytest.approx((steps, fmean(own)))
        assert low <= min(own) <= max(own) < high
    printed(capsys, sweep, "-o", tmp_path / "curves.svg")
    assert "mAP against gradients" in (tmp_path / "curves.svg").read_text()
    assert "mAP against gradients" in (sweep / "0" / "report.html").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_table_compiles(sweep, tmp_path, capsys):
    options = "--baseline", sweep / "0", "--baseline-attack=noise"
    printed(capsys, sweep, *options, "-o", tmp_path / "table.tex")
    paper = r"\documentclass{article}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    words = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper"]
    compiled = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert compiled.returncode == 0, compiled.stdout


def test_a_damaged_and_an_unfinished_run_are_named(copied, capsys):
    (copied / "0" / "results.json").write_text('{"format": 1, "metr')
    (copied / "4" / "results.json").unlink()
    (copied / "4" / ".hydra").mkdir()
    assert [row["seeds"] for row in table(capsys, copied, "--metrics=map")] == ["2", "2"]
    text = printed(capsys, copied).out
    assert "Left out, being unfinished: 4." in text and "Left out, being damaged: 0." in text
    assert main([str(copied / "0"), str(copied / "1")]) == 2
    assert main([str(copied), "--at-least", "map=0"]) == 2
    assert capsys.readouterr().err.count("passed") == 4


def test_a_run_that_is_there_twice_is_no_further_seed(copied, capsys):
    shutil.copytree(copied / "0", copied / "6")
    assert [row["seeds"] for row in table(capsys, copied, "--metrics=map")] == [*"11113"]
    assert "some also have the same seed" in printed(capsys, copied).out


def test_one_false_figure_marks_the_mean(copied, capsys):
    change(copied / "5", false_figures=[{"attack": "clean", "reason": "It saw its test."}])
    rows = table(capsys, copied, "--baseline", copied / "0")
    assert [row["clean map doubt"] for row in rows] == ["", "may be false", "may be false"]
    assert "the recipe" not in printed(capsys, copied, "--baseline", copied / "0").out


def test_other_code_or_another_backbone_is_noted_and_no_repeat(copied, capsys):
    for job in range(6):
        code = {"sha256": "ab"[job == 2] * 64, "names": ["own.Blur"], "git_commit": f"{job}" * 40}
        backbone = {"name": "resnet18", "sha256": "cd"[job == 5] * 64}
        weights = results_of(copied / str(job))["weights"] | {"backbone": backbone}
        change(copied / str(job), own_code={"defense": code}, weights=weights)
    assert [row["seeds"] for row in table(capsys, copied, "--metrics=map")] == [*"2121"]
    text = printed(capsys, copied).out
    assert "differ in the user's own code in the defense" in text and "commit 2222222222" in text
    assert "differ in their backbone's first weights" in text


def test_seeds_of_the_test_alone_say_nothing_of_a_recipe(tmp_path, capsys):
    samples, weak = [picture(number) for number in range(4)], Tiny()
    weak.weight.data[2:] *= 3
    for job, (detector, seed) in enumerate(
        (each, seed) for each in (Tiny(), weak) for seed in (0, 1)
    ):
        settings = {"seed": seed, "class_names": CLASSES, "output_dir": tmp_path / str(job)}
        mart.evaluate(detector, samples, {"pgd": attacks.pgd(steps=1)}, **settings)
    assert [row["seeds"] for row in table(capsys, tmp_path, "--metrics=map")] == ["2", "2"]
    assert "these weights alone" in printed(capsys, tmp_path, "--baseline", tmp_path / "0").out


def seeds_of(capsys, *runs):
    return [row["seeds"] for row in table(capsys, *runs, "--metrics=map")]


def set_figures(folder, found):
    own = {f"test_metrics/{key}": value for key, value in found.items()}
    change(folder, metrics=results_of(folder)["metrics"] | own)


def plots_of(folder, key):
    groups, _ = by_seed(load_runs(find_runs([folder]), named=[])[0])
    return group_plots(groups, key)


def test_a_seed_that_was_resumed_in_a_new_folder_is_still_a_repeat(copied, capsys):
    change(copied / "3", command="python -m mart resume=logs/interrupted")
    rows = table(capsys, copied, "--metrics=map")
    assert [(row["run"], row["seeds"]) for row in rows] == [(ORDINARY, "3"), (HARDENED, "3")]
    assert "3 was resumed" in printed(capsys, copied).out

    shutil.copytree(copied / "0", copied / "6")  # a seed that is there already
    change(copied / "6", command="python -m mart resume=logs/0 fit=false")
    change(copied / "3", command="python -m mart resume=logs/interrupted model.own_setting=1")
    assert seeds_of(capsys, copied) == [*"3121"]


def test_the_same_weights_are_the_same_wherever_they_lie(copied, capsys):
    for job in range(3):
        weights = {"sha256": "a" * 64, "started_from": f"logs/{job}/checkpoints/last.ckpt"}
        change(copied / str(job), weights=weights, seed=job)
    assert seeds_of(capsys, copied) == [*"33"]


def test_a_defence_without_settings_counts_and_a_dropped_one_does_not(copied, capsys):
    for job in range(3):
        change(copied / str(job), defense={"autocontrast": {}} if job else {"jpeg": None})
    rows = table(capsys, *(copied / job for job in "012"), "--metrics=map")
    assert [row["run"] for row in rows] == ["defense=null", "defense=autocontrast"]


def test_the_same_trainings_behind_a_defence_are_paired_seed_by_seed(copied, capsys):
    def difference(recalls):
        for job, recall in enumerate(recalls):
            set_figures(copied / str(job), {"recall": recall})
            set_figures(copied / str(5 - job), {"recall": recall + 0.1})
        *_, row = table(capsys, copied, "--baseline", copied / "0", "--metrics=recall")
        return [float(row[f"clean recall{part}"]) for part in ("", " low", " high")]

    for job in range(3):
        shutil.copytree(copied / str(job), copied / str(5 - job), dirs_exist_ok=True)
        change(copied / str(5 - job), defense={"jpeg": {"quality": 75}})
    assert difference([0.2, 0.5, 0.8]) == pytest.approx(difference([0.5, 0.5, 0.5]))


def test_a_damaged_seed_of_the_baseline_is_named_and_left_out(copied, tmp_path, capsys):
    (tmp_path / "base").mkdir()
    for job in "012":
        shutil.move(copied / job, tmp_path / "base")
    (tmp_path / "base" / "1" / "results.json").write_text("{")
    text = printed(capsys, copied, "--baseline", tmp_path / "base").out
    assert "Left out, being damaged: base/1." in text and f"{HARDENED} minus {ORDINARY}" in text
    for job in "02":
        (tmp_path / "base" / job / "results.json").write_text("{")
    assert main([str(copied), "--baseline", str(tmp_path / "base")]) == 2


def test_a_figure_that_one_seed_lacks_costs_only_its_own_line(copied):
    set_figures(copied / "0", {"pgd_steps1/precision": None})
    set_figures(copied / "1", {"pgd_steps2/precision": None})
    set_figures(copied / "2", {"pgd_steps2/precision": None})
    set_figures(copied / "3", {"pgd_steps1/precision": None})
    lines = plots_of(copied, "precision")[0].lines
    assert [line.label for line in lines] == [
        f"{ORDINARY}: noise",
        f"{HARDENED}: pgd steps=2",
        f"{HARDENED}: noise",
    ]


def test_two_sets_of_the_same_corruptions_keep_their_own_lines(copied):
    for job in range(6):
        described = results_of(copied / str(job))["attacks"]
        for severity, name in enumerate(("pgd_steps1", "pgd_steps2"), start=1):
            threat = {"kind": f"fog at severity {severity}", "eps": None, "control": True}
            described[name]["threat"] = threat | {"kinds": ["fog"], "severities": [severity]}
            set_figures(copied / str(job), {f"{name}/fog/{severity}/map": 0.4 / severity})
        change(copied / str(job), attacks=described)
    ends = [line.points[-1] for line in plots_of(copied, "map")[-1].lines]
    assert ends == [pytest.approx([1, 0.4]), pytest.approx([2, 0.2])] * 2


def test_a_baseline_attack_may_have_its_familys_name(tmp_path, capsys):
    chosen = {"pgd": attacks.pgd(steps=1), "pgd_steps2": attacks.pgd(steps=2)}
    mart.evaluate(Tiny(), [picture(0)], chosen, class_names=CLASSES, output_dir=tmp_path)
    _, row = table(capsys, tmp_path, "--baseline-attack=pgd", "--metrics=gradients")
    assert float(row[f"{PGD} gradients"]) == 1


def test_work_that_was_not_counted_is_not_called_none(tmp_path, capsys):
    chosen = {
        f"universal_patch_steps{steps}": attacks.universal_patch(steps=steps, resolution=8)
        for steps in (1, 2)
    }
    data = {"data": [picture(0)], "fit_data": [picture(1), picture(2)]}
    mart.evaluate(Tiny(), attacks=chosen, **data, class_names=CLASSES, output_dir=tmp_path)
    (row,) = table(capsys, tmp_path, "--metrics=gradients")
    assert [cell for key, cell in row.items() if key.endswith(" gradients")] == ["", ""]
    assert "against queries" not in (tmp_path / "report.html").read_text()


def test_runs_without_a_test_are_named_by_their_folders_and_shape_no_row(copied, capsys):
    for job in "01":
        change(copied / job, metrics={}, attacks={})
    assert [row["run"] for row in table(capsys, copied, "--metrics=map")] == [ORDINARY, HARDENED]
    assert "Left out, having run no test: 0, 1." in printed(capsys, copied).out
    assert len(table(capsys, copied, "--names=a,b")) == 2


@pytest.mark.parametrize(("file", "seeds"), [("last.ckpt", "123"), ("best.ckpt", "33")])
def test_a_training_that_was_cut_short_is_no_repeat(file, seeds, copied, capsys):
    for job in range(6):
        weights = results_of(copied / str(job))["weights"] | {"started_from": f"{job}/{file}"}
        weights["recipe"][-1]["last_step"] -= job == 0
        change(copied / str(job), weights=weights, command=f"resume={job} fit=false")
    assert [row["seeds"] for row in table(capsys, copied, "--metrics=map")] == [*seeds]


def test_seeds_that_share_some_first_weights_are_no_repeats(copied, capsys):
    for job, first_seed in enumerate([0, 0, 1, 0, 1, 2]):
        weights = results_of(copied / str(job))["weights"]
        weights["recipe"][0]["settings"]["seed"] = first_seed
        change(copied / str(job), weights=weights)
    assert [row["seeds"] for row in table(capsys, copied, "--metrics=map")] == [*"1113"]


def test_figures_of_unlike_metrics_get_no_verdict(copied, capsys):
    for job in JOBS[HARDENED]:
        change(copied / str(job), metric="own.Metric")
    text = printed(capsys, copied, "--baseline", copied / "0").out
    assert "differ in their metric" in text and "the recipe" not in text
