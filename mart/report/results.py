"""Read a run's stored results. A damaged file is a `UserError` that names it."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mart.errors import UserError
from mart.storage.files import require_known_format
from mart.storage.migrations.results import Json, migrate_results
from mart.storage.privacy import private
from mart.storage.results import RESULTS_FORMAT, RunResults, Scores
from mart.types import CLEAN

RESULTS_FILE = "results.json"
RESAMPLES_FILE = "resamples.json"
MARGINS_SUFFIX = "_margins"  # of a key there: the figure, its two margins, and a bound that isn't 1

_REBUILD = "Testing again with resume=RUN fit=false makes a run's results anew, from its journal."

Part = TypeVar("Part", bound=Scores)


def prefix_of(name: str) -> str:
    """What the test keys of the clean images, or of an attack, begin with."""
    return "test_metrics/" if name == CLEAN else f"test_metrics/{name}/"


def read_results(run_folder: Path) -> RunResults:
    return parse_results(read_content(run_folder), run_folder)


def read_scores(run_folder: Path) -> Scores:
    """Read only what the gate needs, so that the file need hold no more."""
    return _parse(read_content(run_folder), Scores, run_folder)


def read_to_publish(run_folder: Path) -> RunResults:
    """Read the results for a page or a table, which must not show anyone's home folder."""
    try:
        content = private(read_content(run_folder), {})
    except RecursionError as error:
        raise UserError(f"{run_folder / RESULTS_FILE} is nested too deeply.") from error
    return parse_results(content, run_folder)


def read_content(run_folder: Path) -> Json:
    """Give `results.json` as it is stored, if this mart knows its format."""
    path = run_folder / RESULTS_FILE
    try:
        content = read_json(path)
    except UserError as error:
        raise UserError(f"{error} {_REBUILD}") from error
    if "format" not in content:
        raise UserError(f"{path} is not a run's results: it has no format number.")
    require_known_format(path, content["format"], RESULTS_FORMAT)
    return content


def parse_results(content: Json, run_folder: Path = Path()) -> RunResults:
    """Migrate and check the content of a `results.json`. The folder only serves the message."""
    return _parse(content, RunResults, run_folder)


def _parse(content: Json, part: type[Part], run_folder: Path) -> Part:
    path = run_folder / RESULTS_FILE
    try:
        return msgspec.convert(migrate_results(content), part)
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply.") from error
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). {_REBUILD}") from error


def read_json(path: Path) -> Json:
    """Give the object in a JSON file."""
    try:
        if not path.is_file():  # a device or a pipe would never end
            raise ValueError("there is no such file")
        return msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} can't be read ({error}).") from error
