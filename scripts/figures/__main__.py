"""Make the data, train the detectors, measure, and write the tables of the manual.

    python -m scripts.figures --list
    python -m scripts.figures --hit-uav FOLDER --coco FOLDER [JOB ...]

A JOB is a name or the beginning of names, and by default all run. Each row is stored as soon as it
is measured, so the same command goes on after a kill. Several such commands may run at once.
With `--rows`, the tables are printed and the pages are left alone.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from filelock import Timeout

from mart.errors import UserError
from scripts.figures.job import Job
from scripts.figures.jobs import JOBS
from scripts.figures.pages import write_pages
from scripts.figures.rows import CHECKOUT, PUBLISHED, Row, read_rows, store_row
from scripts.figures.tables import TABLES
from scripts.figures.work import WorkFolder


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m scripts.figures", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB")
    parser.add_argument("--list", action="store_true", help="list the jobs, and run none")
    parser.add_argument("--pages", action="store_true", help="only write the pages' tables")
    parser.add_argument("--again", action="store_true", help="run them anew, even if stored")
    parser.add_argument("--hit-uav", type=Path, metavar="FOLDER", help="needed once for --work")
    parser.add_argument("--coco", type=Path, metavar="FOLDER", help="needed once for --work")
    parser.add_argument("--work", type=Path, default=CHECKOUT / "logs" / "figures")
    parser.add_argument("--rows", type=Path, default=PUBLISHED, help="a file of your own")
    return parser


def chosen_jobs(names: list[str]) -> list[Job]:
    chosen = []
    for name in names or [""]:
        matches = [name] if name in JOBS else [each for each in JOBS if each.startswith(name)]
        if not matches:
            raise UserError(f"No job's name begins with {name}. --list gives the names.")
        chosen += matches
    return [JOBS[name] for name in dict.fromkeys(chosen)]


def is_stored(job: Job, rows: Path) -> bool:
    return read_rows(rows).get(job.name, {}).get("recipe") == job.recipe


def list_jobs(jobs: list[Job], rows: Path) -> None:
    print(f"{'job':30} minutes")
    for job in jobs:
        marks = ["stored"] * is_stored(job, rows) + ["timed"] * job.timed
        print(f"{job.name:30} {job.minutes:7}  {', '.join(marks)}".rstrip())
    left = sum(job.minutes for job in jobs if not is_stored(job, rows))
    print(f"\nThe jobs that are not stored take about {left:.0f} minutes on one core.")
    print("Run nothing else beside a timed job.")


def run(job: Job, work: WorkFolder, rows: Path) -> None:
    """What it needs must be in this work folder, so a stored row doesn't stand in for that."""
    for need in job.needs:
        run(need, work, rows)
    store_row(rows, job.name, work.finish(job))


def run_jobs(jobs: list[Job], work: WorkFolder, rows: Path, again: bool) -> list[str]:
    """Give the names of those that failed. A failure doesn't stop the others."""
    jobs, failed = [job for job in jobs if again or not is_stored(job, rows)], []
    for job in jobs:
        work.require_inputs(job)
    for job in jobs:
        try:
            with work.lock(job).acquire(timeout=0):
                if again:
                    work.forget(job)
                run(job, work, rows)
        except Timeout:
            print(f"Another process is running {job.name}.")
        except subprocess.CalledProcessError:
            failed.append(job.name)
    return failed


def print_tables(rows: dict[str, Row]) -> None:
    for table in TABLES.values():
        if table.rows_among(rows):
            print(f"\n{table.markdown(rows)}")


def main(arguments: list[str] | None = None) -> int:
    parser = build_parser()
    options = parser.parse_intermixed_args(arguments)
    work = WorkFolder(options.work)
    try:
        jobs = chosen_jobs(options.jobs)
        if options.list:
            list_jobs(jobs, options.rows)
            return 0
        if options.pages:
            write_pages()
            return 0
        for name, folder in (("hit-uav", options.hit_uav), ("coco", options.coco)):
            if folder:
                work.link(name, folder)
        failed = run_jobs(jobs, work, options.rows, options.again)
    except UserError as error:
        parser.exit(2, f"{error}\n")
    if options.rows.resolve() == PUBLISHED:
        write_pages()
    else:
        print_tables(read_rows(options.rows))
    if failed:
        print(f"These jobs failed: {', '.join(failed)}.", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
