"""`python -m mart.report --at-least` and `--at-most`."""

import json

import pytest

from mart.report.__main__ import main

FIGURES = {
    "test_metrics/map": 0.5,
    "test_metrics/pgd/map": 0.19999,
    "test_metrics/map_large": None,
    "test_metrics/map_per_class/a=b": 0.0,
    "test_metrics/pgd/lost_rate": 0.9,
}


def write_run(folder, figures):
    folder.mkdir()
    content = {"format": 1, "metrics": figures, "warnings": ["It was dark."]}
    (folder / "results.json").write_text(json.dumps(content))
    return str(folder)


@pytest.mark.parametrize(
    ("floor", "code", "words"),
    [
        ("test_metrics/map=0.5", 0, "passed: test_metrics/map is 0.5, at least 0.5."),
        ("pgd/map=0.1", 0, "warning: It was dark."),
        ("map_per_class/a=b=0", 0, "a=b is 0.0, at least"),
        ("pgd/map=0.2", 3, "FAILED: test_metrics/pgd/map is 0.19999, below 0.2."),
        ("map=0.4", 0, "at least 0.4.\n"),
        ("pgd/lost_rate=0.5", 0, "at least 0.5. For this figure lower is better"),
        ("map_large=0", 3, "FAILED: test_metrics/map_large is undefined"),
        ("pdg/map=0", 3, "no such figure. The nearest keys are test_metrics/pgd/map"),
        *((slip, 2, "is not KEY=NUMBER") for slip in ("map", "=1", "map=nan", "map=0,2")),
    ],
)
def test_a_floor(floor, code, words, tmp_path, capsys):
    assert main([write_run(tmp_path / "run", FIGURES), "--at-least", floor]) == code
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ceiling", "code", "words"),
    [
        ("pgd/lost_rate=0.9", 0, "passed: test_metrics/pgd/lost_rate is 0.9, at most 0.9. (thr"),
        ("pgd/lost_rate=0.89999", 3, "FAILED: test_metrics/pgd/lost_rate is 0.9, above 0.89999."),
        ("map=0.6", 0, "higher is better, so a worse detector passes more easily. Did you mean"),
        ("map_per_class/lost_rate=1", 0, "higher is better"),
        ("unheard_of=1", 0, "doesn't say which way is better"),
        ("map_large=1", 3, "is undefined, and must be at most 1.0"),
        ("pdg/lost_rate=1", 3, "no such figure"),
        ("pgd/lost_rate=inf", 2, "--at-most pgd/lost_rate=inf is not KEY=NUMBER"),
    ],
)
def test_a_ceiling(ceiling, code, words, tmp_path, capsys):
    more = {"test_metrics/map_per_class/lost_rate": 0.5, "test_metrics/unheard_of": 0.5}
    folder = write_run(tmp_path / "run", FIGURES | more)
    assert main([folder, "--at-most", ceiling, "--at-least", "map=0.1"]) == code
    assert words in capsys.readouterr().err


def test_every_failure_of_every_run_is_named(tmp_path, capsys):
    write_run(tmp_path / "bad", dict.fromkeys(FIGURES, 0.0))
    write_run(tmp_path / "good", FIGURES)
    floors = "--at-least", "map=0.1", "pgd/map=0.1", "--at-least", "map=0"
    assert main([str(tmp_path), *floors]) == 3
    printed = capsys.readouterr().err
    assert (printed.count("FAILED"), printed.count("passed")) == (2, 4)
