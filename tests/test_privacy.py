"""What people mail holds no home folder's name and no value from the environment."""

import html
import re
import shlex
from pathlib import Path

import pytest
import torch

import mart
from mart.__main__ import main
from mart.assembly.model_settings import take_settings
from mart.storage.checkpoints import Checkpoint
from mart.storage.privacy import private, with_home, without_home
from tests.helpers import checkpoint_of, results_of, run
from tests.tiny import Tiny, write_pictures

NAME, TOKEN = "somebody", "not-for-the-report"
MAILED = ("results.json", "report.html", "checkpoints/last.ckpt", "checkpoints/best.ckpt")


@pytest.fixture
def home(tmp_path, monkeypatch):
    folder = tmp_path / NAME
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(folder)
    return folder


def leaks(folder):
    paths = [folder / name for name in MAILED if (folder / name).exists()]
    assert len(paths) >= 2
    return [
        (p.name, word) for p in paths for word in (NAME, TOKEN) if word.encode() in p.read_bytes()
    ]


@pytest.mark.slow
def test_a_run_under_a_home_folder(home, monkeypatch):
    monkeypatch.setenv("PLACE", TOKEN)
    splits = {"train": "train", "val": str(home / "val"), "test": "${oc.env:PLACE}"}
    for number, folder in enumerate(("train", "val", TOKEN)):
        write_pictures(home / folder, [2 * number + 1, 2 * number + 2])
    data = [
        f"datamodule.{split}_dataset.{key}={root}{ending}"
        for split, root in splits.items()
        for key, ending in (("root", ""), ("annFile", "/annotations.json"))
    ]
    model = "model.backbone_weights=null", "model.min_size=24", "model.max_size=32"
    command = "experiment=custom", *data, *model, "tags=[${oc.env:PLACE}]", "trainer.max_steps=1"
    command += "attack=fgsm", "bootstrap.resamples=0", "model.optimizer.name=${oc.env:OPTIMIZER}"
    monkeypatch.setenv("OPTIMIZER", "adamw")
    first = run(home / "first", *command)
    assert leaks(home / "first") == []
    assert first["data"]["val"]["root"] == "~/val"
    assert first["tags"] == ["${oc.env:PLACE}"]

    # Nothing that was left out is taken for a change, and the run goes on from each of its files.
    assert not [
        w for w in run(home / "first", *command, "resume=auto")["warnings"] if "change" in w
    ]
    more = "trainer.max_steps=2", "trust_code=true"
    resumed = run(home / "resumed", f"resume={home}/first", *more)
    alone = Path(home / "first/checkpoints/last.ckpt").rename(home / "alone.ckpt")
    assert run(home / "alone", f"resume={alone}", *more)["weights"]["step"] == 2
    assert not [warning for warning in resumed["warnings"] if "settings change" in warning]
    run(home / "tuned", *command, f"weights={alone}")
    assert leaks(home / "resumed") == leaks(home / "alone") == leaks(home / "tuned") == []
    assert checkpoint_of(home / "tuned")["origin"]["weights"] == "~/alone.ckpt"

    page = (home / "tuned/report.html").read_text()
    (words,) = re.findall("<pre>python -m mart (.*)</pre>", page)
    assert main(shlex.split(html.unescape(words))) == 0
    (again,) = home.glob("logs/custom/runs/*")
    assert results_of(again)["weights"] == results_of(home / "tuned")["weights"]


def test_a_call_under_a_home_folder(home, monkeypatch):
    monkeypatch.setenv("API_TOKEN", TOKEN)

    class Remote(torch.nn.Identity):
        def __init__(self):
            super().__init__()
            self.key, self.cache = TOKEN, str(home / "cache")

    data = mart.data.CocoDetection(*write_pictures(home / "pictures", [1, 2]))
    mart.evaluate(Tiny(), data, defense=Remote(), output_dir="run")
    assert leaks(home / "run") == []


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("HOME", "~"),
        ("weights=HOME/a.pt", "weights=~/a.pt"),
        ("HOME/a: It is cut short, as is HOME/b.", "~/a: It is cut short, as is ~/b."),
        (f"/scratch/{NAME}/data", "/scratch/<user>/data"),
        (f"/data/{NAME}else/a", f"/data/{NAME}else/a"),
    ],
)
def test_the_home_folder_is_left_out_and_comes_back(text, stored, home):
    text = text.replace("HOME", str(home))
    assert without_home(text) == stored
    assert with_home(stored) == text


def test_another_persons_folder_is_not_taken_for_the_readers(home):
    stored = without_home("/home/colleague/detr")
    assert with_home(stored) == without_home(stored) == "/home/<someone>/detr"
    settings, weights = {"repo": "/home/colleague/detr"}, Checkpoint(state_dict={})
    weights.model_settings = {"repo": stored}
    assert take_settings(settings, Path("last.ckpt"), weights, overridden=()) == []


def test_a_short_value_is_replaced_only_as_a_word():
    assert private(["aqb", "q", "run/q/x"], {"N": "q"}) == [
        "aqb",
        "${oc.env:N}",
        "run/${oc.env:N}/x",
    ]


def test_a_small_number_in_the_environment_changes_no_message():
    texts = ["attack.pgd.eps=2", "2 boxes were dropped (see a.json)."]
    assert private(texts, {"SLURM_ARRAY_TASK_ID": "2", "DATA": "."}) == texts
    assert private("pin=4711", {"PIN": "4711"}) == "pin=${oc.env:PIN}"


@pytest.mark.parametrize("given", ["/mnt/client/", "/mnt//client", "./client"])
def test_a_path_from_the_environment_is_left_out_however_it_was_spelled(given):
    assert "client" not in private(str(Path(given).absolute()), {"DATA": given})


def test_a_variable_that_is_one_of_our_own_words_leaves_the_results_whole(home, monkeypatch):
    monkeypatch.setenv("TESTING", "true")
    root, annotations = write_pictures(home / "pictures", [1, 2])
    data = f"datamodule.test_dataset.root={root}", f"datamodule.test_dataset.annFile={annotations}"
    model = "model.backbone_weights=null", "model.min_size=24", "model.max_size=32"
    write_pictures(home / "train", [3, 4])
    train = (
        "datamodule.train_dataset.root=train",
        "datamodule.train_dataset.annFile=train/annotations.json",
    )
    attack = "attack=fgsm", "defense=blur", "bootstrap.resamples=0", "tags=[${oc.env:TESTING}]"
    results = run(
        home / "run", "experiment=custom", *data, *train, *model, *attack, "trainer.max_steps=1"
    )
    assert results["tags"] == ["${oc.env:TESTING}"]
    assert [defense["gradient"] for defense in results["probe"]["defenses"]] == ["true"]
    assert "fgsm" in str(mart.Results.load(home / "run"))
