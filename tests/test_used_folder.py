"""mart deletes and replaces only what it wrote, and never a finished result."""

import json
import shutil

import pytest
import torch

import mart
from mart import attacks
from mart.errors import UserError
from mart.evaluation.intervals import Bootstrap
from mart.report.__main__ import main as report
from tests.helpers import checkpoint_of, files_in, refusal, results_of, run
from tests.tiny import Tiny, picture, write_pictures

SAMPLES = [picture(number) for number in range(1, 5)]
UNRELATED = (
    *("attacks/pgd/mine.py", "attacks/pgd/images/mine.png", "attacks/pgd/examples/mine.json"),
    *("attacks/other/prediction.json", "journal/clean/notes.md", "journal/pgd/notes.jsonl"),
    *(".lock", ".mine.partial", "earlier/notes.md", "checkpoints/mine.ckpt"),
)


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("mart.evaluation.call.Bootstrap", lambda: Bootstrap(resamples=5))


def evaluate(folder, model=None, **chosen):
    chosen = chosen or {"pgd": attacks.pgd(steps=2)}
    return mart.evaluate(model or Tiny(), SAMPLES, chosen, output_dir=folder)


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"mine": name}))
    return files_in(folder)


@pytest.fixture
def command(tmp_path):
    root, annotations = write_pictures(tmp_path / "pictures", [1, 2])
    data = f"datamodule.test_dataset.root={root}", f"datamodule.test_dataset.annFile={annotations}"
    model = "model=python", "model.factory=tests.tiny.Tiny", "fit=false"
    return "experiment=custom", *model, *data, "attack=pgd", "attack.pgd.steps=2", "logger=[]"


class FailsHalfWay(Tiny):
    def candidates(self, images):
        if any(torch.equal(image, SAMPLES[3][0]) for image in images):
            raise ConnectionError("half way")
        return super().candidates(images)


@pytest.mark.slow
def test_the_users_files_stay_where_they_are(command, tmp_path):
    for folder in (tmp_path / "call", tmp_path / "command"):
        theirs = put(folder, *UNRELATED)
        for eps in (8, 8, 2):
            if folder.name == "call":
                evaluate(folder, pgd=attacks.pgd(steps=2, eps=eps))
            else:
                run(folder, *command, f"attack.pgd.eps={eps}", "resume=auto")
            assert theirs.items() <= files_in(folder).items()


@pytest.mark.parametrize(
    "name",
    [
        *("results.json", "report.html", "images.csv", "resamples.json", "test_prediction.json"),
        *("attacks/pgd/prediction.json", "attacks/pgd/annotations.json", "journal"),
    ],
)
def test_a_clash_is_refused_before_any_work(name, tmp_path):
    theirs = put(tmp_path / "run", name)
    with pytest.raises(UserError, match=f"would replace {tmp_path}/run/{name}, which mart did not"):
        evaluate(tmp_path / "run", FailsHalfWay())
    assert files_in(tmp_path / "run") == theirs


@pytest.mark.parametrize(
    "name",
    ["results.json", "attacks/pgd/images/1.png", "checkpoints/best.ckpt", ".hydra/config.yaml"],
)
def test_the_command_refuses_a_clash_too(name, command, tmp_path, capsys):
    theirs = put(tmp_path / "run", name)
    assert f"would replace {tmp_path}/run/{name}" in refusal(capsys, tmp_path / "run", *command)
    assert files_in(tmp_path / "run") == theirs


def test_another_tools_last_checkpoint_is_not_taken_over(command, tmp_path, capsys):
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    torch.save({"state_dict": Tiny().state_dict()}, tmp_path / "run/checkpoints/last.ckpt")
    theirs = files_in(tmp_path / "run")
    assert "last.ckpt, which" in refusal(capsys, tmp_path / "run", *command, "resume=auto")
    assert files_in(tmp_path / "run") == theirs


def test_a_clash_in_a_folder_that_mart_has_used(tmp_path):
    evaluate(tmp_path / "run")
    before = put(tmp_path / "run", "attacks/fgsm/prediction.json")
    with pytest.raises(UserError, match=r"fgsm/prediction\.json"):
        evaluate(tmp_path / "run", fgsm=attacks.fgsm())
    assert files_in(tmp_path / "run") == before
    put(tmp_path / "run", "results.json")
    with pytest.raises(UserError, match=r"results\.json"):
        evaluate(tmp_path / "run")


