"""The report command loses no file, trusts no stored one, and passes no false figure."""

import copy
import csv
import io
import json
import random
import shutil
import xml.dom.minidom
from pathlib import Path

import numpy as np
import pytest
from torch.nn.functional import pad

import mart
from mart import attacks
from mart.attacks.methods.standard.attack import STANDARD_VERSION
from mart.errors import UserError, warn
from mart.evaluation.intervals import Bootstrap
from mart.report.__main__ import main
from mart.storage.migrations.results import migrate_results
from tests.helpers import results_of
from tests.tiny import CLASSES, Tiny, picture

SAMPLES = [picture(number) for number in range(3)]


def evaluate(folder, **chosen):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mart.evaluation.call.Bootstrap", lambda: Bootstrap(resamples=10))
        return mart.evaluate(Tiny(), SAMPLES, chosen, class_names=CLASSES, output_dir=folder)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    strong = attacks.standard(eps=16, max_gradients=10)
    evaluate(folder, standard=strong, noise=attacks.noise(eps=16))
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture(params=["1b3845a", "55b2a18"])
def released(request, tmp_path):
    stored = Path(__file__).parent / "released" / request.param / "run"
    return shutil.copytree(stored, tmp_path / "released")


def report(*words):
    return main([*map(str, words)])


def store(folder, **changes):
    (folder / "results.json").write_text(json.dumps(results_of(folder) | changes))


def page_of(folder):
    assert report(folder) == 0
    return (folder / "report.html").read_text()


@pytest.mark.parametrize(
    "name", ["mine.pt", "table.md", "plot.svg", "run/results.json", "run/report.html"]
)
def test_an_output_replaces_no_other_file(name, run, tmp_path, capsys):
    if not (path := tmp_path / name).exists():
        path.write_text("mine")
    before = path.read_bytes()
    assert report(run, "-o", tmp_path / "first.csv", "-o", path) == 2
    assert f"-o {path} would replace" in capsys.readouterr().err
    assert path.read_bytes() == before
    assert not (tmp_path / "first.csv").exists()


def test_its_own_outputs_are_replaced_until_someone_edits_them(run, tmp_path):
    outputs = [word for kind in ("md", "csv", "pdf") for word in ("-o", tmp_path / f"a.{kind}")]
    for name in ("one", "one", "two"):
        assert report(run, "--names", name, *outputs) == 0
    edited = (tmp_path / "a.md").read_text() + "My notes."
    assert "two" in edited
    (tmp_path / "a.md").write_text(edited)
    assert report(run, "--names", "two", *outputs) == 2
    assert (tmp_path / "a.md").read_text() == edited


def test_a_users_own_page_stays(run, capsys):
    assert page_of(run) == page_of(run)
    (run / "report.html").write_text("<title>My: mart report</title>")
    assert report(run) == 2
    assert "report.html is not a report that mart wrote" in capsys.readouterr().err
    assert (run / "report.html").read_text() == "<title>My: mart report</title>"


def test_a_false_figure_fails_the_gate_and_is_marked(tmp_path, capsys):
    idle = attacks.fgsm(eps=32, step_size=1)
    results = evaluate(tmp_path, idle=idle, noise=attacks.noise(eps=32), pgd=attacks.pgd(eps=32))
    assert report(tmp_path, "--at-least", "map=0.1", "noise/map=0", "pgd/map=0") == 0
    for key in ("idle/map", "test_metrics/idle/map_per_class/red"):
        assert report(tmp_path, "--at-least", f"{key}=0") == 3
        assert "the run calls it false: noise does as much harm" in capsys.readouterr().err
    for text in str(results), results._repr_html_():
        assert "idle (may be false)" in text
        assert "pgd (may" not in text
    assert page_of(tmp_path).count("<mark>may be false") == 1
    # Side by side, an attack has two figures: its map and its lost_rate.
    for options, marks in (
        ("--format=markdown", 2),
        ("--format=csv", 1),
        ("--format=csv --names=a", 2),
    ):
        assert report(tmp_path, *options.split()) == 0
        assert capsys.readouterr().out.count("may be false") == marks


