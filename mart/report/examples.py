"""Read the examples that a run keeps of each attack: its most damaged images."""

from collections.abc import Collection
from pathlib import Path

import msgspec

from mart.report.results import read_json
from mart.report.rows import row_of
from mart.storage.examples import Example
from mart.storage.migrations.results import migrate_example


def example_files(run_folder: Path, name: str, rows: Collection[str] = ()) -> list[Path]:
    """List an attack's files, and those of its parts, such as `corruptions/fog/3`.

    The folders of the run's other `rows` are left out, since a patch's controls lie inside its own.
    Neither a stored name nor a link leads out of the run's folder.
    """
    folder = run_folder / "attacks" / name
    if not is_inside(folder, run_folder):
        return []
    own = []
    for path in folder.glob(f"**/examples/{'[0-9]' * 8}.json"):
        part = f"{name}/{path.parent.parent.relative_to(folder).as_posix()}"
        if row_of(part, [name, *rows]) == name and is_inside(path, run_folder):
            own.append(path)
    return sorted(own)


def load_examples(run_folder: Path, name: str, rows: Collection[str] = ()) -> list[Example]:
    """Give an attack's examples, the most harmed first, without those that are damaged."""
    read = [_read_example(path, name) for path in example_files(run_folder, name, rows)]
    examples = [example for example in read if example is not None]
    return sorted(examples, key=lambda example: (-example.harm, example.file_name))


def damaged_example_files(run_folder: Path, name: str, rows: Collection[str]) -> list[Path]:
    files = example_files(run_folder, name, rows)
    return [path for path in files if _read_example(path, name) is None]


def _read_example(path: Path, attack: str) -> Example | None:
    try:
        return msgspec.convert(migrate_example(read_json(path), attack), Example)
    except ValueError:  # from the reading or from the check
        return None


def is_inside(path: Path, folder: Path) -> bool:
    try:
        return path.resolve(strict=True).is_relative_to(folder.resolve())
    except (OSError, ValueError, RuntimeError):  # no such path, no possible one, a loop of links
        return False