@pytest.mark.slow
def test_earlier_results_are_moved_aside_whole(tmp_path):
    folder, other = tmp_path / "run", Tiny()
    other.weight.data *= 0.9
    patch = attacks.universal_patch(steps=2, resolution=8, size=0.5)
    patch.fit(
        Tiny(), [([image], [target]) for image, target in SAMPLES], device=other.weight.device
    )
    calls = [
        (Tiny(), {"pgd": attacks.pgd(steps=2), "patch": patch}),
        (Tiny(), {"pgd": attacks.pgd(steps=2, eps=2)}),
        (other, {"fgsm": attacks.fgsm()}),
        (Tiny(), {"pgd": attacks.pgd(steps=2)}),
    ]
    finished = []
    for number, (model, chosen) in enumerate(calls):
        results = evaluate(folder, model, **chosen)
        assert results.metrics == evaluate(tmp_path / str(number), model, **chosen).metrics
        finished.append(files_in(folder, but="earlier"))
        assert {name.split("/")[1] for name in finished[-1] if "attacks/" in name} == {*chosen}
    assert [files_in(folder / "earlier" / number) for number in "123"] == finished[:3]
    assert results.content["recalled_outcomes"] == 2 * 4  # from the first call
    assert "patch" in mart.Results.load(folder / "earlier/1").content["attacks"]


def test_no_summary_stands_while_work_is_unfinished(tmp_path):
    first = evaluate(tmp_path, fgsm=attacks.fgsm())
    with pytest.raises(ConnectionError):
        evaluate(tmp_path, FailsHalfWay())
    assert report([str(tmp_path), "--at-least", "test_metrics/map=0"]) != 0
    left = files_in(tmp_path, but="earlier")
    assert left and all(name.startswith(("journal/", "attacks/pgd/")) for name in left)
    assert mart.Results.load(tmp_path / "earlier/1").metrics == first.metrics
    evaluate(tmp_path, noise=attacks.noise())
    assert not (tmp_path / "attacks/pgd").exists()


def test_a_move_that_was_cut_short_is_completed(tmp_path):
    evaluate(tmp_path / "run")
    whole = files_in(tmp_path / "run")
    (tmp_path / "run/earlier/.moving").mkdir(parents=True)
    shutil.move(tmp_path / "run/results.json", tmp_path / "run/earlier/.moving")
    assert evaluate(tmp_path / "run").content["recalled_outcomes"] == 2 * 4
    assert files_in(tmp_path / "run/earlier/1") == whole


def test_a_refused_call_leaves_the_results_standing(tmp_path):
    evaluate(tmp_path / "run")
    before = files_in(tmp_path / "run")
    with pytest.raises(UserError, match="run from 0 to 1"):
        mart.evaluate(Tiny(), [(SAMPLES[0][0] * 255, SAMPLES[0][1])], output_dir=tmp_path / "run")
    assert files_in(tmp_path / "run") == before


@pytest.mark.slow
def test_the_final_weights_are_never_lost(demo, tmp_path):
    steps = "+trainer.val_check_interval=1", "+trainer.limit_test_batches=1", "logger=[]"
    run(tmp_path, *demo, *steps, "trainer.max_steps=1")
    best = (tmp_path / "checkpoints/best.ckpt").read_bytes()
    final = run(tmp_path, f"resume={tmp_path}", "trainer.max_steps=2")
    assert checkpoint_of(tmp_path / "earlier/1")["global_step"] == 1
    (tmp_path / "checkpoints/best.ckpt").write_bytes(best)
    last = (tmp_path / "checkpoints/last.ckpt").read_bytes()

    from_best = f"resume={tmp_path}/checkpoints/best.ckpt"
    assert run(tmp_path, from_best, "fit=false")["weights"]["step"] == 1
    assert (tmp_path / "checkpoints/last.ckpt").read_bytes() == last
    assert results_of(tmp_path / "earlier/2") == final
    run(tmp_path, from_best, "fit=true", "seed=1")
    assert (tmp_path / "earlier/3/checkpoints/last.ckpt").read_bytes() == last