@pytest.mark.parametrize(
    ("warning", "codes"),
    [
        ("An image has 300 objects, so the limit of 100 detections caps recall.", [3, 3]),
        ("Another names 9, so the figures are likely far too low. Add ...", [3, 3]),
        ("With all classes as one it is 0.612, so check the class order.", [3, 3]),
        ("The data has crowd regions, which torchmetrics 0.6.0 scores as objects.", [0, 0]),
        ("Pictures of the test split that are also in the train split (2): too good.", [3, 3]),
        ("pgd: the gradient was zero or not finite in 5 of 9 fitting steps, so ...", [0, 3]),
        ("The optimizer starts afresh.", [0, 0]),
    ],
)
def test_the_gate_heeds_what_an_earlier_release_warned_of(warning, codes, released):
    store(released, warnings=[warning])
    assert [report(released, "--at-least", floor) for floor in ("map=0", "pgd/map=0")] == codes


def test_a_warning_says_itself_whose_figures_are_false(tmp_path, monkeypatch):
    def warn_twice(seconds):
        warn("Words that no report knows.", false_figures_of="pgd")
        yield "This only sounds bad, so the figures are likely far too low."

    monkeypatch.setattr("mart.evaluation.summary.time_warnings", warn_twice)
    results = evaluate(tmp_path, pgd=attacks.pgd(eps=16, steps=2))
    assert results.content["false_figures"] == [
        {"attack": "pgd", "reason": "Words that no report knows."}
    ]
    assert [report(tmp_path, "--at-least", floor) for floor in ("map=0", "pgd/map=0")] == [0, 3]


def test_classes_in_the_wrong_order_fail_the_gate(tmp_path):
    swapped = [(image, target | {"labels": 3 - target["labels"]}) for image, target in SAMPLES]
    results = mart.evaluate(Tiny(), swapped, class_names=CLASSES, output_dir=tmp_path)
    assert "check the class order" in str(results.warnings)
    assert report(tmp_path, "--at-least", "map=0") == 3


def test_a_numpy_budget_is_stored(tmp_path):
    results = evaluate(tmp_path, fgsm=attacks.fgsm(eps=np.float64(2)))
    assert results.content["attacks"]["fgsm"]["threat"]["eps"] == 2


def test_todays_results_need_no_migration(finished):
    stored = results_of(finished)
    assert migrate_results(stored) == stored


def test_an_earlier_warning_offers_no_version_and_is_said_once(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "released/1b3845a/run", tmp_path / "run")
    warning = (
        "pgd doesn't adapt to a useless gradient, so its figure may be too high. "
        "Use attack=standard, in version 3."
    )
    store(folder, warnings=[warning], probe=results_of(folder)["probe"] | {"gradient": "useless"})
    page = page_of(folder)
    assert page.count("adapt to a useless gradient") == 1
    assert "in version 3" not in page


def test_classes_that_were_stored_as_numbers_open(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "released/1b3845a/run", tmp_path / "run")
    diagnosis = results_of(folder)["diagnosis"]
    names = {label: 7000 + int(label) for label in diagnosis["names"]}
    store(folder, class_names=list(names.values()), diagnosis=diagnosis | {"names": names})
    assert "<th>7001" in page_of(folder)


@pytest.mark.parametrize("key", ["scored_images", "pixels_sha256"])
def test_a_test_split_that_lacks_what_was_scored_is_damaged(key, run, capsys):
    data = results_of(run)["data"]
    del data["test"][key]
    store(run, data=data)
    assert report(run) == 2
    assert "is damaged" in capsys.readouterr().err


def test_the_gate_heeds_the_checks_of_an_earlier_release(released):
    stored = results_of(released)["attacks"]
    stored["pgd"]["checks"]["dead_gradient_images"] = [1]
    store(released, attacks=stored)
    assert [report(released, "--at-least", floor) for floor in ("map=0", "pgd/map=0")] == [0, 3]


