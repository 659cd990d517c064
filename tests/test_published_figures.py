"""The script that measures the published figures, and the pages that it writes."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from mart.__main__ import main as mart
from mart.errors import UserError
from scripts.figures import job as job_module
from scripts.figures import work as work_module
from scripts.figures.__main__ import chosen_jobs, run_jobs
from scripts.figures.job import Job
from scripts.figures.jobs import JOBS
from scripts.figures.pages import PAGES, with_figures
from scripts.figures.rows import PUBLISHED, read_rows, store_row
from scripts.figures.tables import TABLES
from scripts.figures.work import WorkFolder

ROWS = read_rows(PUBLISHED)
# It notes each start in the file `starts`, and fails while there is a file `broken`.
PROGRAM = """
import pathlib, sys
folder = pathlib.Path(sys.argv[1])
folder.mkdir(exist_ok=True)
print(folder, file=open("starts", "a"), flush=True)
print("begun", file=open(folder / "log", "a"), flush=True)
sys.exit(pathlib.Path("broken").exists())
"""


def job(name, **settings):
    def read(folder):
        return {"beginnings": len((folder / "log").read_text().split())}

    return Job(name, f"python -S -c {shlex.quote(PROGRAM)} {name}", 0, read=read, **settings)


@pytest.fixture
def run(tmp_path):
    """Run jobs, and give the names of those that were started."""

    def run(*jobs, again=False):
        (tmp_path / "starts").write_text("")
        run_jobs(list(jobs), WorkFolder(tmp_path), tmp_path / "rows.json", again)
        return (tmp_path / "starts").read_text().split()

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page_has_the_stored_figures(page):
    text = page.read_text()
    assert text == with_figures(text, ROWS), "Run: python -m scripts.figures --pages"


def test_each_table_stands_once():
    text = "".join(page.read_text() for page in PAGES)
    assert [text.count(f"<!-- figures: {name} -->") for name in TABLES] == [1] * len(TABLES)


def test_each_row_is_from_a_job_and_of_more_than_24_pictures():
    for name, row in ROWS.items():
        assert row["command"] == JOBS[name].command
        # These time or count single steps, and score no pictures.
        if row["figures"] and not name.startswith(("speed/", "operators")):
            assert row["figures"]["pictures"] > 24, name


def test_the_rows_are_of_one_release_and_one_standard():
    for key in ("mart", "standard"):
        assert len({row["versions"][key] for row in ROWS.values()} - {None}) <= 1


@pytest.mark.parametrize("name", ["train/resnet50", "strength/detr-eps2", "sticker/yolo"])
def test_the_command_composes(name, empty_working_folder):
    assert mart([*shlex.split(JOBS[name].command)[3:], "--cfg", "job"]) == 0


def test_a_whole_name_chooses_one_job_and_a_beginning_several():
    assert chosen_jobs(["train/yolo"]) == [JOBS["train/yolo"]]
    assert chosen_jobs(["train/y"]) == [JOBS["train/yolo"], JOBS["train/yolo-hardened"]]
    with pytest.raises(UserError, match="--list"):
        chosen_jobs(["yolo"])


def test_needs_run_first_and_nothing_runs_twice(run):
    training = job("training")
    tests = job("a", needs=(training,)), job("b", needs=(training,))
    assert run(*tests) == ["training", "a", "b"]
    assert run(*tests) == []
    assert run(tests[0], again=True) == ["a"]


def test_a_change_repeats_only_what_depends_on_it(run, monkeypatch):
    training = job("training")
    test = job("test", needs=(training,), uses_standard=True)
    run(test)
    monkeypatch.setattr(job_module, "STANDARD_VERSION", 99)
    assert run(test) == ["test"]
    monkeypatch.setattr(job_module, "__version__", "99.0")
    assert run(test) == ["training", "test"]
    longer = replace(training, command=f"{training.command} longer")
    assert run(replace(test, needs=(longer,))) == ["training", "test"]


def test_a_time_from_another_cpu_is_measured_again_for_a_ratio(run, monkeypatch):
    needs = job("training"), job("peer", timed=True)
    run(*needs)
    monkeypatch.setattr(work_module, "this_machine", lambda: {"cpu": "another"})
    assert run(job("race", needs=needs, timed=True)) == ["peer", "race"]


def test_a_broken_job_stores_nothing_and_then_goes_on_or_starts_clean(run, tmp_path):
    jobs = job("resuming", resumes=True), job("restarting")
    (tmp_path / "broken").touch()
    assert run(*jobs) == ["resuming", "restarting"]
    assert read_rows(tmp_path / "rows.json") == {}
    (tmp_path / "broken").unlink()
    run(*jobs)
    rows = read_rows(tmp_path / "rows.json")
    assert [rows[each.name]["figures"]["beginnings"] for each in jobs] == [2, 1]


def test_a_missing_data_set_is_named_before_any_work(run, tmp_path):
    with pytest.raises(UserError, match="--coco FOLDER"):
        run(job("first"), job("second", needs=(job("crops", inputs=("coco",)),)))
    assert not (tmp_path / "first").exists()


def test_rows_that_are_stored_at_once_all_stay(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: store_row(tmp_path / "rows", str(number), {}), range(12)))
    assert len(read_rows(tmp_path / "rows")) == 12
