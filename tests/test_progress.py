"""The bar of a test counts the steps that are really taken, and ends at its total."""

import re
import time
from types import SimpleNamespace

import pytest
from tqdm import tqdm

import mart
from mart import attacks
from mart.attacks import Attack, LinfBall
from mart.attacks.base import Needs
from mart.evaluation.progress import EvaluationProgress
from mart.runtime.console import progress_bar
from tests.helpers import QUICK, run
from tests.tiny import Tiny, picture, write_pictures

SAMPLES = [picture(number) for number in range(4)]


class StopsEarly(Attack):
    """May take 60 gradients, and takes 10."""

    threat = LinfBall(1 / 255)
    needs = Needs(gradients=60)

    def search(self, detector, scene, stats):
        yield from ()
        for _ in range(10):
            stats.count(0.0, dead=False)
        return scene.unchanged


@pytest.fixture
def counts(monkeypatch):
    """The count and the total after each update of a test's bar."""
    seen, update = [], tqdm.update

    def noting(bar, steps=1):
        update(bar, steps)
        if not bar.disable and bar.desc in ("Attacking", "Testing"):
            seen.append((bar.n, bar.total))

    monkeypatch.setattr(tqdm, "update", noting)
    return seen


def evaluate(chosen, samples=SAMPLES, **settings):
    return mart.evaluate(Tiny(), samples, chosen, resamples=0, **settings)


def logged(text, title="Attacking"):
    return [line for line in text.split("\n") if line.startswith(title)]


def spent(results, name):
    checks = results.content["attacks"][name]["checks"]
    return checks["gradients"] + checks["queries"]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_each_gradient_of_each_attack_moves_the_bar(batch_size, counts, capsys):
    evaluate({"a": attacks.pgd(eps=1, steps=5), "b": attacks.fgsm(eps=1)}, batch_size=batch_size)
    assert {count for count, _ in counts} == set(range(25))
    assert {total for _, total in counts} == {24}
    first, *_, last = logged(capsys.readouterr().err)
    assert re.search(r"0/24 .*gradient/s", first)
    assert re.search(r"24/24 .*4/4 images", last)


def test_gradients_that_a_fit_takes_ahead_count_at_once_and_only_once(counts):
    results = evaluate({"a": attacks.standard(eps=1)})
    taken = spent(results, "a")
    assert {count for count, _ in counts} == set(range(taken + 1))
    assert counts[0][1] == 4 * attacks.standard(eps=1).needs.gradients
    assert counts[-1] == (taken, taken)


def test_the_total_follows_images_that_stop_early(counts):
    evaluate({"a": StopsEarly()}, [picture(number) for number in range(20)])
    assert counts[0] == (0, 1200)
    assert min(total for count, total in counts if count == 100) < 250
    assert all(count < total for count, total in counts if count < 200)
    assert counts[-1] == (200, 200)


def test_attacks_without_gradients_count_queries_or_images(counts):
    results = evaluate({"square": attacks.square(eps=1, queries=6), "noise": attacks.noise()})
    steps = spent(results, "square") + 4
    assert counts[0] == (0, 28)
    assert {count for count, _ in counts} == set(range(steps + 1))
    assert counts[-1] == (steps, steps)
    evaluate({})
    assert counts[-1] == (4, 4)


def test_the_journal_s_images_are_no_part_of_the_count_or_the_total(counts, tmp_path, capsys):
    first = {"a": attacks.pgd(eps=1, steps=5)}
    evaluate(first, output_dir=tmp_path / "run")
    counts.clear()
    evaluate({**first, "b": attacks.pgd(eps=2, steps=3)}, output_dir=tmp_path / "run")
    assert {total for count, total in counts if count} == {12}
    assert re.search(r"12/12 .*with the journal", logged(capsys.readouterr().err)[-1])


def test_the_remaining_time_leaves_out_the_journal_and_other_work(monkeypatch, capsys):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(time, "time", lambda: clock.now)
    monkeypatch.setattr("tqdm.std.time", lambda: clock.now)
    progress = EvaluationProgress("test", {"a": StopsEarly()}, 3)
    clock.now += 500
    progress.finish_outcome("a", {"gradients": 60}, recalled=True)
    with progress.paused():
        clock.now += 3000
    for _ in range(30):
        clock.now += 2
        progress.step("a")
    progress.close()
    assert "30/120 [01:00<03:00" in logged(capsys.readouterr().err)[-1]


def test_a_log_gets_whole_lines_soon_and_then_rarely(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("tqdm.std.time", lambda: clock.now)
    with progress_bar("Outer", 1, "step"), progress_bar("Fitting", 100, "step") as bar:
        for _ in range(100):
            clock.now += 1
            bar.update()
    log = capsys.readouterr().err
    shown = [int(re.search(r"(\d+)/100", line)[1]) for line in logged(log, "Fitting")]
    assert shown == [0, 1, 6, 31, 61, 91, 100]
    assert not {"\r", "\x1b"} & set(log)


@pytest.mark.slow
@pytest.mark.parametrize(("trainer", "total"), [("default", 15), ("ddp_sim", 9)])
def test_the_command_has_the_same_bar(trainer, total, tmp_path, capfd):
    root, annotations = write_pictures(tmp_path / "pictures", range(5))
    run(
        tmp_path / "run",
        *("experiment=custom", "fit=false", f"trainer={trainer}", *QUICK),
        *("model=python", "model.factory=tests.tiny.Tiny", "model.class_names=[red,green]"),
        *(f"datamodule.test_dataset.root={root}", f"datamodule.test_dataset.annFile={annotations}"),
        *("attack=pgd", "attack.pgd.steps=3", "attack.pgd.eps=1"),
    )
    lines = logged(capfd.readouterr().err)
    assert re.search(rf" 0/{total} .*gradient/s", lines[0])
    assert sum(" 0/" in line and "images" not in line for line in lines) == 1  # from one rank
    assert f" {total}/{total} " in lines[-1]