def test_the_checks_pass_only_if_all_were_made(run, tmp_path):
    assert "The checks passed." in page_of(run)
    other = evaluate(tmp_path / "other", pgd=attacks.pgd(eps=16), noise=attacks.noise(eps=2))
    store(run, probe=None)
    for text, lacking in (str(other), "pgd with a control"), (page_of(run), "the probe"):
        assert "The checks passed" not in text
        assert lacking in text.partition("Check skipped:")[2]


def test_a_run_that_asks_for_no_control_skips_no_check():
    taller = [(pad(image, (0, 0, 0, 8)), target) for image, target in SAMPLES]  # for corruptions
    chosen = {"pgd": attacks.pgd(eps=16), "fog": attacks.corruptions(kinds=["fog"], severities=[1])}
    text = str(mart.evaluate(Tiny(), taller, chosen, class_names=CLASSES))
    assert "The checks passed, without a control." in text
    assert "skipped" not in text


def test_unfinished_work_fails_the_gate_and_earlier_results_stand_apart(run, tmp_path, capsys):
    shutil.copytree(run, tmp_path / "sweep" / "0")
    second = shutil.copytree(run, tmp_path / "sweep" / "1")
    (earlier := second / "earlier" / "1").mkdir(parents=True)
    (second / "results.json").rename(earlier / "results.json")
    folders = second, tmp_path / "sweep", earlier
    assert [report(folder, "--at-least", "map=0") for folder in folders] == [3, 3, 0]
    assert report(second) == 2
    assert "unfinished" in capsys.readouterr().err
    assert report(tmp_path / "sweep") == 0
    table = capsys.readouterr().out
    assert "Left out, being unfinished: 1." in table
    assert table.count("\n|") == 2
    assert "the detector scores" in page_of(earlier)


@pytest.mark.slow
@pytest.mark.parametrize("stored_settings", [True, False])
def test_columns_say_their_effort(stored_settings, tmp_path, capsys):
    for name, effort in ("a", 2), ("b", 4), ("c", 4):
        cut, pgd = attacks.standard(max_gradients=effort), attacks.pgd(steps=effort)
        stored = evaluate(tmp_path / name, standard=cut, pgd=pgd, fgsm=attacks.fgsm()).content
        for attack in () if stored_settings else stored["attacks"].values():
            attack["settings"] = {"eps": 8}  # as earlier releases left them in Python
            attack["threat"].pop("max_gradients", None)
        store(tmp_path / name, attacks=stored["attacks"])
    capsys.readouterr()
    assert report(*(tmp_path / name for name in "abc"), "--format=csv", "--metrics=map") == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    filled = {key: [bool(row[key]) for row in rows] for key in rows[0] if key.endswith(") map")}
    version = f"version {STANDARD_VERSION}"
    assert filled == {
        f"standard (L-inf eps 8, {version}, max_gradients=2) map": [True, False, False],
        f"standard (L-inf eps 8, {version}, max_gradients=4) map": [False, True, True],
        "pgd (L-inf eps 8, steps=2) map": [True, False, False],
        "pgd (L-inf eps 8, steps=4) map": [False, True, True],
        "fgsm (L-inf eps 8) map": [True, True, True],
    }


def test_a_difference_of_runs_has_the_margins_of_both(run, finished, capsys):
    assert report(run, "--baseline", finished, "--format=csv") == 0
    *_, difference = csv.DictReader(io.StringIO(capsys.readouterr().out))
    value, low, high = (float(difference[f"clean map{part}"]) for part in ("", " low", " high"))
    assert low < value == 0 < high  # three images can't show that two detectors are alike


def test_what_was_recalled_is_not_called_spent(tmp_path):
    first, again = (evaluate(tmp_path, standard=attacks.standard(max_gradients=2)) for _ in "12")
    assert "spent 6 gradients" in str(first)
    assert "Recalled" not in str(first)
    for text in page_of(tmp_path), str(again):
        assert "clean on 3 of 3 images, standard on 3 of 3 images" in text
        assert "rests on 6 gradients and 0 queries, all of an earlier run" in text
        assert "spent" not in text
    del again.content["recalled"]  # as earlier releases stored it
    assert "6 outcomes" in str(again)
    assert "spent" not in str(again)


