import csv
import io
import json
import shutil

import pytest

from mart.report.__main__ import main
from tests.datasets import write_coco
from tests.helpers import results_of, run

SCRIPT = "<script>alert(1)</script>"
TRICK = r"=1+1;@x|\input{a}_%"


@pytest.fixture(scope="module")
def attacked(evaluate, dev, tmp_path_factory):
    folder = tmp_path_factory.mktemp("attacked")
    content = json.loads((dev / "kwcoco_annotations.json").read_text())
    content["categories"][0]["name"] = SCRIPT
    run(
        folder / "run",
        *(*evaluate, f"datamodule.test_dataset.annFile={write_coco(content, folder)}"),
        *(
            f"model.class_names=['{SCRIPT}',vehicle]",
            f"tags=['{SCRIPT}']",
            "bootstrap.resamples=20",
        ),
        *("attack=pgd", "attack.pgd.eps=[4,16]", "attack.pgd.steps=3"),
    )
    return folder / "run"


@pytest.mark.slow
def test_the_page_in_a_browser(attacked):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    events, requests = [], []
    with playwright.sync_playwright() as tools:
        page = tools.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": 360, "height": 700}
        )
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda each: events.append(each))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((attacked / "report.html").as_uri())
        text, scores = page.inner_text("body"), page.inner_text("#scores")
        assert page.locator("script").count() == 0
        assert page.locator("svg.picture").count() == 2 * 3 * 3
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert not events
    assert [url for url in requests if not url.startswith("data:")] == [
        (attacked / "report.html").as_uri()
    ]
    results = results_of(attacked)
    for key in ("map", "map_50", "pgd_eps4/map", "pgd_eps16/map_50"):
        assert f"{results['metrics'][f'test_metrics/{key}']:.3f}" in scores
        assert "{:.3f} to {:.3f}".format(*results["intervals"][f"test_metrics/{key}"]) in scores
    assert text.count(SCRIPT) >= 3  # the tag, the class and the command
    order = "the detector scores", "The probe", "mAP against budget", "Why it fails", "most damaged"
    assert sorted(order, key=text.index) == list(order)
    for words in ("mAP against budget", "Training loss", "over its steps", "synthetic"):
        assert words in text


def test_a_moved_run_rebuilds_the_same_page(attacked, tmp_path):
    shutil.copytree(attacked, tmp_path / "moved", ignore=shutil.ignore_patterns("*.html", "*.ckpt"))
    assert main([str(tmp_path / "moved")]) == 0
    assert (tmp_path / "moved" / "report.html").read_text() == (
        attacked / "report.html"
    ).read_text()


def test_the_gallery_has_a_size_limit(attacked, tmp_path):
    shutil.copytree(attacked, tmp_path / "run", ignore=shutil.ignore_patterns("*.ckpt"))
    for path in tmp_path.glob("run/attacks/*/examples/*.json"):
        example = json.loads(path.read_text())
        example["difference"]["jpeg"] = "A" * 2_500_000
        path.write_text(json.dumps(example))
    assert main([str(tmp_path / "run")]) == 0
    assert 5e6 < (tmp_path / "run" / "report.html").stat().st_size < 7e6


def table(capsys, kind, *runs):
    assert main([*map(str, runs), "--format", kind]) == 0
    return capsys.readouterr().out


def copy_results(source, folder):
    folder.mkdir(parents=True)
    shutil.copy(source / "results.json", folder)
    return folder


def test_a_comparison_keeps_text_as_text(attacked, tmp_path, capsys):
    for name in (TRICK, "<b>"):
        copy_results(attacked, tmp_path / "sweep" / name)
    rows = list(csv.DictReader(io.StringIO(table(capsys, "csv", tmp_path / "sweep"))))
    assert {row["run"] for row in rows} == {r"'=1+1;'@x|\input{a}_%", "<b>"}
    assert float(rows[2]["map"]) == results_of(attacked)["metrics"]["test_metrics/pgd_eps16/map"]
    assert r"\textbackslash{}input\{a\}\_\%" in table(capsys, "latex", tmp_path / "sweep")
    assert "&lt;b&gt;" in table(capsys, "html", tmp_path / "sweep")
    markdown = table(capsys, "markdown", tmp_path / "sweep")
    assert r"@x\|\\input" in markdown
    assert "can't be compared" not in markdown


def test_a_comparison_shows_only_the_settings_that_tell_runs_apart(attacked, tmp_path, capsys):
    commands = {
        "first": "seed=1 model.optimizer.lr=0.1 datamodule.test_dataset.root=a/long/path",
        "second": "seed=1 resume=first fit=false attack=pgd hydra.run.dir=second",
    }
    for name, command in commands.items():
        file = copy_results(attacked, tmp_path / "runs" / name) / "results.json"
        file.write_text(json.dumps(results_of(attacked) | {"command": command}))
    rows = csv.DictReader(io.StringIO(table(capsys, "csv", tmp_path / "runs")))
    shown = {(row["run"], row["settings"]) for row in rows}
    assert shown == {("first", "model.optimizer.lr=0.1"), ("second", "resume=first")}


@pytest.mark.slow
def test_runs_that_differ_are_flagged(attacked, evaluate, tmp_path, capsys):
    run(tmp_path / "other", *evaluate, "attack=fgsm")
    capsys.readouterr()
    text = table(capsys, "markdown", attacked, tmp_path / "other")
    assert "differ in their test data" in text
    assert "differ in budget" in text
    assert main([str(tmp_path / "cwd")]) == 2
    assert "holds no results.json" in capsys.readouterr().err