@pytest.mark.parametrize("content", ["", '{"format": 1, "metr', "[]", '{"format": 1}', "[" * 10**5])
def test_a_damaged_file_is_named(content, run, finished, capsys):
    example = sorted(run.glob("attacks/standard/examples/*"))[0]
    for path in example, run / "resamples.json":
        path.write_text(content)
    page = page_of(run)
    assert f"lacks their images: attacks/standard/examples/{example.name}" in page
    assert page.count("<h3>standard <small>") == 2
    assert mart.Results.load(run).show("standard", 1)
    assert report(run, "--baseline", finished) == 0
    assert "damaged resamples.json" in capsys.readouterr().out

    (run / "results.json").write_text(content)
    for options in [], ["--format=csv"], ["--at-least", "map=0"]:
        assert report(run, *options) == 2
        assert str(run / "results.json") in capsys.readouterr().err
    with pytest.raises(UserError, match=r"results\.json"):
        mart.Results.load(run)


def places_in(value, path=()):
    """Every place in stored content, with the first item standing for a list."""
    items = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value[:1]) if isinstance(value, list) else items:
        yield (*path, key)
        yield from places_in(item, (*path, key))


def spoiled(content, place, value):
    part = content = copy.deepcopy(content)
    for key in place[:-1]:
        part = part[key]
    if value is ...:
        del part[place[-1]]
    else:
        part[place[-1]] = value
    return content


SPOILERS = [..., None, "it's", -1, 0, 1e308, [], {}, [[]], {"a": None}]


def test_results_of_any_wrong_shape_give_no_traceback(run, finished, capsys, monkeypatch):
    monkeypatch.setattr("mart.report.charts.inline_svg", lambda plot: "")  # drawing takes long
    whole, rng = results_of(run), random.Random(0)
    for place in rng.sample(list(places_in(whole)), 60):
        content = spoiled(whole, place, rng.choice(SPOILERS))
        (run / "results.json").write_text(json.dumps(content))
        for options in [], ["--baseline", finished], ["--at-least", "map=0"]:
            code = report(run, *options)
            assert ("results.json" in capsys.readouterr().err) == (code == 2), place


def test_stored_names_and_links_lead_to_no_outside_file(run, tmp_path):
    example = json.loads(next(run.glob("attacks/standard/examples/*")).read_text())
    (outside := tmp_path / "outside" / "examples").mkdir(parents=True)
    (outside / "00000009.json").write_text(json.dumps(example | {"file_name": "SECRET"}))
    (run / "attacks/standard/examples/00000009.json").symlink_to(outside / "00000009.json")
    (run / "attacks/linked").symlink_to(outside.parent)
    stored = results_of(run)["attacks"]
    names = "../../outside", str(outside.parent), "linked", "a\0b"
    store(run, attacks=stored | dict.fromkeys(names, stored["standard"]), diagnosis=None)
    assert "SECRET" not in page_of(run)


def test_an_earlier_releases_home_folder_is_not_published(released, tmp_path, capsys):
    for name in "ab":
        file = shutil.copytree(released, tmp_path / name) / "results.json"
        file.write_text(file.read_text().replace("FOLDER", f"/home/ada/{name}"))
    assert "/home/ada" not in page_of(tmp_path / "a")
    assert report(tmp_path / "a", tmp_path / "b") == 0
    table = capsys.readouterr().out.rpartition("report.html")[2]
    assert "w.pt" in table
    assert "ada" not in table


def test_control_characters_are_dropped(run, tmp_path, capsys):
    odd = "a\x01\x1b\x7f\x9b\udc80b"
    store(run, task_name=odd, warnings=[odd])
    files = [tmp_path / f"a.{kind}" for kind in ("svg", "html", "md", "tex", "csv")]
    assert report(run, "--names", odd, *(word for path in files for word in ("-o", path))) == 0
    xml.dom.minidom.parse(str(files[0]))
    assert report(run.rename(tmp_path / odd), "--format=html", "--at-least", "map=0") == 0
    printed = capsys.readouterr()
    for text in *(path.read_text() for path in files), page_of(tmp_path / odd), *printed:
        assert "ab" in text
        assert not set(odd[1:-1]) & set(text)
